"""Browser tests of the overview, job, upload and administration pages, against an in-process service."""

import base64

import pytest
from playwright.sync_api import expect

from factories import build_radiograph, save_datasets
from kneemetry.accounts.audit import Actor
from kneemetry.config.endpoints import Destination
from kneemetry.demo.scenario import find_free_ports
from kneemetry.repositories import endpoints

pytestmark = pytest.mark.needs("chromium")

MARKUP_INJECTION = "<img src=x onerror=alert(1)>\"'{{7*7}}"
PAGE_PATHS = [
    "/",
    "/jobs",
    "/jobs/trends?measurement=HKA",
    "/jobs/1",
    "/jobs/1/viewer",
    "/worklist?review=unreviewed",
    "/upload",
    "/labelling",
    "/labelling/1",
    "/models",
    "/models/long-leg",
    "/account",
    *(f"/admin/{section}" for section in ("destinations", "senders", "users", "discards", "audit")),
]
FIND_UNLABELLED_CONTROLS_SCRIPT = """() => [...document.querySelectorAll("button, a, input:not([type=hidden]), select")]
    .filter((element) => !(element.textContent.trim() || element.ariaLabel || element.labels?.length))
    .map((element) => element.outerHTML)"""


def submit_dialog(page, button_name: str) -> None:
    with page.expect_navigation():
        page.locator("dialog[open]").get_by_role("button", name=button_name, exact=True).click()


def test_pages_fit_phone_viewport_label_controls_and_escape_text(harness, signed_in_page_factory):
    harness.leg_analysis.report_fields = {"notes": [MARKUP_INJECTION]}
    harness.process_images(
        [build_radiograph(PatientName=MARKUP_INJECTION, PatientID=MARKUP_INJECTION, SeriesDescription=MARKUP_INJECTION)]
    )
    page, escaped_page_count = signed_in_page_factory("/", phone=True), 0
    for path in PAGE_PATHS:
        assert page.goto(path).ok, path
        expect(page.locator(".thumbnails:empty, #image[aria-busy=true]")).to_have_count(0)
        assert page.locator("img[src=x]").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        assert not page.evaluate(FIND_UNLABELLED_CONTROLS_SCRIPT), path
        escaped_page_count += MARKUP_INJECTION in page.locator("main").inner_text()
    assert escaped_page_count == 6


def test_overview_refreshes_and_shows_offline_warning(harness, signed_in_page_factory):
    page = signed_in_page_factory("/")
    study_count = page.locator(".stat", has_text="Studies today").locator("b")
    expect(study_count).to_have_text("0")
    harness.process_images([build_radiograph()])
    expect(study_count).to_have_text("1")
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()


