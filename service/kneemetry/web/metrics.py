"""Prometheus metrics. They are read from the database, so every web process reports the totals of all hosts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from kneemetry.config.roles import Role
from kneemetry.context import AppContext
from kneemetry.db.study_tables import Delivery, Job, JobEvent, JobState
from kneemetry.repositories import endpoints, heartbeats, outbox

_UNFINISHED_JOB_STATES = (JobState.RECEIVING, JobState.QUEUED, JobState.RUNNING, JobState.SENDING)


@dataclass(frozen=True)
class SiteMetricsCollector(Collector):
    """A Prometheus collector that queries the database and the file store on each scrape."""

    context: AppContext

    def collect(self) -> Iterator[Metric]:
        with self.context.database.begin_read() as session:
            yield from self.context.metrics.read_site_totals(session)
            yield self._collect_job_counts(session)
            yield self._collect_oldest_job_ages(session)
            yield self._collect_delivery_counts(session)
        yield self._collect_process_counts()
        free_bytes, reserve_bytes = self.context.file_store.get_free_bytes(), self.context.settings.reserve_gb * 1e9
        yield GaugeMetricFamily("kneemetry_disk_free_bytes", "Free disk space in the data directory.", free_bytes)
        yield GaugeMetricFamily("kneemetry_disk_reserve_bytes", "Minimum free space to accept images.", reserve_bytes)

    def _collect_job_counts(self, session: Session) -> Metric:
        gauge = GaugeMetricFamily("kneemetry_jobs", "Jobs that are not finished.", labels=["state"])
        for state in (*_UNFINISHED_JOB_STATES, JobState.AWAITING_REVIEW, JobState.FAILED):
            gauge.add_metric([state], session.scalar(select(func.count()).where(Job.state == state)) or 0)
        return gauge

    def _collect_oldest_job_ages(self, session: Session) -> Metric:
        """Return the maximum job age per state, measured from the last RECEIVING event because retries reset
        `updated_at`.
        """
        description = "The longest time since a job in this state began to receive its images."
        now = self.context.database.now()
        gauge = GaugeMetricFamily("kneemetry_oldest_job_age_seconds", description, labels=["state"])
        receive_start = select(func.max(JobEvent.at)).where(
            JobEvent.job_id == Job.id, JobEvent.state == JobState.RECEIVING
        )
        for state in _UNFINISHED_JOB_STATES:
            oldest_start = session.scalar(select(func.min(receive_start.scalar_subquery())).where(Job.state == state))
            gauge.add_metric([state], max((now - (oldest_start or now)).total_seconds(), 0))
        return gauge

    def _collect_delivery_counts(self, session: Session) -> Metric:
        gauge = GaugeMetricFamily("kneemetry_deliveries", "Results not yet delivered.", labels=["destination", "state"])
        counts = {
            (name, state): 0
            for name in endpoints.get_destinations(self.context.database, self.context.settings)
            for state in outbox.UNDELIVERED_STATES
        }
        group_columns = Delivery.destination_name, Delivery.state
        rows = session.execute(
            select(*group_columns, func.count())
            .where(Delivery.state.in_(outbox.UNDELIVERED_STATES))
            .group_by(*group_columns)
        )
        for labels, count in (counts | {(name, state): count for name, state, count in rows}).items():
            gauge.add_metric(labels, count)
        return gauge

    def _collect_process_counts(self) -> Metric:
        gauge = GaugeMetricFamily("kneemetry_processes", "Running processes.", labels=["role", "device"])
        counts = Counter(
            (process.role, process.device or "") for process in heartbeats.list_live_processes(self.context.database)
        )
        running_roles = {role for role, _ in counts}
        for labels in [*counts, *((role, "") for role in Role if role not in running_roles)]:
            gauge.add_metric(labels, counts[labels])
        return gauge
