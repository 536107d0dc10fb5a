"""Images that a PACS moves to another study, or rejects with a note, after they have been measured."""

from copy import deepcopy

import pytest
from pydicom import uid

import factories
from factories import build_dataset, build_mr_series, build_radiograph, build_texture, set_attributes
from kneemetry.accounts.audit import Actor
from kneemetry.imaging import Series
from kneemetry.services import retention

CORRECT_PATIENT = {"PatientID": "P2", "PatientName": "Right^One", "AccessionNumber": "A2", "StudyInstanceUID": "1.2.9"}


def move_images(images, **attributes):
    return [set_attributes(deepcopy(image), **CORRECT_PATIENT | attributes) for image in images]


def list_sent_reports(harness):
    """Return the patient ID of each SR that the PACS received, and whether it is a withdrawal."""
    return [
        (report.PatientID, report.SeriesDescription.startswith("WITHDRAWN")) for report in harness.pacs.list_reports()
    ]


def count_reports(harness):
    return [len(job["reports"]) for job in harness.list_jobs()]


def create_rejection_note(images, title_code):
    series = build_dataset(
        SeriesInstanceUID=images[0].SeriesInstanceUID,
        ReferencedSOPSequence=[build_dataset(ReferencedSOPInstanceUID=image.SOPInstanceUID) for image in images],
    )
    note = build_radiograph(
        SOPClassUID=uid.KeyObjectSelectionDocumentStorage,
        StudyInstanceUID=images[0].StudyInstanceUID,
        ConceptNameCodeSequence=[build_dataset(CodeValue=title_code, CodingSchemeDesignator="DCM")],
        CurrentRequestedProcedureEvidenceSequence=[
            build_dataset(StudyInstanceUID=images[0].StudyInstanceUID, ReferencedSeriesSequence=[series])
        ],
    )
    return set_attributes(note, Modality="KO", Rows=None, Columns=None, PixelData=None)


@pytest.mark.slow
@pytest.mark.parametrize("attributes", [{}, {"SeriesInstanceUID": "1.2.9.1"}], ids=["same series", "new series"])
@pytest.mark.parametrize("create_images", [lambda: [build_radiograph()], build_mr_series], ids=["radiograph", "MRI"])
def test_move_withdraws_result_from_first_study(harness, create_images, attributes):
    harness.process_images(images := create_images())
    harness.process_images(move_images(images, **attributes))
    assert sorted(list_sent_reports(harness)[1:]) == [("P1", True), ("P2", False)]
    original, withdrawal = (report for report in harness.pacs.list_reports() if report.PatientID == "P1")
    assert withdrawal.StudyInstanceUID == original.StudyInstanceUID
    assert original.SOPInstanceUID in [
        element.value for element in withdrawal.PredecessorDocumentsSequence[0].iterall()
    ]
    first, second = harness.list_jobs()
    assert (first["state"], first["reports"], first["findings"]) == ("skipped", [], [])
    assert first["reason"] == "The images have been moved to another study."
    assert (second["state"], second["reports"][0]["study"]) == ("done", "1.2.9")
    statuses = [
        [
            entry["status"]
            for entry in harness.http.get("/api/v1/reports", params={"accession": number}).json()["reports"]
        ]
        for number in ("A1", "A2")
    ]
    assert statuses == [["withdrawn"], ["preliminary"]]


def test_first_result_is_hidden_as_soon_as_one_slice_has_moved(harness):
    images = build_mr_series()
    harness.process_images(images)
    harness.ingest_images(move_images(images[:1]))
    assert count_reports(harness) == [0, 0]
    harness.advance_clock(harness.settings.lease_seconds)
    harness.process_images([])
    assert ("P1", True) in list_sent_reports(harness)


def test_move_is_detected_within_open_series(harness):
    harness.process_images([image := build_radiograph()])
    harness.process_images(move_images([build_radiograph(SeriesInstanceUID=image.SeriesInstanceUID), image]))
    assert harness.get_job(patient_id="P1")["reports"] == []


def test_images_that_are_not_moved_keep_their_results(harness, study):
    unmoved, moved = (
        build_radiograph(SeriesInstanceUID="1.2.3.4", InstanceNumber=number, **study) for number in (1, 2)
    )
    harness.leg_analysis.create_reports = lambda series_list: [
        factories.build_leg_report(Series.from_datasets(frame.header))
        for series in series_list
        for frame in series.frames
    ]
    harness.process_images([unmoved, moved])
    harness.process_images(move_images([moved]))
    assert [report["images"] for report in harness.get_job(patient_id="P1")["reports"]] == [[unmoved.SOPInstanceUID]]
    assert sorted(list_sent_reports(harness)[2:]) == [("P1", True), ("P2", False)]


def test_remaining_series_is_not_measured_automatically_after_move(harness, study):
    unmeasured, measured = build_mr_series(**study), build_mr_series(SeriesNumber=2, **study)
    harness.process_images(unmeasured + measured)
    harness.process_images(move_images(measured))
    assert count_reports(harness) == [0, 1]
    harness.http.post(f"/api/v1/jobs/{harness.get_job(patient_id='P1')['id']}/rerun").raise_for_status()
    harness.measure_due_jobs()
    assert set(harness.get_job(patient_id="P1")["reports"][0]["images"]) <= {
        image.SOPInstanceUID for image in unmeasured
    }


