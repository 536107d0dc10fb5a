"""Tests of the REST API's documentation page, health check, job search, pagination and site token."""

import io
import re
import stat

import pytest
from pydicom import dcmread
from sqlalchemy import event

from factories import build_radiograph
from kneemetry.config.settings import Settings
from kneemetry.repositories import heartbeats
from kneemetry.web.dependencies import get_api_token, get_api_token_path


@pytest.fixture
def http_client(make_harness):
    return make_harness(destination=None).http


def test_docs_page_loads_only_local_resources(http_client):
    links = re.findall(r'(?:src|href)="([^"]+)"', http_client.get("/docs").text)
    assert links
    assert all(link.startswith("/") and http_client.get(link).status_code == 200 for link in links)


def test_health_check_requires_listener_heartbeat(harness):
    assert harness.http.get("/healthz").status_code == 503
    heartbeats.send_heartbeat(harness.context.database, harness.context.metrics, "listener", 1)
    assert harness.http.get("/healthz").status_code == 200
    harness.advance_clock(31)
    assert harness.http.get("/healthz").status_code == 503


def test_filters_match_exactly_and_escape_special_characters(harness):
    accession = "O'Neil%; --"
    harness.receive_images([build_radiograph(AccessionNumber=accession, PatientID="P2", StudyInstanceUID="1.2")])
    harness.receive_images([build_radiograph(PatientName="A\0B")], released=False)
    for filters in ({"accession": accession}, {"patient_id": "P2"}, {"study_uid": "1.2"}, {"state": "queued"}):
        assert harness.get_job(**filters)["accession"] == accession
    assert harness.list_jobs(accession="%") == harness.list_jobs(accession="A1", patient_id="P2") == []
    assert len(harness.list_jobs(accession="", patient_id="", study_uid="", state="")) == 2


def test_job_search_query_plan_uses_indexes(make_harness):
    harness, executed_statements = make_harness(destination=None), []
    event.listen(
        harness.context.database.engine, "before_cursor_execute", lambda *args: executed_statements.append(args[2:4])
    )
    exact_filters, scan_filters = ("accession", "patient_id", "study_uid"), ("q", "finding", "date_from", "analysis")
    for name in exact_filters + scan_filters:
        executed_statements.clear()
        harness.list_jobs(state="done", **{name: "2025-01-01"})
        ((statement, values),) = [executed for executed in executed_statements if "FROM jobs" in executed[0]]
        with harness.context.database.engine.connect() as connection:
            _, _, first_step, *_ = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", values)
        assert first_step.detail.startswith(
            "SEARCH studies" if name in exact_filters else "SCAN jobs USING COVERING INDEX"
        ), name


def test_pagination_is_stable_when_jobs_are_added(harness):
    harness.receive_images([build_radiograph(AccessionNumber="A&B") for _ in range(4)] + [build_radiograph()])
    first_page = harness.http.get("/api/v1/jobs", params={"accession": "A&B", "limit": 2}).json()
    harness.receive_images([build_radiograph(AccessionNumber="A&B")])
    second_page = harness.http.get(first_page["next"]).json()
    assert [job["id"] for job in first_page["jobs"] + second_page["jobs"]] == [4, 3, 2, 1]
    assert second_page["next"] is None


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("jobs?acession=A1", 422),
        ("jobs?state=finished", 422),
        ("jobs?limit=0", 422),
        ("jobs?accession=%00", 422),
        (f"jobs?before={2**64}", 422),
        (f"jobs/{2**64}", 422),
        ("jobs/7", 404),
        ("results/1.2.3", 404),
        ("results/%00", 422),
    ],
)
def test_invalid_request_returns_error_detail(http_client, path, status):
    response = http_client.get(f"/api/v1/{path}")
    assert (response.status_code, bool(response.json()["detail"])) == (status, True)


def test_result_download_and_retry_of_finished_job(make_harness):
    harness = make_harness()
    harness.process_images([build_radiograph()])
    (sent,) = harness.pacs.list_reports()
    assert dcmread(io.BytesIO(harness.http.get(f"/api/v1/results/{sent.SOPInstanceUID}").content)) == sent
    assert harness.http.post("/api/v1/jobs/1/retry").status_code == 409
    assert harness.http.post("/api/v1/jobs/2/retry").status_code == 404


def test_api_token_is_created_once_with_owner_only_permissions(tmp_path):
    settings = Settings(data_dir=tmp_path / "one")
    token = get_api_token(settings)
    assert token == get_api_token(settings) != get_api_token(Settings(data_dir=tmp_path / "other"))
    assert stat.S_IMODE(get_api_token_path(settings).stat().st_mode) == 0o600
