"""User actions on a job: retry, dismiss, rerun and resend. Each raises `ConflictError` if its state forbids it."""

from collections.abc import Sequence
from datetime import datetime

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.config.settings import Settings
from kneemetry.db.database import Database
from kneemetry.db.study_tables import Delivery, DeliveryState, Job, JobState, Revision
from kneemetry.errors import ConflictError
from kneemetry.repositories import delivery_rules, endpoints, job_state, outbox, routing

JOB_IN_PROGRESS = "The study is being received or measured. Try again when that has ended."
IMAGES_EXPIRED = "The images are no longer kept. Have the study sent again."
_REVIEW_REQUIRED = "The results need a review first. Approve them, then resend."
_REDACTED = "The results contained a comparison that has been removed. Have the study sent again."
_NO_DESTINATION = "No destination accepts the results of this job."
_NO_RESULTS = "This job has no results."
_NO_REPLACEMENT = "No other destination takes these results. Add one, then retry."
_RESEND_REQUIRED = "The results of a prior or back-filled study are sent only on request. Resend them."


def retry_job(
    database: Database, settings: Settings, actor: Actor, job_id: int, destination_name: str | None = None
) -> None:
    """Retry a failed job, or make its delayed deliveries due now, to `destination_name` or to all destinations.

    Existing results are sent unchanged, if the current definition of their destination includes them.
    """
    destinations = endpoints.get_destinations(database, settings)
    with database.lock_job(job_id) as (session, job):
        if not can_retry(job, destination_name):
            raise ConflictError("Only a failed job, or one with a delayed delivery, can be retried.")
        now, measuring_failed = database.now(), job_state.has_measurement_failed(job)
        delivery_rules.apply_definitions(job, destinations)
        stalled = _list_stalled_deliveries(job, destination_name)
        for delivery in stalled:
            if delivery.state is not DeliveryState.CANCELLED:  # Resuming one delivery can replace its siblings.
                delivery_rules.resume_delivery(session, delivery, destinations, now)
        if stalled and all(delivery.state is DeliveryState.PARKED for delivery in stalled) and not measuring_failed:
            removed_reason = delivery_rules.REMOVED_DESTINATION.format(stalled[0].destination_name)
            raise ConflictError(f"{removed_reason} {_RESEND_REQUIRED if job.is_prior else _NO_REPLACEMENT}")
        if job.state is JobState.FAILED:
            queue_job(job, now)
        else:
            job_state.update_job_state(job, now)
        audit.record_event(session, now, actor, "retry-job", destination_name or "", [job.id])


def can_retry(job: Job, destination_name: str | None = None) -> bool:
    """Return whether `job` has failed, or is sending with a parked or delayed delivery to `destination_name`."""
    if job.state is JobState.SENDING:
        return bool(_list_stalled_deliveries(job, destination_name))
    return job.state is JobState.FAILED


def _list_stalled_deliveries(job: Job, destination_name: str | None) -> list[Delivery]:
    """Return the deliveries of `job` that are parked or wait for a retry."""
    undelivered = outbox.filter_deliveries(job, *outbox.UNDELIVERED_STATES, destination_name=destination_name)
    return [delivery for delivery in undelivered if delivery.reason]


def dismiss_deliveries(database: Database, actor: Actor, job_id: int) -> None:
    """Cancel the parked deliveries of job `job_id`, so that they no longer keep it failed."""
    with database.lock_job(job_id) as (session, job):
        if not can_dismiss(job):
            raise ConflictError("Only parked deliveries can be dismissed, and not while the study is being measured.")
        now, measuring_failed = database.now(), job_state.has_measurement_failed(job)
        parked = outbox.filter_deliveries(job, DeliveryState.PARKED)
        for delivery in parked:
            outbox.cancel_delivery(delivery, f"{job_state.DISMISSED_PREFIX}{delivery.reason}")
        job_state.reopen_job(job, now, measuring_failed=measuring_failed)
        names = ", ".join(sorted({delivery.destination_name for delivery in parked}))
        audit.record_event(session, now, actor, "dismiss-deliveries", names, [job.id])


def can_dismiss(job: Job) -> bool:
    """Return whether `job` has a parked delivery, and is not being received or measured."""
    return not job.is_in_progress and bool(outbox.filter_deliveries(job, DeliveryState.PARKED))


