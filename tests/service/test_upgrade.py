"""Data directories that previous releases wrote, with the API responses that those releases gave."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from pydicom import dcmread, uid
from sqlalchemy import text

from kneemetry.config.settings import Settings
from kneemetry.context import AppContext
from kneemetry.db.base import OrmBase
from kneemetry.runtime import diagnostics
from kneemetry.services import retention
from kneemetry.web.dependencies import get_api_token

YEAR_SECONDS = 365 * 86_400


@pytest.fixture
def recorded_responses(tmp_path, database_url, release):
    dialect = "postgresql" if database_url else "sqlite"
    shutil.unpack_archive(Path(__file__).with_name("released") / f"{release}-{dialect}.tar.xz", tmp_path)
    if database_url:
        subprocess.run(["psql", "-q", "-v", "ON_ERROR_STOP=1", "-f", tmp_path / "ledger.sql", database_url], check=True)
    return json.loads((tmp_path / "answers.json").read_text())


def restrict_fields(new, old):
    """Return `new` with only the fields that `old` has, recursively."""
    if isinstance(old, dict):
        return {key: restrict_fields(new[key], value) for key, value in old.items()}
    return [restrict_fields(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.4.0", "0.5.0", "0.7.0"])
def test_released_data_directory_is_upgraded_and_pending_jobs_finish(
    recorded_responses, make_harness, database_url, tmp_path, release
):
    token = (tmp_path / "data/api-token").read_text().strip()
    harness = make_harness(database_url=database_url, pacs_syntax=uid.ImplicitVRLittleEndian)
    with harness.context.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), OrmBase.metadata) == []
    responses = {"jobs": harness.list_jobs(), "discards": harness.http.get("/api/v1/discards").json()["discards"]}
    assert restrict_fields(responses, recorded_responses) == recorded_responses
    states = {job["state"] for job in responses["jobs"]}
    assert states == {"done", "skipped", "failed", "sending", "queued", "receiving"}
    assert get_api_token(Settings(data_dir=harness.settings.data_dir)) == token
    for job in responses["jobs"]:
        for result in (result for revision in job["revisions"] for result in revision["results"]):
            stored = dcmread(io.BytesIO(harness.http.get(f"/api/v1/results/{result['uid']}").content))
            assert (stored.SOPInstanceUID, stored.PatientName) == (result["uid"], job["patient_name"])

    datasets = map(dcmread, harness.list_files())
    images = [dataset for dataset in datasets if dataset.get("AccessionNumber") == "DONE" and dataset.Modality == "MR"]
    harness.http.post(f"/api/v1/jobs/{harness.get_job(accession='PARKED')['id']}/retry")
    harness.advance_clock(3600)
    harness.process_images(images)
    # Only the 0.4.0 archive has an approved result that has not been sent.
    expected = ["APPROVE"] * (release == "0.4.0") + ["PARKED", "QUEUED", "RECEIVING", "UNSENT"]
    assert sorted(report.AccessionNumber for report in harness.pacs.list_reports()) == expected
    assert (len(images), {job["state"] for job in harness.list_jobs()}) == (12, {"done", "skipped"})


@pytest.mark.parametrize("release", ["0.2.0"])
def test_upgraded_reports_can_be_searched_and_corrected(recorded_responses, make_harness, database_url):
    harness = make_harness(database_url=database_url)
    for job in harness.list_jobs():
        stored = {
            (key, measurement["finding"])
            for report in job["reports"]
            for key, measurement in report["measurements"].items()
            if measurement["finding"]
        }
        assert {(finding["measurement"], finding["finding"]) for finding in job["findings"]} == stored
        assert job["review"] == ("unreviewed" if job["reports"] else None)
    job, admin = harness.get_job(q="山田", date_from="2024-03-01", finding="normal"), harness.create_client("admin")
    landmark, path = job["reports"][0]["landmarks"]["T4"], f"/api/v1/revisions/{job['revisions'][0]['id']}/approve"
    (report,) = admin.post(path, json={"landmarks": {"T4": landmark | {"y": landmark["y"] + 0.5}}}).json()["reports"]
    before, after = (version["measurements"]["TGD"]["value"] for version in (job["reports"][0], report))
    assert after - before == pytest.approx(2, abs=0.11)
    plan, _ = admin.get("/api/v1/destinations").json()["destinations"]
    assert (plan["address"], plan["commitment"], plan["after_review"]) == ("PLAN@127.0.0.1:1", True, False)


@pytest.mark.parametrize("release", ["0.5.0"])
def test_stored_borderline_findings_can_be_searched(recorded_responses, make_harness, database_url):
    harness = make_harness(database_url=database_url)
    expected = {
        job["id"]
        for job in recorded_responses["jobs"]
        if any(item["finding"] == "borderline" for report in job["reports"] for item in report["measurements"].values())
    }
    assert expected
    for query in ({"finding": "borderline"}, {"borderline": True}):
        assert {job["id"] for job in harness.list_jobs(**query)} == expected


@pytest.mark.parametrize("release", ["0.1.0", "0.5.0"])
def test_upgraded_reports_are_in_cohorts_and_trends(recorded_responses, make_harness, database_url):
    harness = make_harness(database_url=database_url)
    reports = [report for job in recorded_responses["jobs"] for report in job["reports"]]
    assert reports
    for key in {key for report in reports for key in (*report["measurements"], *report["withheld"])}:
        values = [report["measurements"][key]["value"] for report in reports if key in report["measurements"]]
        expected = len(values), sum(key in report["withheld"] for report in reports)
        cohort = harness.http.get(f"/api/v1/cohort?measurement={key}").json()
        (week,) = harness.http.get(f"/api/v1/trend?measurement={key}").json()["weeks"]
        assert (cohort["count"], cohort["withheld_count"]) == (week["count"], week["withheld_count"]) == expected
        assert (week["scanner"], week["week"]) == ("Sender SCANNER", "2024-02-26")
        if cohort["summary"]:
            assert week["mean"] == pytest.approx(sum(values) / len(values), abs=1e-3)


@pytest.mark.parametrize("release", ["0.5.0"])
def test_upgraded_discard_has_patient_of_its_study(recorded_responses, make_harness, database_url, tmp_path):
    database = AppContext(Settings(data_dir=tmp_path / "data", database_url=database_url)).database
    job = recorded_responses["jobs"][0]
    with database.begin_write() as session:
        session.execute(text("UPDATE discards SET study_uid = :uid"), {"uid": job["study_uid"]})
    database.engine.dispose()
    http = make_harness(database_url=database_url).http
    discards = http.get("/api/v1/discards", params={"q": job["patient_name"]}).json()["discards"]
    assert {discard["accession"] for discard in discards} == {job["accession"]}


@pytest.mark.parametrize("release", ["0.1.0"])
def test_upgraded_images_are_kept_until_retention_period_is_set(recorded_responses, make_harness, database_url):
    harness = make_harness(database_url=database_url)
    before = set(harness.list_files())
    harness.advance_clock(10 * YEAR_SECONDS)
    retention.apply_retention(harness.context)
    assert set(harness.list_files()) == before
    assert diagnostics._check_retention(harness.settings)[0] == "warning"

    configured = make_harness(database_url=database_url, keep_images_days=30)
    configured.advance_clock(10 * YEAR_SECONDS)
    retention.apply_retention(configured.context)
    assert len(before - set(harness.list_files())) == 12 + 2 + 3 + 1  # DONE, CORRECTED, SKIPPED and BROKEN.
