import subprocess

import pytest
from pydicom import uid

from factories import build_mr_series, build_radiograph, save_datasets, set_attributes
from kneemetry.clients import store_scu
from kneemetry.demo.scenario import find_free_ports


def list_modalities(pacs) -> list[str]:
    return [dataset.Modality for dataset in pacs.stored]


def get_rejected_uids(note) -> set[str]:
    (study,) = note.CurrentRequestedProcedureEvidenceSequence
    return {
        instance.ReferencedSOPInstanceUID
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    }


def get_instance_uids(datasets) -> set[str]:
    return {dataset.SOPInstanceUID for dataset in datasets}


def create_next_revision(harness, image) -> None:
    harness.leg_analysis.report_fields = {"side_assumed": not harness.leg_analysis.report_fields.get("side_assumed")}
    harness.process_images([set_attributes(image, InstanceNumber=image.InstanceNumber + 1)])


def test_routing_rules_select_results_per_destination(make_harness, make_pacs, database_url):
    (leg_pacs, leg_address), (clinic_pacs, clinic_address) = make_pacs(), make_pacs()
    destinations = {
        "legs": {"address": leg_address, "analyses": ["long-leg"], "outputs": ["sr"]},
        "clinic": {"address": clinic_address, "calling_aes": ["CLINIC"], "outputs": ["gsps", "key-image"]},
    }
    harness = make_harness(destinations=destinations, database_url=database_url)
    harness.process_images([build_radiograph(PatientID="LEG")])
    harness.process_images(build_mr_series(PatientID="KNEE"), sender="CLINIC")
    assert [(dataset.Modality, dataset.PatientID) for dataset in leg_pacs.stored] == [("SR", "LEG")]
    assert [(dataset.Modality, dataset.PatientID) for dataset in clinic_pacs.stored] == [("PR", "KNEE"), ("OT", "KNEE")]
    assert len(harness.pacs.stored) == 6
    assert {job["state"] for job in harness.list_jobs()} == {"done"}


def test_job_without_matching_destination_has_reason(make_harness):
    harness = make_harness(destination=None, destinations={"a": {"address": "A@127.0.0.1:1", "calling_aes": ["OTHER"]}})
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], harness.get_job()["reason"]) == ("done", "No destination takes these results.")


def test_correction_is_sent_to_previous_recipients(make_harness, make_pacs):
    clinic, address = make_pacs()
    harness = make_harness(destinations={"clinic": {"address": address, "calling_aes": ["CLINIC"]}})
    harness.process_images([image := build_radiograph()], sender="CLINIC")
    harness.process_images([set_attributes(image, PatientID="P2")], sender="PACS")
    assert [report.PatientID for report in clinic.list_reports()] == ["P1", "P2"]


def test_unreachable_destination_blocks_no_other_and_is_contacted_once(make_harness, monkeypatch):
    def record_call(calling_ae, destination, *arguments):
        called_ae_titles.append(destination.address.ae_title)
        return original(calling_ae, destination, *arguments)

    harness = make_harness(destinations={"offline": {"address": f"OFFLINE@127.0.0.1:{find_free_ports(1)[0]}"}})
    called_ae_titles, original = [], store_scu.open_association
    monkeypatch.setattr(store_scu, "open_association", record_call)
    harness.process_images([build_radiograph() for _ in range(3)])
    assert (len(harness.pacs.list_reports()), called_ae_titles.count("OFFLINE")) == (3, 1)
    assert all("OFFLINE@127.0.0.1" in job["reason"] and job["state"] == "sending" for job in harness.list_jobs())


def test_administrator_adds_tests_and_replaces_destination(make_harness, make_pacs):
    harness, (pacs, address) = make_harness(destination=None), make_pacs()
    admin, unreachable = harness.create_client("admin"), {"address": f"OLD@127.0.0.1:{find_free_ports(1)[0]}"}
    assert admin.put("/api/v1/destinations/old", json=unreachable).json()["outputs"] == ["sr", "gsps", "key-image"]
    assert "cannot be reached" in admin.post("/api/v1/destinations/old/echo").json()["reason"]
    harness.process_images([build_radiograph()])

    assert admin.delete("/api/v1/destinations/old").status_code == 204
    admin.put("/api/v1/destinations/new", json={"address": address})
    assert admin.post("/api/v1/destinations/new/echo").json() == {"answered": True, "reason": None}
    harness.advance_clock(2)
    harness.send_due_deliveries()
    assert (harness.get_job()["state"], harness.get_job()["reason"]) == (
        "failed",
        "There is no longer a destination named old.",
    )
    admin.post("/api/v1/jobs/1/retry")
    harness.measure_due_jobs()
    harness.send_due_deliveries()
    assert (harness.get_job()["state"], list_modalities(pacs)) == ("done", ["SR", "PR", "OT"])


