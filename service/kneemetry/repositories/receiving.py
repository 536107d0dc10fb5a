"""Queries for the images of jobs that are still being received."""

from sqlalchemy import select

from kneemetry.db.database import Database
from kneemetry.db.study_tables import Instance, Job, JobState, StoredSeries
from kneemetry.measurements import is_stack_modality


def list_receiving_slices(database: Database, limit: int) -> list[str]:
    """Return the files of the slices among the newest `limit` images of all receiving jobs, oldest first."""
    query = (
        select(Instance.file, StoredSeries.modality)
        .select_from(Job)
        .join(Job.series)
        .join(StoredSeries.instances)
        .where(Job.state == JobState.RECEIVING)
    )
    with database.begin_read() as session:
        rows = session.execute(query.order_by(Instance.received_at.desc()).limit(limit)).all()
    return [file for file, modality in reversed(rows) if is_stack_modality(modality)]
