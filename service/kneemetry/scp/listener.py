"""The Storage SCP (PS3.4 B). It returns Success only after the image and its database row are on disk."""

import io
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast
from uuid import uuid4

from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from sqlalchemy.exc import SQLAlchemyError

from kneemetry.adapters.pynetdicom_internals import replace_dimse_provider
from kneemetry.analyses.base import Analysis
from kneemetry.clients import commitment_scu
from kneemetry.config import tls
from kneemetry.context import AppContext
from kneemetry.repositories import instances, series_completion
from kneemetry.repositories.refusals import Peer, RefusalRecorder
from kneemetry.scp import access_control, dimse_provider
from kneemetry.scp.access_control import AccessLevel
from kneemetry.scp.c_store_codec import StoreResponse
from kneemetry.scp.dimse_provider import IncomingInstance, StreamingDimseProvider
from kneemetry.scp.server import BufferedAssociationSocket, SharedSocketServer
from kneemetry.services import ingest

log = logging.getLogger(__name__)

_NEGOTIATED_PDU_BYTES = 128 * 1024
_MAX_CONCURRENT_INGESTS = 4  # Limits memory use and database connections.
_ASSOCIATION_LIMIT_FACTOR = 4  # pynetdicom also counts released associations until their series are closed.
_CALLING_AE_NOT_RECOGNIZED = (1, 1, 3)  # PS3.8 9.3.4: permanent, by the service user, calling AE title not recognised.
_TEMPORARY_CONGESTION, _LOCAL_LIMIT_EXCEEDED = (2, 3, 1), (2, 3, 2)  # Transient, by the service provider.
_STORED = StoreResponse(0x0000)
# This is a warning status, because many senders abandon the study after a failure status.
_STORED_BUT_MALFORMED = StoreResponse(0xB007, "The header cannot be read, or is beyond a limit.")
_CANNOT_UNDERSTAND = StoreResponse(0xC000, "Could not record the image.")
_NOT_AUTHORISED = StoreResponse(0x0124, "This AE may not send images.")


@dataclass
class _AssociationState:
    source: instances.InstanceSource
    peer: Peer
    may_store: bool
    all_stored: bool = True


