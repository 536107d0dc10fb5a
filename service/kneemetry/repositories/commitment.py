"""Storage commitment (PS3.4 J): a delivery is complete only when the destination has committed the result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from uuid import uuid4

from sqlalchemy import select

from kneemetry.db.database import Database
from kneemetry.db.study_tables import Delivery, DeliveryState, Job
from kneemetry.repositories import job_state, outbox
from kneemetry.repositories.outbox import DeliveryResult, DeliveryStatus

_FREQUENT_REQUEST_COUNT = 7  # These requests span about one hour.
MAX_COMMITMENT_REQUESTS = _FREQUENT_REQUEST_COUNT + outbox.RETRY_PERIOD // outbox.MAX_RETRY_DELAY
_AWAITING_CONFIRMATION = job_state.AWAITING_CONFIRMATION_PREFIX + "{} to confirm that it keeps the results."
_NEVER_CONFIRMED = "{} took the result but never confirmed it. Check that it knows our AE title, host and port."


@dataclass(frozen=True)
class CommitmentRequest:
    """An N-ACTION request for the uncommitted results of one job at one destination."""

    job_id: int
    destination_name: str
    transaction_uid: str
    """The deliveries' root UID and a timestamp. It is unique, but a late report still matches by the root UID."""
    sop_class_uids: dict[str, str]
    """The SOP Class UID by SOP Instance UID."""


def claim_request(
    database: Database, job_id: int, destination_name: str, *, is_enabled: bool
) -> CommitmentRequest | None:
    """Lease the deliveries of `job_id` that await commitment, and return their request, or None if none is due.

    If `is_enabled` is false, commitment has been turned off for the destination, and they are marked as sent.
    """
    with database.lock_job(job_id) as (_, job):
        now = database.now()
        uncommitted = outbox.filter_deliveries(job, DeliveryState.COMMITTING, destination_name=destination_name)
        if not outbox.is_any_due(uncommitted, now):
            return None
        existing_uids = (delivery.transaction_uid for delivery in uncommitted if delivery.transaction_uid)
        root_uid = next(existing_uids, f"2.25.{uuid4().int}")
        for delivery in uncommitted:
            if not is_enabled:
                delivery.set_final_state(DeliveryState.SENT)
            elif delivery.commitment_request_count >= MAX_COMMITMENT_REQUESTS:
                delivery.set_final_state(DeliveryState.PARKED, delivery.reason)
            else:
                delivery.transaction_uid, delivery.due_at = root_uid, now + database.lease_duration
        job_state.update_sending_job(job, now)
        sop_class_uids = {
            delivery.result.uid: delivery.result.sop_class_uid for delivery in uncommitted if delivery.due_at
        }
        transaction_uid = f"{root_uid}.{int(1000 * now.timestamp())}"
        return CommitmentRequest(job_id, destination_name, transaction_uid, sop_class_uids) if sop_class_uids else None


def record_response(database: Database, request: CommitmentRequest, result: DeliveryResult) -> None:
    """Record the N-ACTION `result`, which precedes the report, and schedule the next request with backoff."""
    with database.lock_job(request.job_id) as (_, job):
        now, destination_name = database.now(), request.destination_name
        for delivery in outbox.filter_deliveries(job, DeliveryState.COMMITTING, destination_name=destination_name):
            if delivery.result.uid in request.sop_class_uids:
                delivery.commitment_request_count += result.status not in (
                    DeliveryStatus.UNREACHABLE,
                    DeliveryStatus.POSTPONED,
                )
                if delivery.commitment_request_count < _FREQUENT_REQUEST_COUNT:
                    default_reason = _AWAITING_CONFIRMATION
                    delay = database.lease_duration * 2 ** max(delivery.commitment_request_count, 1)
                else:
                    default_reason, delay = _NEVER_CONFIRMED, outbox.MAX_RETRY_DELAY
                delivery.reason = result.full_reason or default_reason.format(delivery.destination)
                delivery.due_at = now + min(delay, outbox.MAX_RETRY_DELAY)
        job_state.update_sending_job(job, now)


def is_answered(database: Database, request: CommitmentRequest) -> bool:
    """Return whether the job of `request` has no delivery left that awaits commitment by its destination."""
    uncommitted = select(Delivery.id).filter_by(job_id=request.job_id, destination_name=request.destination_name)
    with database.begin_read() as session:
        return session.scalar(uncommitted.filter_by(state=DeliveryState.COMMITTING).limit(1)) is None


def record_report(
    database: Database, transaction_uid: str, committed_uids: Collection[str], failure_reasons: Mapping[str, str]
) -> None:
    """Record an N-EVENT-REPORT. A report with an unknown `transaction_uid` is ignored.

    `failure_reasons` maps the SOP Instance UID of each failed instance to the reason. These instances are sent again.
    """
    root_uid = transaction_uid.rpartition(".")[0]
    with database.begin_read() as session:
        job_id = session.scalar(select(Delivery.job_id).filter_by(transaction_uid=root_uid).limit(1))
    if job_id is not None:
        with database.lock_job(job_id) as (_, job):
            _apply_report(job, root_uid, committed_uids, failure_reasons, database.now())


def _apply_report(
    job: Job, root_uid: str, committed_uids: Collection[str], failure_reasons: Mapping[str, str], now: datetime
) -> None:
    for delivery in outbox.filter_deliveries(job, DeliveryState.COMMITTING):
        if delivery.transaction_uid == root_uid and delivery.result.uid in failure_reasons:
            delivery.state, delivery.commitment_request_count = DeliveryState.PENDING, 0
            reason = f"{delivery.destination} {failure_reasons[delivery.result.uid]}"
            outbox.record_failure(delivery, DeliveryResult(DeliveryStatus.LIMITED_RETRY, reason), now)
        elif delivery.transaction_uid == root_uid and delivery.result.uid in committed_uids:
            delivery.set_final_state(DeliveryState.COMMITTED)
    job_state.update_sending_job(job, now)
