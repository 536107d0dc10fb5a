"""The association server. A connection is passed to pynetdicom only after a complete A-ASSOCIATE-RQ arrives.

pynetdicom's own server counts each port probe as an association, performs TLS handshakes in the accepting thread, reads
a PDU of any length into memory, and polls each association every millisecond in two threads.
"""

import logging
import mmap
import select
import socket
import socketserver
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.transport import AssociationSocket, ThreadedAssociationServer

from kneemetry.adapters import pynetdicom_internals
from kneemetry.clients.sockets import enable_quickack
from kneemetry.config import tls
from kneemetry.scp.association_request import normalize_text_fields

log = logging.getLogger(__name__)

_REQUEST_TIMEOUT_SECONDS = 60
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
MAX_PENDING_CONNECTIONS = 128
MAX_REQUEST_BYTES = 256 * 1024
MAX_PDU_BYTES = 4 * 1024 * 1024
"""Much larger than the negotiated maximum length, which some senders ignore."""
_ASSOCIATE_REQUEST, _P_DATA_TF, _TLS_HANDSHAKE = b"\x01", b"\x04", b"\x16"
_RECEIVE_BUFFER_BYTES = 520 * 1024  # Four PDUs of the negotiated length, and a command.
_PDU_HEADER = struct.Struct(">2xL")
_MAX_POLL_SECONDS, _POLL_IDLE_RATIO = 0.25, 1 / 8
_ACCEPT_DELAY_SECONDS, _MAX_ACCEPT_DELAY_SECONDS = 0.003, 0.015


class BufferedAssociationSocket(AssociationSocket):
    """A socket that passes the body of each P-DATA-TF PDU to `on_data`, and all other PDUs to pynetdicom.

    `initial_pdu` is the association request, which was already read from `connection`.
    """

    def __init__(self, association: Association, connection: socket.socket, initial_pdu: bytes) -> None:
        super().__init__(association, connection)
        self._unread, self._last_activity = memoryview(initial_pdu), time.monotonic()
        # An anonymous mapping is returned to the system when it is freed, whereas the heap keeps its peak size.
        self._receive_buffer = memoryview(mmap.mmap(-1, _RECEIVE_BUFFER_BYTES, mmap.MAP_PRIVATE))
        self.on_data: Callable[[memoryview], None] = lambda _: None
        association.bind(evt.EVT_CONN_CLOSE, self._release_buffer)

    @property
    def poll_timeout(self) -> float:
        """The poll timeout of pynetdicom's threads in seconds: proportional to the idle time, up to a maximum.

        Incoming data ends a poll immediately. An outgoing PDU is delayed by at most this time.
        """
        return min(_POLL_IDLE_RATIO * (time.monotonic() - self._last_activity), _MAX_POLL_SECONDS)

    def record_activity(self) -> None:
        """Reset the idle time, and therefore `poll_timeout`, to zero."""
        self._last_activity = time.monotonic()

    @property
    def ready(self) -> bool:
        """Whether pynetdicom has data to read. Preceding P-DATA-TF PDUs are first passed to `on_data`."""
        association = self.assoc
        try:
            while (
                self.socket
                and not pynetdicom_internals.has_pending_event(association)
                and (self._unread or self._is_readable(self.socket))
            ):
                if not pynetdicom_internals.is_ready_for_data(association) or (pdu := self._read_data_pdu()) is None:
                    return True
                self.on_data(pdu[_PDU_HEADER.size :])
                pynetdicom_internals.restart_idle_timer(association)
                if pynetdicom_internals.has_outgoing_primitive(association):
                    break
        except OSError, ValueError:
            pynetdicom_internals.signal_connection_closed(association)
        return False

    def _is_readable(self, connection: socket.socket) -> bool:
        if isinstance(connection, ssl.SSLSocket) and connection.pending():
            return True
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        return bool(poller.poll(int(1000 * self.poll_timeout)))

    def _read_data_pdu(self) -> memoryview | None:
        """Consume and return the next PDU if it is a complete P-DATA-TF within `MAX_PDU_BYTES`, or return None."""
        if self._fill_buffer(_PDU_HEADER.size) and self._unread[:1] == _P_DATA_TF:
            (length,) = _PDU_HEADER.unpack_from(self._unread)
            if length <= MAX_PDU_BYTES and self._fill_buffer(_PDU_HEADER.size + length):
                return self._pop_bytes(_PDU_HEADER.size + length)
        return None

    def _fill_buffer(self, byte_count: int) -> bool:
        """Buffer at least `byte_count` bytes, and return False if the connection ends first.

        It reads ahead to reduce the number of socket calls, each of which releases the GIL.
        """
        if (filled_bytes := len(self._unread)) < byte_count:
            buffer = self._receive_buffer
            buffer = buffer if byte_count <= len(buffer) else memoryview(bytearray(byte_count))
            buffer[:filled_bytes] = self._unread
            while (
                filled_bytes < byte_count
                and self.socket
                and (received_bytes := self.socket.recv_into(buffer[filled_bytes:]))
            ):
                filled_bytes += received_bytes
            self._unread = buffer[:filled_bytes]
        return filled_bytes >= byte_count

    def _pop_bytes(self, byte_count: int) -> memoryview:
        """Consume up to `byte_count` buffered bytes. The returned view is valid until the next read."""
        data, self._unread = self._unread[:byte_count], self._unread[byte_count:]
        return data

    def _release_buffer(self, _event: Event) -> None:
        """Free the receive buffer now, because a closed association exists until the next garbage collection."""
        self._receive_buffer = self._unread = memoryview(b"")

    def recv(self, nr_bytes: int) -> bytearray:
        """Return `nr_bytes` bytes, fewer if the connection ends, or none if `nr_bytes` exceeds `MAX_PDU_BYTES`."""
        if nr_bytes > MAX_PDU_BYTES:
            log.warning("Closed a connection that sent a PDU of %d bytes; the limit is %d.", nr_bytes, MAX_PDU_BYTES)
            return bytearray()
        self._fill_buffer(nr_bytes)
        self.record_activity()
        return bytearray(self._pop_bytes(nr_bytes))

    def send(self, bytestream: bytes) -> None:
        self.send_response(bytestream)
        self.record_activity()

    def send_response(self, bytestream: bytes) -> None:
        """Send `bytestream` without resetting the idle time, for a response that pynetdicom did not create."""
        super().send(bytestream)
        enable_quickack(self.socket)


