"""Queries that search for jobs."""

from collections.abc import Collection, Iterator
from datetime import date, datetime, time
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, FiniteFloat, StringConstraints, model_validator
from sqlalchemy import ColumnElement, Select, Text, and_, cast, exists, false, func, or_, select
from sqlalchemy.orm import InstrumentedAttribute, Session, defer, selectinload

from kneemetry.db.study_tables import DiscardedObject, Finding, Job, JobState, ReviewStatus, StoredStudy
from kneemetry.db.value_tables import ReportValue
from kneemetry.measurements import BORDERLINE, Side
from kneemetry.names import split_name

MIN_DATE = date(1900, 1, 1)
SearchTerm = Annotated[str, StringConstraints(max_length=400, pattern=r"^[^\x00]*$")]
SearchDate = Annotated[date, Field(ge=MIN_DATE, le=date(2999, 12, 31))]
LIST_LOAD_OPTIONS = selectinload(Job.study), selectinload(Job.findings), defer(Job.inputs), defer(Job.skipped)

type _PatientTable = type[StoredStudy | DiscardedObject]
type _Conditions = Iterator[ColumnElement[bool]]


class StudyFilter(BaseModel):
    """Search criteria that apply both to studies and to discarded objects."""

    q: SearchTerm | None = Field(
        None, description="An accession number, a patient ID, or a name as for `patient_name`."
    )
    accession: SearchTerm | None = None
    patient_id: SearchTerm | None = None
    patient_name: SearchTerm | None = Field(None, description="Prefixes of words of the name, in any order and case.")
    study_uid: SearchTerm | None = None
    received_from: SearchDate | None = Field(None, description="The first receipt date, in the service's time zone.")
    received_to: SearchDate | None = Field(None, description="The last receipt date.")


class ValueFilter(BaseModel):
    """Search criteria that one measurement of one current report must match together."""

    finding: SearchTerm | None = Field(None, description="A finding in a current report, such as `varus`.")
    borderline: bool | None = Field(None, description="Whether the interval of that finding crosses a limit.")
    measurement: SearchTerm | None = Field(None, description="A measurement that is not withheld, such as `HKA`.")
    value_from: FiniteFloat | None = Field(None, description="The lowest value of `measurement`, in its unit.")
    value_to: FiniteFloat | None = Field(None, description="The highest value of `measurement`.")
    side: Side | None = None

    @model_validator(mode="after")
    def _require_measurement(self) -> Self:
        if not self.measurement and (self.value_from, self.value_to) != (None, None):
            raise ValueError("value_from and value_to need a measurement")
        return self


class JobFilter(ValueFilter, StudyFilter):
    """Search criteria for jobs. A job must match all of the criteria that are given."""

    state: JobState | None = None
    analysis: SearchTerm | None = None
    review: ReviewStatus | None = Field(None, description="`due` selects the review worklist.")
    has_images: bool | None = Field(None, description="Whether the images of the study are still stored.")
    date_from: SearchDate | None = Field(None, description="The first study date.")
    date_to: SearchDate | None = Field(None, description="The last study date.")


def select_jobs(job_filter: JobFilter) -> Select[Job]:
    """Build a query for the jobs that match `job_filter`, with their studies and findings loaded.

    An exact identifier, or a single condition on the job, uses its own index. Any other search scans `ix_jobs_search`
    in order until the page is full. The cast and the `+ 0` force this plan in SQLite, which has no table statistics.
    """
    study_conditions = [*build_identifier_conditions(StoredStudy, StoredStudy.uid, job_filter)]
    scan_conditions = [
        *build_text_conditions(StoredStudy, job_filter),
        *_build_study_date_conditions(job_filter),
        *build_receipt_conditions(StoredStudy.received_at, StoredStudy.received_at, job_filter),
        *_build_job_value_conditions(job_filter),
    ]
    if job_filter.has_images is not None:
        scan_conditions.append(StoredStudy.images_since.is_not(None) == job_filter.has_images)
    job_columns = (Job.state, job_filter.state), (Job.review, job_filter.review), (Job.analysis, job_filter.analysis)
    has_several_conditions = (
        len(study_conditions) + len(scan_conditions) + sum(bool(value) for _, value in job_columns) > 1
    )
    job_conditions = [
        (cast(column, Text) if has_several_conditions else column) == value for column, value in job_columns if value
    ]
    join_condition = StoredStudy.id == (Job.study_id + 0 if scan_conditions and not study_conditions else Job.study_id)
    return (
        select(Job)
        .join(StoredStudy, join_condition)
        .where(*study_conditions, *job_conditions, *scan_conditions)
        .options(*LIST_LOAD_OPTIONS)
    )


