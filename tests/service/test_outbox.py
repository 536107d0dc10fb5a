from datetime import datetime

import pytest
from pydicom import uid
from pynetdicom import AE, StoragePresentationContexts, evt
from pynetdicom.dimse import DIMSEServiceProvider

from factories import build_radiograph, set_attributes
from kneemetry.demo.scenario import find_free_ports
from kneemetry.repositories import outbox
from peers import wait_until


def list_delivery_states(harness):
    return [delivery["state"] for delivery in harness.get_job()["deliveries"]]


@pytest.mark.slow
@pytest.mark.parametrize("status", [0xB000, 0xB007, 0x0111])
def test_warning_or_duplicate_counts_as_stored(make_harness, status):
    harness = make_harness()
    harness.pacs.script = [status]
    harness.process_images([build_radiograph()])
    assert harness.get_job()["state"] == "done"
    assert f"{status:04X}" in harness.get_job()["deliveries"][0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("status", [0xA700, None])
def test_transient_failure_is_retried_with_same_bytes(make_harness, database_url, status):
    harness = make_harness(database_url=database_url, pacs_syntax=uid.ImplicitVRLittleEndian)
    harness.pacs.script = [status]
    harness.process_images([build_radiograph()])
    harness.send_due_deliveries()
    assert (harness.get_job()["state"], len(harness.pacs.store_requests)) == ("sending", 1)
    harness.advance_clock(2)
    harness.send_due_deliveries()
    assert (harness.get_job()["state"], harness.get_job()["reason"], len(harness.pacs.stored)) == ("done", None, 3)
    assert harness.pacs.store_requests[0] == harness.pacs.store_requests[1]


@pytest.mark.slow
def test_unreachable_pacs_is_retried_with_capped_backoff(make_harness):
    (port,) = find_free_ports(1)
    harness = make_harness(destination=f"PACS@127.0.0.1:{port}")
    harness.process_images([build_radiograph()])
    delays = []
    for _ in range(10):
        delays.append(
            (datetime.fromisoformat(harness.get_job()["deliveries"][0]["due_at"]) - harness.now).total_seconds()
        )
        harness.advance_clock(delays[-1])
        harness.send_due_deliveries()
    assert delays == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert "cannot be reached" in harness.get_job()["reason"]
    with harness.pacs.run_server(port):
        harness.advance_clock(300)
        harness.send_due_deliveries()
    assert harness.get_job()["state"] == "done"


@pytest.mark.slow
@pytest.mark.parametrize("status", [0xA900, 0x0122, 0x0124])
def test_refusal_delays_one_object_and_retry_request_sends_it_immediately(harness, status):
    harness.pacs.script = [status]
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], list_delivery_states(harness)) == ("sending", ["pending", "sent", "sent"])
    assert f"{status:04X}" in harness.get_job()["reason"]

    assert "/api/v1/jobs/1/retry" in harness.create_client("reviewer").get("/jobs/1").text
    harness.http.post(f"/api/v1/jobs/{harness.get_job()['id']}/retry").raise_for_status()
    harness.measure_due_jobs()
    harness.send_due_deliveries()
    assert (harness.get_job()["state"], len(harness.leg_analysis.analysed_patient_ids), len(harness.pacs.stored)) == (
        "done",
        1,
        3,
    )
    assert harness.http.post("/api/v1/jobs/1/retry").status_code == 409


def test_refused_result_is_dropped_when_it_is_superseded(harness):
    image = build_radiograph()
    harness.pacs.script = [0xA900]
    harness.process_images([image])
    harness.leg_analysis.report_fields = {"side_assumed": True}
    harness.process_images([set_attributes(image, PatientOrientation=None)])
    assert (harness.get_job()["state"], list_delivery_states(harness)) == ("done", ["cancelled"] + ["sent"] * 5)


def test_deliveries_of_crashed_sender_are_sent_after_lease_expires(harness):
    (job_id,) = harness.receive_images([build_radiograph()])
    harness.measure_due_jobs()
    assert outbox.claim_deliveries(harness.context.database, job_id, "default", None)
    assert not outbox.claim_deliveries(harness.context.database, job_id, "default", None)
    harness.advance_clock(31)
    harness.send_due_deliveries()
    assert harness.get_job()["state"] == "done"


def test_response_reaches_caller_when_pynetdicom_polls_concurrently(make_harness, monkeypatch):
    def send_and_poll(dimse, *message):
        send(dimse, *message)
        if dimse.assoc.is_requestor:
            wait_until(dimse.msg_queue.qsize)
            dimse.get_msg(block=False)

    harness, send = make_harness(), DIMSEServiceProvider.send_msg
    monkeypatch.setattr(DIMSEServiceProvider, "send_msg", send_and_poll)
    harness.process_images([build_radiograph()])
    assert harness.get_job()["state"] == "done"


@pytest.fixture
def pacs_without_gsps(make_harness):
    """A harness, and the application entity of its PACS, which accepts no presentation states."""
    ae = AE("CHOOSY")
    refused = uid.GrayscaleSoftcopyPresentationStateStorage
    ae.supported_contexts = [context for context in StoragePresentationContexts if context.abstract_syntax != refused]
    server = ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, lambda event: 0)])
    ae.set_contexts = lambda contexts: setattr(server, "contexts", contexts)
    yield make_harness(destination=f"CHOOSY@127.0.0.1:{server.server_address[1]}"), ae
    ae.shutdown()


def test_pacs_without_gsps_receives_other_objects(pacs_without_gsps):
    harness, ae = pacs_without_gsps
    harness.process_images([build_radiograph()])
    for _ in range(6):  # These propose only the refused presentation context.
        harness.advance_clock(3600)
        harness.send_due_deliveries()
    assert list_delivery_states(harness) == ["sent", "pending", "sent"]
    assert "does not accept Grayscale Softcopy Presentation State" in harness.get_job()["reason"]
    ae.set_contexts(StoragePresentationContexts)
    harness.advance_clock(300)
    harness.send_due_deliveries()
    assert harness.get_job()["state"] == "done"


def test_results_are_sent_after_pacs_accepts_calling_ae_title(pacs_without_gsps):
    harness, ae = pacs_without_gsps
    ae.require_calling_aet = ["SOMEONE"]
    harness.process_images([build_radiograph()])
    assert list_delivery_states(harness) == ["pending"] * 3
    assert "Calling AE title not recognised" in harness.get_job()["reason"]
    ae.require_calling_aet = ["KNEEMETRY"]
    harness.advance_clock(2)
    harness.send_due_deliveries()
    assert list_delivery_states(harness) == ["sent", "pending", "sent"]


def test_deliveries_stay_pending_when_pacs_is_at_association_limit(pacs_without_gsps):
    harness, ae = pacs_without_gsps
    ae._maximum_associations = 0
    harness.process_images([build_radiograph()])
    assert list_delivery_states(harness) == ["pending"] * 3
    assert "Local limit exceeded" in harness.get_job()["reason"]
