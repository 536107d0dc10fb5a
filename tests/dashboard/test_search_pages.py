"""Browser tests of the job search, cohorts, trends, refused senders, discards and uploads."""

import csv
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect

from demo_films import MODELS, load_demo_pixels
from factories import save_datasets
from kneemetry.analyses import ANALYSES
from kneemetry.config.roles import Role
from kneemetry.repositories import heartbeats
from search_factories import build_structured_report, process_cohort, process_film

pytestmark = pytest.mark.needs("chromium")


def click_and_navigate(page, role: str, name: str) -> None:
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).click()


def list_badges(page) -> list[str]:
    return page.locator("#job-list td .badge.info").all_inner_texts()


def test_job_list_counts_refreshes_filters_and_keeps_url_parameters(harness, signed_in_page_factory):
    process_cohort(harness)
    page = signed_in_page_factory("/jobs?limit=2&accession=A1&borderline=false")
    expect(page.locator("#job-count")).to_have_text("3 jobs")
    process_film(harness, {"right": 4.0}, AccessionNumber="A1")
    expect(page.locator("#job-count")).to_have_text("4 jobs")
    expect(page.locator("#job-list tbody tr")).to_contain_text(["Job 4", "Job 3"])

    page.get_by_text("Filters").click()
    page.get_by_label("Finding").select_option("varus")
    click_and_navigate(page, "button", "Search")
    expect(page.locator(".filter-chip")).to_have_text(["Limit: 2 ×", "Accession: A1 ×", "Borderline: false ×"])
    click_and_navigate(page, "link", "HKA")
    assert list_badges(page) == ["L HKA 5.0° varus", "R HKA 6.1° varus"]
    expect(page.locator("#cohort h2")).to_have_text("HKA in 2 reports")

    page.get_by_label("Finding").select_option("")
    page.get_by_label("Side").select_option("right")
    page.get_by_label("Value to").fill("0")
    click_and_navigate(page, "button", "Search")
    assert list_badges(page) == ["R HKA 2.0° varus", "R HKA 6.1° varus"]
    assert [title for title in page.locator("#cohort rect").all_text_contents() if title.endswith(": 1")] == [
        "-6.2 to below -6: 1",
        "-2 to below -1.8: 1",
    ]
    page.get_by_role("button", name="Export as CSV").click()
    page.get_by_label("One row per report").check()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert [row["HKA"] for row in csv.DictReader(download.value.path().read_text().splitlines())] == ["-6.1", "-2.0"]

    click_and_navigate(page, "link", "Trend by scanner")
    expect(page.locator(".scanner-name")).to_have_text(["Acme X1 ROOM1", "Test"])
    page.get_by_label("Side").select_option("")
    click_and_navigate(page, "button", "Show")
    assert page.locator("section").first.locator("circle").all_text_contents() == [
        "Week of 2024-03-04: -2.7°, n = 3",
        "Week of 2024-03-04: 1 of 4 withheld",
    ]
    page.goto("/jobs?measurement=HKA&value_to=-6&accession=OTHER")
    page.get_by_role("combobox", name="Measurement").select_option("")
    click_and_navigate(page, "button", "Search")
    click_and_navigate(page, "link", "Accession: OTHER ×")
    expect(page.locator("#job-count")).to_have_text("4 jobs")


def test_unlisted_ae_title_is_named_on_overview_and_in_search(harness, signed_in_page_factory):
    admin = harness.create_client("admin")
    admin.post("/api/v1/senders", json={"sender": "PACS@127.0.0.1"}).raise_for_status()
    for pid, role in enumerate(Role):
        heartbeats.send_heartbeat(harness.context.database, harness.context.metrics, role, pid, None)
    harness.start_listener()
    page = signed_in_page_factory("/", role="viewer")
    expect(page.get_by_text("All is well")).to_be_visible()
    assert harness.open_association("<b>CT1").is_rejected
    harness.listener.check_associations()
    expect(page.get_by_text("Needs attention")).to_be_visible()
    for path in ("/", "/jobs?q=A1"):
        page.goto(path)
        expect(page.locator("main .notice.error:visible")).to_contain_text("Refused <b>CT1 at 127.0.0.1")
    click_and_navigate(page, "link", "Details")
    expect(page.locator("#refusals")).to_contain_text("It is not an allowed sender.")


def test_uploaded_sr_is_skipped_found_by_search_and_erased(harness, signed_in_page_factory, tmp_path):
    page = signed_in_page_factory("/upload", phone=True)
    page.set_input_files(
        "#files", save_datasets([build_structured_report(PatientName="<b>" + "W" * 60)], tmp_path / "sr")
    )
    page.get_by_role("button", name="Upload and measure").click()
    expect(page.locator("#upload-result h2")).to_have_text("Files stored: 0. Skipped: 1.")
    expect(page.locator("#upload-result")).to_contain_text("Not an image: Basic Text SR Storage.")
    for path in ("/jobs/discards?patient_id=P1", "/admin/discards", "/jobs?received_to=2025-01-02", "/jobs?q=a1"):
        page.goto(path)
        expect(page.locator("#discards")).to_contain_text("<b>WWW")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Erase").click()
    expect(page.locator("#discards")).to_have_count(0)


def test_photo_of_one_leg_keeps_stated_side_and_study_when_patient_is_added(harness, signed_in_page_factory, tmp_path):
    harness.analyses["long-leg"] = ANALYSES["long-leg"]
    harness.measurement_worker = replace(harness.measurement_worker, models=MODELS)
    pixels = load_demo_pixels()
    Image.fromarray(pixels[:, pixels.shape[1] // 2 :]).save(photo := tmp_path / "left.png")
    page = signed_in_page_factory("/upload")

    def upload_photo(fields: dict[str, str]) -> None:
        page.goto("/upload")
        page.set_input_files("#files", photo)
        page.get_by_text("Patient and side").click()
        page.get_by_label("Side, if").select_option("left")
        for label, value in fields.items():
            page.locator("#photo").get_by_label(label).fill(value)
        page.get_by_role("button", name="Upload and measure").click()

    upload_photo({"Patient ID": "P7", "Birth date": "2090-01-01"})
    expect(page.locator("#upload [role=alert]")).to_contain_text("2090-01-01 is in the future")
    for job_id, fields in enumerate(({}, {"Patient ID": "P7"}), 1):
        upload_photo(fields)
        page.wait_for_url(f"**/jobs/{job_id}")
        harness.process_images([])
        expect(page.locator("#reports")).to_contain_text("left leg")
        expect(page.locator("#reports")).not_to_contain_text("assumed")
    upload_photo({})
    expect(page.locator("#upload-result")).to_contain_text("already stored under a patient ID")
    assert len({job["study_uid"] for job in harness.list_jobs()}) == 1
    exported = page.request.get("/api/v1/export.csv?layout=wide&identifiers=true").body().decode("utf-8-sig")
    assert [row["patient_id"] for row in csv.DictReader(exported.splitlines())] == ["P7"]
