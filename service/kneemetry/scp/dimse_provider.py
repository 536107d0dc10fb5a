"""The receiver of DIMSE messages.

C-STORE data sets are streamed to disk. Other messages are limited to `MAX_MESSAGE_BYTES` and passed to pynetdicom.
"""

import logging
import threading
from collections.abc import Callable

from pynetdicom.association import Association
from pynetdicom.pdu_primitives import P_DATA

from kneemetry.adapters.pynetdicom_internals import BlockingDimseProvider, signal_invalid_pdu
from kneemetry.context import AppContext
from kneemetry.db.file_store import PendingFile
from kneemetry.disk import is_disk_full
from kneemetry.imaging.limits import MB
from kneemetry.imaging.parsing import HEADER_PREFIX_BYTES
from kneemetry.scp.c_store_codec import COMMAND_FLAG, LAST_FRAGMENT_FLAG, StoreRequest, StoreResponse, iter_fragments
from kneemetry.scp.server import BufferedAssociationSocket

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = MB
_MAX_PENDING_MESSAGES = 16
_DISK_CHECK_INTERVAL_BYTES = 8 * MB

DISK_FULL = StoreResponse(0xA700, "The disk is nearly full. Send it again later.")
NOT_STORED = StoreResponse(0xA700, "Could not store the image. Send it again later.")
NO_DATA_SET = StoreResponse(0xC000, "The request has no data set.")
TOO_LARGE = 0xC001


def report_storage_error(error: Exception) -> StoreResponse:
    """Log `error`, and return a response that tells the sender to retry."""
    log.error("Could not store an image. Check the disk and the database.", exc_info=error)
    return DISK_FULL if is_disk_full(error) else NOT_STORED


class IncomingInstance:
    """The data set of a C-STORE request, which is written to `pending_file` as it arrives.

    After a `failure`, further data is discarded. The response can be sent only when the request is complete.
    """

    def __init__(self, context: AppContext, request: StoreRequest, transfer_syntax: str) -> None:
        self._file_store, self._max_size_mb = context.file_store, context.settings.largest_object_mb
        self._size = self._next_disk_check = 0
        self.request, self.pending_file = request, PendingFile(context.file_store)
        self.header_bytes = bytearray()
        self.failure = None if request.has_data_set else NO_DATA_SET
        self.write(request.encode_file_header(transfer_syntax))

    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the file. If a limit is exceeded or the write fails, set `failure` and delete the file."""
        if self.failure is None:
            try:
                self.failure = self._check_limits(len(data))
                if self.failure is None:
                    self.pending_file.write(data)
                    self.header_bytes += data[: HEADER_PREFIX_BYTES - len(self.header_bytes)]
            except OSError as error:
                self.failure = report_storage_error(error)
            if self.failure:
                self.pending_file.discard()

    def _check_limits(self, byte_count: int) -> StoreResponse | None:
        """Add `byte_count` to the size, and return a failure response if the size limit or the disk reserve is hit."""
        self._size += byte_count
        if self._size > self._max_size_mb * MB:
            return StoreResponse(TOO_LARGE, f"The object is larger than the limit of {self._max_size_mb} MB.")
        if self._size > self._next_disk_check:
            self._next_disk_check = self._size + _DISK_CHECK_INTERVAL_BYTES
            return None if self._file_store.has_free_space() else DISK_FULL
        return None


class StreamingDimseProvider(BlockingDimseProvider):
    """A DIMSE provider that handles C-STORE requests in the thread that reads `connection`.

    It calls `store_instance` with each complete request, and sends the returned response.
    """

    def __init__(
        self,
        association: Association,
        connection: BufferedAssociationSocket,
        context: AppContext,
        store_instance: Callable[[IncomingInstance], StoreResponse],
    ) -> None:
        super().__init__(association, lambda: connection.poll_timeout)
        self._connection, self._context, self._store_instance = connection, context, store_instance
        self._command, self._buffered_bytes = bytearray(), 0
        self._incoming: IncomingInstance | None = None
        self._lock, self._closed = threading.Lock(), False
        connection.on_data = self._on_data

    def close(self) -> None:
        """Wait for a store in progress, discard an incomplete instance, and ignore all further data."""
        with self._lock:
            self._closed = True
            if self._incoming:
                self._incoming.pending_file.discard()
            self._incoming = None

    def receive_primitive(self, primitive: P_DATA) -> None:
        """Ignore `primitive`. pynetdicom reads P-DATA-TF PDUs itself only while the association is ending."""

    def _on_data(self, pdu: memoryview) -> None:
        try:
            for context_id, fragment in iter_fragments(pdu):
                with self._lock:
                    if not self._closed:
                        self._receive_fragment(context_id, fragment)
        except Exception:
            log.exception("Aborted an association that sent a malformed or oversized message.")
            signal_invalid_pdu(self.assoc)

    def _receive_fragment(self, context_id: int, fragment: memoryview) -> None:
        if self._incoming:
            if fragment[0] & COMMAND_FLAG or context_id != self._incoming.request.context_id:
                raise ValueError(f"A new message on context {context_id} started inside a C-STORE data set.")
            self._incoming.write(fragment[1:])
            if fragment[0] & LAST_FRAGMENT_FLAG:
                self._store_and_respond(self._incoming)
            return
        continues_message = self.has_partial_message or bool(self._command)
        self._buffered_bytes = len(fragment) + (self._buffered_bytes if continues_message else 0)
        if self._buffered_bytes > MAX_MESSAGE_BYTES or self.pending_message_count > _MAX_PENDING_MESSAGES:
            raise OverflowError(f"Received more than {MAX_MESSAGE_BYTES} bytes or {_MAX_PENDING_MESSAGES} messages.")
        if not fragment[0] & COMMAND_FLAG:
            self._forward_fragment(context_id, bytes(fragment))
            return
        self._command += fragment[1:]
        if fragment[0] & LAST_FRAGMENT_FLAG:
            command, self._command = bytes(self._command), bytearray()
            self._handle_command(context_id, command)

    def _handle_command(self, context_id: int, command: bytes) -> None:
        request = StoreRequest.from_command(context_id, command)
        if request is None:
            self._forward_fragment(context_id, bytes([COMMAND_FLAG | LAST_FRAGMENT_FLAG]) + command)
            return
        (accepted,) = (context for context in self.assoc.accepted_contexts if context.context_id == context_id)
        self._incoming = IncomingInstance(self._context, request, accepted.transfer_syntax[0])
        if not request.has_data_set:
            self._store_and_respond(self._incoming)

    def _store_and_respond(self, incoming: IncomingInstance) -> None:
        response, self._incoming = self._store_instance(incoming), None
        incoming.pending_file.discard()
        self._connection.send_response(incoming.request.encode_response(response, self.maximum_pdu_size))

    def _forward_fragment(self, context_id: int, fragment: bytes) -> None:
        self._connection.record_activity()
        primitive = P_DATA()
        primitive.presentation_data_value_list.append((context_id, fragment))
        super().receive_primitive(primitive)
