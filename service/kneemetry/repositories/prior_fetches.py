"""The queue of searches for prior studies. Each job has at most one."""

from datetime import datetime, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from kneemetry.db.database import Database
from kneemetry.db.follow_up_tables import PriorFetch
from kneemetry.db.study_tables import Job, StoredStudy
from kneemetry.repositories import study_markers

MAX_ATTEMPTS = 3
RETRY_DELAY = timedelta(minutes=15)
"""It is also the lease of an attempt, and so exceeds the timeout of a C-MOVE."""


def schedule_fetch(session: Session, job: Job, now: datetime) -> None:
    """Schedule the search for the prior of `job`, unless it has had one. A fetched prior never has one."""
    if not job.is_prior and session.scalar(select(PriorFetch.id).filter_by(job_id=job.id)) is None:
        session.add(PriorFetch(job_id=job.id, due_at=now))


def claim_fetch(database: Database) -> int | None:
    """Start an attempt of the first due fetch and return its job ID, or None if none is due."""
    now = database.now()
    due_fetches = select(PriorFetch).where(PriorFetch.due_at <= now).order_by(PriorFetch.due_at).limit(1)
    with database.begin_read() as session:
        if session.scalar(due_fetches) is None:
            return None
    with database.begin_write(PriorFetch.__tablename__) as session:
        if (fetch := session.scalar(due_fetches)) is None:
            return None
        fetch.attempt_count += 1
        fetch.due_at = now + RETRY_DELAY if fetch.attempt_count < MAX_ATTEMPTS else None
        return fetch.job_id


def finish_fetch(database: Database, job_id: int) -> None:
    with database.begin_write() as session:
        session.execute(update(PriorFetch).filter_by(job_id=job_id).values(due_at=None))


def reserve_study(database: Database, job_id: int, study_uid: str) -> bool:
    """Record `study_uid` as the prior of `job_id`. Return False if it need not be fetched, because it is known.

    The study of a previous attempt is fetched again, because only a part of it may have arrived.
    """
    with database.begin_write(PriorFetch.__tablename__) as session:
        fetch = session.scalars(select(PriorFetch).filter_by(job_id=job_id)).one()
        if fetch.study_uid != study_uid and session.scalar(select(StoredStudy.id).filter_by(uid=study_uid).limit(1)):
            return False
        fetch.study_uid = study_uid
        return True


def release_absent_study(database: Database, job_id: int) -> None:
    """Undo `reserve_study` if no image has arrived, so that the study is not a prior if it is routed here later."""
    has_arrived = select(StoredStudy.id).where(StoredStudy.uid == PriorFetch.study_uid).correlate(PriorFetch).exists()
    with database.begin_write() as session:
        session.execute(update(PriorFetch).where(PriorFetch.job_id == job_id, ~has_arrived).values(study_uid=None))


def is_fetched_prior(session: Session, study_uid: str) -> bool:
    """Return whether `study_uid` was fetched as a prior or by a back-fill, so that its results are not sent."""
    is_prior = session.scalar(select(PriorFetch.id).filter_by(study_uid=study_uid).limit(1)) is not None
    return is_prior or study_markers.is_unsent(session, study_uid)
