"""Every use of pynetdicom's private names and undocumented internals.

pynetdicom runs two threads for each association: the DUL thread reads the socket and drives the state machine of
PS3.8 9.2, and the association thread serves DIMSE messages.
"""

import socket
from collections.abc import Callable
from queue import Empty
from typing import Any

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.transport import AssociationSocket, RequestHandler

_STATE_DATA_TRANSFER = "Sta6"
_EVENT_CONNECTION_CLOSED, _EVENT_INVALID_PDU = "Evt17", "Evt19"


class ConfigurableRequestHandler(RequestHandler):
    """A request handler that lets a subclass modify each association before its threads start."""

    def configure_association(self, association: Association) -> None:
        """Modify `association`. Subclasses must implement this method."""
        raise NotImplementedError

    def _create_association(self) -> Association:
        association = super()._create_association()
        self.configure_association(association)
        return association


class BlockingDimseProvider(DIMSEServiceProvider):
    """A DIMSE provider whose association thread waits for a message instead of polling every millisecond.

    The thread waits at most `get_poll_timeout()` seconds before it checks the association's timers.
    """

    def __init__(self, association: Association, get_poll_timeout: Callable[[], float]) -> None:
        super().__init__(association)
        self._get_poll_timeout = get_poll_timeout
        association.bind(evt.EVT_FSM_TRANSITION, self._wake_association_thread)

    @property
    def has_partial_message(self) -> bool:
        """Whether pynetdicom holds fragments of an incomplete message."""
        return self.message is not None

    @property
    def pending_message_count(self) -> int:
        """The number of queue entries that the association thread has not yet read."""
        return self.msg_queue.qsize()

    def get_msg(self, block: bool = False) -> Any:
        """Return the next context ID and message, or `(None, None)` after the timeout, as the base class does."""
        try:
            return self.msg_queue.get(timeout=self.dimse_timeout if block else self._get_poll_timeout())
        except Empty:
            return None, None

    def _wake_association_thread(self, _event: object) -> None:
        """End the wait in `get_msg`, because a release or an abort arrives on a different queue."""
        if self.msg_queue.empty():
            self.msg_queue.put((None, None))


class _ResponseOnlyDimseProvider(DIMSEServiceProvider):
    def get_msg(self, block: bool = False) -> Any:
        return super().get_msg(block) if block else (None, None)


def reserve_responses(association: Association) -> None:
    """Deliver the messages of an established requestor `association` only to its `send_*` methods.

    Otherwise, under load, the association thread can consume the response that a caller is waiting for.
    """
    association.dimse.__class__ = _ResponseOnlyDimseProvider


def replace_dimse_provider(association: Association, provider: DIMSEServiceProvider) -> None:
    """Make `association`, which must not have started, pass its DIMSE messages to `provider`."""
    association.dimse = provider


def replace_socket(association: Association, replacement: AssociationSocket) -> None:
    """Make `association`, which must not have started, poll, read and write through `replacement`."""
    # Each `AssociationSocket` queues a connection event, and the state machine accepts only one.
    association.dul.event_queue.get_nowait()
    association.dul.socket = replacement


def get_tcp_socket(association: Association) -> socket.socket | None:
    """Return the socket of `association`, or None if it is closed."""
    return association.dul.socket.socket if association.dul.socket else None


def is_ready_for_data(association: Association) -> bool:
    """Return whether the state machine of `association` is in the state that accepts P-DATA-TF PDUs."""
    return association.dul.state_machine.current_state == _STATE_DATA_TRANSFER


def has_pending_event(association: Association) -> bool:
    """Return whether the state machine of `association` has an unprocessed event."""
    return not association.dul.event_queue.empty()


def has_outgoing_primitive(association: Association) -> bool:
    """Return whether the DUL thread of `association` has a primitive to send."""
    return not association.dul.to_provider_queue.empty()


def restart_idle_timer(association: Association) -> None:
    """Restart the `network_timeout` of `association`, for a PDU that pynetdicom did not read itself."""
    association.dul._idle_timer.restart()


def signal_connection_closed(association: Association) -> None:
    """Notify the state machine that the connection is closed, which aborts `association`."""
    association.dul.event_queue.put(_EVENT_CONNECTION_CLOSED)


def signal_invalid_pdu(association: Association) -> None:
    """Notify the state machine of an invalid PDU, so that it sends an A-ABORT and aborts `association`."""
    association.dul.event_queue.put(_EVENT_INVALID_PDU)


def cancel_request_wait(association: Association) -> None:
    """End an acceptor `association` that would otherwise wait `acse_timeout` seconds for a valid A-ASSOCIATE-RQ."""
    association.dul.to_user_queue.put(None)  # type: ignore[arg-type]