def count_jobs(session: Session, job_filter: JobFilter) -> int:
    """Return the number of jobs that match `job_filter`."""
    return session.scalar(select_jobs(job_filter).with_only_columns(func.count(), maintain_column_froms=True)) or 0


def select_jobs_by_study_uids(uids: Collection[str]) -> Select[Job]:
    """Build a query for the jobs of the studies `uids`, oldest first, except reassigned jobs."""
    return select_jobs(JobFilter()).where(StoredStudy.uid.in_(uids), ~Job.reassigned).order_by(Job.id)


def get_day_start(day: date) -> datetime:
    """Return midnight at the start of `day` in the service's time zone."""
    return datetime.combine(day, time.min).astimezone()


def build_identifier_conditions(
    table: _PatientTable, uid_column: InstrumentedAttribute[Any], study_filter: StudyFilter
) -> _Conditions:
    """Yield the conditions for the exact identifiers of `study_filter`. `uid_column` has the Study Instance UID."""
    identifiers = (
        (table.accession, study_filter.accession),
        (table.patient_id, study_filter.patient_id),
        (uid_column, study_filter.study_uid),
    )
    return (column == value for column, value in identifiers if value)


def build_text_conditions(table: _PatientTable, study_filter: StudyFilter) -> _Conditions:
    """Yield the conditions for `q` and `patient_name` of `study_filter`."""
    if study_filter.patient_name:
        yield _build_name_condition(table, study_filter.patient_name)
    if text := (study_filter.q or "").strip():
        spellings = {text, text.upper(), text.lower()}
        yield or_(table.accession.in_(spellings), table.patient_id.in_(spellings), _build_name_condition(table, text))


def _build_name_condition(table: _PatientTable, name: str) -> ColumnElement[bool]:
    prefix_conditions = [table.name_key.contains(f" {word}") for word in split_name(name)]
    return and_(*prefix_conditions) if prefix_conditions else false()


def build_receipt_conditions(
    start_column: InstrumentedAttribute[datetime],
    end_column: InstrumentedAttribute[datetime],
    study_filter: StudyFilter,
) -> _Conditions:
    """Yield the conditions that the time from `start_column` to `end_column` overlaps the filter's receipt dates."""
    if study_filter.received_from:
        yield end_column >= get_day_start(study_filter.received_from)
    if study_filter.received_to:
        yield start_column <= datetime.combine(study_filter.received_to, time.max).astimezone()


def _build_study_date_conditions(job_filter: JobFilter) -> _Conditions:
    if job_filter.date_from or job_filter.date_to:
        first, last = job_filter.date_from or date(1000, 1, 1), job_filter.date_to or date.max
        yield StoredStudy.date_key.between(f"{first:%Y%m%d}", f"{last:%Y%m%d}")


def build_report_conditions(value_filter: ValueFilter) -> _Conditions:
    """Yield the conditions on `ReportValue` that a withheld measurement can also match."""
    criteria = (ReportValue.measurement, value_filter.measurement), (ReportValue.side, value_filter.side)
    return (column == value for column, value in criteria if value)


def build_value_conditions(value_filter: ValueFilter) -> _Conditions:
    """Yield the conditions on `ReportValue` for all criteria of `value_filter`."""
    yield from build_report_conditions(value_filter)
    yield from _build_finding_conditions(ReportValue, value_filter)
    if value_filter.measurement:
        yield ReportValue.value.is_not(None) | ReportValue.type_name.is_not(None)
    if value_filter.value_from is not None:
        yield ReportValue.value >= value_filter.value_from
    if value_filter.value_to is not None:
        yield ReportValue.value <= value_filter.value_to


def _build_finding_conditions(table: type[Finding | ReportValue], value_filter: ValueFilter) -> _Conditions:
    finding = (value_filter.finding or "").lower()
    criteria = (
        (table.borderline, True) if finding == BORDERLINE else (table.finding, finding),
        (table.borderline, value_filter.borderline),
    )
    return (column == value for column, value in criteria if value not in (None, ""))


def _build_job_value_conditions(value_filter: ValueFilter) -> _Conditions:
    """Yield the condition that a job has a value that matches `value_filter`.

    A finding without a measurement uses `Finding`, because no index of `ReportValue` covers it.
    """
    if not value_filter.measurement and (conditions := [*_build_finding_conditions(Finding, value_filter)]):
        side_conditions = [Finding.side == value_filter.side] if value_filter.side else []
        yield exists().where(Finding.job_id == Job.id, *conditions, *side_conditions)
    elif conditions := [*build_value_conditions(value_filter)]:
        yield exists().where(ReportValue.job_id == Job.id, *conditions)
