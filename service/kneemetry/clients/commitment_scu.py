"""The Storage Commitment Push Model SCU (PS3.4 J.3)."""

import logging
import time

from pydicom import Dataset, uid
from pynetdicom import build_context, evt
from pynetdicom.events import Event
from sqlalchemy.exc import SQLAlchemyError

from kneemetry.clients import store_scu
from kneemetry.config.endpoints import Destination
from kneemetry.context import AppContext
from kneemetry.db.database import Database
from kneemetry.imaging import tags
from kneemetry.repositories import commitment
from kneemetry.repositories.commitment import CommitmentRequest
from kneemetry.repositories.outbox import DeliveryResult, DeliveryStatus

log = logging.getLogger(__name__)

SOP_CLASS, _SOP_INSTANCE = uid.UID("1.2.840.10008.1.20.1"), "1.2.840.10008.1.20.1.1"
_REQUEST_ACTION_TYPE = 1
_SUCCESS, _PROCESSING_FAILURE = 0x0000, 0x0110
_REPORT_TIMEOUT_SECONDS, _POLL_SECONDS = 1.0, 0.05


def request_commitment(context: AppContext, destination: Destination, request: CommitmentRequest) -> DeliveryResult:
    """Send `request` to `destination` as an N-ACTION, and return the result of that request.

    The association stays open for up to `_REPORT_TIMEOUT_SECONDS` to receive the N-EVENT-REPORT. The destination can
    also send the report later, on a new association to the listener.
    """
    ae_title, information = context.settings.ae_title, _build_action_information(request)
    handlers = [(evt.EVT_N_EVENT_REPORT, lambda event: on_report(context.database, event))]
    try:
        with store_scu.open_association(ae_title, destination, [build_context(SOP_CLASS)], handlers) as association:
            response, _ = association.send_n_action(information, _REQUEST_ACTION_TYPE, SOP_CLASS, _SOP_INSTANCE)
            status = response.get("Status")
            deadline = time.monotonic() + _REPORT_TIMEOUT_SECONDS
            while status == _SUCCESS and time.monotonic() < deadline:
                has_report = commitment.is_answered(context.database, request)
                time.sleep(_POLL_SECONDS)  # Also after the report, so that its response is sent before the release.
                if has_report:
                    break
    except store_scu.AssociationError as error:
        return error.result
    except RuntimeError:
        status = None
    if status is None:
        return store_scu.build_interrupted_result(destination)
    if status != _SUCCESS:
        return DeliveryResult(
            DeliveryStatus.LIMITED_RETRY, f"{destination.address} answered {status:04X} to a request for commitment."
        )
    return DeliveryResult(DeliveryStatus.STORED)


def _build_action_information(request: CommitmentRequest) -> Dataset:
    dataset = Dataset()
    dataset.TransactionUID, dataset.ReferencedSOPSequence = request.transaction_uid, []
    for instance_uid, sop_class_uid in request.sop_class_uids.items():
        item = Dataset()
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class_uid, instance_uid
        dataset.ReferencedSOPSequence.append(item)
    return dataset


def on_report(database: Database, event: Event) -> tuple[int, None]:
    """Record the commitment result of an N-EVENT-REPORT `event`, and return the response status."""
    report = event.event_information
    committed_uids = {
        tags.get_text(item, "ReferencedSOPInstanceUID") for item in tags.get_items(report, "ReferencedSOPSequence")
    }
    failure_reasons = {
        tags.get_text(item, "ReferencedSOPInstanceUID"): (
            f"did not commit to keeping a result (reason {int(tags.get_number(item, 'FailureReason') or 0):04X})."
        )
        for item in tags.get_items(report, "FailedSOPSequence")
    }
    try:
        commitment.record_report(database, tags.get_text(report, "TransactionUID"), committed_uids, failure_reasons)
    except SQLAlchemyError:
        log.exception("Could not record a storage commitment report. The request will be sent again.")
        return _PROCESSING_FAILURE, None
    return _SUCCESS, None