def test_job_search_exports_csv_and_job_page_actions_work(harness, signed_in_page_factory):
    for name in ("Müller^Anna", "Other^Person"):
        harness.process_images(
            [build_radiograph(SpecificCharacterSet="ISO_IR 192", PatientName=name, PatientID=name[0])]
        )
    page = signed_in_page_factory("/jobs")
    page.get_by_role("searchbox").fill("anna mü")
    page.keyboard.press("Enter")
    expect(page.locator(".row-link")).to_have_text(["Müller, Anna"])
    page.get_by_role("button", name="Export as CSV").click()
    page.get_by_label("Include names").check()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    csv_text = download.value.path().read_text()
    assert "Anna" in csv_text
    assert "Other" not in csv_text

    page.locator(".row-link").click()
    page.wait_for_url("**/jobs/1")  # The button works only after the page's scripts have loaded.
    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name="Copy the text").click()
    expect(page.locator("#toast")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == harness.http.get("/api/v1/jobs/1/text").text
    page.get_by_role("button", name="Resend").click()
    submit_dialog(page, "Resend")
    harness.send_due_deliveries()
    expect(page.locator("#summary nav")).to_contain_text("Done")
    with page.expect_navigation():
        page.get_by_role("button", name="Re-run").click()
    harness.measure_due_jobs()
    expect(page.locator("#summary nav")).to_contain_text("Done")
    assert (len(harness.pacs.list_reports()), len(harness.leg_analysis.analysed_patient_ids)) == (3, 3)


def test_upload_page_lists_skipped_files(harness, signed_in_page_factory, tmp_path):
    (text_file := tmp_path / "<b>letter.txt").write_text("Dear colleague")
    page = signed_in_page_factory("/upload")
    page.set_input_files("#files", [*save_datasets([build_radiograph()], tmp_path / "film"), text_file])
    page.get_by_role("button", name="Upload and measure").click()
    expect(page.locator("#upload-result")).to_contain_text("<b>letter.txt")
    page.locator("#upload-result a").click()
    expect(page.get_by_text("Waiting for a worker")).to_be_visible()
    harness.measure_due_jobs()
    expect(page.locator("[data-key=HKA]")).to_be_visible()


def test_destination_page_adds_and_echoes_destination(harness, signed_in_page_factory):
    page, (closed_port,) = signed_in_page_factory("/admin"), find_free_ports(1)
    page.get_by_role("button", name="Add a destination").click()
    form = page.locator("#add")
    form.get_by_label("Name", exact=True).fill("review")
    form.locator("[name=address]:enabled").fill("nonsense")
    form.get_by_label("Only after review").check()
    form.get_by_label("Key image").uncheck()
    form.get_by_role("button", name="Add", exact=True).click()
    expect(form.get_by_role("alert")).to_contain_text("AET@host:port")
    form.locator("[name=address]:enabled").fill(address := f"AWAY@127.0.0.1:{closed_port}")
    submit_dialog(page, "Add")
    expected = Destination(address=address, after_review=True, outputs=["sr", "gsps"])
    assert endpoints.get_destination(harness.context.database, harness.context.settings, "review") == expected
    for name in ("default", "review"):
        page.get_by_role("button", name=f"C-ECHO: {name}").click()
    expect(page.locator("tbody small.success")).to_have_text("The test succeeded.")
    expect(page.locator("tbody small.error")).to_contain_text("AWAY")


def test_destination_form_preserves_all_fields(harness, signed_in_page_factory):
    rules = {"calling_aes": ["MR 1", "MR2"], "analyses": ["trochlea"], "after_review": True}
    tls = {"trusted": "/a.pem", "certificate": "/b.pem", "key": "/c.pem", "server_name": "pacs"}
    hl7 = {"sending_facility": "A", "receiving_application": "B", "receiving_facility": "C"}
    dicom = {"outputs": ["sr"], "commitment": True, "rejection_notes": True, "tls": tls}
    definitions = {
        "dicom": {"address": "PACS@127.0.0.1:104", **rules, **dicom},
        "hl7": {"address": "mllp://127.0.0.1:2575", "hl7": hl7, "tls": {}},
        "webhook": {"address": "https://127.0.0.1/hook?key=1", "secret": base64.b64encode(bytes(32)).decode()},
    }
    assert {name for fields in definitions.values() for name in fields} == Destination.model_fields.keys()
    for name, definition in definitions.items():
        endpoints.set_destination(
            harness.context.database, harness.context.settings, Actor("test:"), name, Destination(**definition)
        )
    expected = endpoints.get_destinations(harness.context.database, harness.context.settings)
    page = signed_in_page_factory("/admin")
    for name in definitions:
        page.get_by_role("button", name=f"Change: {name}").click()
        submit_dialog(page, "Save")
    assert endpoints.get_destinations(harness.context.database, harness.context.settings) == expected


def test_admin_pages_manage_users_tokens_and_senders(harness, signed_in_page_factory):
    page = signed_in_page_factory("/admin/users")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Add a user").click()
    page.locator("#add-user").get_by_label("User name").fill("ris")
    submit_dialog(page, "Add")
    page.get_by_role("button", name="Create a token").click()
    page.locator("#add-token select").select_option("ris")
    page.get_by_role("button", name="Create", exact=True).click()
    expect(page.locator("#secret")).to_contain_text("km_")
    bearer_headers = {"Authorization": f"Bearer {page.locator('#secret').inner_text()}"}
    submit_dialog(page, "Done")
    assert harness.http.get("/api/v1/session", headers=bearer_headers).json()["role"] == "viewer"
    page.get_by_role("button", name="Disable: ris").click()
    expect(page.locator(".badge", has_text="Disabled")).to_be_visible()
    assert harness.http.get("/api/v1/session", headers=bearer_headers).status_code == 401

    page.goto("/admin/senders")
    page.get_by_role("button", name="Add a sender").click()
    page.locator("#add input").fill("MR+1&@127.0.0.0/8")
    submit_dialog(page, "Add")
    senders = endpoints.list_senders(harness.context.database, harness.context.settings)
    assert [*map(str, senders)] == ["MR+1&@127.0.0.0/8"]
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_text("No list")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/sign-in")
    assert page.request.get("/api/v1/session").status == 401
