"""Browser tests that a destination is stored with the kind that its form shows."""

import pytest

from dashboard.test_browsing import submit_dialog
from dashboard.test_destinations import fill_destination
from kneemetry.repositories import endpoints
from peers import WebhookReceiver

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

ADDRESS_BY_KIND = {"dicom": "PACS@127.0.0.1:1", "hl7": "mllp://127.0.0.1:1", "webhook": "https://127.0.0.1:1/path"}


def test_plain_url_is_stored_as_dicomweb_and_edit_keeps_token(harness, signed_in_page_factory):
    page = signed_in_page_factory("/admin/destinations")
    fill_destination(page, "Add a destination", "https://127.0.0.1:1/dicom-web", "archive", "dicomweb")
    page.locator("#add").get_by_label("Bearer token").fill(WebhookReceiver.SECRET)  # It is also valid for a webhook.
    submit_dialog(page, "Add")
    page.get_by_role("button", name="Change: archive").click()
    page.locator("dialog[open]").get_by_label("Only after review").check()
    submit_dialog(page, "Save")
    destination = endpoints.get_destination(harness.context.database, harness.settings, "archive")
    assert (destination.kind, destination.after_review) == ("dicomweb", True)
    assert destination.address.text == "dicomweb+https://127.0.0.1:1/dicom-web"
    assert destination.secret.get_secret_value() == WebhookReceiver.SECRET


def test_address_of_other_kind_is_invalid(signed_in_page_factory):
    page = signed_in_page_factory("/admin/destinations")
    page.get_by_role("button", name="Add a destination").click()
    field = page.locator("#add [name=address]:enabled")
    for kind in (*ADDRESS_BY_KIND, "dicomweb"):
        page.locator("#add").get_by_label("Kind").select_option(kind)
        for address_kind, address in ADDRESS_BY_KIND.items():
            field.fill(address)
            expected = address_kind == ("webhook" if kind == "dicomweb" else kind)
            assert field.evaluate("(field) => field.validity.valid") == expected, (kind, address)