def rerun_job(database: Database, actor: Actor, job_id: int) -> None:
    """Queue the job's images for the current model and settings. Only a changed result creates a revision."""
    with database.lock_job(job_id) as (session, job):
        if error_message := get_rerun_error(job):
            raise ConflictError(error_message)
        job.rerun = True
        queue_job(job, database.now())
        audit.record_event(session, database.now(), actor, "rerun-job", job_ids=[job.id])


def get_rerun_error(job: Job) -> str | None:
    """Return why `job` cannot be measured again, or None if it can."""
    if job.is_in_progress:
        return JOB_IN_PROGRESS
    if job.reassigned or not job.series:
        return "This job has no images to measure."
    return None if has_images(job) else IMAGES_EXPIRED


def resend_job(
    database: Database,
    settings: Settings,
    actor: Actor,
    job_id: int,
    destination_name: str | None = None,
    request_id: str | None = None,
) -> None:
    """Route the latest revisions again with the current rules, to `destination_name` or to all destinations.

    Do nothing if the job has already been resent with the idempotency key `request_id` to such a destination.
    """
    all_destinations = endpoints.get_destinations(database, settings)
    destinations = (
        {destination_name: endpoints.get_destination(database, settings, destination_name)}
        if destination_name
        else all_destinations
    )
    with database.lock_job(job_id) as (session, job):
        previous = outbox.filter_deliveries(job, *DeliveryState, destination_name=destination_name)
        if request_id and any(delivery.request_id == request_id for delivery in previous):
            return
        now, latest_revisions = database.now(), _list_resendable_revisions(job)
        measuring_failed, previous_count = job_state.has_measurement_failed(job), len(job.deliveries)
        for revision in latest_revisions:
            routing.create_deliveries(session, revision, destinations, now)
        new_deliveries = job.deliveries[previous_count:]
        if not any(delivery.state is DeliveryState.PENDING for delivery in new_deliveries):
            raise ConflictError(_REVIEW_REQUIRED if new_deliveries else _NO_DESTINATION)
        for delivery in new_deliveries:
            delivery.request_id, delivery.retry_requested_at = request_id, now
        _replace_deliveries(previous, new_deliveries)
        for delivery in outbox.filter_deliveries(job, DeliveryState.PARKED):
            if delivery.destination_name not in all_destinations:
                delivery_rules.cancel_if_replaced(delivery)
        job_state.reopen_job(job, now, measuring_failed=measuring_failed)
        audit.record_event(session, now, actor, "resend-job", destination_name or "", [job.id])


def _list_resendable_revisions(job: Job) -> list[Revision]:
    """Return the latest revisions of `job`. Raise `ConflictError` if there are none, or they cannot be sent now."""
    if job.is_in_progress:
        raise ConflictError(JOB_IN_PROGRESS)
    latest_revisions = [revision for revision in job.revisions if revision.is_latest]
    if not latest_revisions:
        raise ConflictError(_NO_RESULTS)
    if any(revision.is_redacted for revision in latest_revisions):
        raise ConflictError(_REDACTED)
    return latest_revisions


def _replace_deliveries(previous: Sequence[Delivery], replacements: Sequence[Delivery]) -> None:
    """Finalize the unfinished `previous` deliveries of latest revisions. The `replacements` inherit their errors."""
    errors: dict[str, str | None] = {}
    for delivery in previous:
        is_unfinished = delivery.state in (DeliveryState.HELD, *outbox.UNDELIVERED_STATES)
        if is_unfinished and delivery.result.output and delivery.result.revision.is_latest:
            if delivery.attempts:
                errors[delivery.destination_name] = delivery.reason or delivery.previous_reason
            state = DeliveryState.SENT if delivery.sent_at else DeliveryState.CANCELLED
            delivery.set_final_state(state, delivery.reason)
    for delivery in replacements:
        if delivery.state is DeliveryState.PENDING:
            delivery.previous_reason = errors.get(delivery.destination_name)


def has_images(job: Job) -> bool:
    """Return whether retention has removed none of the images of `job`."""
    return not any(instance.removed for series in job.series for instance in series.instances)


def queue_job(job: Job, now: datetime) -> None:
    """Set `job` to `QUEUED` with no failed attempt."""
    job.attempts = 0
    job.set_state(JobState.QUEUED, now, due_at=now)
