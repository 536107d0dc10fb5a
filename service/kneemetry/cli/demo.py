"""The steps and terminal output of `kneemetry demo`."""

import logging
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image
from pydicom import Dataset
from rich.console import Console

from kneemetry.cli.console_tables import print_analysis_result, sanitize_text
from kneemetry.config.log_config import configure_logging
from kneemetry.config.roles import Role
from kneemetry.config.settings import Settings
from kneemetry.db.study_tables import JobState
from kneemetry.demo import scenario
from kneemetry.demo.mock_pacs import MockPacs
from kneemetry.errors import KneemetryError
from kneemetry.measurements import AnalysisResult
from kneemetry.runtime.entry_points import create_signal_event
from kneemetry.runtime.supervisor import run_roles
from kneemetry.web.api.schemas import JobDetail
from kneemetry.web.dependencies import get_api_token

_FINAL_STATES = (JobState.DONE, JobState.SKIPPED, JobState.FAILED)
_TIMEOUT_SECONDS = 600
_POLL_INTERVAL_SECONDS = 0.25


def run_demo(*, once: bool) -> None:
    """Run the service on the sample studies and print the results.

    Unless `once` is true, run until a signal arrives.
    """
    configure_logging("demo", logging.WARNING)
    console, pacs, files = Console(highlight=False), MockPacs(), scenario.list_sample_files()
    stop_event = create_signal_event(signal.SIGINT, signal.SIGTERM)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kneemetry-demo-")))
        settings = scenario.build_demo_settings(directory / "data", stack.enter_context(pacs.run_server()))
        with _show_step(console, stop_event, "Starting the service and a mock PACS"):
            stack.enter_context(run_roles(settings, list(Role), stop_event, logging.WARNING))
        with _show_step(console, stop_event, f"Sending {len(files)} synthetic images by C-STORE"):
            scenario.send_images(settings, files)
        with _show_step(console, stop_event, "Measuring the images and sending the results"):
            jobs = _wait_for_jobs(console, settings, stop_event)
        _show_results(console, jobs, pacs.stored)
        if not once:
            _save_results(pacs.stored, directory / "pacs")
            _print_access_details(console, settings, directory / "pacs")
            stop_event.wait()


@contextmanager
def _show_step(console: Console, stop_event: threading.Event, title: str) -> Iterator[None]:
    console.print(f"{title}...")
    with console.status(""):
        yield
    if stop_event.is_set():
        raise KneemetryError("Interrupted.")


def _wait_for_jobs(console: Console, settings: Settings, stop_event: threading.Event) -> list[JobDetail]:
    """Print each state change until every job is in a final state, and return the jobs."""
    printed_states: dict[int, JobState] = {}
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        jobs = scenario.fetch_jobs(settings)
        for job in jobs:
            if printed_states.get(job.id) is not job.state:
                printed_states[job.id] = job.state
                console.print(
                    sanitize_text(f"  {job.accession:10} {job.analysis:16} {job.state} {job.reason or ''}", "dim")
                )
        if all(job.state in _FINAL_STATES for job in jobs) or stop_event.wait(_POLL_INTERVAL_SECONDS):
            return jobs
    raise KneemetryError(f"The jobs did not finish within {_TIMEOUT_SECONDS} seconds.")


def _show_results(console: Console, jobs: Sequence[JobDetail], stored: Sequence[Dataset]) -> None:
    console.print()
    skipped = list(dict.fromkeys(item for job in jobs for item in job.skipped))
    print_analysis_result(
        console, AnalysisResult(reports=[report for job in jobs for report in job.reports], skipped=skipped)
    )
    devices = ", ".join({job.device for job in jobs if job.device})
    console.print(f"\nThe models ran on {devices}. The PACS received:")
    for sop_class_name, count in Counter(dataset.SOPClassUID.name for dataset in stored).items():
        console.print(f"  {count} x {sop_class_name}")
    if any(job.state is JobState.FAILED for job in jobs) or not stored:
        raise KneemetryError("The demo failed. Run `kneemetry doctor` to find the cause.")


def _save_results(stored: Sequence[Dataset], directory: Path) -> None:
    directory.mkdir()
    for number, dataset in enumerate(stored, 1):
        dataset.save_as(directory / f"{number:02}-{dataset.Modality}.dcm", enforce_file_format=True)
        if "PixelData" in dataset:
            Image.fromarray(dataset.pixel_array).save(directory / f"{number:02}-key-image.png")


def _print_access_details(console: Console, settings: Settings, results_directory: Path) -> None:
    url = f"http://{settings.bind}:{settings.http_port}"
    lines = {
        "Dashboard": f"{url}/",
        "Sign in": f"as {scenario.USER_NAME}, with the password {scenario.add_user(settings)}",
        "Results and images": results_directory,
        "API docs": f"{url}/docs",
        "API token": f"{get_api_token(settings)} (also the API docs password, with any user name)",
        "Send your own images": f"{settings.ae_title}@{settings.bind}:{settings.dicom_port}",
    }
    console.print()
    for name, value in lines.items():
        console.print(sanitize_text(f"{name:21} {value}"), soft_wrap=True)
    console.print("\nCtrl-C stops the demo and deletes its data.")
