"""The code examples of `docs/ris.md`, run unchanged against Orthanc and the service with the shipped models."""

import csv
import json
import os
import re
import subprocess
from pathlib import Path

import hl7
import pytest
from fhir.resources.R4B.bundle import Bundle
from pydicom import dcmread

import peers
from kneemetry.demo.scenario import list_sample_files
from peers import Hl7Receiver, ServiceProcess, WebhookReceiver

GUIDE = (Path(__file__).parents[2] / "docs/ris.md").read_text()


def extract_code_block(heading: str) -> str:
    return re.search(r"```\w+\n(.*?)```", GUIDE.partition(f"## {heading}\n")[2], re.DOTALL)[1]


@pytest.mark.needs("Orthanc", "curl")
def test_ris_guide_examples_retrieve_upload_query_and_receive_results(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    service = ServiceProcess(tmp_path)
    orthanc, url = peers.Orthanc(tmp_path, service.dicom_port), f"http://127.0.0.1:{service.http_port}"
    (radiograph_path,) = [file for file in list_sample_files() if dcmread(file).AccessionNumber == "DEMO-LEG"]
    knee = [dcmread(file) for file in list_sample_files() if file != radiograph_path]
    with peers.run_receiver(Hl7Receiver) as ris, peers.run_receiver(WebhookReceiver) as webhook:
        destinations = {"default": {"address": orthanc.destination}, "ris": ris.definition, "hook": webhook.definition}
        service.update_settings({"destinations": destinations})
        with orthanc.run_server(), service.run_server():
            orthanc.http.post("/instances", content=radiograph_path.read_bytes()).raise_for_status()
            environment = os.environ | {"URL": url, "TOKEN": peers.TOKEN, "ACCESSION": "DEMO-LEG"}
            script = ["sh", "-c", extract_code_block("With curl")]
            text = subprocess.check_output(script, env=environment, cwd=tmp_path, timeout=600).decode()
            exec(extract_code_block("STOW-RS"), stow_namespace := {"url": url, "token": peers.TOKEN, "datasets": knee})
            jobs = service.wait_for_jobs()

    stored_uids = [item.ReferencedSOPInstanceUID for item in stow_namespace["response"].ReferencedSOPSequence]
    assert stored_uids == [dataset.SOPInstanceUID for dataset in knee]
    assert sorted((job["analysis"], job["state"]) for job in jobs) == [
        (analysis, "done") for analysis in ("long-leg", "patellar-height", "trochlea")
    ]
    reports = [report for job in jobs for report in job["reports"]]
    angles = sorted(report["measurements"]["HKA"]["value"] for report in reports if report["analysis"] == "long-leg")
    assert angles
    matches = re.findall(r", HKA ([\d.]+)° (varus|valgus)", text)
    assert sorted(float(size) * (-1 if direction == "varus" else 1) for size, direction in matches) == angles
    entries = [item.resource for item in Bundle.model_validate_json((tmp_path / "bundle.json").read_bytes()).entry]
    assert sorted(float(item.valueQuantity.value) for item in entries if item.code.coding[0].code == "HKA") == angles
    rows = csv.DictReader((tmp_path / "values.csv").read_text("utf-8-sig").splitlines())
    assert sorted(float(row["value"]) for row in rows if row["measurement"] == "HKA") == angles

    numeric_segments = [
        item for text in ris.received for item in hl7.parse(text).segments("OBX") if str(item[2]) == "NM"
    ]
    assert sorted((str(item[3][0][0]), float(str(item[5]))) for item in numeric_segments if str(item[5])) == sorted(
        (key, item["value"])
        for report in reports
        for key, item in report["measurements"].items()
        if item["unit"] != "type"
    )
    webhook_reports = [event["data"]["report"] for event in webhook.received]
    assert sorted(map(json.dumps, webhook_reports)) == sorted(map(json.dumps, reports))
