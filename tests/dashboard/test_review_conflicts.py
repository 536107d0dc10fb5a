"""Browser tests of concurrent reviews, lost responses and unsaved edits."""

import pytest
from playwright.sync_api import expect

from factories import build_mr_series, build_radiograph
from kneemetry.services import retention
from review_factories import process_both_legs
from viewer_helpers import (
    approve_report,
    drag_landmark,
    get_displayed_value,
    get_landmark_position,
    select_landmark,
    wait_for_render,
)

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

WORKLIST_PATH = "/worklist/next?review=unreviewed"


def list_reviewers(harness):
    return [revision["reviewer"] for revision in harness.get_job()["revisions"] if revision["reviewer"]]


def type_comment(page, text):
    page.get_by_text("Edit the impression or add a comment").click()
    page.locator("#comment-text").fill(text)
    page.locator("#image").focus()


def drop_next_response(page, url_pattern):
    def abort_after_request(route):
        route.fetch()
        route.abort()

    page.route(url_pattern, abort_after_request, times=1)


def test_conflict_keeps_correction_and_rejection_reason_on_same_leg(harness, signed_in_page_factory):
    """Rows: B approves the leg on which A moved v8; B approves while A types a rejection."""
    process_both_legs(harness)
    page, other_page = signed_in_page_factory(WORKLIST_PATH, "zoe"), signed_in_page_factory(WORKLIST_PATH, "yves")
    automatic_angle = get_displayed_value(page, "mMPTA")
    select_landmark(page, "v8")
    page.keyboard.press("ArrowDown")
    type_comment(page, "From Zoe.")
    corrected_angle = get_displayed_value(page, "mMPTA")
    type_comment(other_page, "From Yves.")
    approve_report(other_page)
    page.keyboard.press("a")
    expect(page.locator("#conflict-notice")).to_contain_text("Approved by Yves.")
    expect(page.locator("#conflicts b")).to_have_text("the comment")
    expect(page.locator("#report-tabs [aria-current]")).to_contain_text("Right leg")
    assert get_displayed_value(page, "mMPTA") == corrected_angle
    page.keyboard.press("a")
    expect(page.locator("#changes")).to_contain_text("Comment: From Zoe. (was: From Yves.)")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    (report,) = (report for report in harness.get_job()["reports"] if report["comment"] == "From Zoe.")
    assert f"{report['measurements']['mMPTA']['value']}°" == corrected_angle != automatic_angle

    wait_for_render(page)
    page.keyboard.press("r")
    page.keyboard.type("Cancelled")
    page.keyboard.press("Escape")
    page.keyboard.press("r")
    expect(page.locator("#reject")).to_contain_text("Test, Knee (P1) · Leg alignment, left leg")
    page.keyboard.type("Rotated")
    approve_report(other_page)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Your rejection was not saved")).to_be_visible()
    expect(page.locator("#toast")).to_be_empty()
    wait_for_render(page)
    page.keyboard.press("r")
    expect(page.locator("#reject")).to_contain_text("Yves has verified this result.")
    expect(page.get_by_label("Reason")).to_have_value("Rotated")
    assert list_reviewers(harness) == ["yves", "zoe", "yves"]


def test_blind_labels_replace_verified_result_only_after_confirmation(harness, signed_in_page_factory):
    """Row: L labels two points blind while R corrects and approves; L saves twice."""
    harness.process_images(build_mr_series())
    page, other_page = signed_in_page_factory("/labelling/1", "zoe"), signed_in_page_factory("/jobs/1/viewer", "yves")
    wait_for_render(page)
    for x in (200, 400):
        page.locator("#image").click(position={"x": x, "y": 300})
    wait_for_render(page)
    drag_landmark(other_page, "T4", 0, -9)
    verified_angle = get_displayed_value(other_page, "SA")
    approve_report(other_page)
    page.keyboard.press("a")
    expect(page.locator("#conflict-notice")).to_contain_text("Saving them replaces that result completely.")
    wait_for_render(page)
    page.keyboard.press("a")
    page.keyboard.press("Enter")
    expect(page.locator("#losses")).to_contain_text("that Yves verified would all be replaced")
    expect(page.locator("#losses")).to_contain_text("would be lost: SA, ")
    expect(page.get_by_label("Replace the current result anyway")).to_be_focused()
    assert (list_reviewers(harness), verified_angle in page.content()) == (["yves"], False)
    page.keyboard.press("Space")
    with page.expect_navigation():
        page.locator("#approve .primary").click()
    assert list_reviewers(harness) == ["yves", "zoe"]


