"""The outbox: claims deliveries, records their results and schedules retries.

Results are stored before they are sent, so every attempt sends the same bytes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto

from sqlalchemy import Text, cast, func, select
from sqlalchemy.orm import Session

from kneemetry.config.addresses import Address, Url
from kneemetry.config.endpoints import OutputType
from kneemetry.db.database import Database
from kneemetry.db.metrics import Metrics
from kneemetry.db.study_tables import Delivery, DeliveryState, Instance, Job, JobState, Revision
from kneemetry.repositories import job_state

RETRY_PERIOD, MAX_RETRY_DELAY = timedelta(days=14), timedelta(hours=1)
_FREQUENT_RETRY_COUNT = 20  # These retries span about one hour.
MAX_REFUSALS = _FREQUENT_RETRY_COUNT + RETRY_PERIOD // MAX_RETRY_DELAY
_FAILURES_BEFORE_REORDERING, _FAILURES_BEFORE_CANCELLING, _FAILURES_BEFORE_SPLITTING = 5, 10, 10
_SPLIT_ATTRIBUTES = (
    *("result", "destination_name", "destination", "state", "reason", "due_at"),
    *("attempts", "refusal_count", "unanswered_count"),
)
ACTIVE_STATES = tuple(state for state in DeliveryState if state.is_active)
UNDELIVERED_STATES = (*ACTIVE_STATES, DeliveryState.PARKED)
# The cast prevents SQLite from using the destination index, which would scan all past deliveries.
UNINDEXED_NAME = cast(Delivery.destination_name, Text)
_MAX_BACKOFF_SECONDS = 300
_WITHDRAWAL_FAILED = "The result under the previous patient identity has not been withdrawn."


class DeliveryStatus(Enum):
    """The outcome of one delivery attempt, which determines the retry policy."""

    STORED = auto()
    UNREACHABLE = auto()
    """No connection or association was established, so the result is not the cause. Retried without limit."""
    TRANSIENT = auto()
    """The destination is busy, or sent no valid response. Retried without limit."""
    LIMITED_RETRY = auto()
    """The destination refused the result, which its administrator may correct. Retried for `RETRY_PERIOD`."""
    PERMANENT = auto()
    POSTPONED = auto()
    """The result was not sent, because another delivery failed."""


@dataclass(frozen=True)
class DeliveryResult:
    """The status and details of one delivery attempt."""

    status: DeliveryStatus
    reason: str | None = None
    remote_message: str | None = None
    """The destination's error text. It may contain patient data, so it is never logged."""
    retry_after: timedelta = timedelta()
    """The minimum delay before the next request to the destination."""
    may_have_arrived: bool = False
    """There was no valid response, so the destination may have stored the result."""

    @property
    def full_reason(self) -> str | None:
        """`reason`, followed by the printable characters of `remote_message`."""
        printable = "".join(filter(str.isprintable, self.remote_message or ""))  # PostgreSQL cannot store NUL.
        return f"{self.reason} ({printable})" if printable else self.reason


@dataclass(frozen=True)
class ClaimedDelivery:
    """A delivery that a sender has leased for one attempt."""

    delivery_id: int
    file: str
    report_id: int
    attempt_count: int
    """The number of attempts, including this one."""
    previous_reason: str | None
    retry_requested_at: datetime | None


def is_refused(delivery: Delivery) -> bool:
    """Return whether `delivery` awaits a retry, and every attempt that reached the destination was refused."""
    awaits_retry = delivery.state is DeliveryState.PENDING and delivery.reason is not None
    return awaits_retry and delivery.refusal_count > 0 and delivery.unanswered_count == 0


def count_failures(delivery: Delivery) -> int:
    """Return the number of refused and unanswered attempts of `delivery`."""
    return delivery.refusal_count + delivery.unanswered_count


def cancel_delivery(delivery: Delivery, reason: str | None = None) -> None:
    """Cancel `delivery` with `reason`, by default its last error. If it may have arrived, clear its reason, so that
    routing treats it as stored and withdraws it.

    A delivery with several messages keeps its reason. Its first message is a withdrawal, which the successor repeats
    only if this delivery is not treated as stored.
    """
    may_have_arrived = delivery.unanswered_count > 0 and len(delivery.messages or ()) <= 1
    delivery.set_final_state(DeliveryState.CANCELLED, None if may_have_arrived else reason or delivery.reason)


def retire_deliveries(revision: Revision, *cancelled_states: DeliveryState) -> None:
    """Finalize the deliveries of a replaced or reassigned `revision`.

    Those that are held, refused or in `cancelled_states` are cancelled. Those that await commitment are marked as sent.
    """
    for delivery in revision.deliveries:
        if delivery.state in (*cancelled_states, DeliveryState.HELD) or is_refused(delivery):
            cancel_delivery(delivery)
        elif delivery.state is DeliveryState.COMMITTING:
            delivery.set_final_state(DeliveryState.SENT)


