"""End-to-end browser tests with `kneemetry serve`, the shipped models and Orthanc."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

import peers
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from long_leg.test_photos import save_photo, simulate_photo
from viewer_helpers import approve_report, drag_landmark, get_displayed_value

pytestmark = pytest.mark.needs("chromium", "Orthanc")

PASSWORD = "correct horse battery"


@pytest.fixture(scope="module")
def service_and_pacs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("service_and_pacs")
    service = peers.ServiceProcess(directory)
    orthanc = peers.Orthanc(directory, service.dicom_port)
    service.update_settings({"destination": orthanc.destination})
    with orthanc.run_server(), service.run_server():
        service.create_first_user(name="zoe", full_name="Zoe Reader", password=PASSWORD)
        yield service, orthanc


def open_upload_page(page_factory, service, **options):
    page = page_factory(f"http://127.0.0.1:{service.http_port}", **options)
    page.goto("/upload")
    page.get_by_label("User name").fill("zoe")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("h1")).to_have_text("Upload")
    return page


def list_sulcus_angles(document) -> list[float]:
    angles = []
    for item in document.get("ContentSequence", []):
        if item.ValueType == "NUM" and item.ConceptNameCodeSequence[0].CodeValue == "SA":
            angles.append(float(item.MeasuredValueSequence[0].NumericValue))
        angles += list_sulcus_angles(item)
    return angles


def test_corrected_value_is_sent_to_pacs_in_verified_report(service_and_pacs, page_factory, tmp_path):
    service, orthanc = service_and_pacs
    page = open_upload_page(page_factory, service)
    page.set_input_files("#files", shutil.make_archive(tmp_path / "knee", "zip", SAMPLES_DIRECTORY / "knee"))
    page.get_by_role("button", name="Upload and measure").click()
    page.get_by_role("link", name="Trochlea").click()
    expect(page.locator("#summary nav [aria-current]")).to_contain_text("Trochlea")
    expect(page.locator("#summary nav")).to_contain_text("Done")
    page.get_by_role("link", name="Review", exact=True).click()
    automatic = float(get_displayed_value(page, "SA").rstrip("°"))
    drag_landmark(page, "T4", 0, -20)
    corrected = float(get_displayed_value(page, "SA").rstrip("°"))
    assert corrected > automatic + 10
    approve_report(page)
    expect(page.locator("#reports")).to_contain_text("Verified by Zoe Reader")

    service.wait_for_jobs(accession="DEMO-KNEE")
    documents = {
        instance.VerificationFlag: instance for instance in orthanc.read_instances() if list_sulcus_angles(instance)
    }
    unverified, verified = documents["UNVERIFIED"], documents["VERIFIED"]
    assert (list_sulcus_angles(unverified), list_sulcus_angles(verified)) == ([automatic], [corrected])
    assert "Reader" in str(verified.VerifyingObserverSequence[0].VerifyingObserverName)
    predecessor = verified.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    assert predecessor.ReferencedSOPInstanceUID == unverified.SOPInstanceUID


def test_phone_photo_upload_shows_angles(service_and_pacs, page_factory, tmp_path):
    service, orthanc = service_and_pacs
    save_photo(simulate_photo((8, -10, 3))[0], photo := tmp_path / "photo.jpg")
    page = open_upload_page(page_factory, service, phone=True)
    with page.expect_file_chooser() as file_chooser:
        page.get_by_text("Take a photo").tap()
    assert file_chooser.value.element.get_attribute("capture") == "environment"
    file_chooser.value.set_files(photo)
    page.get_by_role("button", name="Upload and measure").tap()

    ground_truth = json.loads((SAMPLES_DIRECTORY / "long-leg.truth.json").read_text())
    for side in ("right", "left"):
        card = page.locator("#reports section", has_text=f"{side} leg (side assumed)")
        text = card.locator("[data-key=HKA] td").first.inner_text()
        assert float(re.search(r"[\d.]+", text)[0]) * (-1 if "varus" in text else 1) == pytest.approx(
            ground_truth[side]["HKA"], abs=1.5
        )
        expect(card.locator(".viewport[aria-busy=false][data-error='']")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert {instance.PatientID for instance in orthanc.read_instances()} <= {"DEMO-KNEE", "DEMO-LEG"}


def test_study_is_fetched_by_accession_number(service_and_pacs, page_factory):
    service, orthanc = service_and_pacs
    orthanc.http.post("/instances", content=(SAMPLES_DIRECTORY / "long-leg.dcm").read_bytes()).raise_for_status()
    page = open_upload_page(page_factory, service)
    for accession, expected_element in (
        ("NONE", page.locator("#fetch [role=alert]")),
        ("DEMO-LEG", page.get_by_text("Synthetic, Legs")),
    ):
        page.locator("#fetch").get_by_label("Accession").fill(accession)
        page.get_by_role("button", name="Fetch and measure").click()
        expect(expected_element).to_be_visible()
    expect(page.locator("#job-list .badge").first).to_have_text("Done")