def _enable_keepalive(connection: socket.socket) -> None:
    """Enable TCP keepalive, which detects an unreachable peer in two minutes regardless of the idle timeout."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _receive_bytes(connection: socket.socket, byte_count: int) -> bytearray:
    """Read `byte_count` bytes from `connection`, or fewer if it ends."""
    data, filled_bytes = bytearray(byte_count), 0
    while filled_bytes < byte_count and (received_bytes := connection.recv_into(memoryview(data)[filled_bytes:])):
        filled_bytes += received_bytes
    del data[filled_bytes:]
    return data


class _AssociationRequestHandler(pynetdicom_internals.ConfigurableRequestHandler):
    server: SharedSocketServer

    def handle(self) -> None:
        self.request.settimeout(_REQUEST_TIMEOUT_SECONDS)
        if context := self.server.tls_context:
            self.request = context.wrap_socket(self.request, server_side=True, do_handshake_on_connect=False)
        with self.server.track_pending_connection(self.request):
            self._initial_pdu = self._read_initial_pdu()
        if self._initial_pdu:
            self.request.settimeout(self.server.ae.network_timeout)
            _enable_keepalive(self.request)
            super().handle()
        else:
            self.server.shutdown_request(self.request)

    def _read_initial_pdu(self) -> bytes | None:
        try:
            return self._read_request()
        except ssl.SSLError as error:
            if not isinstance(error, ssl.SSLEOFError):  # An EOF is a port probe.
                log.warning("Refused %s: TLS failed (%s).", self.client_address[0], tls.describe_error(error))
                self.server.on_tls_failure(self.client_address[0], f"TLS failed ({tls.describe_error(error)}).")
        except OSError:
            pass
        return None

    def _read_request(self) -> bytes | None:
        header = _receive_bytes(self.request, _PDU_HEADER.size)
        if header.startswith(_TLS_HANDSHAKE):
            log.warning("%s requested TLS, but KNEEMETRY_DICOM_TLS_CERTIFICATE is not set.", self.client_address[0])
            self.server.on_tls_failure(self.client_address[0], "It requested TLS, but the listener has no certificate.")
        if len(header) < _PDU_HEADER.size or not header.startswith(_ASSOCIATE_REQUEST):
            return None
        (length,) = _PDU_HEADER.unpack(header)
        if length > MAX_REQUEST_BYTES or len(body := _receive_bytes(self.request, length)) < length:
            log.warning("Aborted %s: its association request is truncated or too long.", self.client_address[0])
            return None
        return normalize_text_fields(bytes(header + body))

    def configure_association(self, association: Association) -> None:
        buffered_socket = BufferedAssociationSocket(association, self.request, self._initial_pdu or b"")
        pynetdicom_internals.replace_socket(association, buffered_socket)
        association.bind(evt.EVT_CONN_CLOSE, _abort_malformed_request)
        self.server.configure_association(association, buffered_socket)


def _abort_malformed_request(event: Event) -> None:
    """End the association of a closed connection if its request could not be decoded."""
    if event.assoc.requestor.primitive is None:
        log.warning("Aborted %s: its association request is malformed.", event.assoc.requestor.address)
        pynetdicom_internals.cancel_request_wait(event.assoc)


class SharedSocketServer(ThreadedAssociationServer):
    """An association server for an open `listening_socket`, which other processes can serve too.

    It calls `configure_association` before each association starts, and `on_tls_failure` with the peer's address and
    the reason after each failed handshake.
    """

    daemon_threads = True

    def __init__(
        self,
        ae: AE,
        listening_socket: socket.socket,
        tls_context: ssl.SSLContext | None,
        configure_association: Callable[[Association, BufferedAssociationSocket], None],
        on_tls_failure: Callable[[str, str], None],
    ) -> None:
        self.tls_context, self._listening_socket = tls_context, listening_socket
        self.configure_association, self.on_tls_failure = configure_association, on_tls_failure
        self._pending_connections: list[socket.socket] = []
        self._lock = threading.Lock()
        super().__init__(
            ae,
            listening_socket.getsockname(),
            ae.ae_title,
            ae.supported_contexts,
            request_handler=_AssociationRequestHandler,
        )

    def shutdown(self) -> None:
        """Stop serving and close the socket. pynetdicom's method works only for a server from `AE.start_server`."""
        socketserver.BaseServer.shutdown(self)
        self.server_close()

    def server_bind(self) -> None:
        if self.socket:
            self.socket.close()
        self.socket = self._listening_socket
        self.socket.setblocking(False)  # Another process can accept the connection first.

    def server_activate(self) -> None:
        pass

    def get_request(self) -> Any:
        """Accept a connection after a delay proportional to the load, so that a less busy process accepts first."""
        time.sleep(min(_ACCEPT_DELAY_SECONDS * len(self.active_associations), _MAX_ACCEPT_DELAY_SECONDS))
        return super().get_request()

    def service_actions(self) -> None:
        """Do nothing. pynetdicom's method runs a full garbage collection every few seconds, which blocks all
        threads.
        """

    def server_close(self) -> None:
        self._listening_socket.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("Could not accept a connection.")

    @contextmanager
    def track_pending_connection(self, connection: socket.socket) -> Iterator[None]:
        """Count `connection` as pending, which means without an association request, until the block ends.

        Above `MAX_PENDING_CONNECTIONS`, the oldest pending connection is shut down.
        """
        with self._lock:
            self._pending_connections.append(connection)
            if len(self._pending_connections) > MAX_PENDING_CONNECTIONS:
                with suppress(OSError):
                    socket.socket.shutdown(self._pending_connections.pop(0), socket.SHUT_RDWR)
        try:
            yield
        finally:
            with self._lock, suppress(ValueError):
                self._pending_connections.remove(connection)
