"""Routes for jobs, their results and the service status."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import FileResponse, StreamingResponse
from sqlalchemy import select

from kneemetry import __version__
from kneemetry.config.endpoints import DEFAULT_DESTINATION, DestinationName
from kneemetry.db.database import Database, load_job
from kneemetry.db.study_tables import DiscardedObject, Job, ResultObject, Revision
from kneemetry.errors import ConflictError, NotFoundError
from kneemetry.repositories import endpoints, heartbeats, job_actions, job_search
from kneemetry.repositories.job_search import JobFilter
from kneemetry.services import bulk_actions, retention
from kneemetry.services.bulk_actions import BulkResend, BulkResult, JobSelection
from kneemetry.services.site_status import SiteStatus, get_site_status
from kneemetry.services.zip_stream import stream_zip
from kneemetry.web.api import downloads
from kneemetry.web.api.paging import PageQuery, RowId, SearchTerm, fetch_page
from kneemetry.web.api.schemas import JobDetail, JobPage, ServiceStatus, describe_errors
from kneemetry.web.dependencies import (
    AdminCaller,
    AuditLoggerDependency,
    AuthenticatedCaller,
    ContextDependency,
    DatabaseDependency,
    ReviewerCaller,
    ViewerCaller,
    enqueue_task,
)

router = APIRouter(tags=["jobs"])


class JobQuery(PageQuery, JobFilter):
    pass


def load_job_detail(database: Database, job_id: int) -> JobDetail:
    """Return the details of `job_id` without recording an audit event. Raise `NotFoundError` if it does not exist."""
    with database.begin_read() as session:
        job = load_job(session, job_id)
        discards = select(DiscardedObject).filter_by(study_uid=job.study.uid).order_by(DiscardedObject.id)
        return JobDetail.from_job(job, session.scalars(discards).all())


def find_jobs(database: Database, query: JobQuery, request: Request) -> JobPage:
    """Return one page of the jobs that match `query`, without recording an audit event."""
    statement = job_search.select_jobs(query)
    with database.begin_read() as session:
        jobs, next_url = fetch_page(session, Job, statement, query, request, *job_search.LIST_LOAD_OPTIONS)
        return JobPage.model_validate({"jobs": jobs, "next": next_url})


@router.get("/jobs")
def list_jobs(
    query: Annotated[JobQuery, Query()],
    caller: ViewerCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> JobPage:
    """List the jobs that match all given filters. `review=due&order=oldest` returns the worklist."""
    job_page = find_jobs(database, query, request)
    audit_logger.record_event(caller.actor, "list-jobs", query.active_filter_names, [job.id for job in job_page.jobs])
    return job_page


@router.get("/jobs/{job_id}", responses=describe_errors(404))
def get_job(
    job_id: RowId, caller: ViewerCaller, database: DatabaseDependency, audit_logger: AuditLoggerDependency
) -> JobDetail:
    """Return a job with its reports, its skipped inputs and their reasons, and its deliveries."""
    job = load_job_detail(database, job_id)
    audit_logger.record_event(caller.actor, "read-job", job_ids=[job_id])
    return job


@router.post("/jobs/{job_id}/retry", responses=describe_errors(404, 409))
def retry_job(job_id: RowId, caller: ReviewerCaller, request: Request, context: ContextDependency) -> JobDetail:
    """Retry a failed job, or retry a delayed delivery immediately."""
    job_actions.retry_job(context.database, context.settings, caller.actor, job_id)
    enqueue_task(request, "measure", job_id)
    return load_job_detail(context.database, job_id)


@router.post("/jobs/{job_id}/dismiss", responses=describe_errors(404, 409))
def dismiss_deliveries(job_id: RowId, caller: AdminCaller, database: DatabaseDependency) -> JobDetail:
    """Cancel the job's parked deliveries. Their destinations receive neither these results nor these withdrawals."""
    job_actions.dismiss_deliveries(database, caller.actor, job_id)
    return load_job_detail(database, job_id)


@router.post("/jobs/{job_id}/rerun", responses=describe_errors(404, 409))
def rerun_job(job_id: RowId, caller: ReviewerCaller, request: Request, database: DatabaseDependency) -> JobDetail:
    """Measure the same images again with the current model and settings. A reviewed report is not changed."""
    job_actions.rerun_job(database, caller.actor, job_id)
    enqueue_task(request, "measure", job_id)
    return load_job_detail(database, job_id)


