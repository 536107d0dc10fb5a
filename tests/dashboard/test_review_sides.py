"""Browser tests of stating the side, and of the checks on blind labels."""

import pytest
from playwright.sync_api import expect

from demo_scans import MODELS, load_demo_scan
from factories import build_radiograph, set_attributes
from kneemetry.analyses import ANALYSES
from review_factories import process_both_legs
from viewer_helpers import approve_report, get_displayed_value, get_landmark_position, select_landmark, wait_for_render

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


def test_stating_anatomical_side_of_knee_releases_its_values(harness, signed_in_page_factory):
    """Row: a right knee is sent with Laterality L; state Right; approve."""
    harness.knee_analysis.analyse_series = lambda study, _, hints: ANALYSES["trochlea"].analyse_series(
        study, MODELS, hints
    )
    harness.process_images(load_demo_scan("axial").build_images(Laterality="L"))
    assert "looks like" in harness.http.get("/api/v1/jobs/1/text").text
    page = signed_in_page_factory("/jobs/1/viewer")
    wait_for_render(page)
    expect(page.locator(".missing[data-landmark=T4]")).to_be_visible()
    page.get_by_label("State the side").select_option("right")
    angle = get_displayed_value(page, "SA")
    select_landmark(page, "T4")
    expect(page.locator("#image [data-mark=T4]")).to_be_visible()
    approve_report(page)
    (report,) = harness.get_job()["reports"]
    assert (report["side"], f"{report['measurements']['SA']['value']}°", report["placed_by_hand"]) == (
        "right",
        angle,
        [],
    )
    assert "stated as left" not in harness.http.get("/api/v1/jobs/1/text").text


def test_stating_other_side_swaps_both_legs(harness, signed_in_page_factory):
    """Row: state Left on a film's right leg."""
    process_both_legs(harness)
    page, right_hip = signed_in_page_factory("/jobs/1/viewer"), harness.get_job()["reports"][0]["landmarks"]["v1"]
    wait_for_render(page)
    page.get_by_label("State the side").select_option("left")
    page.keyboard.press("a")
    expect(page.locator("#changes")).to_contain_text("Side of the other leg on this image: left → right")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("#report-tabs a")).to_have_text(["Right leg", "Left leg ✓"])
    reports = {report["side"]: report for report in harness.get_job()["reports"]}
    assert reports["left"]["landmarks"]["v1"] == right_hip
    assert [report["measurements"]["LLD"]["value"] for report in reports.values()] == [0, 0]


def test_labels_on_other_leg_are_refused(harness, signed_in_page_factory):
    """Row: label the left leg under "right leg"."""
    process_both_legs(harness)
    page = signed_in_page_factory("/labelling/1")
    wait_for_render(page)
    box = page.locator("#image").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2 + 0.11 * box["height"], box["y"] + 0.08 * box["height"])
    expect(page.locator("#preview-error")).to_contain_text("for the right leg, but the landmarks are not on that leg")
    expect(page.locator("[data-command=approveReport]")).to_be_disabled()
    page.keyboard.press("z")
    page.mouse.click(box["x"] + box["width"] / 2 - 0.11 * box["height"], box["y"] + 0.08 * box["height"])
    assert get_landmark_position(page, "v1")[0] < box["x"] + box["width"] / 2
    expect(page.locator("[data-command=approveReport]")).to_be_enabled()


@pytest.mark.parametrize("correction", [{"PatientName": "Corrected"}, {"StudyInstanceUID": "1.2.3"}])
def test_viewed_results_are_not_blind_after_correction(harness, signed_in_page_factory, correction):
    """Row: open a job, then the study is sent again under a corrected name; label it."""
    harness.process_images([image := build_radiograph()])
    page = signed_in_page_factory("/jobs/1")
    harness.process_images([set_attributes(image, **correction)])
    harness.process_images([build_radiograph()])
    page.goto("/labelling")
    expect(page.locator("#job-list .badge")).to_have_text(["Blind", "Results seen"])
    page.locator(".row-link").last.click()
    wait_for_render(page)
    page.locator("#image").click()
    approve_report(page)
    assert [harness.list_jobs()[1]["revisions"][-1][key] for key in ("verdict", "blind")] == ["approved", False]
