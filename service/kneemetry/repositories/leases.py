"""Job leases. A worker can change a job only while it holds the job's lease."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from uuid import uuid4

from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import Session

from kneemetry.config.endpoints import PHOTO_AE_TITLE
from kneemetry.db.backfill_tables import IN_FLIGHT_STATES, BackfillItem, ItemState
from kneemetry.db.database import Database
from kneemetry.db.metrics import Metrics
from kneemetry.db.study_tables import Job, JobState, StoredStudy
from kneemetry.errors import KneemetryError
from kneemetry.measurements.report import SkippedInput
from kneemetry.repositories.series_completion import list_companion_candidates

MAX_ATTEMPTS = 3
_RETRY_DELAY, _DEFERRAL = timedelta(seconds=2), timedelta(seconds=1)
_WORKER_STOPPED = "The worker stopped or timed out while it measured this study."
_IS_BACKFILL_JOB = Job.study_id.in_(
    select(StoredStudy.id)
    .join(BackfillItem, BackfillItem.study_uid == StoredStudy.uid)
    .where(BackfillItem.state.in_(IN_FLIGHT_STATES))
)


class LeaseLostError(KneemetryError):
    """The lease has ended because the job received new images, or because it expired."""


@dataclass(frozen=True)
class JobClaim:
    """A leased job, with the data that a worker needs to measure it."""

    job_id: int
    lease: str
    analysis: str
    study_uid: str
    inputs: dict[str, str]
    """The file of each image to measure, by SOP Instance UID."""
    previous_inputs: dict[str, str]
    """The value of `inputs` in the last completed run."""
    original_inputs: dict[str, str]
    """The first received file of each image, by SOP Instance UID."""
    skipped: list[SkippedInput]
    """The inputs that the last completed run skipped."""
    removed_uids: set[str]
    """The SOP Instance UIDs of the images whose files retention has removed."""
    rerun: bool = False
    is_follow_up_stale: bool = False
    is_photo: bool = False
    retracted: dict[str, SkippedInput] = field(default_factory=dict)
    """The series and the reason of each retracted image, by SOP Instance UID."""
    companion_candidates: list[list[str]] = field(default_factory=list)
    """The files of each other complete series of the study. They are not part of `inputs`, so they cause no run."""


def claim_job(database: Database, metrics: Metrics, job_id: int, device: str) -> JobClaim | None:
    """Lease job `job_id` and set it to `RUNNING`.

    Return None if it is not queued, as after a duplicate task, or if it belongs to a back-fill and must wait.
    """
    with database.lock_job(job_id) as (session, job):
        if job.state is not JobState.QUEUED:
            return None
        now = database.now()
        if _must_defer(session, job, now):
            job.due_at = now + _DEFERRAL  # The sweeper enqueues the job again.
            return None
        metrics.stage_seconds.labels("wait").observe(max((now - job.updated_at).total_seconds(), 0))
        job.set_state(JobState.RUNNING, now, due_at=now + database.lease_duration)
        lease = _get_lease_prefix(os.getpid()) + uuid4().hex
        job.lease, job.attempts, job.device = lease, job.attempts + 1, device
        images = [instance for series in job.series for instance in series.present_instances if not job.reassigned]
        retracted = {
            instance.uid: SkippedInput(source=series.label, reason=instance.retraction.reason)
            for series in job.series
            for instance in series.instances
            if instance.retraction
        }
        return JobClaim(
            job_id=job.id,
            lease=lease,
            analysis=job.analysis,
            study_uid=job.study.uid,
            inputs={instance.uid: instance.file for instance in images},
            previous_inputs=job.inputs,
            original_inputs={instance.uid: instance.first_file for instance in images},
            skipped=[SkippedInput(**item) for item in job.skipped],
            removed_uids={instance.uid for instance in images if instance.removed},
            rerun=job.rerun,
            is_follow_up_stale=job.is_follow_up_stale,
            is_photo=PHOTO_AE_TITLE in job.senders,
            retracted=retracted,
            companion_candidates=list_companion_candidates(job),
        )


def _must_defer(session: Session, job: Job, now: datetime) -> bool:
    """Return whether a back-fill is retrieving the study of `job`, or has retrieved it while a live job is due."""
    states = set(session.scalars(select(BackfillItem.state).filter_by(study_uid=job.study.uid)))
    if ItemState.RETRIEVING in states:
        return True
    live_jobs = _select_due_jobs(now).where(~_IS_BACKFILL_JOB)
    return ItemState.MEASURING in states and session.scalar(live_jobs.limit(1)) is not None


def _select_due_jobs(now: datetime) -> Select[int, datetime | None]:
    return select(Job.id, Job.due_at).where(Job.state == JobState.QUEUED, Job.due_at <= now)


def _get_lease_prefix(pid: int) -> str:
    return f"{socket.gethostname()}/{pid}/"


@contextmanager
def lock_claimed_job(database: Database, claim: JobClaim) -> Iterator[tuple[Session, Job]]:
    """Yield a write session and the job of `claim`. Raise `LeaseLostError` if the lease has ended."""
    with database.lock_job(claim.job_id) as (session, job):
        if job.lease != claim.lease:
            raise LeaseLostError(f"This worker no longer holds the lease on job {job.id}.")
        yield session, job


def renew_lease(database: Database, claim: JobClaim) -> None:
    """Extend the lease of `claim` by one lease duration from now. Raise `LeaseLostError` if it has ended."""
    with lock_claimed_job(database, claim) as (_, job):
        job.due_at = database.now() + database.lease_duration


def fail_attempt(job: Job, now: datetime, reason: str) -> None:
    """Queue `job` again after a delay, or set it to `FAILED` after `MAX_ATTEMPTS` attempts.

    The limit prevents a study that crashes workers from blocking the queue.
    """
    if job.attempts < MAX_ATTEMPTS:
        job.set_state(JobState.QUEUED, now, reason, due_at=now + _RETRY_DELAY * job.attempts)
    else:
        job.set_state(JobState.FAILED, now, f"Gave up after {job.attempts} attempts. {reason}")


def requeue_job(job: Job, now: datetime, reason: str | None = None, delay: timedelta = timedelta()) -> None:
    """Set `job` to `QUEUED`, due at `now + delay`. The attempt does not count towards `MAX_ATTEMPTS`.

    Use it for a failure that the study did not cause.
    """
    job.attempts -= 1
    job.set_state(JobState.QUEUED, now, reason, due_at=now + delay)


def release_expired_leases(database: Database) -> None:
    """Fail the current attempt of each running job whose lease has expired."""
    for job in _iter_running_jobs(database, Job.due_at <= database.now()):
        fail_attempt(job, database.now(), _WORKER_STOPPED)


def release_process_leases(database: Database, pid: int, *, crashed: bool) -> None:
    """Release the leases of exited process `pid` on this host. The attempt counts only if the process `crashed`."""
    for job in _iter_running_jobs(database, Job.lease.startswith(_get_lease_prefix(pid), autoescape=True)):
        if crashed:
            fail_attempt(job, database.now(), _WORKER_STOPPED)
        else:
            requeue_job(job, database.now())


def _iter_running_jobs(database: Database, condition: ColumnElement[bool]) -> Iterator[Job]:
    """Yield each running job that matches `condition`, checked again with its study locked."""
    running = select(Job.id).where(Job.state == JobState.RUNNING, condition)
    with database.begin_read() as session:
        job_ids = session.scalars(running).all()
    for job_id in job_ids:
        with database.lock_job(job_id) as (session, job):
            if session.scalar(running.where(Job.id == job_id)):
                yield job


def list_due_jobs(database: Database, limit: int) -> list[tuple[int, datetime | None]]:
    """Return the ID and due time of up to `limit` queued jobs that are due, oldest first."""
    queued = _select_due_jobs(database.now())
    with database.begin_read() as session:
        return [(job_id, due_at) for job_id, due_at in session.execute(queued.order_by(Job.id).limit(limit))]