def test_destination_from_settings_cannot_be_changed_by_api(make_harness):
    admin = make_harness().create_client("admin")
    (destination,) = admin.get("/api/v1/destinations").json()["destinations"]
    assert (destination["name"], destination["fixed"], destination["address"][:10]) == ("default", True, "DEMO-PACS@")
    assert admin.put("/api/v1/destinations/default", json={"address": "A@127.0.0.1:1"}).status_code == 409
    assert admin.delete("/api/v1/destinations/default").status_code == 409


def test_result_damaged_on_disk_is_not_sent(make_harness):
    harness = make_harness()
    harness.receive_images([build_radiograph()])
    harness.measure_due_jobs()
    key_image = max(harness.list_files(), key=lambda file: file.stat().st_size)
    key_image.write_bytes(key_image.read_bytes()[:-1] + b"?")
    harness.send_due_deliveries()
    assert (list_modalities(harness.pacs), harness.get_job()["reason"]) == (
        ["SR", "PR"],
        "The stored result is missing or damaged.",
    )


@pytest.fixture
def iocm_pacs(make_harness, make_pacs):
    """A harness, and a second PACS that accepts rejection notes."""
    pacs, address = make_pacs(uid.ImplicitVRLittleEndian)
    return make_harness(destinations={"iocm": {"address": address, "rejection_notes": True}}), pacs


@pytest.mark.slow
@pytest.mark.needs("dciodvfy")
def test_rejection_note_is_sent_for_each_replacement_when_enabled(iocm_pacs, tmp_path):
    harness, pacs = iocm_pacs
    harness.process_images([image := build_radiograph(SpecificCharacterSet="ISO_IR 192", PatientName="山田^太郎")])
    create_next_revision(harness, image)
    harness.process_images([set_attributes(image, PatientID="P2")])
    assert list_modalities(pacs) == ["SR", "PR", "OT", *["SR", "PR", "OT", "KO"] * 2]
    assert "KO" not in list_modalities(harness.pacs)
    quality_note, safety_note = pacs.stored[6], pacs.stored[10]
    assert (get_rejected_uids(quality_note), get_rejected_uids(safety_note)) == (
        get_instance_uids(pacs.stored[:3]),
        get_instance_uids(pacs.stored[3:6]),
    )
    assert [note.ConceptNameCodeSequence[0].CodeValue for note in (quality_note, safety_note)] == ["113001", "113037"]
    assert (safety_note.PatientID, safety_note.PatientName) == ("P2", "山田^太郎")
    validation = subprocess.run(
        ["dciodvfy", *save_datasets([safety_note], tmp_path / "note")], capture_output=True, text=True
    )
    assert validation.returncode == 0, validation.stderr
    assert harness.receive_images([safety_note]) == []


def test_moved_image_gets_patient_safety_note_in_first_study(iocm_pacs):
    harness, pacs = iocm_pacs
    harness.process_images([image := build_radiograph(StudyInstanceUID="1.2.8")])
    harness.process_images([set_attributes(image, PatientID="P2", StudyInstanceUID="1.2.9")])
    (note,) = [dataset for dataset in pacs.stored if dataset.Modality == "KO"]
    title_code = note.ConceptNameCodeSequence[0].CodeValue
    assert (note.PatientID, note.StudyInstanceUID, title_code) == ("P1", "1.2.8", "113037")
    assert get_rejected_uids(note) == get_instance_uids(pacs.stored[:3])


@pytest.mark.slow
def test_rejection_note_lists_stored_objects_including_those_of_refused_note(iocm_pacs):
    harness, pacs = iocm_pacs
    pacs.script = [0, 0xA900, 0]
    harness.process_images([image := build_radiograph()])
    deliveries = [delivery for delivery in harness.get_job()["deliveries"] if delivery["destination_name"] == "iocm"]
    first = {delivery["result_uid"] for delivery in deliveries if delivery["state"] == "sent"}
    pacs.script = [0, 0, 0, 0xA900]
    create_next_revision(harness, image)
    assert (harness.get_job()["state"], "Key Object Selection" in harness.get_job()["reason"]) == ("sending", True)
    second = {result["uid"] for result in harness.get_job()["revisions"][1]["results"][:3]}
    create_next_revision(harness, image)
    assert (len(first), get_rejected_uids(pacs.stored[-1]), harness.get_job()["state"]) == (2, first | second, "done")
