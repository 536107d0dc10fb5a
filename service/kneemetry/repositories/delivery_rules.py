"""Applies the current definition of each destination to the deliveries that were created under a previous one."""

from collections.abc import Callable, Mapping
from datetime import datetime

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from kneemetry.config.endpoints import Destination, OutputType
from kneemetry.db.database import Database
from kneemetry.db.study_tables import Delivery, DeliveryState, Job, ResultObject, RevisionState, get_output_type
from kneemetry.repositories import job_state, outbox, routing

REMOVED_DESTINATION = "There is no longer a destination named {}."
_EXCLUDED_OUTPUT = "The destination no longer takes this type of result."
_UNSENT_STATES = (DeliveryState.HELD, DeliveryState.PENDING, DeliveryState.PARKED)


def reconcile_deliveries(
    database: Database, get_destinations: Callable[[], Mapping[str, Destination]], limit: int | None = None
) -> None:
    """Call `apply_definitions` for up to `limit` jobs that have a delivery that the destinations do not allow.

    `get_destinations` is called again for each job, because a destination can be added in the meantime.
    """
    destinations = get_destinations()
    columns = select(Delivery.job_id, Delivery.state, Delivery.destination_name, ResultObject.sop_class_uid)
    with database.begin_read() as session:
        rows = session.execute(columns.join(ResultObject).where(Delivery.state.in_(_UNSENT_STATES)))
        job_ids = {
            job_id
            for job_id, state, name, sop_class_uid in rows
            if _get_required_state(state, get_output_type(sop_class_uid), destinations.get(name)) is not state
        }
    for job_id in sorted(job_ids)[:limit]:
        with database.lock_job(job_id) as (_, job):
            measuring_failed = job_state.has_measurement_failed(job)
            if apply_definitions(job, get_destinations()) and not job.is_in_progress:
                job_state.reopen_job(job, database.now(), measuring_failed=measuring_failed)


def apply_definitions(job: Job, destinations: Mapping[str, Destination]) -> bool:
    """Park the deliveries of `job` to removed destinations, and cancel those of an output type that is excluded.

    A delivery with an attempt in progress is not changed. Return whether any delivery has changed.
    """
    has_changed = False
    for delivery in outbox.filter_deliveries(job, *_UNSENT_STATES):
        name = delivery.destination_name
        state = _get_required_state(delivery.state, delivery.result.output, destinations.get(name))
        if state is delivery.state or delivery.is_in_flight:
            continue
        has_changed = True
        if state is DeliveryState.PARKED:
            delivery.set_final_state(state, REMOVED_DESTINATION.format(name))
        else:
            outbox.cancel_delivery(delivery, _EXCLUDED_OUTPUT)
    return has_changed


def _get_required_state(
    state: DeliveryState, output: OutputType | None, destination: Destination | None
) -> DeliveryState:
    """Return the state that `destination` requires for an unsent delivery. `output` is None for a rejection note."""
    if destination is None:
        return DeliveryState.PARKED
    is_included = output in destination.delivered_outputs if output else destination.rejection_notes
    return state if is_included else DeliveryState.CANCELLED


def resume_delivery(
    session: Session, delivery: Delivery, destinations: Mapping[str, Destination], now: datetime
) -> None:
    """Make the parked or delayed `delivery` due at `now`, or route its revision again with `destinations`.

    It stays parked if its destination has been removed and no other destination takes the result. The result of a
    prior or back-filled study is not routed to another destination, because nobody has requested it there.
    """
    revision, name = delivery.result.revision, delivery.destination_name
    if name not in destinations:
        if not delivery.job.is_prior:
            routing.create_missing_deliveries(session, revision, destinations, now)
        cancel_if_replaced(delivery)
    elif delivery.attempts or not delivery.result.output:
        if delivery.state is DeliveryState.PARKED:
            delivery.state = DeliveryState.PENDING
            delivery.refusal_count = delivery.commitment_request_count = 0
        delivery.due_at = delivery.retry_requested_at = now
    else:  # It may have been held for review when it was parked, so the rules must be applied again.
        for sibling in revision.deliveries:
            if sibling.destination_name == name and sibling.state is DeliveryState.PARKED and sibling.result.output:
                sibling.set_final_state(DeliveryState.CANCELLED, sibling.reason)
        routing.create_deliveries(session, revision, {name: destinations[name]}, now)


def cancel_if_replaced(delivery: Delivery) -> None:
    """Cancel `delivery`, whose destination has been removed, unless it is a current result with no other recipient."""
    revision = delivery.result.revision
    has_other_recipient = any(
        other.destination_name != delivery.destination_name
        and other.state not in (DeliveryState.PARKED, DeliveryState.CANCELLED)
        for other in revision.deliveries
    )
    if has_other_recipient or revision.state is not RevisionState.CURRENT:
        delivery.set_final_state(DeliveryState.CANCELLED, delivery.reason)


def end_backoff(session: Session, destination_name: str, now: datetime) -> None:
    """Make the deliveries that wait for a retry to `destination_name` due at `now`.

    It needs no study lock: it changes no state, and a delivery that a sender has claimed has no `reason`.
    """
    delayed = update(Delivery).where(
        outbox.UNINDEXED_NAME.in_([destination_name]), Delivery.state == DeliveryState.PENDING
    )
    session.execute(delayed.where(Delivery.reason.is_not(None)).values(due_at=now, retry_requested_at=now))
