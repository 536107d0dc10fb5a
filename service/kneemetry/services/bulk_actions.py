"""Retry and resend for many jobs. A request handles one batch, with one transaction and one audit entry per job."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator
from sqlalchemy import select

from kneemetry.accounts.audit import Actor
from kneemetry.config.endpoints import DestinationName
from kneemetry.context import AppContext
from kneemetry.db.database import Database, load_job
from kneemetry.db.study_tables import Delivery, Job, JobState
from kneemetry.errors import ConflictError, KneemetryError
from kneemetry.repositories import endpoints, job_actions, outbox
from kneemetry.services import report_pdf

BATCH_SIZE, MAX_JOB_IDS = 100, 500
_JobId = Annotated[int, Field(ge=1, lt=2**63)]
_NOT_REQUESTED = "The results of a prior or back-filled study are sent only on request. Resend this job by itself."


class JobSelection(BaseModel):
    """The jobs of a bulk action. Exactly one of `job_ids`, `state` and `undelivered_to` is required."""

    model_config = ConfigDict(extra="forbid")

    job_ids: Annotated[list[_JobId], Field(min_length=1, max_length=MAX_JOB_IDS)] | None = None
    state: Literal["failed"] | None = Field(None, description="All failed jobs.")
    undelivered_to: DestinationName | None = Field(
        None, description="The jobs with a pending or parked delivery to this destination, which may have been removed."
    )
    after: _JobId | None = Field(None, description="The `next_after` of the previous response.")

    @model_validator(mode="after")
    def _require_one_criterion(self) -> Self:
        if sum(map(bool, (self.job_ids, self.state, self.undelivered_to))) != 1:
            raise ValueError("give exactly one of job_ids, state and undelivered_to")
        return self


class BulkResend(JobSelection):
    """The jobs and the destination of a bulk resend."""

    destination: DestinationName | None = Field(None, description="Default: all destinations.")
    request_id: Annotated[str, StringConstraints(pattern=r"^[\w-]{8,64}$")] = Field(
        description="A unique value, such as a UUID. A request that repeats it does not send the same job again."
    )


class SkippedJob(BaseModel):
    id: int
    reason: str


class BulkResult(BaseModel):
    """The result of one batch."""

    accepted: list[int] = Field(description="The IDs of the jobs that are retried or sent again.")
    skipped: list[SkippedJob]
    next_after: int | None = Field(description="If it is not null, repeat the request with this value as `after`.")


def retry_jobs(context: AppContext, actor: Actor, selection: JobSelection) -> BulkResult:
    """Retry one batch of `selection`. With `undelivered_to`, the deliveries to other destinations are not retried."""

    def retry_job(job_id: int) -> None:
        job_actions.retry_job(context.database, context.settings, actor, job_id, selection.undelivered_to)

    return _process_batch(context.database, selection, retry_job)


def resend_jobs(context: AppContext, actor: Actor, request: BulkResend) -> BulkResult:
    """Resend one batch of `request`. Raise `NotFoundError` if its destination does not exist.

    A prior or back-filled study is sent only if `job_ids` lists it, or its deliveries move to one `destination`.
    """
    if request.destination:
        endpoints.get_destination(context.database, context.settings, request.destination)
    includes_priors = bool(request.job_ids or (request.undelivered_to and request.destination))

    def resend_selected_job(job_id: int) -> None:
        with context.database.begin_read() as session:
            if not includes_priors and load_job(session, job_id).is_prior:
                raise ConflictError(_NOT_REQUESTED)
        resend_job(context, actor, job_id, request.destination, request.request_id)

    return _process_batch(context.database, request, resend_selected_job)


def resend_job(
    context: AppContext, actor: Actor, job_id: int, destination_name: str | None, request_id: str | None = None
) -> None:
    """Create the PDFs that `destination_name` needs, then call `job_actions.resend_job`."""
    report_pdf.store_missing_pdfs(context, job_id, destination_name)
    job_actions.resend_job(context.database, context.settings, actor, job_id, destination_name, request_id)


def _process_batch(database: Database, selection: JobSelection, action: Callable[[int], None]) -> BulkResult:
    job_ids = _list_job_ids(database, selection, BATCH_SIZE + 1)
    result = BulkResult(accepted=[], skipped=[], next_after=job_ids[-2] if len(job_ids) > BATCH_SIZE else None)
    for job_id in job_ids[:BATCH_SIZE]:
        try:
            action(job_id)
        except KneemetryError as error:
            result.skipped.append(SkippedJob(id=job_id, reason=str(error)))
        else:
            result.accepted.append(job_id)
    return result


def _list_job_ids(database: Database, selection: JobSelection, limit: int) -> list[int]:
    """Return the first `limit` job IDs of `selection` in ascending order."""
    after = selection.after or 0
    if selection.job_ids:
        return sorted({job_id for job_id in selection.job_ids if job_id > after})[:limit]
    undelivered = select(Delivery.job_id).where(
        outbox.UNINDEXED_NAME.in_([selection.undelivered_to]), Delivery.state.in_(outbox.UNDELIVERED_STATES)
    )
    condition = Job.state == JobState.FAILED if selection.state else Job.id.in_(undelivered)
    with database.begin_read() as session:
        return list(session.scalars(select(Job.id).where(condition, Job.id > after).order_by(Job.id).limit(limit)))
