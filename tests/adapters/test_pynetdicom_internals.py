"""The pynetdicom internals that the adapter relies on. Tests also assert the fault that occurs without the adapter."""

import socket
import socketserver
import threading
import time
from contextlib import ExitStack
from queue import Queue

import pytest
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_ECHO
from pynetdicom.pdu import A_ABORT_RQ
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.sop_class import Verification
from pynetdicom.transport import AssociationSocket, ThreadedAssociationServer

from kneemetry.adapters import pynetdicom_internals as internals
from peers import wait_until

TIMEOUT_SECONDS = 30
MALFORMED_REQUEST = b"\x01\0\0\0\0\4junk"


class EchoServer:
    """A verification SCP that calls `configure` with each new association and its TCP socket."""

    def __init__(self, stack: ExitStack) -> None:
        self.ae, self._stack = AE("SCP"), stack
        self.ae.add_supported_context(Verification)
        self.ae.acse_timeout = 10 * TIMEOUT_SECONDS
        self.configure, acceptors = lambda *_: None, Queue()
        self.acceptors, echo_server = acceptors, self

        class EchoRequestHandler(internals.ConfigurableRequestHandler):
            def configure_association(self, association):
                echo_server.configure(association, self.request)
                acceptors.put(association)

        server = self.ae.make_server(
            ("127.0.0.1", 0), server_class=ThreadedAssociationServer, request_handler=EchoRequestHandler
        )
        self.address = server.server_address
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.server_close)
        stack.callback(socketserver.BaseServer.shutdown, server)

    def open_association(self) -> tuple[Association, Association]:
        """Return the requestor and the acceptor of a new association."""
        ae = AE("SCU")
        ae.add_requested_context(Verification)
        requestor = ae.associate(*self.address)
        self._stack.callback(requestor.abort)
        acceptor = self.acceptors.get(timeout=TIMEOUT_SECONDS)
        assert requestor.is_established
        wait_until(lambda: acceptor.is_established, TIMEOUT_SECONDS)
        return requestor, acceptor


@pytest.fixture
def server():
    with ExitStack() as stack:
        yield EchoServer(stack)


@pytest.fixture
def unstarted_association():
    association = Association(AE(), "acceptor")
    with socket.socket() as connection:
        association.set_socket(AssociationSocket(association, connection))
        yield association


def send_echo(requestor: Association) -> int:
    internals.reserve_responses(requestor)
    return requestor.send_c_echo().Status


def test_request_handler_configures_association_before_threads_start(server):
    thread_states = []
    server.configure = lambda association, _: thread_states.append((association.is_alive(), association.dul.is_alive()))
    server.open_association()
    assert thread_states == [(False, False)]


def test_replacement_socket_is_polled_read_and_written(server):
    calls = set()

    class RecordingSocket(AssociationSocket):
        @property
        def ready(self):
            calls.add("ready")
            return super().ready

        def recv(self, nr_bytes):
            calls.add(("recv", nr_bytes))
            return super().recv(nr_bytes)

        def send(self, bytestream):
            calls.add("send")
            super().send(bytestream)

    server.configure = lambda association, connection: internals.replace_socket(
        association, RecordingSocket(association, connection)
    )
    requestor, _ = server.open_association()
    assert send_echo(requestor) == 0
    assert {"ready", "send", ("recv", 6)} <= calls
    # pynetdicom requests a PDU of any length in one call, so only the socket can enforce a limit.
    internals.get_tcp_socket(requestor).sendall(b"\x04\0\xff\xff\xff\xff")
    wait_until(lambda: ("recv", 2**32 - 1) in calls, TIMEOUT_SECONDS)


def test_replace_socket_removes_duplicate_connection_event(unstarted_association):
    association = unstarted_association
    replacement = AssociationSocket(association, internals.get_tcp_socket(association))
    assert list(association.dul.event_queue.queue) == ["Evt5", "Evt5"]
    internals.replace_socket(association, replacement)
    assert list(association.dul.event_queue.queue) == ["Evt5"]


def test_state_queries_reflect_association_state(server, unstarted_association):
    association = unstarted_association
    assert not internals.is_ready_for_data(association)
    assert internals.has_pending_event(association)
    assert not internals.has_outgoing_primitive(association)
    association.dul.send_pdu(P_DATA())
    assert internals.has_outgoing_primitive(association)

    requestor, acceptor = server.open_association()
    wait_until(lambda: internals.is_ready_for_data(acceptor), TIMEOUT_SECONDS)
    assert not internals.has_pending_event(acceptor)
    requestor.release()
    assert not internals.is_ready_for_data(acceptor)


