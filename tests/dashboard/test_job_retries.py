"""Browser tests of the selection in a job list that refreshes, and of retrying a parked result."""

import pytest
from playwright.sync_api import expect

from dashboard.test_browsing import submit_dialog
from dashboard.test_deliveries import add_destination, click_and_reload, expect_outcome
from factories import build_radiograph
from kneemetry.repositories import outbox

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

SOP_CLASS_NOT_SUPPORTED = 0x0122


@pytest.fixture
def harness(make_harness):
    """A harness with the editable destination `pacs`."""
    harness = make_harness(destination=None)
    with harness.pacs.run_server() as address:
        add_destination(harness, "pacs", str(address))
        yield harness


def test_job_that_arrives_in_empty_list_can_be_resent(harness, signed_in_page_factory):
    page = signed_in_page_factory("/jobs")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    harness.process_images([build_radiograph()])
    page.get_by_label("Select job 1").check()
    harness.process_images([build_radiograph()])
    expect(page.locator("#job-count")).to_have_text("2 jobs")
    expect(page.get_by_label("Select job 1")).to_be_focused()
    page.get_by_role("button", name="Resend selected").click()
    submit_dialog(page, "Resend")
    expect(page.locator("#toast")).to_have_text("Resending 1 job.")


def test_retry_omits_parked_output_that_was_unticked(harness, signed_in_page_factory, monkeypatch):
    """Row: Retry resends a class that was unticked."""
    monkeypatch.setattr(outbox, "MAX_REFUSALS", 1)
    harness.pacs.script = [SOP_CLASS_NOT_SUPPORTED] * 3
    harness.process_images([build_radiograph()])
    page = signed_in_page_factory("/")
    expect_outcome(page, 1, "Failed")
    page.goto("/admin/destinations")
    page.get_by_role("button", name="Change: pacs").click()
    page.locator("dialog[open]").get_by_label("Presentation state").uncheck()
    submit_dialog(page, "Save")
    page.goto("/jobs/1")
    click_and_reload(page, "Retry")
    harness.process_images([])
    expect_outcome(page, 1, "Done")
    assert len(harness.pacs.stored) == 2
    assert "PR" not in {dataset.Modality for dataset in harness.pacs.stored}
