"""Tests of uploads by multipart form and by STOW-RS."""

import io
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image
from pydicom import Dataset, dcmread

from factories import build_mr_series, build_radiograph, build_texture
from peers import encode_stow_request
from search_factories import build_structured_report


def encode_dicom(dataset) -> bytes:
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def create_zip(**members) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def create_photo() -> bytes:
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 26
    Image.fromarray((build_texture(450, 150) // 16).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def upload_files(harness, *contents, **fields):
    files = [("file", (f"file-{number}", content)) for number, content in enumerate(contents, 1)]
    return harness.http.post("/api/v1/uploads", files=files, data=fields)


def post_stow(harness, *contents, study=""):
    body, headers = encode_stow_request(contents)
    return harness.http.post(f"/api/v1/dicomweb/studies{study}", content=body, headers=headers)


def list_temporary_files(harness):
    return list(harness.context.file_store.incoming_directory.iterdir())


@pytest.fixture
def photo_harness(make_harness):
    harness = make_harness()
    harness.leg_analysis.get_rejection_reason = lambda series: None
    return harness


def test_upload_queues_valid_files_and_reports_skipped_files(harness):
    first_slice, *other_slices = map(encode_dicom, build_mr_series())
    archive = create_zip(
        **{f"../IM{index}": content for index, content in enumerate(other_slices)},
        README=b"Hello",
        preview=create_photo(),
        inner=create_zip(a=b""),
    )
    response = upload_files(harness, first_slice, archive, b"PK\x03\x04 broken", create_photo()[:700]).json()
    assert (response["stored"], [(job["id"], job["state"]) for job in response["jobs"]]) == (12, [(1, "queued")])
    assert [item["source"] for item in response["skipped"]] == [
        "file-2/README",
        "file-2/inner",
        "file-2",
        "file-3",
        "file-4",
    ]
    assert harness.enqueued_tasks == [("measure", 1)]
    assert (list_temporary_files(harness), len(harness.list_files())) == ([], 12)
    harness.process_images([])
    assert (len(harness.pacs.list_reports()), harness.get_job()["series"][0]["calling_ae"]) == (1, "WEB-UPLOAD")
    assert upload_files(harness, first_slice).json()["jobs"][0]["state"] == "done"


def test_photo_without_patient_id_is_measured_but_not_sent(photo_harness):
    harness = photo_harness
    upload_files(harness, create_photo(), side="right", patient_id="").raise_for_status()
    harness.process_images([])
    (stored,) = [dataset for dataset in map(dcmread, harness.list_files()) if dataset.Modality == "XC"]
    assert (stored.FocalLengthIn35mmFilm, stored.Laterality) == (26, "R")
    reviewer = harness.create_client("reviewer")
    reviewer.post("/api/v1/revisions/1/approve", json={}).raise_for_status()
    assert reviewer.post("/api/v1/jobs/1/resend").status_code == 409
    harness.send_due_deliveries()
    assert (harness.pacs.stored, harness.get_job()["state"]) == ([], "done")
    assert "never sent" in harness.get_job()["reason"]


def test_photo_with_patient_id_is_sent_after_review_and_can_be_reassigned(photo_harness):
    harness = photo_harness
    upload_files(
        harness, create_photo(), patient_id="P7", patient_name="Łoś, Zoë", accession="A7", birth_date="1980-02-03"
    )
    harness.process_images([])
    assert (harness.pacs.stored, harness.get_job()["state"]) == ([], "awaiting-review")
    assert harness.http.get("/api/v1/reports/text?accession=A7").text == "Leg alignment: awaiting review.\n"
    harness.create_client("reviewer").post("/api/v1/revisions/1/approve", json={})
    harness.send_due_deliveries()
    assert [
        (dataset.Modality, dataset.PatientID, dataset.PatientName, dataset.PatientBirthDate)
        for dataset in harness.pacs.stored
    ] == [(modality, "P7", "Łoś^Zoë", "19800203") for modality in ("SR", "OT")]
    upload_files(harness, create_photo(), patient_id="P8")
    harness.process_images([])
    assert harness.pacs.list_reports()[-1].SeriesDescription.startswith("WITHDRAWN")
    assert [(job["state"], job["reports"]) for job in harness.list_jobs()] == [("skipped", []), ("awaiting-review", [])]


def test_skipped_files_are_recorded_as_discards_without_file_names(make_harness):
    harness, report = make_harness(destination=None), encode_dicom(build_structured_report(PatientID="SR"))
    truncated = encode_dicom(build_radiograph(PatientID="CUT"))[:700]
    response = upload_files(harness, report, truncated, b"one", b"two", create_photo()[:700], patient_id="PHOTO").json()
    assert (response["stored"], len(response["skipped"])) == (0, 5)
    discards = harness.http.get("/api/v1/discards?order=oldest")
    assert [item["patient_id"] for item in discards.json()["discards"]] == ["SR", "CUT", "", "PHOTO"]
    assert "file-" not in discards.text
    assert post_stow(harness, report).status_code == 200


@pytest.mark.parametrize(
    "fields",
    [
        *({"accession": "A1"}, {"patient_id": "a\\b"}, {"side": "up"}, {"patient": "P1"}),
        *({"birth_date": "2090-01-01"}, {"study_date": "2090-01-01"}),
        {"birth_date": "2020-01-02", "study_date": "2020-01-01"},
    ],
)
def test_invalid_photo_fields_store_nothing(make_harness, fields):
    harness = make_harness(destination=None)
    assert upload_files(harness, create_photo(), **fields).status_code == 422
    assert (harness.list_jobs(), list_temporary_files(harness)) == ([], [])


def test_non_utf8_field_is_rejected(make_harness):
    harness = make_harness(destination=None)
    response = upload_files(harness, create_photo(), patient_id="P7", patient_name="Müller".encode("cp1252"))
    assert (response.status_code, response.json()["detail"]) == (400, "The field patient_name is not UTF-8 text.")
    assert (harness.list_jobs(), list_temporary_files(harness)) == ([], [])


def test_truncated_oversized_or_disk_full_upload_stores_nothing(make_harness):
    harness = make_harness(destination=None, largest_upload_mb=3, largest_object_mb=2)
    image_bytes = encode_dicom(build_radiograph())
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n' % image_bytes
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    bodies = [part * 2, b"nonsense", b"--b--", iter([part] * 30)]
    statuses = [harness.http.post("/api/v1/uploads", content=body, headers=headers).status_code for body in bodies]
    assert statuses == [400, 400, 400, 413]
    large_image_bytes = encode_dicom(build_radiograph(build_texture(1500, 750)))
    assert [
        "limit of 2 MB" in upload_files(harness, content).json()["skipped"][0]["reason"]
        for content in (large_image_bytes, create_zip(a=large_image_bytes))
    ] == [True] * 2
    full_disk_harness = make_harness(destination=None, reserve_gb=1e9)
    assert upload_files(full_disk_harness, image_bytes).json()["code"] == "disk-full"
    assert (harness.list_jobs(), list_temporary_files(harness)) == ([], [])


def test_stow_response_lists_stored_and_failed_instances(make_harness):
    harness = make_harness(destination=None)
    matching_instance, other_study_instance = build_radiograph(StudyInstanceUID="1.2"), build_radiograph()
    response = post_stow(
        harness, encode_dicom(matching_instance), encode_dicom(other_study_instance), create_photo(), study="/1.2"
    )
    response_dataset = Dataset.from_json(response.json())
    assert (response.status_code, response.headers["Content-Type"]) == (202, "application/dicom+json")
    assert [item.ReferencedSOPInstanceUID for item in response_dataset.ReferencedSOPSequence] == [
        matching_instance.SOPInstanceUID
    ]
    assert [item.ReferencedSOPInstanceUID for item in response_dataset.FailedSOPSequence] == [
        other_study_instance.SOPInstanceUID
    ]
    assert (len(response_dataset.OtherFailuresSequence), harness.get_job()["study_uid"]) == (1, "1.2")
    assert post_stow(harness, encode_dicom(other_study_instance)).status_code == 200
    assert post_stow(harness, b"text").status_code == 409
