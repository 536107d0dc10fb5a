"""Derives the state, outcome and review status of a measured job from its deliveries and revisions."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from kneemetry.config.endpoints import ANONYMOUS_PHOTO_AE_TITLE
from kneemetry.db.study_tables import (
    Delivery,
    DeliveryState,
    Job,
    JobState,
    ReviewDecision,
    ReviewStatus,
    RevisionState,
)

AWAITING_CONFIRMATION_PREFIX = "Waiting for "
"""The start of the only `reason` of an unfinished delivery that is not an error."""
DISMISSED_PREFIX = "Dismissed: "
"""The start of the `reason` of a parked delivery that a user has cancelled."""
_REASSIGNED = "The images were sent again under another patient identity, and belong to that patient's job."
_OUTDATED = "The images have changed since the review, and the model now finds something else."


class JobOutcome(StrEnum):
    """A refinement of `JobState`, for display. `get_outcome` defines the additional values."""

    RECEIVING = "receiving"
    QUEUED = "queued"
    RUNNING = "running"
    AWAITING_REVIEW = "awaiting-review"
    SENDING = "sending"
    DELAYED = "delayed"
    DONE = "done"
    NOT_SENT = "not-sent"
    NO_VALUES = "no-values"
    SKIPPED = "skipped"
    REJECTED = "rejected"
    ERASED = "erased"
    FAILED = "failed"


def get_outcome(job: Job) -> JobOutcome:
    """Return the outcome of `job`. Its revisions are loaded only if it is done and has no findings."""
    match job.state:
        case JobState.SENDING if _is_error(job.reason):
            return JobOutcome.DELAYED
        case JobState.DONE if not (job.findings or _has_values(job)):
            return JobOutcome.NO_VALUES
        case JobState.DONE if job.reason:
            return JobOutcome.NOT_SENT
        case JobState.SKIPPED if job.study.is_erased:
            return JobOutcome.ERASED
        case JobState.SKIPPED if job.review is ReviewStatus.REJECTED:
            return JobOutcome.REJECTED
        case _:
            return JobOutcome(job.state)


def _has_values(job: Job) -> bool:
    return any(revision.report["measurements"] for revision in job.revisions if revision.state is RevisionState.CURRENT)


def has_measurement_failed(job: Job) -> bool:
    """Return whether `job` has failed during measurement, rather than because of a parked delivery."""
    parked_reasons = (delivery.reason for delivery in job.deliveries if delivery.state is DeliveryState.PARKED)
    return job.state is JobState.FAILED and job.reason not in parked_reasons


def reopen_job(job: Job, now: datetime, *, measuring_failed: bool) -> None:
    """Update `job` after a user's action has changed its deliveries.

    If `measuring_failed`, the deliveries are sent but the job stays failed, to show that some images were not measured.
    """
    job.review = get_review_status(job)
    if not measuring_failed:
        update_job_state(job, now)


def update_job_state(job: Job, now: datetime) -> None:
    """Set the state and review status of a measured `job` from its deliveries and revisions."""
    job.review = get_review_status(job)
    if active := [delivery for delivery in job.deliveries if delivery.state.is_active]:
        job.set_state(JobState.SENDING, now, _get_sending_reason(active))
    elif parked := [delivery for delivery in job.deliveries if delivery.state is DeliveryState.PARKED]:
        job.set_state(JobState.FAILED, now, parked[0].reason)
    elif job.review is ReviewStatus.DUE:
        job.set_state(JobState.AWAITING_REVIEW, now, _get_review_reason(job))
    elif current := [revision for revision in job.revisions if revision.state is RevisionState.CURRENT]:
        is_sent = all(any(delivery.sent_at for delivery in revision.deliveries) for revision in current)
        job.set_state(JobState.DONE, now, None if is_sent else _get_unsent_reason(job))
    else:
        job.set_state(JobState.SKIPPED, now, _get_skipped_reason(job))


def _get_sending_reason(active: Sequence[Delivery]) -> str | None:
    """Return the first error of the `active` deliveries, or else their first other reason."""
    reasons = [reason for delivery in active if (reason := delivery.reason or delivery.previous_reason)]
    return next(filter(_is_error, reasons), next(iter(reasons), None))


def _is_error(reason: str | None) -> bool:
    return reason is not None and not reason.startswith(AWAITING_CONFIRMATION_PREFIX)


def get_review_status(job: Job) -> ReviewStatus | None:
    """Return the combined review status of the latest revisions of `job`, or None if there is nothing to review."""
    latest_revisions = [revision for revision in job.revisions if revision.is_latest]
    if _get_review_reason(job):
        return ReviewStatus.DUE
    if any(revision.state is RevisionState.CURRENT and not revision.verdict for revision in latest_revisions):
        return ReviewStatus.UNREVIEWED
    decisions = {revision.verdict for revision in latest_revisions}
    if ReviewDecision.APPROVED in decisions:
        return ReviewStatus.APPROVED
    return ReviewStatus.REJECTED if any(decisions) else None


def _get_review_reason(job: Job) -> str | None:
    for revision in (row for row in job.revisions if row.is_latest):
        if revision.verdict is ReviewDecision.INVALIDATED:
            return revision.reason
        if revision.outdated:
            return _OUTDATED
    held = [delivery for delivery in job.deliveries if delivery.state is DeliveryState.HELD]
    names = dict.fromkeys(delivery.destination_name for delivery in held)
    return f"Held for review before it goes to {', '.join(names)}." if names else None


def _get_unsent_reason(job: Job) -> str:
    if ANONYMOUS_PHOTO_AE_TITLE in job.senders:
        return "A photo without a patient ID is never sent."
    if any((delivery.reason or "").startswith(DISMISSED_PREFIX) for delivery in job.deliveries):
        return "The delivery failed, and an administrator has dismissed it."
    if job.is_prior:
        return "The study was fetched for a comparison or by a back-fill. Its results are sent only on request."
    return "No destination takes these results."


def _get_skipped_reason(job: Job) -> str:
    rejections = [
        revision.reason for revision in job.revisions if revision.is_latest and revision.verdict and revision.reason
    ]
    reasons = " ".join(dict.fromkeys(rejections or (item["reason"] for item in job.skipped)))
    return _REASSIGNED if job.reassigned else reasons or "There was nothing to measure."


def update_sending_job(job: Job, now: datetime) -> None:
    """Update the state of `job` if it is `SENDING`."""
    if job.state is JobState.SENDING:
        update_job_state(job, now)
