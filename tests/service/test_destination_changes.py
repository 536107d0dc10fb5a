"""Changes of destinations and senders: versions, masked keys, and the effect on unsent results."""

from importlib import import_module

import pytest
from sqlalchemy import text

from factories import build_radiograph
from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.config.endpoints import Destination
from kneemetry.config.sender_hosts import get_host_error
from kneemetry.config.settings import Settings
from kneemetry.config.url_secrets import mask_urls
from kneemetry.repositories import endpoints, outbox
from kneemetry.workers.sweeper import Sweeper
from peers import WebhookReceiver

PATH = "/api/v1/destinations/pacs"


def get_status(harness) -> dict:
    (status,) = harness.http.get("/api/v1/overview").json()["destinations"]
    return status


def list_delivery_states(harness) -> list[str]:
    return [delivery["state"] for delivery in harness.get_job()["deliveries"]]


def test_writes_are_conditional_on_version_and_idempotent(harness):
    admin = harness.create_client("admin")
    first, second = {"address": "A@127.0.0.1:1", "version": "none"}, {"address": "B@127.0.0.1:1"}
    version = admin.put(PATH, json=first).json()["version"]
    assert admin.put(PATH, json=first).json()["version"] == version
    assert 'address = "A@127.0.0.1:1"' in admin.put(PATH, json=first | second).json()["detail"]
    for _ in range(2):
        new_version = admin.put(PATH, json=second | {"version": version}).json()["version"]
    assert admin.put(PATH, json=first | {"version": version}).status_code == 409
    assert admin.delete(PATH, params={"version": version}).status_code == 409
    assert [admin.delete(PATH, params={"version": new_version}).status_code for _ in range(2)] == [204, 204]
    assert "has been removed" in admin.put(PATH, json=second | {"version": new_version}).json()["detail"]
    assert admin.delete(PATH).status_code == 404
    actions = [entry["action"] for entry in admin.get("/api/v1/audit").json()["entries"]]
    assert (actions.count("set-destination"), actions.count("remove-destination")) == (2, 1)


def test_masked_url_is_kept_only_if_unchanged(make_harness):
    harness, url = make_harness(destination=None), 'https://127.0.0.1:1/services/hush?key="hush'
    admin, definition = harness.create_client("admin"), {"secret": WebhookReceiver.SECRET}
    view = admin.put(PATH, json=definition | {"address": url}).json()
    assert view["address"] == "https://127.0.0.1:1/***"
    for address in ("https://127.0.0.1:2/***", "http://127.0.0.1:1/***", "https://127.0.0.1:1/***?b=1"):
        assert admin.put(PATH, json={"address": address}).status_code == 422
    admin.put(PATH, json={"address": view["address"], "after_review": True}).raise_for_status()
    stored = endpoints.get_destination(harness.context.database, harness.settings, "pacs")
    assert stored.address.text == url
    conflict = admin.put(PATH, json={"address": "A@127.0.0.1:1", "version": view["version"]})
    assert (conflict.status_code, "hush" in conflict.text, "abcd" in conflict.text) == (409, False, False)
    with harness.context.database.begin_write() as session:
        assert not any("hush" in entry.detail for entry in session.scalars(audit.select_entries(*[None] * 4)))
        audit.record_event(session, harness.now, Actor("test:"), "set-destination", stored.model_dump_json())
    assert not any("hush" in admin.get(f"/api/v1/{path}").text for path in ("audit", "destinations", "overview"))


def test_mask_urls_keeps_surrounding_json():
    assert mask_urls(r'a: {"address":"HTTP://h/\"?k=\"1\\","tls":{}}') == r'a: {"address":"HTTP://h/***","tls":{}}'
    assert mask_urls("dicomweb+https://h/dicom-web") == "dicomweb+https://h/dicom-web"


@pytest.mark.parametrize(
    ("hosts", "is_valid"),
    [
        ("mr1 mr-1.example.org. 3t.example.org 3t mr_1 10.0.0.1 10.0.0.1/8 ::1 2001:db8::/32", True),
        ("127.0.0.1:104 mr1:104 127.0.0.300 127.0.0 127.0.0.0/99 mr1/24 ::g a..b -a 1 127.0.0.1.", False),
    ],
)
def test_sender_host_validation(hosts, is_valid):
    assert [host for host in hosts.split() if (get_host_error(host) is None) != is_valid] == []


