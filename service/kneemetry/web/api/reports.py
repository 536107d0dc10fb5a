"""Routes that return the reports for an accession number as JSON, text or FHIR."""

from collections.abc import Callable, Sequence
from typing import Annotated, Self

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy.orm import Session

from kneemetry.config.endpoints import PHOTO_AE_TITLE
from kneemetry.context import AppContext
from kneemetry.db.database import load_job
from kneemetry.db.study_tables import Job, JobState
from kneemetry.errors import NotFoundError
from kneemetry.measurements import MEASUREMENT_SETS
from kneemetry.reports import fhir, formatting
from kneemetry.reports.snapshot import ReportSnapshot, ReportStatus
from kneemetry.repositories import job_search, patients
from kneemetry.repositories.job_search import JobFilter, SearchTerm
from kneemetry.services import report_pdf, report_snapshots
from kneemetry.web.api.paging import RowId
from kneemetry.web.api.schemas import JobSummary, describe_errors
from kneemetry.web.dependencies import AuditLoggerDependency, ContextDependency, ViewerCaller

router = APIRouter(tags=["reports"], responses=describe_errors(404, 409))
_PDF_TYPE = "application/pdf"


class ReportQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    accession: SearchTerm = Field(min_length=1, examples=["A1234"])
    patient_id: SearchTerm | None = Field(None, description="Required if patients share the accession number.")
    patient_id_issuer: SearchTerm | None = Field(
        None, description="Required if patients share the patient ID. An empty value selects the ID without an issuer."
    )
    study_uid: SearchTerm | None = Field(None, description="Selects one study. Required if the patients have no ID.")
    verified: bool = Field(False, description="Omit preliminary reports.")


class ReportsResponse(BaseModel):
    """The jobs and reports of one patient."""

    complete: bool = Field(description="True if no job is being received or measured.")
    jobs: list[JobSummary]
    reports: list[ReportSnapshot] = Field(description="The latest revision of each report, including withdrawals.")
    text: str = Field(description="All reports as plain text.")

    @classmethod
    def from_jobs(
        cls, context: AppContext, session: Session, jobs: Sequence[Job], *, requires_verification: Callable[[Job], bool]
    ) -> Self:
        """Build the response for `jobs`. Preliminary reports are omitted where `requires_verification(job)` is true."""
        snapshots, paragraphs = [], []
        for job in jobs:
            latest_snapshots = [
                report_snapshots.build_query_snapshot(context, session, revision)
                for revision in job.revisions
                if revision.is_latest
            ]
            latest_snapshots.sort(key=lambda snapshot: (snapshot.report.side != "right", snapshot.report_id))
            included_snapshots = [
                snapshot
                for snapshot in latest_snapshots
                if not (requires_verification(job) and snapshot.status is ReportStatus.PRELIMINARY)
            ]
            snapshots += included_snapshots
            paragraphs += [snapshot.text for snapshot in included_snapshots]
            paragraphs += _describe_missing_reports(job, len(latest_snapshots), len(included_snapshots))
        summaries = [JobSummary.model_validate(job) for job in jobs]
        complete = not any(job.is_in_progress for job in jobs)
        return cls(complete=complete, jobs=summaries, reports=snapshots, text="\n\n".join(paragraphs) + "\n")


class FhirJsonResponse(JSONResponse):
    media_type = "application/fhir+json"


def _describe_missing_reports(job: Job, report_count: int, included_count: int) -> list[str]:
    """Return a notice if `job` has missing or outdated reports, so that their absence is not read as a normal
    result.
    """
    title = MEASUREMENT_SETS[job.analysis].title if job.analysis in MEASUREMENT_SETS else "Measurements"
    if job.is_in_progress:
        return [f"{title}: still being measured."]
    if not report_count:
        reason = "The measurement failed." if job.state is JobState.FAILED else job.reason or ""
        return [formatting.to_single_line(f"{title}: not measured. {reason}")]
    if any(revision.is_latest and revision.outdated for revision in job.revisions):
        return [f"{title}: the images have changed since the review, and another is due."]
    return [f"{title}: awaiting review."] if included_count < report_count else []


def find_reports_by_accession(context: AppContext, query: ReportQuery) -> ReportsResponse:
    """Return the reports of the one patient that `query` selects. Raise `NotFoundError` if no job matches."""
    statement = job_search.select_jobs(
        JobFilter(accession=query.accession, patient_id=query.patient_id, study_uid=query.study_uid)
    )
    with context.database.begin_read() as session:
        matches = session.scalars(statement.where(~Job.reassigned).order_by(Job.id)).all()
        jobs = patients.select_one_patient(context.file_store, matches, query.patient_id_issuer)
        if not jobs:
            raise NotFoundError("No study has this accession number.")
        # The patient ID of a photo was entered manually, so its report requires a review, as it does for delivery.
        return ReportsResponse.from_jobs(
            context, session, jobs, requires_verification=lambda job: query.verified or PHOTO_AE_TITLE in job.senders
        )


def build_job_text(context: AppContext, job_id: int) -> str:
    """Return the latest reports of `job_id` as plain text, including preliminary ones."""
    with context.database.begin_read() as session:
        job = load_job(session, job_id)
        return ReportsResponse.from_jobs(context, session, [job], requires_verification=lambda _: False).text


@router.get("/reports")
def get_reports(
    query: Annotated[ReportQuery, Query()],
    caller: ViewerCaller,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> ReportsResponse:
    """Return all reports for an accession number."""
    response = find_reports_by_accession(context, query)
    audit_logger.record_event(caller.actor, "read-reports", job_ids=[job.id for job in response.jobs])
    return response


@router.get("/reports/text", response_class=PlainTextResponse)
def get_text(
    query: Annotated[ReportQuery, Query()],
    caller: ViewerCaller,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> str:
    """Return all reports for an accession number as plain text for a radiology report."""
    return get_reports(query, caller, context, audit_logger).text


@router.get("/reports/fhir", response_class=FhirJsonResponse)
def get_fhir(
    query: Annotated[ReportQuery, Query()],
    caller: ViewerCaller,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> fhir.Json:
    """Return all reports for an accession number as a FHIR R4 Bundle of DiagnosticReports and their Observations."""
    return fhir.build_fhir_bundle(get_reports(query, caller, context, audit_logger).reports)


@router.get("/jobs/{job_id}/text", response_class=PlainTextResponse)
def get_job_text(
    job_id: RowId, caller: ViewerCaller, context: ContextDependency, audit_logger: AuditLoggerDependency
) -> str:
    """Return the reports of one job as plain text."""
    text = build_job_text(context, job_id)
    audit_logger.record_event(caller.actor, "read-reports", job_ids=[job_id])
    return text


@router.get("/revisions/{revision_id}/pdf", response_class=Response, responses={200: {"content": {_PDF_TYPE: {}}}})
def get_revision_pdf(
    revision_id: RowId, caller: ViewerCaller, context: ContextDependency, audit_logger: AuditLoggerDependency
) -> Response:
    """Return one revision of a report as a PDF of one page. A revision that is not the latest is marked as replaced."""
    content, job_id = report_pdf.build_revision_pdf(context, revision_id)
    audit_logger.record_event(caller.actor, "read-result", "pdf", job_ids=[job_id])
    headers = {"Content-Disposition": f'attachment; filename="kneemetry-report-{revision_id}.pdf"'}
    return Response(content, media_type=_PDF_TYPE, headers=headers)
