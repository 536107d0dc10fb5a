"""The operational status of the site: job counts, turnaround, processes, destinations and disk space."""

import math
import shutil
import statistics
from datetime import datetime, timedelta
from itertools import pairwise

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from kneemetry.config.roles import Role
from kneemetry.context import AppContext
from kneemetry.db.study_tables import Job, JobState, ReviewStatus, StoredStudy
from kneemetry.repositories import destination_health, discard_search, endpoints, heartbeats, job_search
from kneemetry.repositories.destination_health import DestinationStatus

_WINDOW_HOURS, _TURNAROUND_SAMPLE_SIZE, _MAX_FAILURES = 24, 500, 10


class _StatusModel(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Turnaround(_StatusModel):
    """The time from the last received image to the SR at a PACS, for the latest jobs of the last 24 hours."""

    jobs: int
    median_seconds: float
    p95_seconds: float


class FailedJob(_StatusModel):
    id: int
    analysis: str
    reason: str | None
    updated_at: datetime


class ProcessStatus(_StatusModel):
    """A running process and the time of its last heartbeat."""

    role: str
    host: str
    pid: int
    device: str | None = Field(description="The device that the models of a worker use: `cpu` or `cuda`.")
    seen_at: datetime


class DiskStatus(_StatusModel):
    free_bytes: int
    total_bytes: int
    reserve_bytes: int


class SiteStatus(_StatusModel):
    studies_today: int = Field(description="The number of studies since midnight in the time zone of the service.")
    studies_by_hour: list[int] = Field(description="The study count for each of the last 24 hours, oldest first.")
    jobs: dict[JobState, int]
    reviews_due: int
    turnaround: Turnaround | None
    failures: list[FailedJob] = Field(description="The latest failed jobs.")
    processes: list[ProcessStatus]
    missing_roles: list[Role]
    destinations: list[DestinationStatus]
    refusals: list[discard_search.RefusalView] = Field(description="The latest senders that are still refused.")
    disk: DiskStatus
    fetch_from: str | None = Field(description="The PACS that studies can be fetched from.")


def get_site_status(context: AppContext) -> SiteStatus:
    """Return the current status of the site."""
    now = context.database.now()
    live_processes = heartbeats.list_live_processes(context.database)
    destinations = endpoints.get_destinations(context.database, context.settings)
    destination_statuses = destination_health.list_statuses(context.database, destinations)
    usage = shutil.disk_usage(context.file_store.incoming_directory)
    source = endpoints.get_retrieval_source(context.database, context.settings)
    with context.database.begin_read() as session:
        counts = dict(session.execute(select(Job.state, func.count()).group_by(Job.state)).all())
        failed = select(Job).filter_by(state=JobState.FAILED).order_by(Job.id.desc()).limit(_MAX_FAILURES)
        today = StoredStudy.received_at >= job_search.get_day_start(now.astimezone().date())
        return SiteStatus(
            studies_today=session.scalar(select(func.count()).where(today)) or 0,
            studies_by_hour=_count_studies_by_hour(session, now),
            jobs=dict.fromkeys(JobState, 0) | counts,
            reviews_due=session.scalar(select(func.count()).where(Job.review == ReviewStatus.DUE)) or 0,
            turnaround=_compute_turnaround(session, now),
            failures=[FailedJob.model_validate(job) for job in session.scalars(failed)],
            processes=[ProcessStatus.model_validate(process) for process in live_processes],
            missing_roles=[role for role in Role if all(role != process.role for process in live_processes)],
            destinations=destination_statuses,
            refusals=discard_search.list_unresolved_refusals(session, now),
            disk=DiskStatus(
                free_bytes=usage.free, total_bytes=usage.total, reserve_bytes=int(context.settings.reserve_gb * 1e9)
            ),
            fetch_from=str(source.address) if source else None,
        )


def _count_studies_by_hour(session: Session, now: datetime) -> list[int]:
    bin_edges = [now - timedelta(hours=hours) for hours in range(_WINDOW_HOURS, -1, -1)]
    counts = (
        select(func.count()).where(StoredStudy.received_at > start, StoredStudy.received_at <= end)
        for start, end in pairwise(bin_edges)
    )
    return list(session.execute(select(*(count.scalar_subquery() for count in counts))).one())


def _compute_turnaround(session: Session, now: datetime) -> Turnaround | None:
    recent = select(StoredStudy.id).where(StoredStudy.received_at > now - timedelta(hours=_WINDOW_HOURS))
    latest = recent.order_by(StoredStudy.received_at.desc()).limit(_TURNAROUND_SAMPLE_SIZE)
    times = select(Job.turnaround_seconds).where(Job.study_id.in_(latest))
    seconds = sorted(duration for duration in session.scalars(times) if duration is not None)
    if not seconds:
        return None
    p95 = seconds[math.ceil(0.95 * len(seconds)) - 1]
    return Turnaround(jobs=len(seconds), median_seconds=statistics.median(seconds), p95_seconds=p95)
