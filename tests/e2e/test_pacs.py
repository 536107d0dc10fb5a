"""End-to-end tests: DCMTK sends studies to `kneemetry serve`, which sends the shipped models' results to Orthanc."""

import os
import signal
import stat
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid

import peers
from factories import build_radiograph, save_datasets, set_attributes
from kneemetry.demo.scenario import find_free_ports, list_sample_files
from kneemetry.measurements import MEASUREMENT_SETS
from peers import ServiceProcess, wait_until

pytestmark = pytest.mark.needs("storescu", "Orthanc")

REAL_KNEE_DIRECTORY = Path(__file__).parents[3] / "shared/data/mri/knee-1"
KNEE_INDICES = {"SA", "TFA", "TGD", "LTI", "TT-TG", "patellar_tilt", "bisect_offset", "ISI", "MISI", "CDI", "PTI"}
LEG_ANGLES = {"HKA", "JLCA", "AMA", "mLDFA", "mMPTA"}
PRIVATE_CLASS = "1.3.12.2.1107.5.9.1"
# storescu proposes a private class only from a profile.
STORESCU_PROFILE = f"""
[[TransferSyntaxes]]
[Lossless]
TransferSyntax1 = {uid.JPEGLosslessSV1}
[[PresentationContexts]]
[Study]
PresentationContext1 = {PRIVATE_CLASS}\\Lossless
PresentationContext2 = {uid.MRImageStorage}\\Lossless
[[Profiles]]
[Study]
PresentationContexts = Study
"""


def list_samples(accession: str) -> list[Path]:
    return [file for file in list_sample_files() if dcmread(file, stop_before_pixels=True).AccessionNumber == accession]


def collect_reports(jobs) -> list[dict]:
    assert {job["state"] for job in jobs} == {"done"}, [job["reason"] for job in jobs]
    return [report for job in jobs for report in job["reports"]]


def collect_measurement_keys(reports) -> set[str]:
    return {key for report in reports for key in report["measurements"]}


def assert_stored_results_match(orthanc, jobs):
    """Assert that Orthanc has exactly the deliveries of `jobs`: per report, one SR, one key image and at least one
    GSPS.
    """
    instances, report_count = orthanc.read_instances(), len(collect_reports(jobs))
    sop_class_counts = Counter(dataset.SOPClassUID for dataset in instances)
    assert sop_class_counts[uid.EnhancedSRStorage] == sop_class_counts[uid.SecondaryCaptureImageStorage] == report_count
    assert sop_class_counts[uid.GrayscaleSoftcopyPresentationStateStorage] >= report_count
    assert {(dataset.SOPInstanceUID, dataset.StudyInstanceUID, dataset.PatientID) for dataset in instances} == {
        (delivery["result_uid"], job["study_uid"], job["patient_id"]) for job in jobs for delivery in job["deliveries"]
    }


@pytest.fixture(params=["default", pytest.param("servers", marks=pytest.mark.needs("postgres", "redis-server"))])
def service(request, tmp_path, orthanc):
    if request.param == "default":
        yield ServiceProcess(tmp_path, destination=orthanc.destination)
        return
    with peers.run_redis(tmp_path, find_free_ports(1)[0]) as broker_url:
        database_url = request.getfixturevalue("postgres_url")
        yield ServiceProcess(
            tmp_path, destination=orthanc.destination, database_url=database_url, broker_url=broker_url
        )


def test_samples_are_measured_once_despite_worker_crash_and_resend(service, orthanc, tmp_path):
    with service.run_server() as supervisor:
        service.run_storescu(list_samples("DEMO-KNEE"))
        assert len(collect_reports(service.wait_for_jobs(accession="DEMO-KNEE"))) == 2

        worker = service.get_processes()["worker"]
        os.kill(worker["pid"], signal.SIGKILL)
        service.run_storescu(list_samples("DEMO-LEG"))
        assert len(collect_reports(service.wait_for_jobs(accession="DEMO-LEG"))) == 2
        assert service.get_processes()["worker"]["pid"] != worker["pid"]

        service.run_storescu([*list_sample_files(), *save_datasets(orthanc.read_instances(), tmp_path / "resent")])
        assert_stored_results_match(orthanc, service.wait_for_jobs())

        doctor = service.run_command("doctor")
        assert doctor.returncode == 0, doctor.stdout
        assert f"run on {worker['device']}" in doctor.stdout
        processes = service.http.get("/api/v1/status").json()["processes"]
        assert [process["role"] for process in processes].count("listener") == min(os.cpu_count(), 2)
        pids = [process["pid"] for process in processes]

    log = service.log.read_text()
    assert supervisor.returncode == 0
    assert f"on {worker['device']} (the device is set to auto)" in log
    assert "Traceback" not in log
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    for dataset in orthanc.read_instances():
        assert not any(str(dataset[tag].value) in log for tag in ("PatientName", "PatientID", "AccessionNumber"))
    assert not [path for path in (tmp_path / "kneemetry-data").rglob("*") if path.stat().st_mode & stat.S_IRWXO]


