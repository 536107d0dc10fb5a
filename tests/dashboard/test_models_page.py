"""Browser test of the model management and comparison pages."""

import zipfile

import pytest
from playwright.sync_api import expect

from bundles import copy_shipped_bundle, zip_bundle
from factories import build_radiograph
from kneemetry.measurements import Report
from kneemetry.repositories import bundles, shadow_runs

pytestmark = pytest.mark.needs("chromium")


def test_model_install_shadow_compare_activate_and_roll_back(harness, signed_in_page_factory, tmp_path):
    page = signed_in_page_factory("/models")
    page.on("dialog", lambda dialog: dialog.accept())
    row = page.locator("tr", has=page.locator("th", has_text="site.1"))
    bundle = zip_bundle(copy_shipped_bundle("long-leg", tmp_path / "b"))
    page.get_by_role("button", name="Install a model").click()
    for content, expected_element in ((b"nonsense", page.locator("#install [role=alert]")), (bundle, row)):
        page.set_input_files("#install input", {"name": "b.zip", "mimeType": "application/zip", "buffer": content})
        page.get_by_role("button", name="Install", exact=True).click()
        expect(expected_element).to_be_visible()
    row.get_by_role("button", name="Run in shadow").click()
    row.get_by_role("button", name="Start").click()
    expect(row).to_contain_text("In shadow")

    harness.process_images([build_radiograph()])
    automatic = Report.model_validate(harness.get_job()["reports"][0])
    moved_landmarks = {"v10": automatic.landmarks["v10"].model_dump() | {"x": automatic.landmarks["v10"].x + 8}}
    job = page.request.post(
        "/api/v1/revisions/1/approve", data={"landmarks": moved_landmarks}, headers={"Sec-Fetch-Site": "same-origin"}
    ).json()
    reviewed = Report.model_validate(job["reports"][0])
    shadow_claim = shadow_runs.claim_next_job(
        harness.context.database,
        bundles.get_bundle(harness.context.database, harness.context.file_store, "long-leg", "site.1"),
    )
    shadow_runs.finish_run(harness.context.database, shadow_claim, [reviewed], None, is_training_patient=False)
    error = f"{abs(automatic.measurements['HKA'].value - reviewed.measurements['HKA'].value):.2f}°"
    page.get_by_role("region", name="long-leg").get_by_role("link", name="Compare").click()
    expect(page.locator("tr", has_text="Hip-knee-ankle angle").first.locator("td b")).to_have_text(
        [error, "0.00°", error]
    )
    assert error != "0.00°"
    for link in page.get_by_role("link", name="Evaluation report").all():
        assert "HKA" in page.request.get(link.get_attribute("href")).text()

    page.goto("/models")
    page.get_by_role("button", name="Export a data set").click()
    page.get_by_label("Jobs that you have cleared").fill("1, 2")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert any(name.startswith("images/") for name in zipfile.ZipFile(download.value.path()).namelist())
    row.get_by_role("button", name="Activate").click()
    expect(row.locator(".badge")).to_have_text("Active")
    assert bundles.get_bundle(harness.context.database, harness.context.file_store, "long-leg").version == "site.1"
    page.get_by_role("button", name="Roll back").click()
    expect(row.locator(".badge")).to_have_text("Not in use")
    assert bundles.get_bundle(harness.context.database, harness.context.file_store, "long-leg").installed_at is None
