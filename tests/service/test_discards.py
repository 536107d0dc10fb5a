"""Tests of the search for discarded objects and refused senders."""

from factories import build_radiograph, build_texture
from kneemetry.repositories import receipts, refusals
from kneemetry.repositories.refusals import Peer, RefusalRecorder
from kneemetry.services import retention
from search_factories import build_structured_report


def list_items(harness, name: str, query: str = "") -> list[dict]:
    return harness.http.get(f"/api/v1/{name}?{query}").raise_for_status().json()[name]


def test_discards_are_found_by_patient_accession_and_time(harness):
    patient = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Müller^Zoë", "PatientID": "P7"}
    harness.receive_images([build_structured_report(AccessionNumber="AB7", **patient)])
    harness.advance_clock(10 * 86_400)
    harness.receive_images([build_radiograph(AccessionNumber="CUT")], truncate_to=700)
    expected = {
        "q=ab7": [1],
        "q=zoe+mul": [1],
        "patient_id=P7": [1],
        "accession=CUT": [2],
        "patient_name=knee": [2],
        "received_from=2025-01-05": [2],
        "received_to=2025-01-05": [1],
        "q=nobody": [],
    }
    assert {query: [item["id"] for item in list_items(harness, "discards", query)] for query in expected} == expected


def test_patient_data_of_discards_is_erased_with_study_on_request_and_by_retention(make_harness, database_url, study):
    harness = make_harness(database_url=database_url, destination=None, keep_records_days=10)
    admin, other_study = harness.create_client("admin"), {"StudyInstanceUID": "1.2.4", "PatientID": "NO-JOB"}
    harness.process_images([build_radiograph(**study), build_structured_report(**study)])
    harness.receive_images([build_structured_report(**other_study)])
    harness.receive_images([build_radiograph(**other_study)], truncate_to=700)
    harness.receive_images([build_structured_report(PatientID="EXPIRES")])
    admin.post("/api/v1/jobs/1/erase").raise_for_status()
    assert [item["patient_id"] for item in list_items(harness, "discards")] == ["EXPIRES", "NO-JOB", "NO-JOB"]
    assert len(harness.list_files()) == 1
    assert admin.delete("/api/v1/discards/2", params={"received_at": "2020-01-01T00:00:00Z"}).status_code == 404
    assert [admin.delete("/api/v1/discards/2").status_code for _ in range(2)] == [204, 404]
    assert ([item["patient_id"] for item in list_items(harness, "discards")], harness.list_files()) == (["EXPIRES"], [])
    harness.advance_clock(11 * 86_400)
    retention.apply_retention(harness.context)
    assert list_items(harness, "discards") == []


def test_oversized_object_is_found_by_accession_but_is_not_a_receipt(make_harness, study):
    harness = make_harness(destination=None, largest_object_mb=1)
    harness.start_listener()
    assert harness.store_images([build_radiograph(build_texture(1000, 1000), **study)]) == [0xC001]
    (discard,) = list_items(harness, "discards", "accession=A1")
    assert (discard["patient_id"], discard["is_refused"]) == ("P1", True)
    assert receipts.read_receipts(harness.context.database, study["StudyInstanceUID"]) == set()


def test_refused_sender_is_aggregated_by_day_and_reported_until_it_is_accepted(make_harness, database_url):
    harness = make_harness(database_url=database_url, destination=None, allowed_senders="PACS@127.0.0.1")
    harness.start_listener()

    def request_associations(count: int) -> list[dict]:
        for _ in range(count):
            harness.open_association("CT1").release()
            harness.listener.check_associations()
        return harness.http.get("/api/v1/overview").json()["refusals"]

    request_associations(3)
    harness.advance_clock(2 * 86_400)
    assert request_associations(0) == []
    (refusal,) = request_associations(1)
    assert (refusal["calling_ae"], refusal["address"]) == ("CT1", "127.0.0.1")
    expected = {"q=ct1": [1, 3], "q=127.0.0.1": [1, 3], "q=CT2": [], "received_to=2025-01-01": [3], "patient_id=1": []}
    assert {
        query: [item["request_count"] for item in list_items(harness, "refusals", query)] for query in expected
    } == expected
    harness.create_client("admin").post("/api/v1/senders", json={"sender": "CT1@127.0.0.1"}).raise_for_status()
    harness.advance_clock(1)
    assert request_associations(1) == []
    assert [item["is_resolved"] for item in list_items(harness, "refusals")] == [True, True]


def test_refusals_are_limited_in_memory_and_in_database(harness, monkeypatch):
    monkeypatch.setattr(refusals, "MAX_BUFFERED_COUNT", 4)
    monkeypatch.setattr(refusals, "MAX_ROW_COUNT", 6)
    recorder = RefusalRecorder(harness.context.database)
    for prefix in "AB":
        for number in range(50):
            recorder.record_refusal(Peer(f"{prefix}{number}", "192.0.2.1"), "Not allowed.")
        recorder.flush_buffer()
        harness.advance_clock(1)
    assert [item["calling_ae"] for item in list_items(harness, "refusals")] == ["B3", "B2", "B1", "B0", "A3", "A2"]
