"""Maintains and reads the searchable copy of the measurements of each current revision."""

from collections.abc import Collection, Iterator, Sequence
from datetime import date, timedelta
from typing import Any

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from kneemetry.db.study_tables import Instance, Job, Revision, RevisionState, StoredSeries, StoredStudy
from kneemetry.db.value_tables import ReportValue
from kneemetry.measurements import Report
from kneemetry.repositories import job_search
from kneemetry.repositories.job_search import ValueFilter

_UNKNOWN_SCANNER = "Unknown"


def rebuild_values(session: Session, job: Job) -> None:
    """Replace the values of `job` with those of its current revisions."""
    session.flush()  # Assigns the IDs of new revisions.
    delete_values(session, [job.id])
    current_revisions = [revision for revision in job.revisions if revision.state is RevisionState.CURRENT]
    if rows := [row for revision in current_revisions for row in _build_rows(session, revision)]:
        session.connection().execute(insert(ReportValue), rows)


def delete_values(session: Session, job_ids: Collection[int]) -> None:
    """Delete the values of `job_ids`. Call it before their revisions are deleted."""
    session.execute(delete(ReportValue).where(ReportValue.job_id.in_(job_ids)))


def list_matching_values(
    session: Session, job_ids: Collection[int], value_filter: ValueFilter
) -> Sequence[ReportValue]:
    """Return the values of `job_ids` that match `value_filter`, with the right side first."""
    conditions = job_search.build_value_conditions(value_filter)
    statement = select(ReportValue).where(ReportValue.job_id.in_(job_ids), *conditions)
    return session.scalars(statement.order_by(ReportValue.side.desc(), ReportValue.id)).all()


def get_week_start(day: date) -> date:
    """Return the Monday of the week of `day`."""
    return day - timedelta(days=day.weekday())


def _build_rows(session: Session, revision: Revision) -> Iterator[dict[str, Any]]:
    report = Report.model_validate(revision.report)
    scanner = session.scalar(select(StoredSeries.scanner).join(Instance).where(Instance.uid == report.images[0]))
    withheld_row = dict.fromkeys(("value", "type_name", "finding")) | {
        "job_id": revision.job_id,
        "revision_id": revision.id,
        "side": report.side,
        "scanner": scanner or _UNKNOWN_SCANNER,
        "week": get_week_start(_get_study_date(revision.job.study)),
        "borderline": False,
    }
    for key in report.withheld:
        yield withheld_row | {"measurement": key}
    for key, measurement in report.measurements.items():
        yield withheld_row | {
            "measurement": key,
            "type_name" if isinstance(measurement.value, str) else "value": measurement.value,
            "finding": measurement.finding and measurement.finding.lower(),
            "borderline": measurement.borderline,
        }


def _get_study_date(study: StoredStudy) -> date:
    try:
        return date.fromisoformat(study.date_key)
    except ValueError:
        return study.received_at.date()