def cancel_unsent_deliveries(revision: Revision) -> None:
    """Cancel the pending deliveries of a `revision` that a review has replaced, except rejection notes.

    An attempt that is in progress continues, and the successor is sent after it.
    """
    for delivery in revision.deliveries:
        if delivery.state is DeliveryState.PENDING and delivery.result.output and not delivery.is_in_flight:
            cancel_delivery(delivery)


def list_due_destinations(database: Database, job_id: int) -> Sequence[str]:
    """Return the names of the destinations for which job `job_id` has a delivery that is due."""
    names = select(Delivery.destination_name).filter_by(job_id=job_id).distinct()
    with database.begin_read() as session:
        return session.scalars(names.where(Delivery.due_at <= database.now())).all()


def claim_deliveries(
    database: Database, job_id: int, destination_name: str, address: Address | Url | None
) -> list[ClaimedDelivery]:
    """Lease all pending deliveries of `job_id` to `destination_name` if any is due, and return them in sending order.

    They are claimed together so that revisions arrive in order.
    """
    with database.lock_job(job_id) as (_, job):
        now, pending = database.now(), filter_deliveries(job, DeliveryState.PENDING, destination_name=destination_name)
        if not is_any_due(pending, now):
            return []
        claimed = [
            ClaimedDelivery(
                delivery.id,
                delivery.result.file,
                _get_report_id(delivery),
                delivery.attempts + 1,
                delivery.reason,
                delivery.retry_requested_at,
            )
            for delivery in _sort_for_sending(pending)
        ]
        for delivery in pending:
            delivery.previous_reason, delivery.retry_requested_at = delivery.reason or delivery.previous_reason, None
            delivery.destination, delivery.reason = str(address or delivery.destination), None
            delivery.due_at, delivery.attempts = now + database.lease_duration, delivery.attempts + 1
        return claimed


def _get_report_id(delivery: Delivery) -> int:
    """Return the ID of the report's first revision in the job of `delivery`, or 0 for an identity withdrawal."""
    if delivery.is_identity_withdrawal:
        return 0
    revisions, revision = {row.id: row for row in delivery.job.revisions}, delivery.result.revision
    while revision.predecessor_id in revisions:
        revision = revisions[revision.predecessor_id]
    return revision.id


