"""Runs `kneemetry serve` on loopback, with DCMTK's `storescu` as the sender and a mock PACS as the destination."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from queue import Queue
from typing import NamedTuple

from pydicom import Dataset, uid
from pydicom.filereader import read_file_meta_info
from pynetdicom import AE, evt
from pynetdicom.events import Event

import peers
from factories import save_datasets

_REPORT_SOP_CLASSES = (uid.EnhancedSRStorage, uid.ComprehensiveSRStorage, uid.BasicTextSRStorage)
_IMAGE_SOP_CLASSES = (uid.GrayscaleSoftcopyPresentationStateStorage, uid.SecondaryCaptureImageStorage)
_TIMEOUT_SECONDS = 120


class TransferTimes(NamedTuple):
    """The `time.perf_counter` values of one `storescu` run."""

    started_at: float
    acknowledged_at: float
    """The time of the response to the last image."""


@contextmanager
def write_temporary_files(images: Sequence[Dataset], directory: Path) -> Iterator[list[Path]]:
    """Write `images` under `directory` and yield their paths.

    They are flushed, so as not to delay the receiver's fsync.
    """
    temporary_directory = Path(tempfile.mkdtemp(dir=directory))
    files = save_datasets(images, temporary_directory)
    os.sync()
    yield files
    shutil.rmtree(temporary_directory)


def run_storescu(files: Sequence[Path], ae_title: str, port: int, *, no_delay: bool = False) -> TransferTimes:
    """Send `files` on one association. `no_delay` enables TCP_NODELAY in the sender."""
    proposal = peers.PROPOSAL_OPTIONS.get(read_file_meta_info(files[0]).TransferSyntaxUID, "--propose-uncompr")
    command = ["storescu", "-v", "-R", proposal, "-aet", "KNEEMETRY", "-aec", ae_title, "127.0.0.1", str(port), *files]
    environment, start_time = os.environ | {"TCP_NODELAY": str(int(no_delay))}, time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as sender:
        response_times = [time.perf_counter() for line in sender.stdout or () if b"Store Response (Success)" in line]
    assert len(response_times) == len(files), f"{ae_title} stored {len(response_times)} of {len(files)} images"
    return TransferTimes(start_time, response_times[-1])


@dataclass
class BenchmarkPacs:
    """A storage SCP that records the arrival time of each structured report."""

    port: int = 0
    report_times: Queue[float] = field(default_factory=Queue)

    def wait_for_report(self) -> float:
        """Wait for the next structured report, and return its arrival time."""
        return self.report_times.get(timeout=_TIMEOUT_SECONDS)

    def _on_store(self, event: Event) -> int:
        if event.request.AffectedSOPClassUID in _REPORT_SOP_CLASSES:
            self.report_times.put(time.perf_counter())
        return 0

    @contextmanager
    def listen(self) -> Iterator[BenchmarkPacs]:
        ae = AE("PACS")
        ae.maximum_pdu_size = 128 * 1024
        for sop_class in _REPORT_SOP_CLASSES + _IMAGE_SOP_CLASSES:
            ae.add_supported_context(sop_class, uid.ExplicitVRLittleEndian)
        server = ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, self._on_store)])
        self.port = server.server_address[1]
        try:
            yield self
        finally:
            ae.shutdown()


@dataclass
class BenchmarkHarness:
    """A running service and the mock PACS that receives its results."""

    service: peers.ServiceProcess
    pacs: BenchmarkPacs
    token: str = peers.TOKEN

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.service.http_port}"

    def send_images(self, images: Sequence[Dataset], *, no_delay: bool = False) -> TransferTimes:
        with write_temporary_files(images, self.service.directory) as files:
            return run_storescu(files, "KNEEMETRY", self.service.dicom_port, no_delay=no_delay)

    def count_unfinished_jobs(self) -> int:
        lines = self.service.http.get("/metrics").text.splitlines()
        return int(sum(float(line.split()[-1]) for line in lines if line.startswith("kneemetry_jobs{")))

    def wait_until_done(self) -> None:
        peers.wait_until(lambda: not self.count_unfinished_jobs())

    def wait_for_jobs(self, images: Sequence[Dataset]) -> list[dict]:
        """Wait until the jobs of the study of `images` have finished, and return them."""
        jobs = self.service.wait_for_jobs(study_uid=images[0].StudyInstanceUID)
        require_measurements(jobs)
        return jobs


def require_measurements(jobs: Sequence[dict]) -> None:
    values = [report["measurements"] for job in jobs for report in job["reports"]]
    assert any(values), f"No job has measurements, so the timing is not representative: {jobs}"


def sum_worker_seconds(jobs: Sequence[dict]) -> float:
    """Return the total time from the `running` event to the `sending` event of `jobs`."""
    timelines = [{event["state"]: datetime.fromisoformat(event["at"]) for event in job["events"]} for job in jobs]
    return sum(
        (timeline["sending"] - timeline["running"]).total_seconds() for timeline in timelines if "sending" in timeline
    )


@contextmanager
def run_service(directory: Path, *roles: str, **settings: str) -> Iterator[BenchmarkHarness]:
    """Start a mock PACS and a service with `roles` (all roles if empty), whose data is in `directory / "data"`."""
    with BenchmarkPacs().listen() as pacs:
        defaults = {"data_dir": str(directory / "data"), "destination": f"PACS@127.0.0.1:{pacs.port}"}
        service = peers.ServiceProcess(directory, **defaults | settings)
        with service.run_server(*roles):
            yield BenchmarkHarness(service, pacs)
