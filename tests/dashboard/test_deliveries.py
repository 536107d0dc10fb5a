"""Browser tests of job outcomes, destination health and bulk actions."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from dashboard.test_browsing import submit_dialog
from factories import build_leg_report, build_radiograph
from kneemetry.accounts.audit import Actor
from kneemetry.config.endpoints import Destination
from kneemetry.config.roles import Role
from kneemetry.db.site_tables import ProcessHeartbeat
from kneemetry.demo.scenario import find_free_ports
from kneemetry.repositories import endpoints, heartbeats
from kneemetry.services import bulk_actions
from service.conftest import RecordingPacs

pytestmark = pytest.mark.needs("chromium")


@pytest.fixture
def harness(make_harness):
    """A harness without a destination. `harness.pacs` is not running."""
    return make_harness(destination=None)


@pytest.fixture
def pacs_address(harness):
    with harness.pacs.run_server() as address:
        yield str(address)


def add_destination(harness, name: str, address: str, **options) -> None:
    definition = Destination(address=address, **options)
    endpoints.set_destination(harness.context.database, harness.settings, Actor("test:"), name, definition)


def click_and_reload(page, name: str) -> None:
    page.once("dialog", lambda dialog: dialog.accept())
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def expect_outcome(page, job_id: int, outcome: str) -> None:
    """Expect `outcome` in the job list and on the page of `job_id`, which is then open."""
    page.goto("/jobs")
    expect(page.locator(f"tr:has([href='/jobs/{job_id}']) .badge").first).to_have_text(outcome)
    page.goto(f"/jobs/{job_id}")
    expect(page.locator("#summary nav .badge")).to_have_text(outcome)
    expect(page.locator(".timeline li").last).to_contain_text(outcome)


def test_outcomes_and_recipients_of_erased_study(harness, pacs_address, signed_in_page_factory):
    page = signed_in_page_factory("/")
    harness.process_images([build_radiograph()])
    add_destination(harness, "pacs", pacs_address)
    harness.process_images([build_radiograph(), build_radiograph()])
    withheld = {"measurements": {}, "withheld": {"HKA": "The hip is not on the film."}}
    harness.leg_analysis.create_reports = lambda study: [build_leg_report(study[0]).model_copy(update=withheld)]
    harness.process_images([build_radiograph()])
    harness.advance_clock(1)
    reviewer = harness.create_client("reviewer")
    reviewer.post("/api/v1/revisions/2/reject", json={"reason": "Wrong leg."}).raise_for_status()
    harness.send_due_deliveries()
    for job_id, outcome in ((1, "Not sent"), (2, "Rejected"), (4, "No values"), (3, "Done")):
        expect_outcome(page, job_id, outcome)

    click_and_reload(page, "Erase the study")
    expect_outcome(page, 3, "Erased")
    expect(page.locator("#history tr", has_text=pacs_address)).to_contain_text("3 sent")
    expect(page.get_by_text("Nothing has been sent")).to_have_count(0)
    expect(page.locator("main").get_by_role("button").or_(page.locator("a[href*=viewer]"))).to_have_count(0)


def test_results_of_removed_destinations_are_parked_until_another_takes_them(
    harness, pacs_address, signed_in_page_factory
):
    page = signed_in_page_factory("/")
    add_destination(harness, "dead", f"DEAD@127.0.0.1:{find_free_ports(1)[0]}", calling_aes=["A"])
    add_destination(harness, "gated", pacs_address, calling_aes=["B"], after_review=True)
    for sender in "AB":
        harness.process_images([build_radiograph()], sender=sender)
    page.goto("/admin/destinations")
    page.on("dialog", lambda dialog: dialog.accept())
    for name in ("dead", "gated"):
        with page.expect_navigation():
            page.get_by_role("button", name=f"Remove: {name}").click()
        expect(page.locator("#destination-errors")).to_contain_text(f"no longer a destination named {name}")
    expect_outcome(page, 2, "Failed")
    expect(page.locator("#history .badge.error")).to_have_text(["Parked"] * 3)
    page.goto("/jobs/1")
    page.get_by_role("button", name="Retry", exact=True).click()
    expect(page.locator("#toast")).to_contain_text("No other destination takes these results")
    expect_outcome(page, 1, "Failed")
    expect(page.locator("#summary .notice.error")).to_have_text("There is no longer a destination named dead.")

    add_destination(harness, "new", pacs_address)
    page.goto("/")
    page.get_by_role("button", name="Retry all failed").click()
    submit_dialog(page, "Retry")
    expect(page.locator("#toast")).to_have_text("Retrying 2 jobs.")
    harness.process_images([])
    expect(page.get_by_text("Results are not reaching")).to_have_count(0)
    assert len(harness.pacs.list_reports()) == 2


def test_silent_pacs_needs_attention_during_every_attempt(harness, signed_in_page_factory, monkeypatch):
    processes = [ProcessHeartbeat(role=role, host="a", pid=1, seen_at=harness.now) for role in Role]
    monkeypatch.setattr(heartbeats, "list_live_processes", lambda _: processes)
    page = signed_in_page_factory("/")
    badge = page.locator("#overview > .heading .badge")
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as executor:
        add_destination(harness, "silent", f"SILENT@127.0.0.1:{server.getsockname()[1]}")
        harness.receive_images([build_radiograph()])
        harness.measure_due_jobs()
        page.reload()
        expect(badge).to_have_text("All is well")
        for silent_seconds in (11, 0):
            attempt = executor.submit(harness.send_due_deliveries)
            with server.accept()[0]:
                harness.advance_clock(silent_seconds)
                page.reload()
                assert (badge.inner_text(), attempt.done()) == ("Needs attention", False)
            attempt.result()
            harness.advance_clock(60)
    expect_outcome(page, 1, "Delayed")


def test_repaired_destination_receives_its_results_at_once(harness, signed_in_page_factory):
    page, (port,) = signed_in_page_factory("/"), find_free_ports(1)
    add_destination(harness, "pacs", f"DEMO-PACS@127.0.0.1:{port}")
    page.goto("/admin/destinations")
    health = page.locator("#health-pacs .badge")
    expect(health).to_have_text("Nothing sent yet")
    harness.process_images([build_radiograph(), build_radiograph()])
    expect(health).to_have_text("Failing")
    expect(page.locator("#destination-errors")).to_contain_text("cannot be reached")

    with harness.pacs.run_server(port):  # The clock is stopped, so no backoff can expire.
        harness.pacs.script = [0, 0x0122, 0] * 2
        page.get_by_role("button", name="Retry all").click()
        submit_dialog(page, "Retry")
        harness.send_due_deliveries()
        expect(page.locator("#health-pacs")).to_contain_text("2 results on the way")
        page.get_by_role("button", name="Change: pacs").click()
        page.locator("dialog[open]").get_by_label("Presentation state").uncheck()
        submit_dialog(page, "Save")
        expect(health).to_have_text("Working")
        harness.advance_clock(3600)
        harness.send_due_deliveries()
    assert ([job["outcome"] for job in harness.list_jobs()], len(harness.pacs.store_requests)) == (["done"] * 2, 6)


def test_selection_is_resent_once_to_chosen_destination(harness, pacs_address, signed_in_page_factory, monkeypatch):
    monkeypatch.setattr(bulk_actions, "BATCH_SIZE", 2)
    page, other_pacs = signed_in_page_factory("/"), RecordingPacs()
    harness.process_images([build_radiograph(PatientID=f"P{index}") for index in (1, 2, 3)])
    harness.receive_images([build_radiograph()])
    with other_pacs.run_server() as address:
        add_destination(harness, "pacs", pacs_address)
        add_destination(harness, "other", str(address), outputs=["sr"])
        page.goto("/jobs")
        page.get_by_label("Select all on this page").check()
        page.get_by_label("Select job 2").uncheck()
        harness.receive_images([build_radiograph()])
        expect(page.get_by_label("Select job 5")).not_to_be_checked()
        expect(page.get_by_label("Select job 3")).to_be_checked()
        page.get_by_role("button", name="Resend selected").click()
        dialog = page.locator("#bulk-action")
        dialog.get_by_label("Destination").select_option("other")
        page.route("**/jobs/resend", lambda route: route.fetch() and route.abort(), times=1)
        dialog.get_by_role("button", name="Resend").click()
        expect(dialog.get_by_role("alert")).to_contain_text("cannot be reached")
        harness.send_due_deliveries()
        dialog.get_by_role("button", name="Resend").click()
        expect(dialog.get_by_role("status")).to_have_text("Resending 2 jobs. Skipped 1 job.")
        expect(dialog.get_by_role("listitem")).to_contain_text("being received or measured")
        harness.send_due_deliveries()
    assert [report.PatientID for report in other_pacs.stored] == ["P1", "P3"]
    assert (len(other_pacs.store_requests), harness.pacs.stored) == (2, [])


def test_parked_deliveries_can_be_dismissed(harness, signed_in_page_factory):
    add_destination(harness, "old", "A@127.0.0.1:1", after_review=True)
    harness.process_images([build_radiograph()])
    endpoints.remove_destination(harness.context.database, harness.settings, Actor("test:"), "old")
    page = signed_in_page_factory("/jobs/1")
    click_and_reload(page, "Dismiss")
    expect(page.locator("#summary .notice")).to_contain_text("an administrator has dismissed it")
    expect(page.get_by_role("button", name="Dismiss")).to_have_count(0)
