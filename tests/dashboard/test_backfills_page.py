"""The back-fill page and the DICOMweb fields of the destination form, in Chromium."""

import pytest
from playwright.sync_api import expect

import peers
from factories import build_radiograph, build_texture
from kneemetry.repositories import endpoints
from kneemetry.workers.backfill_task import BackfillWorker

pytestmark = pytest.mark.needs("chromium", "Orthanc")


@pytest.fixture
def harness(make_harness):
    return make_harness(destination=None, fetch_from="archive", backfill_reserve_gb=0, largest_object_mb=1)


def test_admin_adds_dicomweb_pacs_and_controls_backfill(harness, signed_in_page_factory, tmp_path):
    def run_steps(count):
        for _ in range(count):
            BackfillWorker(harness.context, harness.analyses, bool).run_due_steps()
            harness.advance_clock(60)
            harness.measure_due_jobs()

    orthanc = peers.Orthanc(tmp_path, Plugins=[peers.Orthanc.DICOMWEB_PLUGIN])
    page = signed_in_page_factory("/admin/destinations")
    page.on("dialog", lambda confirmation: confirmation.accept())
    dialog, card = page.get_by_role("dialog"), page.get_by_role("region", name="Back-fill 1")
    page.get_by_role("button", name="Add a destination").click()
    dialog.get_by_label("Name", exact=True).fill("archive")
    dialog.get_by_label("Kind").select_option("dicomweb")
    dialog.get_by_role("textbox", name="Address").fill(orthanc.dicomweb_address)
    dialog.get_by_label("Bearer token").fill("t0ken")
    expect(dialog.get_by_label("Ask for storage commitment")).to_be_hidden()
    dialog.get_by_role("button", name="Add").click()
    with orthanc.run_server():
        orthanc.upload_images([build_radiograph(), build_radiograph(), build_radiograph(build_texture(1500, 500))])
        page.get_by_role("button", name="Test: archive").click()
        expect(page.get_by_text("The test succeeded.")).to_be_visible()
        source = endpoints.get_retrieval_source(harness.context.database, harness.settings)
        assert source.secret.get_secret_value() == "t0ken"
        page.get_by_role("link", name="Back-fill").click()
        for start_date in ("2024-03-01", "2023-01-01"):
            page.get_by_role("button", name="Start a back-fill").click()
            dialog.get_by_label("Start date").fill(start_date)
            dialog.get_by_label("End date").fill("2024-03-01")
            with page.expect_navigation():
                dialog.get_by_role("button", name="Start").click()
        page.get_by_role("button", name="Pause: Back-fill 2").click()
        expect(page.get_by_role("button", name="Resume: Back-fill 2")).to_be_visible()
        run_steps(2)
        expect(card).to_contain_text("of 3 studies finished")
        run_steps(8)
    expect(card).to_contain_text("Incomplete")
    page.get_by_role("button", name="Cancel: Back-fill 2").click()
    expect(page.get_by_role("region", name="Back-fill 2").get_by_text("Cancelled")).to_be_visible()
    card.get_by_role("link", name="Failed").click()
    expect(page.get_by_text("larger than the limit of 1 MB")).to_be_visible()
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.get_by_role("button", name="Retry failed studies").click()
    expect(card).to_contain_text("2 of 3 studies finished")
