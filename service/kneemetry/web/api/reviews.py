"""Routes that preview, approve and reject a revision of a report."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, status
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

from kneemetry.measurements import Report
from kneemetry.reports.formatting import to_single_line
from kneemetry.repositories import reviews
from kneemetry.services.report_edit import ReportEdit, RevisionVersion
from kneemetry.services.review import Reviewer
from kneemetry.web.api.jobs import load_job_detail
from kneemetry.web.api.paging import RowId
from kneemetry.web.api.schemas import JobDetail, describe_errors
from kneemetry.web.dependencies import (
    AuditLoggerDependency,
    Caller,
    DatabaseDependency,
    ReviewerCaller,
    ReviewServiceDependency,
    enqueue_task,
)

router = APIRouter(tags=["review"], responses=describe_errors(400, 404, 409))


class RejectionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=400)] = Field(
        description="The reason, which is printed on the withdrawal.", examples=["Motion blurs the trochlea."]
    )
    version: RevisionVersion = None

    @field_validator("reason")
    @classmethod
    def _normalize_reason(cls, text: str) -> str:
        if line := to_single_line(text):
            return line
        raise ValueError("reason must not be blank")


def get_reviewer_identity(caller: Caller) -> Reviewer:
    """Return the reviewer that `caller` represents. Raise HTTP 403 for the site token, which has no user."""
    if caller.token is None:
        message = "A review requires a user, and the site token has none. Sign in, or use a user's token."
        raise HTTPException(status.HTTP_403_FORBIDDEN, message)
    return Reviewer(caller.actor, caller.token.user.full_name.strip() or caller.actor.name)


@router.post("/revisions/{revision_id}/preview", name="preview")
def preview_revision(
    revision_id: RowId,
    edit: ReportEdit,
    caller: ReviewerCaller,
    database: DatabaseDependency,
    review_service: ReviewServiceDependency,
    audit_logger: AuditLoggerDependency,
) -> Report:
    """Return the report that these edits would produce. Nothing is stored."""
    target = reviews.get_review_target(database, revision_id, edit.version)
    audit_logger.record_event(caller.actor, "read-job", job_ids=[target.job_id])
    return review_service.apply_edit(target, edit)


@router.post("/revisions/{revision_id}/approve", name="approve")
def approve_revision(
    revision_id: RowId,
    edit: ReportEdit,
    caller: ReviewerCaller,
    request: Request,
    database: DatabaseDependency,
    review_service: ReviewServiceDependency,
) -> JobDetail:
    """Create a verified revision, with or without edits.

    It is sent to every destination to which this revision was sent, or for which it was held. A repeated request
    has no further effect.
    """
    job_id = review_service.approve_report(get_reviewer_identity(caller), revision_id, edit)
    enqueue_task(request, "send", job_id)
    return load_job_detail(database, job_id)


@router.post("/revisions/{revision_id}/reject", name="reject")
def reject_revision(
    revision_id: RowId,
    rejection: RejectionRequest,
    caller: ReviewerCaller,
    request: Request,
    database: DatabaseDependency,
    review_service: ReviewServiceDependency,
) -> JobDetail:
    """Withdraw a report from every destination that received it. Only a later approval restores it."""
    job_id = review_service.reject_report(
        get_reviewer_identity(caller), revision_id, rejection.reason, rejection.version
    )
    enqueue_task(request, "send", job_id)
    return load_job_detail(database, job_id)
