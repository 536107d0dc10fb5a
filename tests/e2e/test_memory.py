"""Memory use of the listener and the worker."""

import struct
import subprocess
import sys

import psutil
import pytest
from pydicom import dcmread

from benchmarks.inputs import LARGE_STUDIES
from factories import build_enhanced_mr, build_mr_series, build_texture, save_datasets
from kneemetry.demo.scenario import find_free_ports
from peers import ServiceProcess, read_peak_rss_megabytes, reset_peak_rss, wait_until

FRAME_COUNT, FRAME_SIZE = 954, 512


def test_role_entry_points_do_not_import_pydicom():
    """The listener can block pydicom's optional imports only if pydicom is not imported yet."""
    script = "import sys, kneemetry.runtime.entry_points; print('pydicom' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.needs("storescu")
@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_listener_receives_500_mb_object_within_150_mb_of_memory(tmp_path, database_url):
    volume = build_enhanced_mr(
        build_mr_series(build_texture(FRAME_COUNT, 1).reshape(FRAME_COUNT, 1, 1), spacing=(0.3, 0.3), step=0.2),
        Rows=FRAME_SIZE,
        Columns=FRAME_SIZE,
        PixelData=None,
    )
    (file,), size = save_datasets([volume], tmp_path / "large"), 2 * FRAME_COUNT * FRAME_SIZE**2
    with file.open("ab") as stream:
        stream.write(b"\xe0\x7f\x10\x00OW\0\0" + struct.pack("<I", size))
        stream.truncate(stream.tell() + size)
    servers = {"database_url": database_url, "broker_url": f"redis://127.0.0.1:{find_free_ports(1)[0]}"}
    service = ServiceProcess(tmp_path, **servers if database_url else {})
    with service.run_server("listener", "web"):
        service.run_storescu([file])
        wait_until(lambda: service.list_jobs(state="queued"))
        jobs, peak = service.list_jobs(), read_peak_rss_megabytes(service.get_processes()["listener"]["pid"])
    (stored_path,) = tmp_path.glob("kneemetry-data/studies/*/*/*")
    stored_size = stored_path.stat().st_size
    stored_path.unlink()
    print(f"\n{stored_size / 1e6:.0f} MB stored; the listener's peak was {peak:.0f} MB")
    assert [job["series"][0]["images"] for job in jobs] == [1, 1]  # A 3D acquisition goes to both knee analyses.
    assert stored_size > size
    assert peak < 150


@pytest.mark.needs("storescu")
@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_worker_measures_the_largest_inputs_within_700_mb_of_memory(tmp_path):
    service, peaks = ServiceProcess(tmp_path, device="cpu", threads="2"), {}
    with service.run_server("listener", "worker", "web"):
        pid = service.get_processes()["worker"]["pid"]
        for title, build_images in LARGE_STUDIES.items():
            files = save_datasets(build_images(), tmp_path / "sent")
            reset_peak_rss(pid)
            initial_megabytes = read_peak_rss_megabytes(pid)
            service.run_storescu(files)
            jobs = service.wait_for_jobs(study_uid=dcmread(files[0], stop_before_pixels=True).StudyInstanceUID)
            peaks[title] = read_peak_rss_megabytes(pid)
            print(f"\n{title}: the worker grew from {initial_megabytes:.0f} MB to a peak of {peaks[title]:.0f} MB")
            assert any(report["measurements"] for job in jobs for report in job["reports"]), title
            for path in [*files, *tmp_path.glob("kneemetry-data/studies/*/*/*")]:
                path.unlink()
    assert max(peaks.values()) < 700, peaks