def test_restart_idle_timer_postpones_network_timeout(unstarted_association):
    association = unstarted_association
    association.network_timeout = 0.5
    internals.restart_idle_timer(association)
    wait_until(association.dul.idle_timer_expired, TIMEOUT_SECONDS)
    internals.restart_idle_timer(association)
    assert not association.dul.idle_timer_expired()


@pytest.mark.parametrize(
    ("signal_event", "sends_abort"), [(internals.signal_invalid_pdu, True), (internals.signal_connection_closed, False)]
)
def test_signalled_event_aborts_association(server, signal_event, sends_abort):
    _, acceptor = server.open_association()
    wait_until(lambda: internals.is_ready_for_data(acceptor), TIMEOUT_SECONDS)
    sent_pdus = []
    acceptor.bind(evt.EVT_PDU_SENT, lambda event: sent_pdus.append(type(event.pdu)))
    signal_event(acceptor)
    acceptor.join(TIMEOUT_SECONDS)
    assert (acceptor.is_aborted, A_ABORT_RQ in sent_pdus) == (True, sends_abort)


def test_cancel_request_wait_ends_association_after_malformed_request(server):
    is_closed = threading.Event()
    server.configure = lambda association, _: association.bind(evt.EVT_CONN_CLOSE, lambda _: is_closed.set())
    with socket.create_connection(server.address) as connection:
        connection.sendall(MALFORMED_REQUEST)
        acceptor = server.acceptors.get(timeout=TIMEOUT_SECONDS)
        assert is_closed.wait(TIMEOUT_SECONDS)
    acceptor.join(0.3)
    assert server.ae.active_associations == [acceptor]
    internals.cancel_request_wait(acceptor)
    acceptor.join(TIMEOUT_SECONDS)
    assert server.ae.active_associations == []


def test_requestor_socket_has_no_timeout_by_default(server):
    requestor, _ = server.open_association()
    connection = internals.get_tcp_socket(requestor)
    assert (connection.getpeername(), connection.gettimeout()) == (server.address, None)
    requestor.release()
    wait_until(lambda: internals.get_tcp_socket(requestor) is None, TIMEOUT_SECONDS)


def test_reserve_responses_prevents_association_thread_from_consuming_response(server):
    requestor, _ = server.open_association()
    request = C_ECHO()
    request.MessageID, request.AffectedSOPClassUID = 1, Verification
    is_received = threading.Event()
    requestor.bind(evt.EVT_DIMSE_RECV, lambda _: is_received.set())

    def receive_response(timeout_seconds):
        """Send `request` while the association thread polls, as it does when `send_c_echo` fails to pause it."""
        is_received.clear()
        requestor.dimse.send_msg(request, 1)
        assert is_received.wait(TIMEOUT_SECONDS)
        time.sleep(0.5)
        requestor.dimse_timeout = timeout_seconds
        return requestor.dimse.get_msg(block=True)[1]

    assert receive_response(0.01) is None
    internals.reserve_responses(requestor)
    assert receive_response(TIMEOUT_SECONDS).Status == 0


def test_blocking_provider_wakes_for_message_and_release(server):
    polls = []

    def get_poll_timeout():
        polls.append(1)
        return 10 * TIMEOUT_SECONDS

    server.configure = lambda association, _: internals.replace_dimse_provider(
        association, internals.BlockingDimseProvider(association, get_poll_timeout)
    )
    requestor, acceptor = server.open_association()
    assert send_echo(requestor) == 0
    time.sleep(0.2)
    assert 0 < len(polls) < 10
    requestor.release()
    acceptor.join(TIMEOUT_SECONDS)
    assert acceptor.is_released


def test_blocking_provider_reports_partial_and_pending_messages(unstarted_association):
    provider = internals.BlockingDimseProvider(unstarted_association, lambda: 0.01)
    assert provider.get_msg() == (None, None)
    command = bytes.fromhex("0000 0001 02000000 3000  0000 1001 02000000 0100  0000 0008 02000000 0101")  # C-ECHO-RQ
    states = [(provider.has_partial_message, provider.pending_message_count)]
    for fragment in (b"\1" + command[:9], b"\3" + command[9:]):
        primitive = P_DATA()
        primitive.presentation_data_value_list = [[1, fragment]]
        provider.receive_primitive(primitive)
        states.append((provider.has_partial_message, provider.pending_message_count))
    assert states == [(False, 0), (True, 0), (False, 1)]
    assert isinstance(provider.get_msg()[1], C_ECHO)