def test_move_can_be_undone(harness):
    harness.process_images([image := build_radiograph()])
    harness.process_images(move_images([image]))
    harness.process_images([image])
    assert count_reports(harness) == [1, 0]
    assert [is_withdrawal for patient, is_withdrawal in list_sent_reports(harness) if patient == "P1"] == [0, 1, 0]
    assert [is_withdrawal for patient, is_withdrawal in list_sent_reports(harness) if patient == "P2"] == [0, 1]


def test_unsent_result_is_never_sent_after_move(harness):
    harness.receive_images([image := build_radiograph()])
    harness.measure_due_jobs()
    harness.process_images(move_images([image]))
    assert {dataset.PatientID for dataset in harness.pacs.stored} == {"P2"}


def test_move_during_measurement_leaves_no_result(harness):
    image = build_radiograph()
    harness.leg_analysis.on_analyse = lambda: harness.receive_images(move_images([image]))
    harness.process_images([image])
    harness.process_images([])
    assert (count_reports(harness), list_sent_reports(harness)) == ([0, 1], [("P2", False)])


def test_result_is_withdrawn_after_its_images_have_expired(harness, study):
    harness.process_images([image := build_radiograph(**study), build_radiograph(**study)])
    harness.advance_clock(31 * 86_400)
    retention.apply_retention(harness.context)
    harness.process_images(move_images([image]))
    assert (count_reports(harness), {job["state"] for job in harness.list_jobs()}) == ([1, 1], {"done"})
    assert ("P1", True) in list_sent_reports(harness)


def test_different_images_with_one_sop_instance_uid_both_keep_their_results(harness):
    harness.process_images([image := build_radiograph()])
    harness.process_images(
        [build_radiograph(build_texture(450, 150, seed=1), SOPInstanceUID=image.SOPInstanceUID, **CORRECT_PATIENT)]
    )
    assert count_reports(harness) == [1, 1]


def test_accession_number_moved_with_image_selects_new_patient(harness):
    harness.process_images([image := build_radiograph()])
    harness.process_images(move_images([image], AccessionNumber="A1"))
    (report,) = harness.http.get("/api/v1/reports", params={"accession": "A1"}).json()["reports"]
    assert (report["order"]["patient_id"], report["status"]) == ("P2", "preliminary")


@pytest.mark.slow
@pytest.mark.parametrize(("action", "body"), [("approve", {}), ("reject", {"reason": "The hip is misplaced."})])
@pytest.mark.parametrize("create_images", [lambda: [build_radiograph()], build_mr_series], ids=["radiograph", "MRI"])
def test_review_is_carried_over_to_moved_images(harness, create_images, action, body):
    harness.process_images(images := create_images())
    revision_id = harness.get_job()["revisions"][0]["id"]
    harness.create_client("reviewer").post(f"/api/v1/revisions/{revision_id}/{action}", json=body).raise_for_status()
    harness.process_images(move_images(images))
    first, second = harness.list_jobs()
    assert (first["reports"], second["review"]) == ([], {"approve": "approved", "reject": "rejected"}[action])
    sent = [report.VerificationFlag for report in harness.pacs.list_reports() if report.PatientID == "P2"]
    assert sent == ["VERIFIED"] * (action == "approve")
    assert second["revisions"][0]["report"]["study"] == "1.2.9"


def test_erasing_first_study_leaves_second_study_intact(harness):
    harness.process_images([image := build_radiograph()])
    harness.process_images(move_images([image]))
    first, second = harness.list_jobs()
    retention.erase_study(harness.context, Actor("test:"), first["id"])
    assert harness.get_job(patient_id="P2") == second
    harness.http.post(f"/api/v1/jobs/{second['id']}/rerun").raise_for_status()
    harness.measure_due_jobs()
    assert harness.get_job(patient_id="P2")["state"] == "done"


@pytest.mark.slow
@pytest.mark.parametrize("title_code", ["113001", "113037", "113038"])
def test_rejection_note_withdraws_result_and_resend_does_not_restore_it(harness, title_code):
    harness.process_images([image := build_radiograph()])
    harness.process_images([create_rejection_note([image], title_code)])
    harness.process_images([image])
    harness.process_images([set_attributes(image, InstanceNumber=2)])
    assert list_sent_reports(harness) == [("P1", False), ("P1", True)]
    assert (harness.get_job()["state"], "rejection note" in harness.get_job()["reason"]) == ("skipped", True)


@pytest.mark.parametrize("title_code", ["113000", "113039"], ids=["of interest", "retention expired"])
def test_another_key_object_selection_changes_nothing(harness, title_code):
    harness.process_images([image := build_radiograph()])
    harness.process_images([create_rejection_note([image], title_code)])
    assert (count_reports(harness), len(harness.pacs.list_reports())) == ([1], 1)


@pytest.mark.slow
@pytest.mark.parametrize("other_image_count", [0, 1])
def test_reviewer_cannot_restore_result_of_moved_image(harness, study, other_image_count):
    harness.process_images(
        [image := build_radiograph(**study), *(build_radiograph(**study) for _ in range(other_image_count))]
    )
    harness.process_images(move_images([image]))
    withdrawal, reviewer = harness.get_job(patient_id="P1")["revisions"][-1], harness.create_client("reviewer")
    for body in ({}, {"landmarks": withdrawal["report"]["landmarks"]}):
        assert reviewer.post(f"/api/v1/revisions/{withdrawal['id']}/approve", json=body).status_code in (409, 422)
    assert count_reports(harness) == [other_image_count, 1]
