"""A back-fill from a real Orthanc, while the whole service is killed repeatedly."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

import peers
from factories import build_radiograph
from faults.test_faults import FAST_SETTINGS, RestartableServer
from peers import ServiceProcess, wait_until
from stub_analyses import PROGRAM, format_pixel_summary

pytestmark = pytest.mark.needs("Orthanc")

STUDY_COUNT, DAY_COUNT, MATCH_LIMIT = 200, 8, 10
KILL_AFTER_COUNTS = (0, 60, 130)


def build_study(index: int) -> list:
    """Return one radiograph, or three series for every fourth `index`. Each pixel has the value `index`."""
    attributes = {
        "StudyInstanceUID": f"1.2.3.{index}",
        "AccessionNumber": f"A{index}",
        "PatientID": f"P{index}",
        "StudyDate": f"202403{index % DAY_COUNT + 1:02}",
        "StudyTime": f"{index // 10:02}{index % 10:02}00",
    }
    pixels = np.full((16, 8), index, np.uint16)
    return [build_radiograph(pixels, **attributes) for _ in range(1 if index % 4 else 3)]


@pytest.mark.parametrize("protocol", ["c-move", "dicomweb"])
def test_backfill_survives_sigkill_with_no_study_missed_or_doubled(tmp_path, protocol):
    limits = {"backfill_studies_per_minute": 6_000, "backfill_studies_in_flight": 4, "backfill_reserve_gb": 0}
    service = ServiceProcess(tmp_path, **FAST_SETTINGS, **limits, api_token_role="admin")
    orthanc = peers.Orthanc(
        tmp_path, service.dicom_port, Plugins=[peers.Orthanc.DICOMWEB_PLUGIN], LimitFindResults=MATCH_LIMIT
    )
    address = orthanc.dicomweb_address if protocol == "dicomweb" else orthanc.destination
    (tmp_path / "kneemetry.toml").write_text(f'destinations.default = {{ address = "{address}", outputs = ["sr"] }}')
    studies = [build_study(index) for index in range(STUDY_COUNT)]

    def get_backfill() -> dict:
        return service.http.get("/api/v1/backfills/1").json()

    with orthanc.run_server(), ExitStack() as stack:
        orthanc.upload_images(image for study in studies for image in study)
        roles = ("listener", "worker", "sender", "sweeper", "web")
        server = RestartableServer(stack, partial(service.run_server, *roles, program=PROGRAM))
        request = {"start_date": "2024-03-01", "end_date": f"2024-03-{DAY_COUNT:02}", "send_results": True}
        service.http.post("/api/v1/backfills", json=request).raise_for_status()
        for count in KILL_AFTER_COUNTS:
            wait_until(
                lambda count=count: (
                    (backfill := get_backfill())["listed_day_count"] and backfill["study_counts"]["fetched"] >= count
                ),
                900,
            )
            assert get_backfill()["state"] == "running"
            server.kill_and_restart(0)
        wait_until(lambda: get_backfill()["state"] == "done" and not service.list_jobs(state="sending"), 900)
        backfill, jobs = get_backfill(), service.list_jobs(limit=500)
        reports = [instance for instance in orthanc.read_instances() if instance.Modality == "SR"]
    assert (
        {state: count for state, count in backfill["study_counts"].items() if count},
        backfill["incomplete_dates"],
    ) == ({"fetched": STUDY_COUNT}, [])
    assert sorted(
        (job["accession"], job["state"], [report["withheld"]["HKA"] for report in job["reports"]]) for job in jobs
    ) == sorted(
        (f"A{index}", "done", [format_pixel_summary([index] * len(study))]) for index, study in enumerate(studies)
    )
    assert Counter(report.AccessionNumber for report in reports) == {f"A{index}": 1 for index in range(STUDY_COUNT)}