@router.post("/jobs/{job_id}/resend", responses=describe_errors(404, 409))
def resend_job(
    job_id: RowId,
    caller: ReviewerCaller,
    request: Request,
    context: ContextDependency,
    destination: DestinationName | None = None,
) -> JobDetail:
    """Send the current results again under the current routing rules, to `destination` or to all destinations."""
    bulk_actions.resend_job(context, caller.actor, job_id, destination)
    enqueue_task(request, "send", job_id)
    return load_job_detail(context.database, job_id)


# The bulk routes enqueue no task. The sweeper does so at a limited rate, so that new studies are not delayed.
@router.post("/jobs/retry", responses=describe_errors(400))
def retry_jobs(selection: JobSelection, caller: ReviewerCaller, context: ContextDependency) -> BulkResult:
    """Retry the selected jobs, at most 100 per request."""
    return bulk_actions.retry_jobs(context, caller.actor, selection)


@router.post("/jobs/resend", responses=describe_errors(400, 404))
def resend_jobs(body: BulkResend, caller: ReviewerCaller, context: ContextDependency) -> BulkResult:
    """Send the current results of the selected jobs again, at most 100 jobs per request."""
    return bulk_actions.resend_jobs(context, caller.actor, body)


@router.get(
    "/jobs/{job_id}/download",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/zip": {}}}} | describe_errors(404, 409),
)
def download_job(
    job_id: RowId,
    caller: ViewerCaller,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
    images: bool = False,
) -> StreamingResponse:
    """Return a ZIP archive of the job as JSON and its current DICOM results. `images` adds the study's images."""
    detail = load_job_detail(context.database, job_id)
    files = downloads.list_archive_files(context, job_id, include_images=images)
    if not all(path.is_file() for path in files.values()):
        raise ConflictError(f"A stored file of job {job_id} is missing.")
    audit_logger.record_event(caller.actor, "download-job", "images" if images else "", [job_id])
    headers = {"Content-Disposition": f'attachment; filename="kneemetry-job-{job_id}.zip"'}
    archive = stream_zip([("job.json", detail.model_dump_json(indent=2)), *files.items()])
    return StreamingResponse(archive, headers=headers, media_type="application/zip")


@router.post("/jobs/{job_id}/erase", responses=describe_errors(404, 409))
def erase_study(job_id: RowId, caller: AdminCaller, context: ContextDependency) -> JobDetail:
    """Erase the images, results and patient details of this job's entire study.

    Results that were already sent remain at their destinations, which `recipients` lists.
    """
    retention.erase_study(context, caller.actor, job_id)
    return load_job_detail(context.database, job_id)


@router.get(
    "/results/{uid}",
    response_class=FileResponse,
    responses={200: {"content": {"application/dicom": {}}}} | describe_errors(404),
)
def get_result(
    uid: Annotated[SearchTerm, Path()],
    caller: ViewerCaller,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> FileResponse:
    """Return an SR, presentation state, key image or rejection note as a DICOM file."""
    statement = select(ResultObject.file, Revision.job_id).join(Revision).where(ResultObject.uid == uid)
    with context.database.begin_read() as session:
        row = session.execute(statement).first()
    if row is None or not context.file_store.get_path(row.file).is_file():
        raise NotFoundError("No result has this SOP Instance UID.")
    audit_logger.record_event(caller.actor, "read-result", job_ids=[row.job_id])
    return FileResponse(context.file_store.get_path(row.file), media_type="application/dicom", filename=f"{uid}.dcm")


@router.get("/overview")
def get_overview(_: ViewerCaller, context: ContextDependency) -> SiteStatus:
    """Return today's study count, the queue, turnaround times, failures, processes, destinations and disk space."""
    return get_site_status(context)


@router.get("/status")
def get_status(_: AuthenticatedCaller, context: ContextDependency) -> ServiceStatus:
    """Return the version, the default destination and the running processes, with the device of each worker."""
    default_destination = endpoints.get_destinations(context.database, context.settings).get(DEFAULT_DESTINATION)
    return ServiceStatus.model_validate(
        {
            "version": __version__,
            "ae_title": context.settings.ae_title,
            "destination": default_destination and str(default_destination.address),
            "processes": heartbeats.list_live_processes(context.database),
        }
    )
