from datetime import datetime

import pytest
from pydicom import Dataset
from pynetdicom import AE, StoragePresentationContexts, evt

import peers
from factories import build_radiograph, set_attributes
from kneemetry.clients import commitment_scu
from kneemetry.repositories import commitment


def list_delivery_states(harness) -> list[str]:
    return [delivery["state"] for delivery in harness.get_job()["deliveries"]]


def wait_until_due(harness) -> float:
    due_at = min(
        datetime.fromisoformat(delivery["due_at"]) for delivery in harness.get_job()["deliveries"] if delivery["due_at"]
    )
    harness.advance_clock(seconds := (due_at - harness.now).total_seconds())
    harness.send_due_deliveries()
    return seconds


@pytest.fixture
def archive(make_harness, database_url, monkeypatch):
    """A harness and its PACS, which accepts commitment requests but sends no report. Tests record the report."""
    monkeypatch.setattr(commitment_scu, "_REPORT_TIMEOUT_SECONDS", 0)
    ae = AE("ARCHIVE")
    ae.supported_contexts = StoragePresentationContexts
    ae.add_supported_context(commitment_scu.SOP_CLASS)
    ae.stored, ae.requests, ae.action_status = [], [], 0
    handlers = [
        (evt.EVT_C_STORE, lambda event: ae.stored.append(event.request.AffectedSOPInstanceUID) or 0),
        (evt.EVT_N_ACTION, lambda event: (ae.requests.append(event.action_information) or ae.action_status, None)),
    ]
    port = ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers).server_address[1]
    destinations = {"archive": {"address": f"ARCHIVE@127.0.0.1:{port}", "commitment": True}}
    yield make_harness(destination=None, destinations=destinations, database_url=database_url), ae
    ae.shutdown()


def get_overview_reason(harness) -> str | None:
    return harness.http.get("/api/v1/overview").json()["destinations"][0]["reason"]


@pytest.mark.slow
def test_unconfirmed_commitment_is_retried_with_backoff_and_then_parked(archive, monkeypatch):
    harness, ae = archive
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], list_delivery_states(harness)) == ("sending", ["awaiting-commitment"] * 3)
    assert get_overview_reason(harness) is None
    assert [wait_until_due(harness) / 60 for _ in range(11)] == [1, 2, 4, 8, 16, 32] + [60] * 5
    assert (harness.get_job()["state"], len(ae.stored)) == ("sending", 3)
    assert len({request.TransactionUID for request in ae.requests}) == 12
    assert "never confirmed it" in get_overview_reason(harness)
    monkeypatch.setattr(commitment, "MAX_COMMITMENT_REQUESTS", 12)
    wait_until_due(harness)
    assert (harness.get_job()["state"], "never confirmed it" in harness.get_job()["reason"]) == ("failed", True)


@pytest.mark.slow
def test_failed_requests_and_failed_commitments_are_retried_until_archive_commits(archive):
    harness, ae = archive
    ae.action_status = 0x0110
    harness.process_images([build_radiograph()])
    assert "answered 0110" in get_overview_reason(harness)
    ae.action_status = 0
    for _ in range(7):
        wait_until_due(harness)
        commitment.record_report(
            harness.context.database, ae.requests[-1].TransactionUID, [], dict.fromkeys(ae.stored, "is full")
        )
    assert (list_delivery_states(harness), len(ae.stored)) == (["pending"] * 3, 7 * 3)
    wait_until_due(harness)
    commitment.record_report(harness.context.database, ae.requests[-1].TransactionUID, ae.stored, {})
    assert (harness.get_job()["state"], list_delivery_states(harness)) == ("done", ["committed"] * 3)


def test_commitment_report_is_accepted_for_previous_request_and_ignored_for_unknown_transaction(archive):
    harness, ae = archive
    harness.process_images([build_radiograph()])
    wait_until_due(harness)
    commitment.record_report(harness.context.database, "1.2.3.4", ae.stored, {})
    assert harness.get_job()["state"] == "sending"
    commitment.record_report(harness.context.database, ae.requests[0].TransactionUID, ae.stored, {})
    assert (harness.get_job()["state"], list_delivery_states(harness)) == ("done", ["committed"] * 3)


