"""Tests of exporting reviewed jobs as a de-identified data set."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from factories import build_dataset, build_mr_series, build_radiograph, build_texture
from kneemetry.accounts.audit import Actor
from kneemetry.analyses import ANALYSES
from kneemetry.datasets import DataSet
from kneemetry.datasets.reader import get_case_hints
from kneemetry.services import retention
from kneemetry.services.dataset_export import DataSetExporter, ExportSelection

PATIENT_ATTRIBUTES = {
    "PatientName": "Quixote^Dulcinea",
    "PatientID": "MRN4711",
    "PatientBirthDate": "19610704",
    "AccessionNumber": "ACC0815",
    "InstitutionName": "Toboso",
    "OtherPatientIDsSequence": [build_dataset(PatientID="SSN99887766")],
}


def review_latest_job(harness, client, action="approve", shift=0, **body):
    revision = harness.list_jobs()[-1]["revisions"][-1]
    if shift:
        name, landmark = next(iter(revision["report"]["landmarks"].items()))
        body["landmarks"] = {name: landmark | {"x": landmark["x"] + shift}}
    job = client.post(f"/api/v1/revisions/{revision['id']}/{action}", json=body).raise_for_status().json()
    harness.send_due_deliveries()
    return job


def export_dataset(harness, output_directory, **selection):
    return DataSetExporter(harness.context, Actor("test:"), ExportSelection(**selection)).write_directory(
        output_directory
    )


def create_burned_in_name_pixels():
    mask = Image.new("1", (150, 450))
    ImageDraw.Draw(mask).text((4, 4), "QUIXOTE 4711", 1, ImageFont.load_default(14))
    return np.where(mask, 4000, build_texture(450, 150)).astype(np.uint16)


@pytest.mark.slow
def test_export_contains_approved_landmarks_and_no_identifiers(harness, tmp_path):
    admin = harness.create_client("admin", full_name="Sancho Panza")
    images = [build_radiograph(**PATIENT_ATTRIBUTES), *build_mr_series(**PATIENT_ATTRIBUTES)]
    harness.process_images(images[:1])
    jobs = [review_latest_job(harness, admin, shift=4)]
    harness.process_images(images[1:])
    jobs.append(review_latest_job(harness, admin, blind=True))
    harness.process_images([build_radiograph(PatientID="unreviewed")])
    harness.process_images([build_radiograph(PatientID="rejected")])
    review_latest_job(harness, admin, "reject", reason="Blurred.")

    with zipfile.ZipFile(io.BytesIO(admin.get("/api/v1/data-set").content)) as archive:
        archive.extractall(tmp_path / "out")
        archive_bytes = b"".join(name.encode() + archive.read(name) for name in archive.namelist()).lower()
    uids = {image[keyword].value for image in images for keyword in image.dir("UID") if "Class" not in keyword}
    identifiers = [
        "Quixote",
        "Dulcinea",
        "MRN4711",
        "19610704",
        "20240301",
        "ACC0815",
        "Toboso",
        "SSN99887766",
        "Sancho",
    ]
    assert [identifier for identifier in (*identifiers, *uids) if identifier.lower().encode() in archive_bytes] == []

    dataset = DataSet.read(tmp_path / "out")
    assert [(case.analysis, case.origin) for case in dataset.list_cases()] == [
        ("long-leg", "corrected"),
        ("trochlea", "blind"),
    ]
    assert len({(case.patient, case.split) for case in dataset.list_cases()}) == 1
    for case, job, key in zip(dataset.list_cases(), jobs, ("HKA", "SA"), strict=True):
        remeasured = ANALYSES[case.analysis].measure_landmarks(
            [dataset.read_series(case)], case.landmarks, get_case_hints(case)
        )
        assert remeasured.measurements[key].value == job["reports"][0]["measurements"][key]["value"]
    assert export_dataset(harness, tmp_path / "again")[0].cases == {case.id: case for case in dataset.list_cases()}
    assert len(export_dataset(harness, tmp_path / "blind", blind=True)[0].cases) == 1
    assert len(export_dataset(harness, tmp_path / "later", since="2025-01-02")[0].cases) == 0
    assert admin.get("/api/v1/audit?action=export-data-set").json()["entries"][-1]["jobs"] == [1, 2]


@pytest.mark.parametrize(
    "create_image",
    [
        lambda: build_radiograph(create_burned_in_name_pixels(), BurnedInAnnotation="NO"),
        lambda: build_radiograph(BurnedInAnnotation="YES"),
    ],
)
def test_image_with_burned_in_text_is_excluded_until_cleared(make_harness, tmp_path, create_image):
    harness = make_harness()
    harness.process_images([create_image()])
    review_latest_job(harness, admin := harness.create_client("admin"))
    with zipfile.ZipFile(io.BytesIO(admin.get("/api/v1/data-set").content)) as archive:
        assert (archive.namelist(), archive.read("left-out.txt")[:6]) == (["left-out.txt"], b"job 1:")
    assert [skipped.source for skipped in export_dataset(harness, tmp_path / "out")[0].flagged] == ["job 1"]
    assert not (tmp_path / "out").exists()
    assert len(export_dataset(harness, tmp_path / "out", cleared=[1])[0].cases) == 1


@pytest.mark.slow
def test_dataset_keeps_expired_cases_and_removes_rejected_and_erased_cases(harness, tmp_path):
    admin = harness.create_client("admin")
    for patient in ("kept", "erased", "rejected"):
        harness.process_images([build_radiograph(PatientID=patient)])
        review_latest_job(harness, admin)
    retained_case, *_ = export_dataset(harness, tmp_path / "out")[0].cases.values()
    review_latest_job(harness, admin, "reject", reason="The wrong patient.")
    admin.post("/api/v1/jobs/2/erase").raise_for_status()
    harness.advance_clock(40 * 86_400)
    retention.apply_retention(harness.context)
    validator, removed_count = export_dataset(harness, tmp_path / "out")
    assert (validator.cases, removed_count, DataSet.read(tmp_path / "out").list_cases()) == ({}, 2, [retained_case])
    assert [path.parent for path in tmp_path.glob("out/images/*/*")] == [tmp_path / "out" / retained_case.images]
