"""The overview, job, worklist and upload pages."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from sqlalchemy import select

from kneemetry.db.database import Database
from kneemetry.db.study_tables import Job, ReviewStatus
from kneemetry.reports.formatting import format_title
from kneemetry.repositories import endpoints, job_search, reviews
from kneemetry.repositories.job_search import JobFilter
from kneemetry.services.site_status import get_site_status
from kneemetry.web.api import jobs
from kneemetry.web.api.paging import MAX_ROW_ID, RowId
from kneemetry.web.api.reports import build_job_text
from kneemetry.web.api.schemas import JobDetail, RevisionView
from kneemetry.web.dashboard import measurement_table
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import (
    AuditLoggerDependency,
    AuthenticatedCaller,
    ContextDependency,
    DatabaseDependency,
    ReviewerCaller,
    ViewerCaller,
)

router = APIRouter()

WorklistName = Literal["due", "unreviewed"]
_WORKLIST_ORDERS = {"due": "oldest", "unreviewed": "newest"}
_WORKLIST_FILTERS: dict[str, dict[str, object]] = {
    "due": {"review": ReviewStatus.DUE},  # A due job without images stays listed until it is rejected.
    "unreviewed": {"review": ReviewStatus.UNREVIEWED, "has_images": True},
}
_JobIdCursor = Annotated[int | None, Query(ge=1, le=MAX_ROW_ID)]


@router.get("/", name="overview_page")
def render_overview_page(request: Request, _: AuthenticatedCaller, context: ContextDependency) -> Response:
    return render_page(request, "overview.html", site_status=get_site_status(context), settings=context.settings)


@router.get("/jobs/{job_id}", name="job_page")
def render_job_page(
    job_id: RowId,
    caller: ViewerCaller,
    request: Request,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    job = jobs.get_job(job_id, caller, context.database, audit_logger)
    return render_page(
        request,
        "job.html",
        job=job,
        study_jobs=_list_study_jobs(context.database, job_id),
        reports=[(revision, measurement_table.build_rows(revision.report)) for revision in list_latest_revisions(job)],
        results={result.uid: (revision, result) for revision in job.revisions for result in revision.results},
        timeline=_build_timeline(job),
        report_text=build_job_text(context, job_id),
    )


def list_latest_revisions(job: JobDetail) -> list[RevisionView]:
    """Return the latest revision of each report of `job`, with the right side first as on a radiograph.

    Ties are ordered by the first revision's ID, so that a review does not change the order.
    """
    return sorted(
        (revision for revision in job.revisions if revision.reviewable),
        key=lambda revision: (revision.report.side != "right", get_revision_lineage(job, revision)[-1]),
    )


def get_revision_lineage(job: JobDetail, revision: RevisionView) -> list[int]:
    """Return the ID of `revision` followed by the IDs of its predecessors, newest first."""
    predecessors = {job_revision.id: job_revision.predecessor_id for job_revision in job.revisions}
    ids = [revision.id]
    while predecessor_id := predecessors.get(ids[-1]):
        ids.append(predecessor_id)
    return ids


def _build_timeline(job: JobDetail) -> list[tuple[datetime, str, str | None, str]]:
    """Return (timestamp, description, reason, state) tuples in chronological order. The state selects the colour."""
    revision_entries = [
        (revision.created_at, f"revision {revision.number}: {format_title(revision.report)}", revision.reason, "")
        for revision in job.revisions
        if revision.predecessor_id
    ]
    state_entries = [(event.at, event.state.value, event.reason, event.state.value) for event in job.events]
    if state_entries:  # The last event is the current state.
        timestamp, _, reason, _ = state_entries[-1]
        state_entries[-1] = timestamp, job.outcome.value, reason, job.outcome.value
    return sorted([*revision_entries, *state_entries], key=lambda entry: entry[0])


def _list_study_jobs(database: Database, job_id: int) -> list[tuple[int, str]]:
    study_id = select(Job.study_id).filter_by(id=job_id).scalar_subquery()
    statement = select(Job.id, Job.analysis).filter_by(study_id=study_id).order_by(Job.id)
    with database.begin_read() as session:
        return [(row.id, row.analysis) for row in session.execute(statement)]


@router.get("/worklist", name="worklist_page")
def render_worklist_page(
    query: Annotated[jobs.JobQuery, Query()],
    caller: ReviewerCaller,
    request: Request,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    review = ReviewStatus.UNREVIEWED if query.review is ReviewStatus.UNREVIEWED else ReviewStatus.DUE
    query = query.model_copy(update=_WORKLIST_FILTERS[review] | {"order": _WORKLIST_ORDERS[review]})
    has_review_destination = any(
        destination.after_review
        for destination in endpoints.get_destinations(context.database, context.settings).values()
    )
    job_page = jobs.list_jobs(query, caller, request, context.database, audit_logger)
    return render_page(
        request,
        "worklist.html",
        page=job_page,
        reports_by_job_id=reviews.get_current_reports(context.database, [job.id for job in job_page.jobs]),
        review=review,
        has_review_destination=has_review_destination,
    )


@router.get("/worklist/next", name="next_on_worklist")
def redirect_to_next_job(
    _: ReviewerCaller, database: DatabaseDependency, review: WorklistName = "due", after: _JobIdCursor = None
) -> Response:
    """Redirect to the viewer of the job that follows the job ID `after` on the worklist, or to the worklist if none
    does.
    """
    statement = job_search.select_jobs(JobFilter.model_validate(_WORKLIST_FILTERS[review]))
    if _WORKLIST_ORDERS[review] == "oldest":
        statement = statement.where(Job.id > (after or 0)).order_by(Job.id)
    else:
        statement = statement.where(Job.id < (after or MAX_ROW_ID)).order_by(Job.id.desc())
    with database.begin_read() as session:
        job = session.scalar(statement.limit(1))
    return RedirectResponse(f"/jobs/{job.id}/viewer?worklist={review}" if job else f"/worklist?review={review}")


@router.get("/upload", name="upload_page")
def render_upload_page(request: Request, _: ReviewerCaller, context: ContextDependency) -> Response:
    return render_page(
        request,
        "upload.html",
        source=endpoints.get_retrieval_source(context.database, context.settings),
        limit_mb=context.settings.largest_upload_mb,
    )