def test_superseded_result_is_not_resent_after_failed_commitment(archive):
    harness, ae = archive
    harness.process_images([image := build_radiograph()])
    harness.leg_analysis.report_fields = {"side_assumed": True}
    harness.process_images([set_attributes(image, PatientOrientation=None)])
    commitment.record_report(
        harness.context.database, ae.requests[0].TransactionUID, [], dict.fromkeys(ae.stored[:3], "lost it")
    )
    assert list_delivery_states(harness) == ["sent"] * 3 + ["awaiting-commitment"] * 3


def test_commitment_report_on_same_association_is_recorded(make_harness, monkeypatch):
    monkeypatch.setattr(commitment_scu, "_REPORT_TIMEOUT_SECONDS", 120)
    ae, requests = AE("PROMPT"), []
    ae.supported_contexts = StoragePresentationContexts
    ae.add_supported_context(commitment_scu.SOP_CLASS)

    def on_action(event):
        requests.append((event.assoc, event.action_information))
        return 0, None

    def send_report():
        association, request = peers.wait_until(lambda: requests)[0]
        report = Dataset(request)
        return association.send_n_event_report(report, 1, commitment_scu.SOP_CLASS, commitment_scu._SOP_INSTANCE)[
            0
        ].Status

    handlers = [(evt.EVT_C_STORE, lambda event: 0), (evt.EVT_N_ACTION, on_action)]
    server = ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    destination = {"address": f"PROMPT@127.0.0.1:{server.server_address[1]}", "commitment": True}
    harness, original = make_harness(destination=None, destinations={"prompt": destination}), commitment.is_answered
    statuses = []
    monkeypatch.setattr(
        commitment, "is_answered", lambda *arguments: statuses.append(send_report()) or original(*arguments)
    )
    harness.process_images([build_radiograph()])
    server.shutdown()
    assert (statuses, harness.get_job()["state"], list_delivery_states(harness)) == ([0], "done", ["committed"] * 3)


def test_pacs_without_storage_commitment_is_reported(make_harness, make_pacs):
    harness = make_harness(destination=None, destinations={"plain": {"address": make_pacs()[1], "commitment": True}})
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], wait_until_due(harness), wait_until_due(harness)) == ("sending", 60, 120)
    assert "does not accept Storage Commitment" in harness.get_job()["reason"]
    assert get_overview_reason(harness) == harness.get_job()["reason"]


@pytest.mark.needs("Orthanc")
def test_result_deleted_from_orthanc_is_resent(make_harness, tmp_path, monkeypatch):
    harness = make_harness(destination=None, allowed_senders="SCANNER@127.0.0.1")
    orthanc, original = peers.Orthanc(tmp_path, harness.settings.dicom_port), commitment.claim_request
    harness.create_client("admin").put(
        "/api/v1/destinations/pacs", json={"address": orthanc.destination, "commitment": True}
    )

    def delete_instance_and_claim(*arguments, **options):
        monkeypatch.setattr(commitment, "claim_request", original)
        orthanc.http.delete(f"/instances/{orthanc.http.get('/instances').json()[0]}")
        return original(*arguments, **options)

    monkeypatch.setattr(commitment, "claim_request", delete_instance_and_claim)
    harness.start_listener()
    with orthanc.run_server():
        harness.process_images([build_radiograph()])
        peers.wait_until(lambda: sorted(list_delivery_states(harness)) == ["committed", "committed", "pending"])
        assert "did not commit to keeping a result (reason 0112)" in harness.get_job()["reason"]
        wait_until_due(harness)
        peers.wait_until(lambda: harness.get_job()["state"] == "done")
        assert (list_delivery_states(harness), len(orthanc.read_instances())) == (["committed"] * 3, 3)
