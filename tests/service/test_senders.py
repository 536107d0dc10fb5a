"""Nonconformant headers and unusual send orders of real modalities, from the listener to the PACS."""

import re
from pathlib import Path

import pytest
from pydicom import Dataset, dcmread, uid
from pydicom.data.data_manager import DATA_ROOT
from pynetdicom import AE, evt

from factories import build_mr_series, build_radiograph, build_texture, save_datasets, set_attributes
from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.errors import UnreadableError
from kneemetry.imaging import identifiers, read_studies
from kneemetry.inference import Models
from kneemetry.repositories.instances import InstanceSource
from kneemetry.services import ingest
from peers import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PYDICOM_DATA = Path(DATA_ROOT)
CORRUPT_FILES = {"MR_truncated.dcm", "JPEG2000-embedded-sequence-delimiter.dcm", "badVR.dcm"}
WITHOUT_PIXELS = {"chrKoreanMulti.dcm", "chrJapMulti.dcm", "chrJapMultiExplicitIR6.dcm"}
TYPE_2 = ["PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"]
HEADERS = {
    "absent": dict.fromkeys([*TYPE_2, "StudyTime", "ReferringPhysicianName", "FrameOfReferenceUID"]),
    "empty": dict.fromkeys([*TYPE_2, "StudyTime", "SpecificCharacterSet"], ""),
    "invalid": {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyTime": "10:10:10"},
    "legacy": {"PatientSex": "m", "PatientBirthDate": "1970-01-01", "SpecificCharacterSet": "ISO_IR 6"},
    "malformed": {"PatientName": "No caret " * 9 + ".", "AccessionNumber": "9" * 30, "StudyInstanceUID": "1.02.x"},
    "private class": {"SOPClassUID": "1.3.46.670589.2.3.1.1"},
    "misspelt set": {"SpecificCharacterSet": "ISO IR 100", "PatientName": b"M\xfcller^Zo\xeb"},
    "misspelt 2022": {"SpecificCharacterSet": "ISO-2022-IR-144", "PatientName": b"\xbb\xee\xda"},
    "unknown set": {"SpecificCharacterSet": "WHAT", "PatientName": b"\xcd\xf5^\xd0\xa1"},
    "no set": {"PatientName": "王^小东".encode("gbk"), "StudyDescription": b"Knee 30\xb0"},
    "Latin-9": {"SpecificCharacterSet": "ISO_IR 203", "PatientName": "Œuvre".encode("iso8859_15")},
    "GBK": {"SpecificCharacterSet": "GBK", "PatientName": "王^小东".encode("gbk"), "PatientID": "号1".encode("gbk")},
    "kanji alone": {"SpecificCharacterSet": "ISO 2022 IR 87", "PatientName": "山田".encode("iso2022_jp")},
    "invalid UTF-8": {"SpecificCharacterSet": "ISO_IR 192", "PatientName": b"M\xfcller", "PatientID": b"\xff1"},
}


@pytest.fixture
def implicit_vr_pacs(make_harness):
    """A harness and the objects received by its PACS, which accepts only implicit VR and so forces re-encoding."""
    ae, received = AE("IMPLICIT"), []
    ae.add_supported_context(uid.EnhancedSRStorage, uid.ImplicitVRLittleEndian)
    ae.add_supported_context(uid.GrayscaleSoftcopyPresentationStateStorage, uid.ImplicitVRLittleEndian)
    ae.add_supported_context(uid.SecondaryCaptureImageStorage, uid.ImplicitVRLittleEndian)
    handlers = [(evt.EVT_C_STORE, lambda event: received.append(event.dataset) or 0)]
    port = ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers).server_address[1]
    yield make_harness(destination=f"IMPLICIT@127.0.0.1:{port}"), received
    ae.shutdown()


def get_raw_identifiers(dataset: Dataset) -> dict[str, bytes]:
    """Return the encoded identifiers of `dataset`, whose elements must not have been decoded yet."""
    raw = {
        name: dataset.get_item(name) for name in (*identifiers.REQUIRED_KEYWORDS, "StudyDescription") if name in dataset
    }
    return {name: value for name, element in raw.items() if (value := bytes(element.value or b"").strip(b" ^"))}


