"""Delivery of HL7 messages and webhook events, which replace the SR for these destinations.

A message is stored before it is sent, so that every attempt sends the same content.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from kneemetry.clients import mllp, qido_wado, store_scu, webhook
from kneemetry.config.endpoints import Destination, DestinationKind, Hl7Names, OutputType
from kneemetry.context import AppContext
from kneemetry.db.database import Database
from kneemetry.db.study_tables import Delivery
from kneemetry.reports.oru import MessageHeader, build_oru_message
from kneemetry.reports.snapshot import ReportSnapshot, ReportStatus
from kneemetry.repositories.outbox import ClaimedDelivery, DeliveryResult, DeliveryStatus
from kneemetry.services import report_snapshots
from kneemetry.services.result_encoding import CorruptFileError

_PROBE_SUCCESS_TEXTS = {
    DestinationKind.DICOM: "answers C-ECHO",
    DestinationKind.DICOMWEB: "answers DICOMweb requests",
    DestinationKind.HL7: "accepts connections",
    DestinationKind.WEBHOOK: "accepts ping events",
}


def probe_destination(calling_ae: str, destination: Destination) -> str | None:
    """Test the connection to `destination`. Return the reason for a failure, or None on success."""
    if destination.kind is DestinationKind.DICOM:
        return store_scu.send_echo(calling_ae, destination)
    if destination.kind is DestinationKind.DICOMWEB:
        return qido_wado.probe_server(destination, requires_search=False)
    if destination.kind is DestinationKind.HL7:
        return mllp.send_message(destination, None).full_reason
    event = webhook.build_event(_generate_message_id(), "ping", datetime.now(UTC), {})
    return webhook.send_event(destination, event).full_reason


def format_probe_success(destination: Destination) -> str:
    """Return the message for a successful probe of `destination`."""
    return f"{destination.address} {_PROBE_SUCCESS_TEXTS[destination.kind]}."


def deliver_messages(
    context: AppContext, job_id: int, destination: Destination, claimed_deliveries: Sequence[ClaimedDelivery]
) -> list[DeliveryResult]:
    """Send `claimed_deliveries` in order, and return a result for each.

    An unreachable destination or a transient error stops all remaining deliveries. Any other failure postpones only the
    later revisions of the same report.
    """
    results: list[DeliveryResult] = []
    blocking_results: dict[int, DeliveryResult] = {}
    for claimed_delivery in claimed_deliveries:
        blocking_result = blocking_results.get(claimed_delivery.report_id)
        result = blocking_result or _send_messages(context, job_id, destination, claimed_delivery)
        results.append(result)
        if result.status is DeliveryStatus.UNREACHABLE:
            blocking_results = {other_delivery.report_id: result for other_delivery in claimed_deliveries}
        elif result.status is not DeliveryStatus.STORED:
            blocked = claimed_deliveries if result.status is DeliveryStatus.TRANSIENT else [claimed_delivery]
            postponed = replace(result, status=DeliveryStatus.POSTPONED)
            blocking_results |= {other_delivery.report_id: postponed for other_delivery in blocked}
    return results


def _send_messages(
    context: AppContext, job_id: int, destination: Destination, claimed_delivery: ClaimedDelivery
) -> DeliveryResult:
    try:
        messages = _get_or_create_messages(context, job_id, destination, claimed_delivery)
    except CorruptFileError as error:
        return DeliveryResult(DeliveryStatus.LIMITED_RETRY, str(error))
    send = mllp.send_message if destination.kind is DestinationKind.HL7 else webhook.send_event
    for message in messages:
        if (result := send(destination, message)).status is not DeliveryStatus.STORED:
            return result
    return DeliveryResult(DeliveryStatus.STORED)


def _get_or_create_messages(
    context: AppContext, job_id: int, destination: Destination, claimed_delivery: ClaimedDelivery
) -> list[str]:
    def filter_by_destination_kind(messages: list[str] | None) -> list[str] | None:
        """Return `messages`, or None if they were stored while the destination name had another kind."""
        is_hl7 = destination.kind is DestinationKind.HL7
        return messages if messages and messages[0].startswith("MSH") == is_hl7 else None

    with context.database.begin_read() as session:
        delivery = session.get_one(Delivery, claimed_delivery.delivery_id)
        if delivery.result.output is not OutputType.SR:  # Created while the destination was a PACS.
            return []
        if stored_messages := filter_by_destination_kind(delivery.messages):
            return stored_messages
        new_messages = [
            _compose_message(context.database, destination, snapshot)
            for snapshot in report_snapshots.build_delivery_snapshots(context, session, delivery)
        ]
    with context.database.lock_job(job_id) as (session, _):
        delivery = session.get_one(Delivery, claimed_delivery.delivery_id)
        delivery.messages = saved_messages = filter_by_destination_kind(delivery.messages) or new_messages
        return saved_messages


def _compose_message(database: Database, destination: Destination, snapshot: ReportSnapshot) -> str:
    if destination.kind is DestinationKind.HL7:
        header = MessageHeader(_generate_message_id(), database.now(), **dict(destination.hl7 or Hl7Names()))
        return build_oru_message(snapshot, header)
    if snapshot.status is ReportStatus.WITHDRAWN:
        event_name = "report.withdrawn"
    else:
        event_name = "report.revised" if snapshot.previous_report else "report.issued"
    return webhook.build_event(_generate_message_id(), event_name, snapshot.issued_at, snapshot.model_dump(mode="json"))


def _generate_message_id() -> str:
    """Return a random ID of 20 characters, the maximum length of MSH-10."""
    return secrets.token_hex(10)
