"""Browser tests that a key or a click has only the effect that the viewer shows."""

import pytest
from playwright.sync_api import expect

from factories import build_mr_series
from review_factories import process_both_legs
from viewer_helpers import drag_landmark, get_displayed_value, get_landmark_position, select_landmark, wait_for_render

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


def test_keys_and_drags_edit_only_visible_landmarks(harness, signed_in_page_factory):
    """Rows: hide the lines, then drag; page away, then arrows; a drop-down, then R or an arrow; Undo, A and Enter."""
    harness.process_images(build_mr_series())
    page = signed_in_page_factory("/jobs/1/viewer")
    undo_button, slice_output = page.locator("[data-command=undoEdit]"), page.locator("#slices output")
    select_landmark(page, "T4")
    x, y = get_landmark_position(page, "T4")
    page.keyboard.press("h")
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y - 30, steps=3)
    page.mouse.up()
    for key in ("Delete", "h"):
        page.keyboard.press(key)
    assert get_landmark_position(page, "T4") == pytest.approx((x, y - 30), abs=1)

    for key in ("PageDown", "PageDown", "Delete", *["ArrowUp"] * 8):
        page.keyboard.press(key)
    expect(slice_output).to_have_text("1 / 12")

    side_field = page.get_by_label("State the side")
    side_field.click()
    page.keyboard.press("Enter")
    expect(side_field).to_be_focused()
    for key in ("ArrowDown", "l", "r"):
        page.keyboard.press(key)
    expect(page.locator("#reject")).to_be_visible()
    expect(slice_output).to_have_text("2 / 12")
    page.keyboard.press("Escape")
    expect(undo_button).to_be_disabled()

    select_landmark(page, "T4")
    drag_landmark(page, "T4", 0, -9)
    angle = get_displayed_value(page, "SA")
    drag_landmark(page, "T4", 0, -9)
    wait_for_render(page)
    delayed_routes = []
    page.route("**/reading", lambda route: delayed_routes.append(route))
    with page.expect_request("**/reading"):
        undo_button.click()
    page.keyboard.press("a")
    page.keyboard.press("Enter")
    expect(page.locator("#changes")).to_contain_text("Calculating")
    with page.expect_navigation():
        page.unroute_all()
    assert f"{harness.get_job()['reports'][0]['measurements']['SA']['value']}°" == angle


def test_labelling_prompt_follows_undo_and_discard(harness, signed_in_page_factory):
    """Row: click T1, undo, click again; Discard; a double click; the first click shifts the image."""
    harness.process_images(build_mr_series())
    page = signed_in_page_factory("/labelling/1")
    wait_for_render(page)
    box, markers = page.locator("#image").bounding_box(), page.locator("#image [data-mark]")
    x, y = box["x"] + 300, box["y"] + 300
    page.mouse.dblclick(x, y)
    assert get_landmark_position(page, "T1") == pytest.approx((x, y), abs=0.5)
    expect(page.locator("#thumbnail-list .viewport")).to_have_count(1)
    assert (page.locator("#image").bounding_box(), markers.count()) == (box, 1)
    page.keyboard.press("z")
    page.mouse.click(x + 20, y)
    assert get_landmark_position(page, "T1") == pytest.approx((x + 20, y), abs=0.5)
    page.mouse.click(x + 200, y)
    expect(page.locator("#hint")).to_contain_text("T3: click")
    page.get_by_role("button", name="Discard changes").click()
    expect(page.locator("#hint")).to_contain_text("T1: click")
    expect(markers).to_have_count(0)


def test_phone_shows_leg_tabs_and_approve_on_first_screen(harness, signed_in_page_factory):
    """Row: on a phone the leg tabs are below the first screen and Approve is 2,000 px down."""
    process_both_legs(harness)
    page = signed_in_page_factory("/jobs/1/viewer", phone=True)
    wait_for_render(page)
    for selector in ("#report-tabs", "#image", "[data-command=approveReport]"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