def assert_identifiers_preserved(implicit_vr_pacs, image: Dataset, directory: Path) -> None:
    harness, received = implicit_vr_pacs
    harness.process_images([image])
    sent = dcmread(*save_datasets([image], directory))
    assert harness.get_job()["state"] == "done"
    assert [get_raw_identifiers(result) for result in received] == [get_raw_identifiers(sent)] * 3
    assert {(str(result.PatientName).strip("^"), result.StudyInstanceUID) for result in received} == {
        (str(sent.get("PatientName", "")).strip("^"), sent.StudyInstanceUID)
    }
    if sent.get("SpecificCharacterSet") in ("ISO_IR 203", "ISO_IR 192", "GBK"):
        assert {result.SpecificCharacterSet for result in received} == {sent.SpecificCharacterSet}
    comments = " ".join(element.value for element in received[0].iterall() if element.keyword == "TextValue")
    assert re.search(r"\d(°| deg)", comments)
    assert "?" not in comments


@pytest.mark.slow
@pytest.mark.parametrize("header", HEADERS)
def test_identifiers_of_nonconformant_headers_are_preserved(implicit_vr_pacs, header, tmp_path):
    assert_identifiers_preserved(
        implicit_vr_pacs, build_radiograph(build_texture(90, 30), **HEADERS[header]), tmp_path / "sent"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample",
    sorted(set(PYDICOM_DATA.glob("charset_files/*.dcm")) - set(PYDICOM_DATA.glob("*/chrSQ*"))),
    ids=lambda file: file.stem,
)
def test_names_of_pydicom_character_set_files_are_preserved(implicit_vr_pacs, sample, tmp_path):
    source = dcmread(sample)
    name = source.get_item("PatientName").value
    image = build_radiograph(build_texture(90, 30), SpecificCharacterSet=source.SpecificCharacterSet, PatientName=name)
    assert_identifiers_preserved(implicit_vr_pacs, image, tmp_path / "sent")
    assert implicit_vr_pacs[0].get_job()["patient_name"] == source.PatientName


@pytest.mark.slow
def test_pydicom_test_files_are_measured_or_skipped_with_reason(make_harness):
    harness, models, undecoded = make_harness(destination=None), Models("cpu"), set()
    files = sorted([*PYDICOM_DATA.glob("test_files/*.dcm"), *PYDICOM_DATA.glob("charset_files/*.dcm")])
    for file in files:
        (copy := harness.context.file_store.incoming_directory / "copy").write_bytes(file.read_bytes())
        ingest.ingest_file(harness.context, ANALYSES, InstanceSource("one", "SCANNER"), copy, "1.2.3")
        studies, skipped = read_studies([file])
        outcomes = [analyse_study(study.series, models, Hints()) for study in studies]
        assert skipped or all(outcome.reports or outcome.skipped for outcome in outcomes), file.name
        for frame in (frame for study in studies for frame in study.series[0].frames):
            try:
                assert frame.get_pixels().shape == (frame.rows, frame.columns)
            except UnreadableError:
                undecoded.add(file.name)
    assert len(files) > 80
    assert undecoded == CORRUPT_FILES | WITHOUT_PIXELS


def test_interleaved_series_with_one_image_per_association_are_measured_once(make_harness, study):
    harness = make_harness()
    harness.start_listener()
    first_series, second_series = build_mr_series(**study), build_mr_series(SeriesNumber=2, **study)
    for image in (image for pair in zip(first_series, second_series, strict=True) for image in pair):
        assert harness.store_images([image]) == [0]
        wait_until(lambda: not harness.listener._associations)
        harness.advance_clock(5)
        harness.measure_due_jobs()
    wait_until(lambda: harness.process_images([]) or harness.pacs.list_reports())
    assert [len(images) for images in harness.knee_analysis.analysed_patient_ids] == [24]


def test_late_series_is_measured_with_the_first(harness, study):
    harness.process_images(build_mr_series(SeriesNumber=2, **study))
    harness.advance_clock(600)
    harness.process_images(build_mr_series(**study))
    assert [len(images) for images in harness.knee_analysis.analysed_patient_ids] == [12, 24]
    assert len(harness.pacs.list_reports()) == 1


def test_patients_sharing_accession_number_get_separate_results(harness):
    images = [build_radiograph(PatientID=patient) for patient in ("P1", "P2")]
    harness.process_images(images)
    reports = harness.pacs.list_reports()
    referenced_uids = [report.CurrentRequestedProcedureEvidenceSequence[0].StudyInstanceUID for report in reports]
    assert referenced_uids == [image.StudyInstanceUID for image in images]
    assert [report.PatientID for report in reports] == [job["patient_id"] for job in harness.list_jobs(accession="A1")]


def test_key_image_is_recognized_after_pacs_rewrites_equipment(make_harness):
    harness = make_harness()
    harness.process_images([build_radiograph()])
    key_image = set_attributes(harness.pacs.stored[-1], ManufacturerModelName="Archive", Modality="DX")
    assert harness.receive_images([key_image]) == []
    assert len(harness.get_job()["series"]) == 1
