import pytest
from pydicom import uid
from sqlalchemy import select

from factories import build_mr_series, build_radiograph, set_attributes
from kneemetry.db.base import OrmBase
from kneemetry.services import retention

DAY_SECONDS = 86_400
PATIENT_ATTRIBUTES = {"PatientName": "Secret^Name", "PatientID": "Secret-1", "AccessionNumber": "Secret-2"}
PATIENT_ATTRIBUTES |= {"SeriesDescription": "Secret knee", "StudyInstanceUID": "1.2.99999999", "StudyDate": "20231224"}


def run_retention_after(harness, days: float) -> None:
    harness.advance_clock(days * DAY_SECONDS)
    retention.apply_retention(harness.context)


def assert_patient_data_erased(harness) -> None:
    with harness.context.database.begin_read() as session:
        rows = repr([session.execute(select(table)).all() for table in OrmBase.metadata.sorted_tables]).encode()
    on_disk = b"".join(path.read_bytes() for path in harness.settings.data_dir.rglob("*") if path.is_file())
    assert not [marker for marker in (b"Secret", b"1.2.99999999", b"20231224") if marker in rows + on_disk]
    assert not list(harness.settings.data_dir.glob("studies/*/*"))


def test_default_retention_removes_images_after_30_days_and_keeps_results(harness):
    image = build_radiograph()
    harness.process_images([image])
    harness.process_images([image], truncate_to=5000)
    harness.receive_images([build_radiograph()], truncate_to=400)
    before = harness.get_job()
    run_retention_after(harness, 29.9)
    assert len(harness.list_files()) == 6
    run_retention_after(harness, 0.2)
    assert (len(harness.list_files()), harness.get_job()) == (3, before | {"can_rerun": False})
    run_retention_after(harness, 10_000)
    assert all(
        harness.http.get(f"/api/v1/results/{dataset.SOPInstanceUID}").is_success for dataset in harness.pacs.stored
    )


def test_retention_period_forever_removes_nothing(make_harness):
    harness = make_harness(keep_images_days="forever")
    harness.process_images([build_radiograph()])
    run_retention_after(harness, 10_000)
    assert len(harness.list_files()) == 4


@pytest.mark.slow
@pytest.mark.parametrize("status", [0xA700, 0xA900], ids=["busy", "refused"])
def test_nothing_undelivered_or_unmeasured_is_removed(make_harness, status):
    harness = make_harness(keep_images_days=1, keep_records_days=1)
    harness.pacs.script = [status]
    harness.process_images([build_radiograph()])
    harness.receive_images([build_radiograph()])
    run_retention_after(harness, 100)
    assert len(harness.list_files()) == 5
    harness.http.post("/api/v1/jobs/1/retry")
    harness.measure_due_jobs()
    harness.send_due_deliveries()
    run_retention_after(harness, 0.9)
    assert len(harness.list_files()) == 8
    run_retention_after(harness, 0.2)
    assert (harness.list_files(), len(harness.pacs.list_reports())) == ([], 2)


def test_patient_details_are_erased_from_every_table_and_file(make_harness, database_url):
    harness = make_harness(keep_records_days=365, database_url=database_url)
    images = build_mr_series(**PATIENT_ATTRIBUTES)
    harness.process_images(images)
    harness.process_images([set_attributes(image, PatientID="Secret-3") for image in images])
    harness.receive_images(harness.pacs.stored)
    harness.receive_images(
        [build_radiograph(**PATIENT_ATTRIBUTES | {"StudyInstanceUID": "1.2.999999991", "SeriesInstanceUID": None})]
    )
    assert len(harness.list_jobs(accession="Secret-2")) == 2
    run_retention_after(harness, 366)
    assert_patient_data_erased(harness)
    harness.process_images([build_radiograph()])
    assert [(job["id"], job["patient_id"]) for job in harness.list_jobs()] == [(1, ""), (2, ""), (3, "P1")]


def test_erase_is_allowed_for_refused_study_but_not_during_delivery(harness):
    admin = harness.create_client("admin")
    harness.pacs.script = [0xA700, 0xA900]
    harness.process_images([build_radiograph(**PATIENT_ATTRIBUTES)])
    assert admin.post("/api/v1/jobs/1/erase").status_code == 409
    harness.advance_clock(2)
    harness.send_due_deliveries()
    assert [admin.post("/api/v1/jobs/1/erase").json()["patient_name"] for _ in range(2)] == ["", ""]
    assert_patient_data_erased(harness)


def test_resend_after_expiry_creates_no_revision_and_expires_again(make_harness):
    harness, images = make_harness(), build_mr_series()
    harness.process_images(images)
    run_retention_after(harness, 31)
    harness.process_images(images[:11])
    run_retention_after(harness, 29)
    assert (harness.get_job()["state"], len(harness.knee_analysis.analysed_patient_ids), len(harness.list_files())) == (
        "done",
        1,
        14,
    )
    run_retention_after(harness, 2)
    assert len(harness.list_files()) == 3


def test_late_image_is_not_measured_when_other_images_have_expired(harness):
    *first_images, late_image = build_mr_series()
    harness.process_images(first_images)
    run_retention_after(harness, 31)
    harness.process_images([late_image])
    assert (
        harness.get_job()["state"],
        len(harness.get_job()["reports"]),
        len(harness.knee_analysis.analysed_patient_ids),
    ) == ("failed", 1, 1)
    assert "Send the whole study again" in harness.get_job()["reason"]
    first_images[0].compress(uid.RLELossless, generate_instance_uid=False)
    harness.process_images([*first_images, late_image])
    assert (
        harness.get_job()["state"],
        len(harness.knee_analysis.analysed_patient_ids[1]),
        len(harness.pacs.list_reports()),
    ) == ("done", 12, 1)


def test_patient_correction_works_after_images_have_expired(make_harness):
    harness = make_harness()
    harness.process_images([image := build_radiograph()])
    run_retention_after(harness, 31)
    harness.process_images([set_attributes(image, PatientID="P2")])
    assert [len(job["reports"]) for job in harness.list_jobs()] == [0, 1]
    assert "PredecessorDocumentsSequence" in harness.pacs.list_reports()[1]


def test_audit_log_has_separate_retention_period(make_harness, database_url):
    harness = make_harness(keep_audit_days=40, database_url=database_url)
    harness.process_images([build_radiograph()])
    harness.get_job()
    run_retention_after(harness, 41)
    (entry,) = harness.create_client("admin").get("/api/v1/audit", params={"job": 1}).json()["entries"]
    assert (entry["actor"], entry["action"]) == ("retention:", "remove-images")