def test_samples_produce_every_measurement(orthanc, tmp_path):
    service = ServiceProcess(tmp_path, destination=orthanc.destination)
    with service.run_server():
        service.run_storescu(list_sample_files())
        knee, legs = (
            collect_reports(service.wait_for_jobs(accession=accession)) for accession in ("DEMO-KNEE", "DEMO-LEG")
        )
    knee_keys = {item.key for name in ("trochlea", "patellar-height") for item in MEASUREMENT_SETS[name].definitions}
    assert collect_measurement_keys(knee) == knee_keys, [report["withheld"] for report in knee]
    assert {report["side"] for report in legs if collect_measurement_keys([report]) >= LEG_ANGLES} == {"left", "right"}


def test_acknowledged_study_is_processed_after_crash(service, orthanc):
    with service.run_server("listener", "web") as supervisor:
        service.run_storescu(list_samples("DEMO-LEG"))
        wait_until(lambda: service.list_jobs(state="queued"))
        os.killpg(supervisor.pid, signal.SIGKILL)
    for message in service.directory.glob("kneemetry-data/broker/*.msg"):
        message.write_bytes(b"")
    with service.run_server():
        assert_stored_results_match(orthanc, service.wait_for_jobs())


@pytest.mark.needs("redis-server")
def test_studies_are_accepted_while_broker_is_unreachable(orthanc, tmp_path):
    (port,) = find_free_ports(1)
    service = ServiceProcess(tmp_path, destination=orthanc.destination, broker_url=f"redis://127.0.0.1:{port}/0")
    with service.run_server():
        service.run_storescu(list_samples("DEMO-LEG"))
        wait_until(lambda: "the broker cannot be reached" in service.log.read_text())
        with peers.run_redis(tmp_path, port):
            assert_stored_results_match(orthanc, service.wait_for_jobs())


def write_private_object(image_path: Path, directory: Path) -> Path:
    """Write a Siemens CSA non-image object with the study and transfer syntax of the image at `image_path`."""
    dataset = dcmread(image_path, stop_before_pixels=True)
    set_attributes(dataset, Rows=None, Columns=None, SOPClassUID=PRIVATE_CLASS, SeriesNumber=0)
    set_attributes(dataset, SOPInstanceUID=uid.generate_uid(), SeriesInstanceUID=uid.generate_uid())
    dataset.save_as(path := directory / "private.dcm", enforce_file_format=True)
    return path


@pytest.mark.parametrize("transfer", ["push", "fetch"])
def test_orthanc_transfers_complete_study_with_private_object(tmp_path, transfer):
    service, files = ServiceProcess(tmp_path), list_samples("DEMO-KNEE")
    orthanc = peers.Orthanc(tmp_path, service.dicom_port)
    service.update_settings({"fetch_from": orthanc.destination})
    with orthanc.run_server(), service.run_server("listener", "web"):
        for path in (write_private_object(files[0], tmp_path), *files):
            study_id = orthanc.http.post("/instances", content=path.read_bytes()).json()["ParentStudy"]
        if transfer == "push":
            orthanc.http.post("/modalities/kneemetry/store", json=[study_id]).raise_for_status()
        else:
            service.http.post("/api/v1/fetches", json={"accession": "DEMO-KNEE"}).raise_for_status()
        job = service.list_jobs()[0]
    assert sum(series["images"] for series in job["series"]) == len(files)
    assert f"Not an image: {PRIVATE_CLASS}." in {item["reason"] for item in job["skipped"]}


@pytest.mark.skipif(not REAL_KNEE_DIRECTORY.is_dir(), reason="the real knee study is not available")
def test_real_knee_study_is_measured_after_private_object(orthanc, tmp_path):
    service, files = ServiceProcess(tmp_path, destination=orthanc.destination), sorted(REAL_KNEE_DIRECTORY.iterdir())
    with service.run_server():
        (profile := tmp_path / "storescu.cfg").write_text(STORESCU_PROFILE)
        options = "--config-file", profile, "Study", "-aec", "KNEEMETRY", "127.0.0.1", str(service.dicom_port)
        subprocess.run(["storescu", *options, write_private_object(files[0], tmp_path), *files], check=True)
        jobs = service.wait_for_jobs(accession="KNEE1")
    # PTI is withheld, because the two sagittal series give different values.
    assert collect_measurement_keys(collect_reports(jobs)) >= KNEE_INDICES - {"PTI"}
    assert [report["side"] for report in collect_reports(jobs)] == ["right", "right"]
    assert "Localizer." in {item["reason"] for item in jobs[0]["skipped"]}
    assert_stored_results_match(orthanc, jobs)


@pytest.mark.skipif("LONG_LEG_PICTURE" not in os.environ, reason="LONG_LEG_PICTURE is not set")
def test_real_bilateral_radiograph_is_measured(orthanc, tmp_path):
    pixels = np.asarray(Image.open(os.environ["LONG_LEG_PICTURE"]).convert("L"))
    dataset = build_radiograph(pixels, ImageLaterality="B", ImagerPixelSpacing=None)
    service = ServiceProcess(tmp_path, destination=orthanc.destination)
    with service.run_server():
        service.run_storescu(save_datasets([dataset], tmp_path / "images"))
        jobs = service.wait_for_jobs()
    assert {report["side"] for report in collect_reports(jobs) if "HKA" in report["measurements"]} == {"left", "right"}
    assert_stored_results_match(orthanc, jobs)
