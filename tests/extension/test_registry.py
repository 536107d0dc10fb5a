"""An analysis needs its modules and one registry entry, and no change to the service."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from pydicom import uid

import factories
import peers
from kneemetry.demo.mock_pacs import MockPacs
from kneemetry.measurements import catalog, trochlea
from kneemetry.registry import REGISTRY

PROGRAM = (sys.executable, str(Path(__file__).with_name("notch_program.py")))
LANDMARK_COLUMNS, LANDMARK_ROW, SPACING_MM = (20, 50), 30, 0.5


def build_ct_series():
    pixels = np.zeros((64, 64), np.uint16)
    pixels[LANDMARK_ROW, LANDMARK_COLUMNS] = 1000
    series = factories.build_mr_series()
    for image in series:
        image.file_meta.MediaStorageSOPClassUID = image.SOPClassUID = uid.CTImageStorage
        image.Modality, image.PixelSpacing = "CT", [SPACING_MM] * 2
        image.Rows, image.Columns = pixels.shape
        image.PixelData = pixels.tobytes()
    return series


@pytest.mark.slow
@pytest.mark.needs("storescu", "chromium")
def test_fourth_analysis_is_routed_encoded_and_displayed(tmp_path):
    notch_pacs, leg_pacs = MockPacs(), MockPacs()
    with notch_pacs.run_server() as notch_address, leg_pacs.run_server() as leg_address:
        destinations = {
            "notch": {"address": str(notch_address), "analyses": ["notch"]},
            "leg": {"address": str(leg_address), "analyses": ["long-leg"]},
        }
        service = peers.ServiceProcess(tmp_path, destinations=json.dumps(destinations), data_dir=tmp_path / "data")
        with service.run_server(program=PROGRAM), sync_playwright() as playwright:
            service.run_storescu(factories.save_datasets(build_ct_series(), tmp_path / "ct"))
            (job,) = service.wait_for_jobs()
            assert (job["analysis"], job["state"]) == ("notch", "done"), service.log.read_text()
            measurement = job["reports"][0]["measurements"]["NW"]
            assert (measurement["value"], measurement["finding"]) == (15.0, "narrow")

            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
            page = browser.new_page(extra_http_headers={"Authorization": f"Bearer {peers.TOKEN}"})
            script_errors = []
            page.on("pageerror", lambda error: script_errors.append(error))
            page.goto(f"http://127.0.0.1:{service.http_port}/jobs/{job['id']}/viewer")
            expect(page.get_by_text("15.0 mm").first).to_be_visible(timeout=60_000)
            expect(page.locator("svg polyline").first).to_be_attached(timeout=60_000)
            assert script_errors == []

    assert leg_pacs.stored == []
    results = {dataset.Modality: dataset for dataset in notch_pacs.stored}
    assert len(results) == len(notch_pacs.stored) == 3
    values = {(element.keyword, str(element.value)) for element in results["SR"].iterall() if element.VR != "SQ"}
    assert {("CodeValue", "NW"), ("NumericValue", "15.0"), ("CodeMeaning", "CT unspecified body region")} <= values
    lines = [element.value for element in results["PR"].iterall() if element.keyword == "GraphicData"]
    assert [coordinate for column in LANDMARK_COLUMNS for coordinate in (column + 0.5, LANDMARK_ROW + 0.5)] in lines


def test_command_line_lists_fourth_analysis():
    help_text = subprocess.check_output([*PROGRAM, "evaluate", "--help"], text=True)
    assert "trochlea|patellar-height|long-leg|notch" in help_text


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({}, "'trochlea' is registered as 'copy'"),
        ({"name": "copy"}, "measurement key 'sa' is defined more than once"),
        ({"name": "copy", "definitions": ()}, "landmark name 't1' is defined more than once"),
    ],
)
def test_ambiguous_registry_is_rejected(monkeypatch, changes, expected_message):
    monkeypatch.setattr(trochlea, "COPY", replace(trochlea.TROCHLEA, **changes), raising=False)
    entry = REGISTRY["trochlea"]._replace(measurement_set="kneemetry.measurements.trochlea:COPY")
    with pytest.raises(ValueError, match=expected_message):
        catalog.load_measurement_sets(REGISTRY | {"copy": entry})


def test_registry_above_series_number_capacity_is_rejected():
    with pytest.raises(ValueError, match="11 analyses; the maximum is 10"):
        catalog.load_measurement_sets({str(index): REGISTRY["trochlea"] for index in range(11)})
