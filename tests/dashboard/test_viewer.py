"""Browser tests of the viewer, against an in-process service."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from factories import build_enhanced_mr, build_mr_series, build_radiograph
from kneemetry.accounts.audit import Actor
from kneemetry.repositories import endpoints
from viewer_helpers import (
    approve_report,
    drag_landmark,
    get_displayed_value,
    get_landmark_position,
    select_landmark,
    wait_for_render,
)

pytestmark = pytest.mark.needs("chromium")

VIEWER_PATH = "/jobs/1/viewer"
INTENSITY_CENTROID_SCRIPT = """() => {
    const canvas = document.querySelector("#image canvas"), box = canvas.getBoundingClientRect();
    const radius = Math.floor(canvas.height / 4);
    const [left, top] = [Math.floor(canvas.width / 2) - radius, Math.floor(canvas.height / 2) - radius];
    const { data } = canvas.getContext("2d").getImageData(left, top, 2 * radius, 2 * radius);
    let [sum, x, y] = [0, 0, 0];
    for (let index = 0; index < data.length / 4; index++) {
        sum += data[4 * index];
        x += data[4 * index] * (left + (index % (2 * radius)) + 0.5);
        y += data[4 * index] * (top + Math.floor(index / (2 * radius)) + 0.5);
    }
    return [box.left + (x / sum) * box.width / canvas.width, box.top + (y / sum) * box.height / canvas.height];
}"""


def create_impulse_image(rows: int, columns: int, x: int, y: int) -> np.ndarray:
    """Return a black image with one bright pixel at (`x`, `y`).

    A bright band at the top keeps it within the auto window.
    """
    pixels = np.zeros((rows, columns), np.uint16)
    pixels[: rows // 20] = pixels[y, x] = 4000
    return pixels


def get_report(harness, job_index: int = 0) -> dict:
    return harness.list_jobs()[job_index]["reports"][0]


def place_landmark_at_centroid(page, landmark: str) -> tuple[float, float]:
    wait_for_render(page)
    centroid = page.evaluate(INTENSITY_CENTROID_SCRIPT)
    page.keyboard.press("Delete")
    page.mouse.click(*centroid)
    assert get_landmark_position(page, landmark) == pytest.approx(centroid, abs=0.1)
    return centroid


@pytest.mark.parametrize(
    ("orientation", "quadrant", "multi_frame"),
    [((-1, 0, 0, 0, 1, 0), (-1, 1), False), ((0, -1, 0, 1, 0, 0), (1, -1), True)],
    ids=["mirrored", "rotated and multi-frame"],
)
def test_landmark_is_stored_at_pixel_centre(harness, signed_in_page_factory, orientation, quadrant, multi_frame):
    """The pixel is right of and below the image centre. `quadrant` is its expected position in display orientation."""
    volume = np.stack([create_impulse_image(96, 128, 70 + index % 2, 53) for index in range(12)])
    slices = build_mr_series(volume, orientation, spacing=(1.0, 1.25))
    harness.process_images([build_enhanced_mr(slices)] if multi_frame else slices)
    original, page = get_report(harness)["landmarks"]["T4"], signed_in_page_factory(VIEWER_PATH)
    select_landmark(page, "T4")
    page.keyboard.press("0")
    x, y = place_landmark_at_centroid(page, "T4")
    box = page.locator("#image").bounding_box()
    assert (np.sign(x - box["x"] - box["width"] / 2), np.sign(y - box["y"] - box["height"] / 2)) == quadrant
    label_boxes = {
        label.text_content(): label.bounding_box() for label in page.locator("#image .orientation-label").all()
    }
    assert label_boxes["R"]["x"] < x < label_boxes["L"]["x"]
    assert label_boxes["A"]["y"] < y < label_boxes["P"]["y"]
    approve_report(page)
    index = (
        original["frame"] - 1 if multi_frame else [image.SOPInstanceUID for image in slices].index(original["image"])
    )
    expected = original | {"x": pytest.approx(70.5 + index % 2, abs=0.05), "y": pytest.approx(53.5, abs=0.05)}
    assert get_report(harness)["landmarks"]["T4"] == expected


def test_large_monochrome1_image_is_aligned_at_every_pyramid_level(harness, signed_in_page_factory):
    ys, xs = np.indices((3301, 1101)) + 0.5
    blob = 3000 * np.exp(-((xs - 529) ** 2 + (ys - 1549) ** 2) / 24**2)
    pixels = 4000 - create_impulse_image(3301, 1101, 0, 0) - blob.astype(np.uint16)
    harness.process_images(
        [build_radiograph(pixels, PhotometricInterpretation="MONOCHROME1", ImagerPixelSpacing=[0.27, 0.3])]
    )
    page = signed_in_page_factory(VIEWER_PATH)
    select_landmark(page, "v2")
    expect(page.locator("#image")).to_have_attribute("data-level", "2")
    page.mouse.move(*place_landmark_at_centroid(page, "v2"))
    for _ in range(10):
        page.mouse.wheel(0, -100)
    expect(page.locator("#image")).to_have_attribute("data-level", "0")
    assert get_landmark_position(page, "v2") == pytest.approx(page.evaluate(INTENSITY_CENTROID_SCRIPT), abs=0.5)
    approve_report(page)
    landmark = get_report(harness)["landmarks"]["v2"]
    assert (landmark["x"], landmark["y"]) == pytest.approx((529, 1549), abs=0.25)


def test_landmark_drag_slice_change_placement_and_undo(harness, signed_in_page_factory):
    harness.process_images(slices := build_mr_series())
    page, uids = signed_in_page_factory(VIEWER_PATH), [image.SOPInstanceUID for image in slices]
    original, angle = get_report(harness)["landmarks"], get_displayed_value(page, "SA")
    drag_landmark(page, "T4", 0, -15)
    assert float(get_displayed_value(page, "SA").rstrip("°")) > float(angle.rstrip("°")) + 3
    page.keyboard.press("Control+z")
    assert get_displayed_value(page, "SA") == angle

    select_landmark(page, "T3")
    page.keyboard.press("PageDown")
    page.get_by_role("button", name="Move to this slice").click()
    select_landmark(page, "TT")
    x, y = get_landmark_position(page, "TT")
    page.keyboard.press("Delete")
    expect(page.locator("[data-key=TT-TG]")).to_contain_text("Withheld")
    page.mouse.click(x - 10, y)
    displayed_value = get_displayed_value(page, "TT-TG")
    page.reload()
    assert get_displayed_value(page, "TT-TG") == displayed_value
    approve_report(page)

    updated = get_report(harness)
    assert updated["placed_by_hand"] == ["T3", "TT"]
    assert updated["landmarks"]["T3"] == original["T3"] | {"image": uids[uids.index(original["T3"]["image"]) + 1]}
    assert updated["landmarks"]["TT"]["x"] < original["TT"]["x"]
    assert displayed_value == f"{updated['measurements']['TT-TG']['value']} mm"


def test_failed_preview_hides_values_and_disables_approval(harness, signed_in_page_factory):
    harness.process_images(build_mr_series())
    page = signed_in_page_factory(VIEWER_PATH)
    angle = get_displayed_value(page, "SA")
    page.route("**/reading", lambda route: route.abort())
    drag_landmark(page, "T4", 0, -15)
    expect(page.locator("#preview-error")).to_contain_text("cannot be reached")
    expect(page.locator("#values")).to_be_hidden()
    expect(page.locator("#image .label")).to_have_count(0)
    expect(page.locator("[data-command=approveReport]")).to_be_disabled()
    page.unroute("**/reading")
    page.get_by_role("button", name="Try again").click()
    assert get_displayed_value(page, "SA") != angle


def test_key_image_is_placeholder_until_tiles_load(harness, signed_in_page_factory):
    harness.process_images([build_radiograph()])
    page, pending_routes = signed_in_page_factory("/account"), []
    page.route("**/tile?*", lambda route: pending_routes.append(route))
    page.goto(VIEWER_PATH)
    expect(page.locator("#placeholder img")).not_to_have_js_property("naturalWidth", 0)
    page.unroute_all()
    expect(page.locator("#placeholder")).to_be_hidden()
    expect(page.locator("#image")).to_have_attribute("data-error", "")


def test_concurrent_reviews_are_merged(harness, signed_in_page_factory):
    harness.process_images(build_mr_series())
    first_page, second_page = signed_in_page_factory(VIEWER_PATH, "zoe"), signed_in_page_factory(VIEWER_PATH, "yves")
    drag_landmark(second_page, "T5", 12, 0)
    drag_landmark(second_page, "T4", 0, 9)
    wait_for_render(second_page)
    drag_landmark(first_page, "T3", -12, 0)
    drag_landmark(first_page, "T4", 0, -9)
    approve_report(first_page)
    first_landmarks = get_report(harness)["landmarks"]

    second_page.keyboard.press("a")
    expect(second_page.locator("#conflict-notice")).to_contain_text(
        "changed while you worked. Corrected and approved by Zoe."
    )
    expect(second_page.locator("#conflicts b")).to_have_text("T4")
    approve_report(second_page)
    merged_landmarks = get_report(harness)["landmarks"]
    assert merged_landmarks["T3"] == first_landmarks["T3"]
    assert merged_landmarks["T5"]["x"] > first_landmarks["T5"]["x"]
    assert merged_landmarks["T4"]["y"] > first_landmarks["T4"]["y"]
    assert [revision["reviewer"] for revision in harness.get_job()["revisions"]] == [None, "zoe", "yves"]


def test_model_proposal_can_replace_reviewed_landmarks(harness, signed_in_page_factory):
    harness.process_images([build_radiograph()])
    reviewer, original = harness.create_client("reviewer"), get_report(harness)["landmarks"]["v10"]
    edit = {"landmarks": {"v10": original | {"x": original["x"] + 9}}}
    reviewer.post("/api/v1/revisions/1/approve", json=edit).raise_for_status()
    harness.send_due_deliveries()
    harness.leg_analysis.report_fields = {"side_assumed": True}
    reviewer.post("/api/v1/jobs/1/rerun").raise_for_status()
    harness.measure_due_jobs()
    page = signed_in_page_factory(VIEWER_PATH)
    angle = get_displayed_value(page, "HKA")
    expect(page.locator("[data-command=approveReport]")).to_be_disabled()
    page.get_by_role("button", name="Start from those").click()
    assert get_displayed_value(page, "HKA") != angle
    approve_report(page)
    assert get_report(harness)["landmarks"]["v10"] == original


def test_viewer_role_views_images_read_only(harness, signed_in_page_factory):
    harness.process_images(build_mr_series())
    harness.knee_analysis.skip_reason = "Too blurred."
    harness.process_images(build_mr_series())
    page = signed_in_page_factory(VIEWER_PATH, role="viewer")
    angle, (x, y) = get_displayed_value(page, "SA"), get_landmark_position(page, "T3")
    drag_landmark(page, "T4", 0, -15)
    assert get_displayed_value(page, "SA") == angle
    assert get_landmark_position(page, "T3") == pytest.approx((x, y - 15), abs=6)
    page.goto("/jobs/2/viewer")
    expect(page.locator("#image canvas.painted")).to_be_visible()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#slices output")).to_have_text("8 / 12")


def test_worklist_is_operable_by_keyboard(harness, signed_in_page_factory):
    pacs = harness.settings.all_destinations["default"]
    endpoints.set_destination(
        harness.context.database,
        harness.context.settings,
        Actor("test:"),
        "held",
        pacs.model_copy(update={"after_review": True}),
    )
    for name in ("First", "Second", "Third"):
        harness.process_images([build_radiograph(PatientName=name, PatientID=name)])
    page = signed_in_page_factory("/worklist")
    expect(page.get_by_role("link", name="First")).to_be_focused()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Second")
    wait_for_render(page)
    page.keyboard.press("]")
    page.keyboard.press("Shift+ArrowRight")
    approve_report(page)
    expect(page.locator("h1")).to_have_text("Third")
    wait_for_render(page)
    page.keyboard.press("r")
    page.keyboard.type("Rotated, a poor film")
    page.keyboard.press("Enter")
    expect(page.locator(".row-link")).to_have_text(["First"])
    assert [job["review"] for job in harness.list_jobs()] == ["due", "approved", "rejected"]
    assert get_report(harness, 1)["placed_by_hand"] == ["v1"]
    page.goto("/jobs/3")
    expect(page.locator("#reports")).to_contain_text("Rejected by Zoe: Rotated, a poor film")
    expect(page.locator(".values")).to_have_count(0)


def test_touch_pans_zooms_and_drags_only_selected_landmark(harness, signed_in_page_factory):
    harness.process_images(build_mr_series())
    page = signed_in_page_factory(VIEWER_PATH, phone=True)
    cdp_session = page.context.new_cdp_session(page)

    def dispatch_swipe(*touches):
        for event_type, fraction in (("touchStart", 0), ("touchMove", 0.5), ("touchMove", 1)):
            points = [{"x": x + fraction * dx, "y": y + fraction * dy} for (x, y), (dx, dy) in touches]
            cdp_session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    angle, (x, y) = get_displayed_value(page, "SA"), get_landmark_position(page, "T4")
    dispatch_swipe(((x, y), (0, 40)))
    assert get_landmark_position(page, "T4") == pytest.approx((x, y + 40), abs=1)
    width = get_landmark_position(page, "T5")[0] - get_landmark_position(page, "T3")[0]
    dispatch_swipe(((x - 40, y + 40), (-20, 0)), ((x + 40, y + 40), (20, 0)))
    zoomed_width = get_landmark_position(page, "T5")[0] - get_landmark_position(page, "T3")[0]
    assert zoomed_width == pytest.approx(1.5 * width, rel=0.02)
    assert get_displayed_value(page, "SA") == angle
    page.touchscreen.tap(*get_landmark_position(page, "T4"))
    dispatch_swipe((get_landmark_position(page, "T4"), (0, -20)))
    assert get_displayed_value(page, "SA") != angle


def test_blind_labelling_sends_no_model_output_to_browser(harness, signed_in_page_factory):
    harness.leg_analysis.report_fields = {"notes": ["A note of the model's."]}
    harness.process_images([build_radiograph()])
    automatic, page, response_bodies = get_report(harness), signed_in_page_factory("/account"), []

    def record_response(route):
        response_bodies.append((response := route.fetch()).text())
        route.fulfill(response=response)

    page.route(re.compile(r"^(?!.*/(static/|tile\?|labelling/1$))"), record_response)
    page.goto("/labelling")
    page.locator(".row-link").click()
    wait_for_render(page)
    expect(page.locator("#image [data-mark]")).to_have_count(0)
    box = page.locator("#image").bounding_box()
    for landmark, dx, height_fraction in (("v1", 0, 0.1), ("v4", -16, 0.5), ("v7", -16, 0.52), ("v10", 0, 0.9)):
        if landmark != "v1":
            select_landmark(page, landmark)
        page.mouse.click(box["x"] + box["width"] / 2 + dx, box["y"] + height_fraction * box["height"])
    displayed_value = get_displayed_value(page, "HKA")
    approve_report(page)
    expect(page.get_by_text("Nothing to label")).to_be_visible()

    received_text = "\n".join(response_bodies)
    model_outputs = [f'"x":{point["x"]},"y":{point["y"]}' for point in automatic["landmarks"].values()]
    model_outputs += [f"{measurement['value']}°" for measurement in automatic["measurements"].values()]
    model_outputs += automatic["notes"]
    assert displayed_value in received_text
    # The end of a longer number, or an interval, can equal a value of the model by chance.
    assert not [output for output in model_outputs if re.search(rf"(?<![\d±]){re.escape(output)}", received_text)]
    assert sum(output in harness.http.get("/jobs/1/scene?revision=1").text for output in model_outputs) > 20
    revision = harness.get_job()["revisions"][-1]
    assert (revision["blind"], [*revision["report"]["landmarks"]]) == (True, ["v1", "v4", "v7", "v10"])
