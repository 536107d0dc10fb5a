"""Browser tests of unsaved edits with several tabs of one browser."""

import pytest
from playwright.sync_api import expect

from review_factories import process_both_legs
from viewer_helpers import drag_landmark, wait_for_render

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

COUNT_STORED_ITEMS_SCRIPT = "[sessionStorage.length, localStorage.length]"


@pytest.fixture
def viewer_page(harness, signed_in_page_factory):
    """A viewer with an unsaved edit of the right leg."""
    process_both_legs(harness)
    page = signed_in_page_factory("/jobs/1/viewer")
    drag_landmark(page, "v1", 10, 0)
    wait_for_render(page)
    return page


def open_tab(page, path: str):
    tab = page.context.new_page()
    tab.goto(path)
    return tab


def test_job_page_shows_unsaved_edit_of_other_tab_until_it_is_undone_or_closed(viewer_page):
    job_page = open_tab(viewer_page, "/jobs/1")
    notice = job_page.locator("#draft-notice")
    expect(notice).to_contain_text("In another tab: Leg alignment, right leg.")
    job_page.get_by_role("button", name="Copy the text").click()
    expect(job_page.locator("#toast")).to_contain_text("omits your unsaved changes")
    assert job_page.evaluate(COUNT_STORED_ITEMS_SCRIPT) == [0, 0]

    viewer_page.keyboard.press("z")
    expect(notice).to_be_hidden()
    viewer_page.keyboard.press("y")
    expect(notice).to_be_visible()
    viewer_page.goto("/account")
    job_page.reload()
    expect(notice).to_be_visible()
    viewer_page.close(run_before_unload=True)
    expect(notice).to_be_hidden()


def test_sign_out_deletes_draft_and_page_of_other_tab(viewer_page):
    assert viewer_page.evaluate(COUNT_STORED_ITEMS_SCRIPT) == [1, 0]
    open_tab(viewer_page, "/jobs").get_by_role("button", name="Sign out").click()
    expect(viewer_page.get_by_label("Password")).to_be_visible()
    assert viewer_page.evaluate(COUNT_STORED_ITEMS_SCRIPT) == [0, 0]