def _sort_for_sending(pending: Sequence[Delivery]) -> list[Delivery]:
    """Sort `pending` so that a result that fails repeatedly, and the later revisions of its report, are sent last."""

    def get_rank(delivery: Delivery) -> int:
        report_id, number = _get_report_id(delivery), delivery.result.revision.number
        previous = [other for other in pending if other.result.output and other.result.revision.number < number]
        predecessors = [other for other in previous if _get_report_id(other) == report_id]
        return max(count_failures(other) // _FAILURES_BEFORE_REORDERING for other in (delivery, *predecessors))

    return sorted(pending, key=lambda delivery: (get_rank(delivery), not delivery.is_identity_withdrawal))


def record_results(
    database: Database,
    metrics: Metrics,
    job_id: int,
    results: Sequence[tuple[ClaimedDelivery, DeliveryResult]],
    *,
    commitment: bool,
) -> JobState:
    """Record the `results` of one attempt, schedule the retries, and return the new state of job `job_id`.

    With `commitment`, stored results then await storage commitment.
    """
    with database.lock_job(job_id) as (session, job):
        now, deliveries = database.now(), {delivery.id: delivery for delivery in job.deliveries}
        attempted = [
            (deliveries[claimed.delivery_id], result)
            for claimed, result in results
            if claimed.delivery_id in deliveries
        ]
        for delivery, result in attempted:
            if result.status is DeliveryStatus.STORED:
                if _is_turnaround_result(delivery):
                    job.turnaround_seconds = seconds = _get_seconds_since_last_image(session, job, now)
                    metrics.stage_seconds.labels("turnaround").observe(seconds)
                _record_success(delivery, result, now, commitment)
            elif result.status is not DeliveryStatus.POSTPONED:
                record_failure(delivery, result, now)
        pending = [(delivery, result) for delivery, result in attempted if delivery.state is DeliveryState.PENDING]
        _postpone_deliveries(pending, now)
        job_state.update_sending_job(job, now)
        return job.state


def _postpone_deliveries(pending: Sequence[tuple[Delivery, DeliveryResult]], now: datetime) -> None:
    """Schedule the postponed deliveries for the earliest retry of the failed ones, or else after `retry_after`."""
    retry_times = [
        other.due_at for other, result in pending if result.status is not DeliveryStatus.POSTPONED and other.due_at
    ]
    # Of the jobs that are postponed to the same time, the one with the fewest failures is due first.
    offset = timedelta(milliseconds=sum(count_failures(other) for other, _ in pending))
    for delivery, result in pending:
        if result.status is DeliveryStatus.POSTPONED:
            delivery.reason = result.full_reason
            delivery.due_at = min(retry_times, default=now + result.retry_after + offset)


def _is_turnaround_result(delivery: Delivery) -> bool:
    """Return whether `delivery` is an SR for a PACS that new images caused, rather than a review, rerun or resend."""
    if delivery.result.output is not OutputType.SR or delivery.sent_at or delivery.messages:
        return False
    boundary_states = (JobState.RECEIVING, JobState.DONE, JobState.AWAITING_REVIEW, JobState.SKIPPED)
    last_state = next((event.state for event in reversed(delivery.job.events) if event.state in boundary_states), None)
    return last_state is JobState.RECEIVING and not delivery.result.revision.automatic


def _get_seconds_since_last_image(session: Session, job: Job, now: datetime) -> float:
    belongs_to_job = Instance.series_id.in_([series.id for series in job.series])
    last_received_at = session.scalar(select(func.max(Instance.received_at)).where(belongs_to_job)) or now
    return max((now - last_received_at).total_seconds(), 0)


def _record_success(delivery: Delivery, result: DeliveryResult, now: datetime, commitment: bool) -> None:
    if delivery.state is not DeliveryState.COMMITTED:
        delivery.set_final_state(DeliveryState.SENT, result.reason)
        delivery.sent_at, delivery.unanswered_count, delivery.commitment_request_count = now, 0, 0
        if commitment and delivery.result.output and delivery.result.revision.is_latest:
            delivery.state, delivery.reason, delivery.due_at = DeliveryState.COMMITTING, None, now


def record_failure(delivery: Delivery, result: DeliveryResult, now: datetime) -> None:
    """Count the failure of a pending `delivery`, then schedule a retry, park it, or cancel it if it is superseded."""
    if delivery.state is not DeliveryState.PENDING:
        return
    delivery.reason = result.full_reason
    if delivery.is_identity_withdrawal:
        delivery.reason = f"{_WITHDRAWAL_FAILED} {result.full_reason}"
    if result.may_have_arrived:
        delivery.unanswered_count += 1
    elif result.status is not DeliveryStatus.UNREACHABLE:
        delivery.refusal_count += 1
    is_rejected = result.status in (DeliveryStatus.LIMITED_RETRY, DeliveryStatus.PERMANENT)
    is_superseded = delivery.result.output and not (
        delivery.result.revision.is_latest or delivery.is_identity_withdrawal
    )
    if is_superseded and (is_rejected or count_failures(delivery) >= _FAILURES_BEFORE_CANCELLING):
        cancel_delivery(delivery)  # A superseded result must not block its successor or arrive after it.
    elif result.status is DeliveryStatus.PERMANENT or (is_rejected and delivery.refusal_count >= MAX_REFUSALS):
        delivery.set_final_state(DeliveryState.PARKED, delivery.reason)
    else:
        delivery.due_at = now + max(_get_retry_delay(delivery, result.status), result.retry_after)
        if len(delivery.messages or ()) > 1 and count_failures(delivery) >= _FAILURES_BEFORE_SPLITTING:
            _split_withdrawal(delivery)


def _split_withdrawal(delivery: Delivery) -> None:
    """Move the first message of `delivery`, a withdrawal, to its own delivery, so that it does not block the second."""
    assert delivery.messages
    withdrawal = Delivery(is_identity_withdrawal=True, messages=delivery.messages[:1])
    for name in _SPLIT_ATTRIBUTES:
        setattr(withdrawal, name, getattr(delivery, name))
    delivery.messages = delivery.messages[1:]
    delivery.job.deliveries.append(withdrawal)


def _get_retry_delay(delivery: Delivery, status: DeliveryStatus) -> timedelta:
    failure_count = delivery.attempts if status is DeliveryStatus.UNREACHABLE else count_failures(delivery)
    if status is not DeliveryStatus.UNREACHABLE and failure_count >= _FREQUENT_RETRY_COUNT:
        return MAX_RETRY_DELAY
    return timedelta(seconds=min(2**failure_count, _MAX_BACKOFF_SECONDS))


def list_due_jobs(database: Database, limit: int) -> list[tuple[int, datetime | None]]:
    """Return the ID and earliest due time of up to `limit` jobs with due deliveries, earliest first."""
    first_due_at = func.min(Delivery.due_at)
    query = select(Delivery.job_id, first_due_at).where(Delivery.state.in_(ACTIVE_STATES)).group_by(Delivery.job_id)
    with database.begin_read() as session:
        rows = session.execute(query.where(Delivery.due_at <= database.now()).order_by(first_due_at).limit(limit))
        return [(job_id, due_at) for job_id, due_at in rows]


def filter_deliveries(job: Job, *states: DeliveryState, destination_name: str | None = None) -> list[Delivery]:
    """Return the deliveries of `job` that are in `states`, to `destination_name` or to any destination."""
    return [
        delivery
        for delivery in job.deliveries
        if delivery.state in states and destination_name in (None, delivery.destination_name)
    ]


def is_any_due(deliveries: Iterable[Delivery], now: datetime) -> bool:
    """Return whether any of `deliveries` is due at `now`."""
    return any(delivery.due_at and delivery.due_at <= now for delivery in deliveries)
