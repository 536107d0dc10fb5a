import errno
import logging
import os
import subprocess
import sys

import pytest
from pydicom import uid
from sqlalchemy.exc import OperationalError

from factories import build_radiograph
from kneemetry.config.log_config import _RedactingFormatter
from kneemetry.errors import DeviceError
from kneemetry.repositories import leases


@pytest.mark.parametrize("pacs_syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_study_is_measured_and_sent_to_pacs(make_harness, database_url, pacs_syntax):
    harness = make_harness(database_url=database_url, pacs_syntax=pacs_syntax)
    harness.process_images([build_radiograph()])
    job = harness.get_job()
    assert [event["state"] for event in job["events"]] == ["receiving", "queued", "running", "sending", "done"]
    assert "HKA" in job["reports"][0]["measurements"]
    assert [dataset.Modality for dataset in harness.pacs.stored][:2] == ["SR", "PR"]
    assert harness.pacs.stored[0].file_meta.TransferSyntaxUID == pacs_syntax
    stored_uids = [dataset.SOPInstanceUID for dataset in harness.pacs.stored]
    assert [delivery["result_uid"] for delivery in job["deliveries"]] == stored_uids


def test_without_destination_results_are_kept(make_harness):
    harness = make_harness(destination=None)
    harness.process_images([build_radiograph()])
    job = harness.get_job()
    assert (job["state"], job["deliveries"], len(job["revisions"][0]["results"])) == ("done", [], 3)


def test_study_rejected_by_analysis_is_skipped_with_reason(harness):
    harness.leg_analysis.skip_reason = "The ankle is not on the film."
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], harness.get_job()["reason"]) == ("skipped", "The ankle is not on the film.")
    assert harness.pacs.stored == []


def test_duplicate_task_measures_once(harness):
    (job_id,) = harness.receive_images([build_radiograph()])
    harness.leg_analysis.on_analyse = lambda: harness.measurement_worker.measure_job(job_id)
    harness.measurement_worker.measure_job(job_id)
    harness.measurement_worker.measure_job(job_id)
    assert len(harness.leg_analysis.analysed_patient_ids) == 1


def test_renewed_lease_does_not_expire(harness):
    (job_id,) = harness.receive_images([build_radiograph()])
    claim = leases.claim_job(harness.context.database, harness.context.metrics, job_id, "cpu")
    for _ in range(3):
        harness.advance_clock(20)
        leases.renew_lease(harness.context.database, claim)
    assert harness.get_job()["state"] == "running"


def test_job_fails_after_three_worker_crashes(harness):
    (job_id,) = harness.receive_images([build_radiograph()])
    for _ in range(3):
        assert leases.claim_job(harness.context.database, harness.context.metrics, job_id, "cpu")
        harness.advance_clock(31)
    assert harness.get_job()["state"] == "failed"
    assert harness.get_job()["reason"].startswith("Gave up after 3 attempts. The worker stopped")


def test_worker_with_expired_lease_creates_no_revision(harness):
    harness.leg_analysis.on_analyse = lambda: harness.advance_clock(31)
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], harness.get_job()["revisions"], harness.pacs.stored) == ("queued", [], [])


def test_images_received_during_measurement_are_included_in_next_run(harness, study):
    harness.leg_analysis.on_analyse = lambda: harness.receive_images([build_radiograph(**study)])
    harness.process_images([build_radiograph(**study)])
    harness.leg_analysis.on_analyse = lambda: None
    harness.measure_due_jobs()
    assert [revision["number"] for revision in harness.get_job()["revisions"]] == [1, 1]