def test_approval_with_lost_response_is_saved_once(harness, signed_in_page_factory):
    """Row: the reply to Approve is lost. The user repeats it in the same dialog, and then in a new one."""
    harness.process_images(build_mr_series())
    page = signed_in_page_factory("/account")
    for review_count, keys in enumerate((["Enter"], ["Escape", "a"]), 1):
        page.goto("/jobs/1/viewer")
        drag_landmark(page, "T4", 0, -5)
        drop_next_response(page, "**/approve")
        page.keyboard.press("a")
        page.keyboard.press("Enter")
        expect(page.locator("#approve [role=alert]")).to_contain_text("may or may not have been saved")
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator("#toast")).to_have_text("Approved." if review_count == 1 else "Your review was saved.")
        assert list_reviewers(harness) == ["zoe"] * review_count
    wait_for_render(page)
    expect(page.locator("#conflict-notice")).to_be_hidden()
    expect(page.locator("[data-command=approveReport]")).to_be_disabled()


def test_copied_text_warns_of_unsaved_edit_and_keeps_its_order(harness, signed_in_page_factory):
    """Row: correct a point, go to the job's page, copy the text."""
    process_both_legs(harness)
    page = signed_in_page_factory("/jobs/1/viewer")
    page.context.grant_permissions(["clipboard-read"])
    drag_landmark(page, "v1", 10, 0)
    corrected_angle, position = get_displayed_value(page, "HKA"), get_landmark_position(page, "v1")
    copy_button = page.get_by_role("button", name="Copy the text")
    expect(copy_button).to_be_disabled()
    page.get_by_role("link", name="Job's page").click()
    copy_button.click()
    expect(page.locator("#toast")).to_contain_text("omits your unsaved changes")
    page.locator("#draft-notice").get_by_role("link", name="Leg alignment, right leg").click()
    assert get_landmark_position(page, "v1") == pytest.approx(position, abs=1)
    approve_report(page)
    wait_for_render(page)
    copy_button.click()
    expect(page.locator("#toast")).to_have_text("Copied.")
    text = page.evaluate("navigator.clipboard.readText()")
    assert text.index("right leg") < text.index(corrected_angle.lstrip("−-")) < text.index("left leg")


def test_job_without_images_leaves_worklist_and_can_be_rejected_or_skipped(harness, signed_in_page_factory):
    """Row: jobs whose images have expired stay in the worklist, where Reject and Skip do nothing."""
    harness.process_images([build_radiograph(PatientName="Expired")])
    harness.advance_clock(40 * 86_400)
    retention.apply_retention(harness.context)
    harness.process_images([build_radiograph(PatientName="Recent")])
    page = signed_in_page_factory("/worklist?review=unreviewed")
    expect(page.locator(".row-link")).to_have_text(["Recent"])
    page.goto(f"{WORKLIST_PATH}&after=2")
    expect(page.locator("h1")).to_have_text("Worklist")
    for keys in (["n"], ["r", "x", "Enter"]):
        page.goto("/jobs/1/viewer?worklist=unreviewed")
        expect(page.locator("#placeholder")).to_contain_text("no longer kept")
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator("h1")).to_have_text("Worklist")
    assert [job["review"] for job in harness.list_jobs()] == ["rejected", "unreviewed"]
