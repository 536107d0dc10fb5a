"""The follow-up in the service: its creation, and its update after the prior has changed."""

import pytest
from pydicom import dcmread
from sqlalchemy import select

from backfill_helpers import mark_unsent
from factories import build_dataset, build_radiograph, set_attributes
from kneemetry.db.follow_up_tables import FollowUpCheck
from kneemetry.db.study_tables import Revision
from kneemetry.services import retention
from kneemetry.services.follow_up_checks import run_follow_up_checks

PRIOR_UID = "1.2.3.987654321"
DAY_SECONDS = 86_400


@pytest.fixture
def harness(make_harness, request):
    """A harness on SQLite, or on each database for a test that uses the fixture `database_url`."""
    return make_harness(
        database_url=request.getfixturevalue("database_url") if "database_url" in request.fixturenames else None
    )


@pytest.fixture
def prior():
    return build_radiograph(StudyInstanceUID=PRIOR_UID, StudyDate="20230301", AccessionNumber="PRIOR")


@pytest.fixture
def current():
    return build_radiograph(StudyDate="20240301", AccessionNumber="CURRENT")


def process_studies(harness, *images):
    """Process each of `images` as one study, and then run the follow-up checks until none remains."""
    for image in images:
        harness.process_images([image])
    for _ in range(3):
        run_follow_up_checks(harness.context)
        harness.measure_due_jobs()
        harness.send_due_deliveries()
    with harness.context.database.begin_read() as session:
        assert session.scalars(select(FollowUpCheck)).all() == []


def get_current_job(harness):
    return harness.list_jobs(accession="CURRENT")[-1]


def get_follow_up(harness):
    (report,) = get_current_job(harness)["reports"]
    return report["follow_up"]


def count_sent_reports(harness):
    return sum(report.AccessionNumber == "CURRENT" for report in harness.pacs.list_reports())


def review_report(harness, accession, action, shift_pixels=0):
    revision = harness.get_job(accession=accession)["revisions"][-1]
    landmark = revision["report"]["landmarks"]["v1"]
    edit = {"landmarks": {"v1": landmark | {"x": landmark["x"] + shift_pixels}}} if shift_pixels else {}
    body = {"reason": "Blurred."} if action == "reject" else edit
    client = harness.create_client("reviewer", f"user{revision['id']}")
    client.post(f"/api/v1/revisions/{revision['id']}/{action}", json=body).raise_for_status()
    process_studies(harness)


def erase_prior(harness):
    job_id = harness.get_job(accession="PRIOR")["id"]
    harness.create_client("admin").post(f"/api/v1/jobs/{job_id}/erase").raise_for_status()


def remove_images(harness):
    harness.advance_clock(31 * DAY_SECONDS)
    retention.apply_retention(harness.context)


def test_first_result_has_follow_up_and_resend_creates_nothing(harness, prior, current):
    process_studies(harness, prior, current)
    follow_up = get_follow_up(harness)
    assert (follow_up["prior"]["study"], follow_up["elapsed_days"]) == (PRIOR_UID, 366)
    assert follow_up["changes"]["HKA"]["difference"] == 0
    process_studies(harness, current, prior)
    assert count_sent_reports(harness) == 1
    assert harness.get_job(accession="PRIOR")["reports"][0]["follow_up"] is None


@pytest.mark.usefixtures("database_url")
def test_late_prior_revises_report_without_measuring_again(harness, prior, current):
    process_studies(harness, current)
    process_studies(harness, prior)
    assert get_follow_up(harness)["prior"]["study"] == PRIOR_UID
    assert get_current_job(harness)["revisions"][-1]["reason"] == "The comparison with an earlier result was added."
    assert (count_sent_reports(harness), len(harness.leg_analysis.analysed_patient_ids)) == (2, 2)
    process_studies(harness, build_radiograph(StudyDate="20220301"))
    assert count_sent_reports(harness) == 2


@pytest.mark.parametrize(
    "attributes",
    [
        {"IssuerOfPatientID": "OTHER"},
        {"IssuerOfPatientIDQualifiersSequence": [build_dataset(UniversalEntityID="1.9", UniversalEntityIDType="ISO")]},
        {"PatientSex": "M"},
        {"PatientBirthDate": "19800102"},
    ],
)
def test_stored_headers_distinguish_patients_with_one_id(harness, prior, current, attributes):
    qualifiers = [build_dataset(UniversalEntityID="1.8", UniversalEntityIDType="ISO")]
    for image in (prior, current):
        set_attributes(image, IssuerOfPatientID="SITE", IssuerOfPatientIDQualifiersSequence=qualifiers)
    process_studies(harness, set_attributes(prior, **attributes), current)
    assert get_follow_up(harness) is None


@pytest.mark.slow
def test_follow_up_follows_correction_and_rejection_of_prior(harness, prior, current):
    process_studies(harness, prior, current)
    review_report(harness, "PRIOR", "approve", shift_pixels=10)
    follow_up = get_follow_up(harness)
    assert follow_up["prior"]["is_verified"]
    assert abs(follow_up["changes"]["HKA"]["difference"]) > 2
    review_report(harness, "PRIOR", "reject")
    assert (get_follow_up(harness), count_sent_reports(harness)) == (None, 3)


