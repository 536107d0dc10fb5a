"""Retrieval of prior studies from a real Orthanc."""

from types import SimpleNamespace

import pytest

import peers
from factories import build_mr_series, build_radiograph
from kneemetry.demo.scenario import find_free_ports
from kneemetry.repositories import prior_fetches
from kneemetry.services.follow_up_checks import run_follow_up_checks
from kneemetry.services.prior_retrieval import fetch_due_priors
from kneemetry.workers.sweeper import Sweeper


def run_pipeline(harness):
    for _ in range(3):
        run_follow_up_checks(harness.context)
        fetch_due_priors(harness.context)
        harness.advance_clock(harness.settings.quiet_seconds)
        harness.measure_due_jobs()
        harness.send_due_deliveries()


def build_leg_study(accession, study_date, description="XR Long leg standing", **attributes):
    return build_radiograph(AccessionNumber=accession, StudyDate=study_date, StudyDescription=description, **attributes)


@pytest.mark.slow
@pytest.mark.needs("Orthanc")
@pytest.mark.parametrize("protocol", ["c-move", "dicomweb"])
def test_latest_plausible_prior_is_fetched_compared_and_not_sent(make_harness, tmp_path, protocol):
    (port,) = find_free_ports(1)
    orthanc = peers.Orthanc(tmp_path, port, Plugins=[peers.Orthanc.DICOMWEB_PLUGIN])
    harness = make_harness(dicom_port=port, **orthanc.get_fetch_settings(protocol), fetch_priors=True)
    harness.start_listener()
    prior = build_leg_study("PRIOR", "20230301")
    distractors = [
        build_leg_study("OLDER", "20220301"),
        build_leg_study("CHEST", "20230401", "XR Chest"),
        build_leg_study("LEFT", "20230402", "XR Long leg left"),
        build_leg_study("NAMESAKE", "20230403", PatientBirthDate="19550505"),
        build_leg_study("OTHER", "20230404", PatientID="P10"),
        build_leg_study("LATER", "20240401"),
        build_mr_series(StudyDate="20230405", StudyDescription="MR long leg", AccessionNumber="MR")[0],
    ]
    with orthanc.run_server():
        orthanc.upload_images([prior, *distractors])
        harness.process_images([build_leg_study("CURRENT", "20240301")])
        assert len(harness.pacs.list_reports()) == 1
        Sweeper(harness.context, SimpleNamespace()).run_sweep()
        peers.wait_until(lambda: harness.list_jobs(state="queued"))
        run_pipeline(harness)
    current_job, prior_job = harness.list_jobs()
    assert current_job["reports"][0]["follow_up"]["prior"]["study"] == prior.StudyInstanceUID
    assert [report.AccessionNumber for report in harness.pacs.list_reports()] == ["CURRENT", "CURRENT"]
    assert (prior_job["state"], prior_job["deliveries"]) == ("done", [])
    assert "fetched for a comparison" in prior_job["reason"]
    harness.http.post(f"/api/v1/jobs/{prior_job['id']}/resend", json={}).raise_for_status()
    harness.send_due_deliveries()
    assert harness.pacs.list_reports()[-1].AccessionNumber == "PRIOR"


@pytest.mark.parametrize(("fetch_priors", "expected_count"), [(False, 0), (True, prior_fetches.MAX_ATTEMPTS)])
def test_pacs_without_query_support_does_not_affect_result(make_harness, caplog, fetch_priors, expected_count):
    harness = make_harness(fetch_priors=fetch_priors)
    harness.process_images([build_leg_study("CURRENT", "20240301")])
    for _ in range(prior_fetches.MAX_ATTEMPTS + 1):
        run_pipeline(harness)
        harness.advance_clock(prior_fetches.RETRY_DELAY.total_seconds())
    assert caplog.text.count("the prior study was not fetched") == expected_count
    assert (harness.get_job()["state"], len(harness.pacs.list_reports())) == ("done", 1)
