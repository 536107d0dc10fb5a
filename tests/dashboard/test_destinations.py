"""Browser tests of the Destinations and Senders pages."""

import pytest
from playwright.sync_api import expect

from dashboard.test_browsing import submit_dialog
from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.db.site_tables import StoredSender
from kneemetry.repositories import endpoints
from peers import WebhookReceiver

pytestmark = pytest.mark.needs("chromium")


@pytest.fixture
def harness(make_harness):
    return make_harness(destination=None)


def fill_destination(page, button_name: str, address: str, name: str | None = None, kind: str = "dicom") -> None:
    page.get_by_role("button", name=button_name).click()
    dialog = page.locator("dialog[open]")
    if name:
        dialog.get_by_label("Name", exact=True).fill(name)
    dialog.get_by_label("Kind").select_option(kind)
    dialog.locator("[name=address]:enabled").fill(address)


def expect_dialog_error(page, text: str) -> None:
    page.locator("dialog[open] .primary").click()
    expect(page.locator("dialog[open]").get_by_role("alert")).to_contain_text(text)


def test_stale_page_cannot_replace_or_remove_destination(harness, signed_in_page_factory):
    first, second = (signed_in_page_factory("/admin/destinations", name) for name in ("ann", "bob"))
    fill_destination(first, "Add a destination", "FIRST@127.0.0.1:1", "pacs")
    fill_destination(second, "Add a destination", "SECOND@127.0.0.1:1", "pacs")
    submit_dialog(first, "Add")
    expect_dialog_error(second, 'already exists. Nothing was changed, as this would be lost: address = "FIRST@')

    second.reload()
    fill_destination(first, "Change: pacs", "MOVED@127.0.0.1:1")
    submit_dialog(first, "Save")
    fill_destination(second, "Change: pacs", "SECOND@127.0.0.1:1")
    expect_dialog_error(second, "MOVED@127.0.0.1:1")
    expect(second.locator("dialog[open] [name=address]:enabled")).to_have_value("SECOND@127.0.0.1:1")
    second.keyboard.press("Escape")
    second.on("dialog", lambda dialog: dialog.accept())
    second.get_by_role("button", name="Remove: pacs").click()
    expect(second.locator("#toast")).to_contain_text("has been changed")

    second.goto("/upload")  # The destination is not named `default`.
    expect(second.locator("#fetch")).to_contain_text("MOVED@127.0.0.1:1")


def test_webhook_key_is_on_no_page(harness, signed_in_page_factory):
    page, address = signed_in_page_factory("/admin/destinations"), "https://127.0.0.1:1/hook?key=hush"
    fill_destination(page, "Add a destination", address, "hook", "webhook")
    page.locator("#add").get_by_label("Secret").fill(WebhookReceiver.SECRET)
    submit_dialog(page, "Add")
    page.get_by_role("button", name="Change: hook").click()
    page.locator("dialog[open]").get_by_label("Only after review").check()
    submit_dialog(page, "Save")
    assert endpoints.get_destination(harness.context.database, harness.settings, "hook").address.text == address
    with harness.context.database.begin_write() as session:  # An entry as release 0.7 wrote it.
        audit.record_event(session, harness.now, Actor("test:"), "set-destination", f'old: {{"address":"{address}"}}')
    for path in ("/", "/admin/destinations", "/admin/audit"):
        page.goto(path)
        assert "hush" not in page.content(), path
    expect(page.get_by_text("127.0.0.1:1/***")).to_have_count(3)


def test_invalid_sender_is_refused_and_stored_one_can_be_removed(harness, signed_in_page_factory):
    with harness.context.database.begin_write() as session:
        session.add(StoredSender(sender="OLD@127.0.0.300"))
    page = signed_in_page_factory("/admin/senders")
    expect(page.locator("tbody .error")).to_have_text("127.0.0.300 is not a valid IP address or host name.")
    page.get_by_role("button", name="Add a sender").click()
    for host, error in (("127.0.0.1:104", "a port"), ("127.0.0.300", "IP address"), ("127.0.0.0/99", "valid network")):
        page.locator("#add input").fill(f"MR1@{host}")
        expect_dialog_error(page, error)
    page.keyboard.press("Escape")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_text("No list")).to_be_visible()
