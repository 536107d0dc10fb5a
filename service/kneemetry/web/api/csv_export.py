"""CSV export of the current reports, with one row per measurement or one row per report."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import selectinload

from kneemetry.db.database import Database
from kneemetry.db.study_tables import Job, Revision, RevisionState
from kneemetry.db.value_tables import ReportValue
from kneemetry.measurements import MEASUREMENT_SETS, Report
from kneemetry.reports.csv_table import BYTE_ORDER_MARK, WIDE_COLUMNS, build_wide_row, format_csv
from kneemetry.repositories import job_search
from kneemetry.repositories.job_search import JobFilter
from kneemetry.web.api.paging import FilterQuery
from kneemetry.web.dependencies import AuditLoggerDependency, DatabaseDependency, ViewerCaller

router = APIRouter(tags=["reports"])

_JOB_BATCH_SIZE = 200
_IDENTIFIER_COLUMNS = ("patient_id", "patient_name", "accession", "study_uid", "study_date", "reviewer")
_MEASUREMENT_COLUMNS = (
    *("study", "job", "report", "analysis", "side", "side_assumed", "verified", "blind", "model", "measurement"),
    *("value", "uncertainty", "unit", "finding", "withheld", "automatic_value", "borderline"),
)
_WIDE_COLUMNS = ("study", "job", "report", "verified", "blind", *WIDE_COLUMNS)


class CsvExportQuery(FilterQuery, JobFilter):
    identifiers: bool | None = Field(
        None, description="Include the patient, accession number, study, reviewer and scanner."
    )
    layout: Literal["long", "wide"] | None = Field(
        None, description="`long` (the default) has one row per measurement, and `wide` has one row per report."
    )


def stream_csv(
    database: Database, query: CsvExportQuery, record_audit_event: Callable[[list[int]], None]
) -> Iterator[str]:
    """Yield the CSV text for `query` in chunks. It starts with a byte order mark, which Excel needs to detect UTF-8.

    `record_audit_event` is called with the job IDs of each chunk before the chunk is yielded.
    """
    value_columns = _WIDE_COLUMNS if query.layout == "wide" else _MEASUREMENT_COLUMNS
    # The name of a scanner contains a station name or a serial number, which de-identification removes.
    columns = (*_IDENTIFIER_COLUMNS, *value_columns, "scanner") if query.identifiers else value_columns
    yield BYTE_ORDER_MARK + format_csv([columns])
    statement = job_search.select_jobs(query).where(Job.review.is_not(None)).options(selectinload(Job.revisions))
    value_conditions = [*job_search.build_value_conditions(query)]
    matching_revisions = select(ReportValue.revision_id, ReportValue.scanner).where(*value_conditions).distinct()
    last_job_id = 0
    while True:
        with database.begin_read() as session:
            jobs = session.scalars(statement.where(Job.id > last_job_id).order_by(Job.id).limit(_JOB_BATCH_SIZE)).all()
            revisions = [
                revision for job in jobs for revision in job.revisions if revision.state is RevisionState.CURRENT
            ]
            is_in_batch = ReportValue.job_id.in_([job.id for job in jobs])
            scanners = dict(session.execute(matching_revisions.where(is_in_batch)).all())
            rows = (
                row | {"scanner": scanners.get(revision.id)}
                for revision in revisions
                if revision.id in scanners or not value_conditions
                for row in _build_rows(revision, query)
            )
            text = format_csv(map(row.get, columns) for row in rows)
        if not jobs:
            return
        record_audit_event([job.id for job in jobs])
        yield text
        last_job_id = jobs[-1].id


def _build_rows(revision: Revision, query: CsvExportQuery) -> Iterator[dict[str, object]]:
    report, study = Report.model_validate(revision.report), revision.job.study
    automatic_report = Report.model_validate(revision.automatic) if revision.automatic else report
    identifiers = study.patient_id, study.patient_name, study.accession, study.uid, study.date, revision.reviewer
    report_fields = dict(zip(_IDENTIFIER_COLUMNS, identifiers, strict=True)) | {
        "study": study.id,
        "job": revision.job_id,
        "report": revision.id,
        "verified": int(revision.verdict is not None),
        "blind": int(revision.blind),
        "side_assumed": int(report.side_assumed),
        **report.model_dump(include={"analysis", "side", "model"}),
    }
    if query.layout == "wide":
        row = report_fields | build_wide_row(report)
        if not query.identifiers and report.impression != automatic_report.impression:
            del row["impression"]  # A reviewer's text can name the patient.
        yield row
        return
    for key in (definition.key for definition in MEASUREMENT_SETS[report.analysis].definitions):
        measurement, automatic_measurement = report.measurements.get(key), automatic_report.measurements.get(key)
        measurement_fields = {
            "measurement": key,
            "withheld": report.withheld.get(key),
            "automatic_value": automatic_measurement and automatic_measurement.value,
        }
        yield {**report_fields, **(dict(measurement) if measurement else {}), **measurement_fields}


@router.get("/export.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def export_csv(
    query: Annotated[CsvExportQuery, Query()],
    caller: ViewerCaller,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> StreamingResponse:
    """Export the current reports that match the filters. Patient identifiers are omitted by default."""
    record_audit_event = partial(audit_logger.record_event, caller.actor, "export", query.active_filter_names)
    chunks = stream_csv(database, query, record_audit_event)
    headers = {"Content-Disposition": 'attachment; filename="kneemetry.csv"'}
    return StreamingResponse(chunks, headers=headers, media_type="text/csv")
