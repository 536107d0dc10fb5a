"""Retry and resend for many jobs."""

from backfill_helpers import mark_unsent
from factories import build_radiograph
from kneemetry.clients import store_scu
from kneemetry.demo.scenario import find_free_ports
from kneemetry.services import bulk_actions


def post_action(client, action: str, **body) -> dict:
    return client.post(f"/api/v1/jobs/{action}", json=body).raise_for_status().json()


def test_failed_jobs_are_retried_in_batches_and_audited(make_harness, make_pacs, database_url, monkeypatch):
    monkeypatch.setattr(bulk_actions, "BATCH_SIZE", 2)
    harness, (pacs, address) = make_harness(destination=None, database_url=database_url), make_pacs()
    admin = harness.create_client("admin")
    admin.put("/api/v1/destinations/old", json={"address": "A@127.0.0.1:1", "outputs": ["sr"]})
    harness.receive_images([build_radiograph() for _ in range(3)])
    harness.measure_due_jobs()
    admin.delete("/api/v1/destinations/old")
    result = post_action(admin, "retry", state="failed")
    assert (result["accepted"], [job["id"] for job in result["skipped"]], result["next_after"]) == ([], [1, 2], 2)

    admin.put("/api/v1/destinations/new", json={"address": address, "outputs": ["sr"]})
    assert post_action(admin, "retry", state="failed", after=2) == {"accepted": [3], "skipped": [], "next_after": None}
    assert post_action(admin, "retry", undelivered_to="old") == {"accepted": [1, 2], "skipped": [], "next_after": None}
    assert post_action(admin, "retry", state="failed")["accepted"] == []
    harness.process_images([])
    assert ([job["outcome"] for job in harness.list_jobs()], len(pacs.stored)) == (["done"] * 3, 3)
    entries = admin.get("/api/v1/audit?action=retry-job").json()["entries"]
    assert sorted(entry["jobs"] for entry in entries) == [[1], [2], [3]]


def test_resend_is_idempotent_for_request_id(make_harness, make_pacs):
    harness, (pacs, address) = make_harness(), make_pacs()
    harness.process_images([build_radiograph() for _ in range(2)])
    harness.create_client("admin").put("/api/v1/destinations/new", json={"address": address, "outputs": ["sr"]})
    for request_id, expected_count in (("request-1", 1), ("request-1", 1), ("request-2", 2)):
        result = post_action(harness.http, "resend", job_ids=[9, 2, 2], destination="new", request_id=request_id)
        assert (result["accepted"], result["skipped"]) == ([2], [{"id": 9, "reason": "Job 9 does not exist."}])
        harness.send_due_deliveries()
        assert (len(pacs.store_requests), len(harness.pacs.store_requests)) == (expected_count, 6)


def test_retry_ends_backoff_with_one_connection_for_all_jobs(make_harness, monkeypatch):
    harness = make_harness(destination=f"PACS@127.0.0.1:{find_free_ports(1)[0]}")
    harness.process_images([build_radiograph() for _ in range(3)])
    calls, open_association = [], store_scu.open_association

    def record_call(*arguments):
        calls.append(arguments)
        harness.advance_clock(0.01)
        return open_association(*arguments)

    monkeypatch.setattr(store_scu, "open_association", record_call)
    assert post_action(harness.http, "retry", undelivered_to="default")["accepted"] == [1, 2, 3]
    harness.send_due_deliveries()
    assert len(calls) == 1


def test_invalid_requests_are_refused(make_harness):
    harness, resend = make_harness(), {"state": "failed", "request_id": "request-1"}
    for action, body, status in (
        ("retry", {}, 422),
        ("retry", {"state": "done"}, 422),
        ("retry", {"state": "failed", "job_ids": [1]}, 422),
        ("retry", {"job_ids": list(range(1, 502))}, 422),
        ("retry", {"job_ids": [2**63]}, 422),
        ("resend", {"state": "failed"}, 422),
        ("resend", resend | {"destination": "unknown"}, 404),
    ):
        assert harness.http.post(f"/api/v1/jobs/{action}", json=body).status_code == status, body
    assert harness.create_client("viewer").post("/api/v1/jobs/resend", json=resend).status_code == 403


def test_unsent_backfill_reaches_only_requested_destination(make_harness):
    harness, image = make_harness(), build_radiograph()
    admin = harness.create_client("admin")
    mark_unsent(harness, image.StudyInstanceUID)
    harness.process_images([image])
    admin.put("/api/v1/destinations/research", json={"address": "A@127.0.0.1:1"})
    post_action(admin, "resend", job_ids=[1], destination="research", request_id="request-1")
    admin.delete("/api/v1/destinations/research")
    for action, body in (
        ("retry", {"state": "failed"}),
        ("resend", {"state": "failed", "request_id": "request-2"}),
        ("resend", {"undelivered_to": "research", "request_id": "request-3"}),
    ):
        (skipped,) = post_action(admin, action, **body)["skipped"]
        assert "sent only on request" in skipped["reason"]
    harness.process_images([])
    assert not harness.pacs.stored
    post_action(admin, "resend", undelivered_to="research", destination="default", request_id="request-4")
    harness.process_images([])
    assert (harness.get_job()["outcome"], len(harness.pacs.stored)) == ("done", 3)