class Listener:
    """Receives images and storage commitment reports.

    `enqueue_job` is called with the ID of each job that becomes queued when an association ends.
    """

    def __init__(
        self, context: AppContext, analyses: Mapping[str, Analysis], enqueue_job: Callable[[int], object]
    ) -> None:
        self._context, self._analyses, self._enqueue_job = context, analyses, enqueue_job
        self._associations: dict[Association, _AssociationState] = {}
        self._refusal_recorder = RefusalRecorder(context.database)
        self._admission_lock = threading.Lock()
        self._ingest_semaphore = threading.BoundedSemaphore(_MAX_CONCURRENT_INGESTS)
        self._ae = AE(context.settings.ae_title)
        # pynetdicom deep-copies this list for each association, so `_admit_association` adds the other contexts.
        self._ae.add_supported_context(Verification)
        self._ae.maximum_associations = _ASSOCIATION_LIMIT_FACTOR * context.settings.most_associations
        self._ae.maximum_pdu_size = _NEGOTIATED_PDU_BYTES
        self._ae.network_timeout = context.settings.association_timeout_seconds

    def start(self, listening_socket: socket.socket) -> None:
        """Accept associations on `listening_socket` in a background thread."""
        tls_context = tls.create_dicom_server_context(self._context.settings)
        self._server = SharedSocketServer(
            self._ae,
            listening_socket,
            tls_context,
            self._configure_association,
            self._on_tls_failure,
        )
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def check_associations(self) -> None:
        """Renew the transfers of open associations, close those that ended without an event, and store refusals."""
        for association in list(self._associations):
            if not association.is_alive():
                self._close_association(association)
        if association_ids := [state.source.association_id for state in list(self._associations.values())]:
            series_completion.renew_transfers(self._context.database, association_ids)
        self._refusal_recorder.flush_buffer()

    def stop(self, grace_seconds: float) -> None:
        """Stop accepting associations. Wait up to `grace_seconds` for the open ones to end, then abort them."""
        self._server.shutdown()
        deadline = time.monotonic() + grace_seconds
        for association in self._ae.active_associations:
            association.join(max(deadline - time.monotonic(), 0))
        for association in self._ae.active_associations:
            association.abort(block=False)
        for association in self._ae.active_associations:
            association.kill()
        with suppress(SQLAlchemyError):  # A database outage must not fail the shutdown.
            self._refusal_recorder.flush_buffer()

    def _on_tls_failure(self, address: str, reason: str) -> None:
        self._context.metrics.refused_callers.inc()
        self._refusal_recorder.record_refusal(Peer("", address), reason)

    def _configure_association(self, association: Association, connection: BufferedAssociationSocket) -> None:
        store_instance = partial(self._handle_store, association)
        provider = StreamingDimseProvider(association, connection, self._context, store_instance)
        replace_dimse_provider(association, provider)
        association.bind(evt.EVT_REQUESTED, self._on_request)
        association.bind(evt.EVT_N_EVENT_REPORT, lambda event: commitment_scu.on_report(self._context.database, event))
        for event_type in (evt.EVT_RELEASED, evt.EVT_ABORTED):
            association.bind(event_type, lambda event: self._close_association(event.assoc))

    def _on_request(self, event: Event) -> None:
        """Accept or reject an association request.

        Errors are caught here, because pynetdicom would ignore them and accept the association.
        """
        try:
            rejection = self._admit_association(event.assoc)
        except Exception:
            log.exception("Could not check the access level of a calling AE.")
            rejection = _TEMPORARY_CONGESTION
        if rejection:
            event.assoc.acse.send_reject(*rejection)
            event.assoc.kill()

    def _admit_association(self, association: Association) -> tuple[int, int, int] | None:
        """Register `association` and return None, or return the result, source and reason of its rejection."""
        requestor = association.requestor
        calling_ae = cast("A_ASSOCIATE", requestor.primitive).calling_ae_title
        peer = Peer(calling_ae, requestor.address)
        access_level = access_control.get_access_level(self._context, calling_ae, requestor.address)
        if access_level is AccessLevel.NONE:
            log.warning(
                "Refused %r at %s: not in KNEEMETRY_ALLOWED_SENDERS or `kneemetry senders`.",
                calling_ae,
                requestor.address,
            )
            self._context.metrics.refused_callers.inc()
            self._refusal_recorder.record_refusal(peer, "It is not an allowed sender.")
            return _CALLING_AE_NOT_RECOGNIZED
        association.acceptor.supported_contexts = access_control.select_contexts(
            requestor.requested_contexts, access_level
        )
        with self._admission_lock:
            if len(self._associations) >= self._context.settings.most_associations:
                self._refusal_recorder.record_refusal(peer, "The limit of open associations was reached.")
                return _LOCAL_LIMIT_EXCEEDED
            self._associations[association] = _AssociationState(
                instances.InstanceSource(uuid4().hex, calling_ae), peer, may_store=access_level is AccessLevel.STORE
            )
        self._refusal_recorder.record_acceptance(peer)
        return None

    def _handle_store(self, association: Association, incoming: IncomingInstance) -> StoreResponse:
        state = self._associations[association]
        try:
            response = self._store_instance(state, incoming, incoming.request.sop_instance.decode("latin-1"))
        except (OSError, SQLAlchemyError) as error:
            response = dimse_provider.report_storage_error(error)
        except Exception:
            log.exception("Could not record an image.")
            response = _CANNOT_UNDERSTAND
        if response not in (_STORED, _STORED_BUT_MALFORMED):
            state.all_stored = False
            self._refusal_recorder.record_refusal(state.peer, response.comment or "")
        self._context.metrics.received_objects.labels(f"{response.status:04X}").inc()
        return response

    def _store_instance(self, state: _AssociationState, incoming: IncomingInstance, instance_uid: str) -> StoreResponse:
        if not state.may_store:
            return _NOT_AUTHORISED
        if failure := incoming.failure:
            log.warning("Refused an object from %r. %s", state.source.calling_ae, failure.comment)
            if failure.status == dimse_provider.TOO_LARGE:
                instances.record_discard(
                    self._context.database,
                    self._context.file_store,
                    state.source,
                    instance_uid,
                    failure.comment or "",
                    ingest.read_partial_header(io.BytesIO(incoming.header_bytes)),
                    is_refused=True,
                )
            return failure
        incoming.pending_file.finish_writing()
        source, header_bytes = state.source, bytes(incoming.header_bytes)
        with self._ingest_semaphore, self._context.metrics.stage_seconds.labels("store").time():
            result = ingest.ingest_file(
                self._context, self._analyses, source, incoming.pending_file, instance_uid, header_bytes
            )
        return _STORED if result.is_readable else _STORED_BUT_MALFORMED

    def _close_association(self, association: Association) -> None:
        cast("StreamingDimseProvider", association.dimse).close()
        state = self._associations.pop(association, None)
        if state is None:
            return
        released = association.is_released
        log.info("Association from %r %s.", state.source.calling_ae, "released" if released else "aborted")
        # After a refused object, a series can be incomplete even if its slices appear complete.
        for job_id in series_completion.close_association(
            self._context.database,
            self._context.settings,
            state.source.association_id,
            released=released and state.all_stored,
        ):
            self._enqueue_job(job_id)