def test_analysis_error_is_retried_and_shown_but_its_message_is_not_logged(harness, caplog):
    image = build_radiograph(PatientName="Secret^Name")
    harness.leg_analysis.on_analyse = lambda: int(str(image.PatientName))
    caplog.handler.setFormatter(_RedactingFormatter())
    caplog.set_level(logging.INFO, "kneemetry")
    harness.receive_images([image])
    for _ in range(4):
        harness.measure_due_jobs()
        harness.advance_clock(10)
    assert (harness.get_job()["state"], len(harness.leg_analysis.analysed_patient_ids)) == ("failed", 3)
    assert "Secret^Name" in harness.get_job()["reason"]
    assert "ValueError" in caplog.text
    assert "Secret" not in caplog.text

    harness.leg_analysis.on_analyse = lambda: None
    assert harness.http.post(f"/api/v1/jobs/{harness.get_job()['id']}/retry").json()["state"] == "queued"
    harness.measure_due_jobs()
    assert harness.get_job()["state"] == "sending"


def test_missing_image_file_fails_attempt(make_harness, study):
    harness = make_harness()
    harness.receive_images([build_radiograph(**study)])
    next(harness.settings.data_dir.rglob("*.dcm")).unlink()
    harness.measure_due_jobs()
    assert harness.get_job()["reason"].startswith("A stored image is missing")


def test_corrupted_image_file_is_not_measured(make_harness):
    harness = make_harness()
    harness.receive_images([build_radiograph()])
    (file,) = harness.list_files()
    file.write_bytes(file.read_bytes()[:-2] + b"??")
    harness.measure_due_jobs()
    assert harness.get_job()["reason"].startswith("A stored image is missing or damaged")
    assert harness.leg_analysis.analysed_patient_ids == []


def test_time_limit_terminates_worker_that_holds_gil():
    script = """
import ctypes
from kneemetry.workers.measure_task import enforce_time_limit
with enforce_time_limit(0.1):
    ctypes.PyDLL(None).sleep(100)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, "Timeout" in process.stderr) == (1, True)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), OperationalError("", {}, Exception())])
def test_full_disk_or_database_outage_does_not_count_as_attempt(make_harness, error):
    def raise_error():
        raise error

    harness = make_harness()
    harness.leg_analysis.on_analyse = raise_error
    harness.receive_images([build_radiograph()])
    for _ in range(5):
        harness.measure_due_jobs()
        harness.advance_clock(30)
    assert (harness.get_job()["state"], len(harness.leg_analysis.analysed_patient_ids)) == ("queued", 5)


@pytest.mark.parametrize(("crashed", "expected_attempts"), [(True, 1), (False, 0)])
def test_lease_of_exited_worker_is_released_immediately(harness, crashed, expected_attempts):
    leases.claim_job(
        harness.context.database, harness.context.metrics, harness.receive_images([build_radiograph()])[0], "cpu"
    )
    leases.release_process_leases(harness.context.database, os.getpid() // 10, crashed=crashed)
    assert harness.get_job()["state"] == "running"
    leases.release_process_leases(harness.context.database, os.getpid(), crashed=crashed)
    assert (harness.get_job()["state"], harness.get_job()["attempts"]) == ("queued", expected_attempts)


def test_nul_character_is_removed_from_job_reason(harness):
    harness.leg_analysis.skip_reason = "The description is \0."
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], harness.get_job()["reason"]) == ("skipped", "The description is .")


@pytest.mark.slow
def test_concurrent_read_modify_write_loses_no_update(make_harness):
    harness = make_harness(destination=None)
    (job_id,) = harness.receive_images([build_radiograph()])
    script = f"""
from kneemetry.context import AppContext
from kneemetry.config.settings import Settings
database = AppContext(Settings(data_dir={str(harness.settings.data_dir)!r})).database
for _ in range(100):
    with database.lock_job({job_id}) as (_, job):
        job.attempts += 1
"""
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert harness.get_job()["attempts"] == 400


def test_gpu_failure_requeues_job_and_is_reraised(harness):
    def raise_error():
        raise DeviceError("The GPU failed: CUDA failure 700.")

    harness.leg_analysis.on_analyse = raise_error
    (job_id,) = harness.receive_images([build_radiograph()])
    with pytest.raises(DeviceError):
        harness.measurement_worker.measure_job(job_id)
    assert (harness.get_job()["state"], harness.get_job()["reason"]) == ("queued", "The GPU failed: CUDA failure 700.")
