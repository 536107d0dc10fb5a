"""Tests of the Prometheus metrics."""

import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy.exc import OperationalError

from factories import build_radiograph
from kneemetry.context import AppContext
from kneemetry.repositories import heartbeats
from peers import wait_until


def scrape_metrics(harness) -> dict[tuple, float]:
    families = text_string_to_metric_families(harness.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name.removeprefix("kneemetry_"), *sample.labels.values()): sample.value for sample in samples}


@pytest.mark.needs("promtool")
def test_metrics_report_stages_oldest_job_and_withheld_count(harness):
    harness.start_listener()
    harness.leg_analysis.report_fields = {"landmark_errors": {"v2": "The shaft is hidden."}}
    harness.store_images([build_radiograph(PatientID="Secret")], "SECRET")
    wait_until(lambda: harness.enqueued_job_ids)
    harness.process_images([])
    harness.pacs.script = [0xA700] * 2
    harness.process_images([build_radiograph()])
    harness.advance_clock(100)
    harness.send_due_deliveries()
    heartbeats.send_heartbeat(harness.context.database, harness.context.metrics, "worker", 1, "cpu")
    samples, reports = scrape_metrics(harness), [job["reports"][0] for job in harness.list_jobs()]
    counts = {stage: samples["stage_seconds_count", stage] for stage in ("store", "wait", "read", "analyse", "encode")}
    assert counts == {"store": 1, "wait": 2, "read": 2, "analyse": 2, "encode": 2}
    assert samples["stage_seconds_sum", "analyse"] > 0 < samples["stage_seconds_count", "turnaround"]
    assert (
        samples["measurements_total", "long-leg", "withheld"] == sum(len(report["withheld"]) for report in reports) > 0
    )
    assert samples["measurements_total", "long-leg", "reported"] == sum(
        len(report["measurements"]) for report in reports
    )
    assert (samples["jobs", "sending"], samples["oldest_job_age_seconds", "sending"]) == (1, 115)
    assert (samples["deliveries", "default", "pending"], samples["objects_total", "0000"]) == (3, 1)
    assert (samples["processes", "cpu", "worker"], samples["processes", "", "sender"]) == (1, 0)
    exposition = harness.http.get("/metrics").text
    assert "secret" not in exposition.lower()
    subprocess.run(["promtool", "check", "metrics"], input=exposition, text=True, check=True)


def test_counters_sum_across_processes_and_persist_after_database_outage(harness, monkeypatch):
    def raise_database_error(*_):
        raise OperationalError("", {}, Exception())

    other_context = AppContext(harness.settings, harness.context.database.now)
    for context in (harness.context, other_context):
        context.metrics.refused_callers.inc(2)
    with monkeypatch.context() as patch, pytest.raises(OperationalError):  # noqa: PT012
        patch.setattr(heartbeats, "add_increments", raise_database_error)
        heartbeats.send_heartbeat(other_context.database, other_context.metrics, "listener", 2)
    for context in (harness.context, other_context, other_context):
        heartbeats.send_heartbeat(context.database, context.metrics, "listener", 1)
    other_context.database.engine.dispose()
    assert scrape_metrics(harness)["strangers_total",] == 4
