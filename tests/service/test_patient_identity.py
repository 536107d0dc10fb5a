"""The API and the file reader use the same rule to decide whether two headers belong to one patient."""

import pytest

from factories import build_dataset, build_radiograph, save_datasets
from kneemetry.imaging import read_studies
from kneemetry.services import retention

HOSPITAL, CLINIC = {"IssuerOfPatientID": "HOSPITAL"}, {"IssuerOfPatientID": "CLINIC"}
NO_ID, NO_BIRTH_DATE, OTHER_NAME = {"PatientID": ""}, {"PatientBirthDate": ""}, {"PatientName": "Other^Person"}


def create_qualifiers(universal_id):
    return {
        "IssuerOfPatientIDQualifiersSequence": [
            build_dataset(UniversalEntityID=universal_id, UniversalEntityIDType="ISO")
        ]
    }


DIFFERENT_PATIENTS = {
    "IDs": ({}, {"PatientID": "P2"}),
    "issuers": (HOSPITAL, CLINIC),
    "universal issuers": (create_qualifiers("1.2.1"), create_qualifiers("1.2.2")),
    "one issuer, two names": ({}, CLINIC | OTHER_NAME),
    "no IDs": (NO_ID, NO_ID | OTHER_NAME),
    "birth dates": ({}, {"PatientBirthDate": "19991231"}),
    "names": (NO_BIRTH_DATE, OTHER_NAME),
}
SAME_PATIENT = {
    "equal": (HOSPITAL, HOSPITAL),
    "issuer stated once": ({}, HOSPITAL),
    "qualifiers stated once": (HOSPITAL, HOSPITAL | create_qualifiers("1.2.1")),
    "name spelt differently": (NO_BIRTH_DATE, {"PatientName": "TEST^KN^^"}),
    "name changed": ({}, OTHER_NAME),
    "birth date spelt differently": ({}, {"PatientBirthDate": "1980-01-01"}),
    "placeholder birth date": ({}, {"PatientBirthDate": "19000101"}),
}
pytestmark = pytest.mark.filterwarnings("ignore:Invalid value")


def get_reports(harness, path="", **parameters):
    return harness.http.get(f"/api/v1/reports{path}", params={"accession": "A1"} | parameters)


@pytest.mark.slow
@pytest.mark.parametrize("case", DIFFERENT_PATIENTS | SAME_PATIENT)
def test_api_and_file_reader_agree_on_patient_identity(make_harness, study, tmp_path, case):
    harness, headers = make_harness(destination=None), (DIFFERENT_PATIENTS | SAME_PATIENT)[case]
    harness.process_images([build_radiograph(**header) for header in headers])
    statuses = {get_reports(harness, path).status_code for path in ("", "/text", "/fhir")}
    studies, _ = read_studies(
        save_datasets([build_radiograph(**header, **study) for header in headers], tmp_path / "files")
    )
    assert (statuses, len(studies)) == (({200}, 1) if case in SAME_PATIENT else ({409}, 2))


def test_studies_without_patient_id_are_never_merged(harness):
    harness.process_images(images := [build_radiograph(**NO_ID), build_radiograph(**NO_ID)])
    assert "study_uid" in get_reports(harness).json()["detail"]
    (report,) = get_reports(harness, study_uid=images[1].StudyInstanceUID).json()["reports"]
    assert report["report"]["images"] == [images[1].SOPInstanceUID]


def test_issuer_selects_patient_even_after_images_have_expired(harness):
    headers = {"HOSPITAL": HOSPITAL, "1.2.2": create_qualifiers("1.2.2"), "": OTHER_NAME}
    images = {issuer: build_radiograph(**header) for issuer, header in headers.items()}
    harness.process_images(images.values())
    harness.advance_clock(31 * 86_400)
    retention.apply_retention(harness.context)
    assert get_reports(harness, patient_id="P1").status_code == 409
    for issuer, image in images.items():
        (report,) = get_reports(harness, patient_id="P1", patient_id_issuer=issuer).json()["reports"]
        assert report["report"]["images"] == [image.SOPInstanceUID]
    assert get_reports(harness, patient_id_issuer="CLINIC").status_code == 404
