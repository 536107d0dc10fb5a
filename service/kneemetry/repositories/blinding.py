"""Determines from the audit trail whether a user has seen the results for the images of a job."""

from collections.abc import Collection

from sqlalchemy import Select, exists, select, union
from sqlalchemy.orm import aliased

from kneemetry.db.database import Database
from kneemetry.db.site_tables import AuditedJob, AuditEntry
from kneemetry.db.study_tables import Instance, Job, Retraction, StoredSeries, StoredStudy

_UNBLINDING_ACTIONS = ("read-job", "read-result", "read-reports", "download-job", "export", "evaluate-model")


def find_unblinded_jobs(database: Database, user_name: str, job_ids: Collection[int]) -> set[int]:
    """Return those of `job_ids` whose results `user_name` has viewed, under any patient identity or study.

    Results viewed in the PACS are not recorded in the audit trail.
    """
    pairs = union(_select_same_study_jobs(job_ids), _select_source_jobs(job_ids)).subquery()
    is_user = select(AuditEntry.actor == user_name).where(AuditEntry.action.in_(_UNBLINDING_ACTIONS))
    is_user_entry = is_user.where(AuditEntry.id == AuditedJob.entry_id).scalar_subquery()
    is_viewed = exists().where(AuditedJob.job_id == pairs.c.related_id, is_user_entry)
    with database.begin_read() as session:
        return set(session.scalars(select(pairs.c.job_id).where(is_viewed)))


def _select_same_study_jobs(job_ids: Collection[int]) -> Select[int, int]:
    """Build a query that pairs each job with those of the same analysis and Study Instance UID, including itself."""
    related_study, related_job = aliased(StoredStudy), aliased(Job)
    return (
        select(Job.id.label("job_id"), related_job.id.label("related_id"))
        .join(Job.study)
        .join(related_study, related_study.uid == StoredStudy.uid)
        .join(related_study.jobs.of_type(related_job))
        .where(Job.id.in_(job_ids), related_job.analysis == Job.analysis)
    )


def _select_source_jobs(job_ids: Collection[int]) -> Select[int, int]:
    """Build a query that pairs each job with those of the same analysis in the studies that its images came from."""
    moved_instance, source_series, source_job = aliased(Instance), aliased(StoredSeries), aliased(Job)
    return (
        select(Job.id, source_job.id)
        .join(Job.series)
        .join(StoredSeries.instances)
        .join(moved_instance, moved_instance.uid == Instance.uid)
        .join(moved_instance.series.of_type(source_series))
        .join(source_series.jobs.of_type(source_job))
        .where(Job.id.in_(job_ids), moved_instance.retraction == Retraction.MOVED, source_job.analysis == Job.analysis)
    )