def test_changes_follow_edited_landmarks(harness, prior, current):
    process_studies(harness, prior, current)
    review_report(harness, "CURRENT", "approve", shift_pixels=10)
    (report,) = get_current_job(harness)["reports"]
    change = report["follow_up"]["changes"]["HKA"]
    assert change["difference"] == pytest.approx(report["measurements"]["HKA"]["value"] - change["prior_value"])
    assert change["exceeds_interval"]
    assert count_sent_reports(harness) == 2


def test_verified_report_gets_no_unreviewed_follow_up(harness, prior, current):
    process_studies(harness, current)
    review_report(harness, "CURRENT", "approve")
    process_studies(harness, prior)
    assert (get_follow_up(harness), count_sent_reports(harness)) == (None, 2)


@pytest.mark.slow
def test_verified_report_loses_only_invalid_follow_up(harness, prior, current):
    process_studies(harness, prior, current)
    review_report(harness, "CURRENT", "approve")
    review_report(harness, "PRIOR", "approve")
    process_studies(harness, set_attributes(prior, AccessionNumber="REORDERED"))
    assert get_follow_up(harness)
    assert count_sent_reports(harness) == 2
    process_studies(harness, set_attributes(prior, PatientID="P2"))
    assert (get_follow_up(harness), get_current_job(harness)["review"]) == (None, "approved")
    assert count_sent_reports(harness) == 3


@pytest.mark.parametrize("is_approved", [False, True])
def test_corrected_identity_of_current_study_removes_follow_up(harness, prior, current, is_approved):
    process_studies(harness, prior, current)
    if is_approved:
        review_report(harness, "CURRENT", "approve")
    process_studies(harness, set_attributes(current, PatientID="P2"))
    assert get_follow_up(harness) is None
    assert PRIOR_UID not in str(harness.get_job(patient_id="P2"))


@pytest.mark.usefixtures("database_url")
@pytest.mark.slow
def test_erasure_removes_prior_from_all_revisions_and_documents(harness, prior, current):
    process_studies(harness, prior, current)
    review_report(harness, "CURRENT", "approve", shift_pixels=10)
    erase_prior(harness)
    with harness.context.database.begin_read() as session:
        revisions = session.scalars(select(Revision)).all()
        assert PRIOR_UID not in str([(row.report, row.automatic, row.proposal) for row in revisions])
    contents = [path.read_bytes() for path in harness.settings.data_dir.rglob("*") if path.is_file()]
    assert not any(text in content for content in contents for text in (PRIOR_UID.encode(), b"2023-03-01"))
    documents = [dcmread(path) for path in harness.list_files()]
    assert [len(document.ContentSequence) for document in documents if document.Modality == "SR"] == [0, 0]
    key_images = [document for document in documents if "PixelData" in document and document.Modality != "DX"]
    assert [key_image.pixel_array.max() for key_image in key_images] == [0, 0]
    process_studies(harness)
    job = get_current_job(harness)
    assert (job["state"], job["review"], count_sent_reports(harness)) == ("done", "approved", 3)
    assert harness.pacs.list_reports()[-1].ContentSequence


def test_erasure_after_image_removal_blocks_resend_until_images_return(harness, prior, current):
    process_studies(harness, prior, current)
    remove_images(harness)
    erase_prior(harness)
    process_studies(harness)
    job = get_current_job(harness)
    assert (job["state"], get_follow_up(harness)) == ("done", None)
    assert harness.http.post(f"/api/v1/jobs/{job['id']}/resend", json={}).status_code == 409
    process_studies(harness, current)
    assert count_sent_reports(harness) == 2


def test_invalid_follow_up_after_image_removal_fails_job_until_images_return(harness, prior, current):
    process_studies(harness, prior, current)
    remove_images(harness)
    review_report(harness, "PRIOR", "reject")
    job = get_current_job(harness)
    assert (job["state"], get_follow_up(harness)) == ("failed", None)
    assert "Send the whole study again" in job["reason"]
    process_studies(harness, current)
    assert (get_current_job(harness)["state"], count_sent_reports(harness)) == ("done", 2)


def test_unsent_backfill_revises_only_unsent_reports(harness, prior, current):
    earliest = build_radiograph(StudyDate="20220301")
    for image in (prior, earliest):
        mark_unsent(harness, image.StudyInstanceUID)
    process_studies(harness, current, prior, earliest)
    assert (get_follow_up(harness), len(harness.pacs.list_reports())) == (None, 1)
    assert harness.get_job(accession="PRIOR")["reports"][0]["follow_up"]["prior"]["study"] == earliest.StudyInstanceUID


def test_follow_up_from_unsent_backfill_is_kept_and_updated(harness, prior, current):
    mark_unsent(harness, PRIOR_UID)
    process_studies(harness, prior, current)
    assert (get_follow_up(harness)["prior"]["study"], count_sent_reports(harness)) == (PRIOR_UID, 1)
    review_report(harness, "PRIOR", "reject")
    assert (get_follow_up(harness), count_sent_reports(harness)) == (None, 2)
