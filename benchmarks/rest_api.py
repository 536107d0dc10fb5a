"""REST API response times over HTTP, including the audit entry, with 2,000 and with 1,000,000 jobs."""

import random
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sqlalchemy import text

import peers
from benchmarks.harness import run_service
from benchmarks.runner import BenchmarkRunner
from kneemetry.config.settings import Settings
from kneemetry.context import AppContext
from kneemetry.db.migration import upgrade_schema

_NOW = "CURRENT_TIMESTAMP"
_POPULATE_STATEMENTS = [
    f"""INSERT INTO studies (id, uid, identity, patient_id, patient_name, accession, date, received_at, details_since)
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < :studies)
    SELECT i, '1.2.' || i, 'i', 'P' || (i / 3), 'Some^Name', 'A' || i, '20250101', {_NOW}, {_NOW} FROM n""",
    f"""INSERT INTO jobs (study_id, analysis, state, attempts, reassigned, inputs, skipped, created_at, updated_at)
    SELECT id, analysis, CASE WHEN id % 1000 = 0 THEN 'failed' ELSE 'done' END, 1, FALSE, '{{}}', '[]', {_NOW}, {_NOW}
    FROM studies, (SELECT 'trochlea' AS analysis UNION SELECT 'patellar-height') AS analyses ORDER BY id""",
]
_REQUESTS = {
    "by accession": lambda n: f"/api/v1/jobs?accession=A{n}",
    "first page": lambda n: "/api/v1/jobs",
    "accession, done": lambda n: f"/api/v1/jobs?accession=A{n}&state=done",
    "by patient": lambda n: f"/api/v1/jobs?patient_id=P{n // 3}",
    "failed": lambda n: "/api/v1/jobs?state=failed",
    "random page": lambda n: f"/api/v1/jobs?before={2 * n}",
    "metrics": lambda n: "/metrics",
}


def populate_database(data_dir: Path, study_count: int, database_url: str | None = None) -> AppContext:
    """Create a database with `study_count` studies and two finished jobs for each.

    Study n has the accession number `A{n}` and the patient ID `P{n // 3}`.
    """
    context = AppContext(Settings(data_dir=data_dir, database_url=database_url))
    upgrade_schema(context.database)
    with context.database.begin_write() as session:
        # In production, PostgreSQL's autovacuum runs ANALYZE.
        for statement in [*_POPULATE_STATEMENTS, *(["ANALYZE"] if database_url else [])]:
            session.execute(text(statement), {"studies": study_count})
    return context


def run_benchmark(runner: BenchmarkRunner) -> None:
    large_study_count = 2000 if runner.quick else 500_000
    with ExitStack() as stack:
        databases, services = [("SQLite", 1000, None), ("SQLite", large_study_count, None)], {}
        if shutil.which("postgres"):
            databases.append(("PostgreSQL", large_study_count, stack.enter_context(peers.run_postgres())))
        for name, study_count, url in databases:
            (directory := runner.directory / f"{name}-{study_count}").mkdir()
            populate_database(directory / "data", study_count, url).database.engine.dispose()
            harness = stack.enter_context(run_service(directory, "web", database_url=url or ""))
            services[f"{name}, {2 * study_count:,} jobs"] = harness.service, study_count
        for title, build_path in _REQUESTS.items():
            candidates = {name: partial(_request_path, *arguments, build_path) for name, arguments in services.items()}
            runner.compare_timings(title, candidates, round_count=30)


def _request_path(service: peers.ServiceProcess, study_count: int, build_path: Callable[[int], str]) -> None:
    """Request a path for a random study.

    The client address varies, because the audit trail merges repeated requests.
    """
    url, address = build_path(random.randrange(100, study_count)), f"2001:db8::{random.getrandbits(16):x}"
    response = service.http.get(url, headers={"X-Forwarded-For": address}).raise_for_status()
    assert "trochlea" in response.text or url == "/metrics"
