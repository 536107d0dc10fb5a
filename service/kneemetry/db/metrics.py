"""Prometheus metrics. Each process counts in memory, and adds its increments to the database with each heartbeat."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from sqlalchemy import select
from sqlalchemy.orm import Session

from kneemetry.db.site_tables import MetricSample

_DURATION_BUCKETS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 2, 5, 10, 30, 60, 300, 1800)
_SampleKey = tuple[str, str]


class Metrics:
    """The counters and histograms of one process. Label values must never contain text from a sender."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._saved_totals: dict[_SampleKey, float] = {}
        self.stage_seconds = Histogram(
            "kneemetry_stage_seconds",
            "Duration in seconds, by processing stage.",
            ["stage"],
            registry=registry,
            buckets=_DURATION_BUCKETS_SECONDS,
        )
        self.received_objects = Counter(
            "kneemetry_objects", "Objects received, by status.", ["status"], registry=registry
        )
        self.refused_callers = Counter("kneemetry_strangers", "DICOM callers that were refused.", registry=registry)
        self.measurements = Counter(
            "kneemetry_measurements",
            "Measurement values, by analysis and outcome (reported or withheld).",
            ["analysis", "outcome"],
            registry=registry,
        )

    @contextmanager
    def collect_increments(self) -> Iterator[dict[_SampleKey, float]]:
        """Yield the increment of each sample since the last `with` block that exited without an exception."""
        totals = {
            (sample.name, json.dumps(sample.labels, sort_keys=True)): sample.value
            for family in self._registry.collect()
            for sample in family.samples
            if not sample.name.endswith("_created")
        }
        yield {
            key: value - self._saved_totals.get(key, 0)
            for key, value in totals.items()
            if value != self._saved_totals.get(key)
        }
        self._saved_totals = totals

    def read_site_totals(self, session: Session) -> Iterator[Metric]:
        """Yield each metric family with the stored totals of all processes."""
        rows = session.scalars(select(MetricSample).order_by(MetricSample.id)).all()
        for family in self._registry.collect():
            total = Metric(family.name, family.documentation, family.type)
            for row in rows:
                if row.name.rpartition("_")[0] == family.name:
                    total.add_sample(row.name, json.loads(row.labels), row.value)
            yield total


def add_increments(session: Session, increments: dict[_SampleKey, float]) -> None:
    """Add `increments`, keyed by sample name and JSON labels, to the stored totals."""
    rows = {(row.name, row.labels): row for row in session.scalars(select(MetricSample))} if increments else {}
    for (name, labels), increment in increments.items():
        row = rows.get((name, labels)) or MetricSample(name=name, labels=labels, value=0)
        row.value += increment
        session.add(row)