def test_retrieval_source_is_first_pacs_unless_default_or_setting_exists():
    addresses = {"ris": "mllp://127.0.0.1:1", "pacs": "A@127.0.0.1:1", "other": "B@127.0.0.1:1"}
    destinations = {name: Destination(address=address) for name, address in addresses.items()}
    select_source, other = endpoints.select_retrieval_source, destinations["other"]
    assert select_source(Settings(), destinations) == destinations["pacs"]
    assert select_source(Settings(), destinations | {"default": other}) == other
    assert select_source(Settings(fetch_from="other"), destinations) == other
    assert select_source(Settings(fetch_from="default"), destinations) is None


def test_parked_unreviewed_result_is_held_again_for_restored_destination(make_harness, make_pacs, database_url):
    harness, (pacs, address) = make_harness(destination=None, database_url=database_url), make_pacs()
    admin, definition = harness.create_client("admin"), {"address": address, "after_review": True, "outputs": ["sr"]}
    admin.put(PATH, json=definition)
    harness.process_images([build_radiograph()])
    admin.delete(PATH)
    assert (harness.get_job()["state"], get_status(harness)["health"]) == ("failed", "removed")
    admin.put(PATH, json=definition)
    admin.post("/api/v1/jobs/1/retry").raise_for_status()
    harness.process_images([])
    assert (harness.get_job()["state"], list_delivery_states(harness)) == ("awaiting-review", ["cancelled", "held"])
    assert not pacs.stored


def test_sweeper_parks_results_of_destination_removed_from_settings(make_harness):
    destinations = {"pacs": {"address": "A@127.0.0.1:1", "after_review": True}}
    make_harness(destination=None, destinations=destinations).process_images([build_radiograph()])
    harness = make_harness(destination=None)
    Sweeper(harness.context, None).reconcile_deliveries()
    assert (harness.get_job()["state"], list_delivery_states(harness)) == ("failed", ["parked"] * 3)


def test_retry_omits_output_that_settings_now_exclude(make_harness, make_pacs):
    pacs, address = make_pacs()
    pacs.script = [0, 0x0122, 0x0122]
    make_harness(destination=address).process_images([build_radiograph()])
    harness = make_harness(destination=None, destinations={"default": {"address": address, "outputs": ["sr", "gsps"]}})
    harness.http.post("/api/v1/jobs/1/retry").raise_for_status()
    harness.send_due_deliveries()
    assert (harness.get_job()["outcome"], list_delivery_states(harness)) == ("done", ["sent", "sent", "cancelled"])


def test_migration_marks_done_job_whose_deliveries_were_all_cancelled(harness):
    harness.process_images([build_radiograph(), build_radiograph()])
    with harness.context.database.begin_write() as session:  # Job 1 keeps one sent delivery.
        session.execute(text("UPDATE deliveries SET state = 'cancelled', sent_at = NULL WHERE id > 1"))
        session.execute(
            text(import_module("kneemetry_migrations.versions.0009_add_delivery_tracking").MARK_UNSENT_JOBS)
        )
    assert [job["outcome"] for job in harness.list_jobs()] == ["done", "not-sent"]


def test_destination_stays_failing_during_attempt_and_after_resend(harness):
    harness.receive_images([build_radiograph()])
    harness.measure_due_jobs()
    outbox.claim_deliveries(harness.context.database, 1, "default", None)
    assert get_status(harness)["health"] == "unused"
    harness.advance_clock(11)
    assert "no result for more than 10 seconds" in get_status(harness)["reason"]
    harness.pacs.script = [0xA700]
    harness.advance_clock(30)
    harness.send_due_deliveries()
    harness.http.post("/api/v1/jobs/1/resend").raise_for_status()
    outbox.claim_deliveries(harness.context.database, 1, "default", None)
    assert ("A700" in get_status(harness)["reason"], harness.get_job()["outcome"]) == (True, "delayed")
    harness.advance_clock(30)
    harness.send_due_deliveries()
    assert (get_status(harness)["health"], get_status(harness)["reason"]) == ("working", None)
