"""The rate of a back-fill from Orthanc with each protocol, with a trivial analysis and the highest rate limit."""

import time
from pathlib import Path

import peers
from benchmarks.runner import BenchmarkRunner
from factories import build_radiograph, build_texture
from stub_analyses import PROGRAM

_STUDY_COUNTS = {"2024-03-01": 10, "2024-03-02": 100}
_LIMITS = {"backfill_studies_per_minute": 6_000, "backfill_reserve_gb": 0}


def run_benchmark(runner: BenchmarkRunner) -> None:
    study_counts = dict(list(_STUDY_COUNTS.items())[: 1 if runner.quick else None])
    for protocol in ("c-move", "c-get", "dicomweb"):
        _time_protocol(runner, runner.directory / protocol, protocol, study_counts)


def _time_protocol(runner: BenchmarkRunner, directory: Path, protocol: str, study_counts: dict[str, int]) -> None:
    directory.mkdir()
    service = peers.ServiceProcess(directory, **_LIMITS, api_token_role="admin", requests_per_minute=10**6)
    orthanc = peers.Orthanc(directory, service.dicom_port, Plugins=[peers.Orthanc.DICOMWEB_PLUGIN])
    service.update_settings(orthanc.get_fetch_settings(protocol))
    with orthanc.run_server(), service.run_server(program=PROGRAM):
        for date, study_count in study_counts.items():
            orthanc.upload_images(
                build_radiograph(build_texture(1000, 250, index), StudyDate=date.replace("-", ""))
                for index in range(study_count)
            )
            start_time = time.perf_counter()
            response = service.http.post("/api/v1/backfills", json={"start_date": date, "end_date": date})
            path = f"/api/v1/backfills/{response.raise_for_status().json()['id']}"
            while (backfill := service.http.get(path).json())["state"] != "done":
                time.sleep(0.25)
            assert backfill["study_counts"]["fetched"] == study_count, backfill
            rate = 60 * study_count / (time.perf_counter() - start_time)
            runner.print_metric(f"{protocol}, {study_count} studies of 0.5 MB", rate, "studies per minute")
