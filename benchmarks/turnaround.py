"""Time from the C-STORE of a study to the arrival of its SR in the PACS, with the shipped models."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from pydicom import Dataset, uid

from benchmarks import inputs, router
from benchmarks.harness import (
    BenchmarkHarness,
    TransferTimes,
    run_service,
    run_storescu,
    sum_worker_seconds,
    write_temporary_files,
)
from benchmarks.runner import BenchmarkRunner


def run_benchmark(runner: BenchmarkRunner) -> None:
    series = inputs.build_knee_series()
    studies = {
        "axial series, 23 x 256 x 256": inputs.build_knee_series(23, 256),
        "axial series, 30 x 512 x 512": series,
        "the same series in JPEG 2000": inputs.compress_images(inputs.build_knee_series(), uid.JPEG2000Lossless),
        "sagittal series, 30 x 512 x 512": inputs.build_knee_series(plane="sagittal"),
        "both legs, 1000 x 3000": inputs.build_radiograph(3000, 1000),
        "both legs, 3000 x 9000": inputs.build_radiograph(),
        "the same in lossless JPEG": inputs.compress_images(inputs.build_radiograph(), uid.JPEGLosslessSV1),
        "the same in JPEG-LS": inputs.compress_images(inputs.build_radiograph()),
        "the same in JPEG 2000": inputs.compress_images(inputs.build_radiograph(), uid.JPEG2000Lossless),
        "three series of 30 x 512 x 512 in lossless JPEG": inputs.build_knee_study(uid.JPEGLosslessSV1),
        "three series of 30 x 512 x 512 in JPEG 2000": inputs.build_knee_study(uid.JPEG2000Lossless),
    }
    for directory in runner.studies:
        studies[f"complete study {directory.name}"] = inputs.load_study(directory)
        studies[f"{directory.name} in JPEG-LS"] = inputs.compress_images(inputs.load_study(directory))
    with run_service(runner.directory) as harness:
        for title, images in studies.items():
            case = _TurnaroundCase(harness, images)
            runner.compare_timings(
                f"last image to last SR (target 700 ms): {title}",
                {"kneemetry": case.time_from_last_image},
                round_count=5,
            )
            runner.print_metric("  of which in the worker", 1000 * statistics.median(case.worker_seconds[1:]), "ms")
        _compare_with_router(runner, harness, series)


@dataclass
class _TurnaroundCase:
    harness: BenchmarkHarness
    images: Sequence[Dataset]
    report_count: int = 0
    """Set by the first round, so that later rounds do not poll the service while it is being timed."""
    worker_seconds: list[float] = field(default_factory=list)

    def time_from_last_image(self) -> float:
        transfer, stored_at = self._run_round()
        return stored_at - transfer.acknowledged_at

    def time_from_first_image(self) -> float:
        transfer, stored_at = self._run_round()
        return stored_at - transfer.started_at

    def _run_round(self) -> tuple[TransferTimes, float]:
        service, pacs = self.harness.service, self.harness.pacs
        with write_temporary_files(inputs.regenerate_uids(self.images), service.directory) as files:
            transfer = run_storescu(files, "KNEEMETRY", service.dicom_port)
            arrival_times = [pacs.wait_for_report() for _ in range(self.report_count)]
            jobs = self.harness.wait_for_jobs(self.images)
        reports = [report for job in jobs for report in job["reports"]]
        arrival_times += [pacs.wait_for_report() for _ in reports[self.report_count :]]
        self.report_count = len(reports)
        self.worker_seconds.append(sum_worker_seconds(jobs))
        return transfer, arrival_times[-1]


def _compare_with_router(runner: BenchmarkRunner, harness: BenchmarkHarness, series: Sequence[Dataset]) -> None:
    title = "first image to SR: 30 x 512 x 512"
    if not runner.router:
        runner.print_skipped(title, "pass --router")
        return
    with router.run_router(runner.router, runner.directory, harness.pacs.port) as port:
        candidates = {
            "kneemetry": _TurnaroundCase(harness, series).time_from_first_image,
            "dicom-ai-router": partial(_time_router, harness, router.convert_to_ct(series), port),
        }
        medians = runner.compare_timings(title, candidates, round_count=3, target_speedup=2)
    runner.print_metric(
        "  the router's timer", 100 * router.QUIET_SECONDS / medians["dicom-ai-router"], "% of its time"
    )


def _time_router(harness: BenchmarkHarness, images: Sequence[Dataset], port: int) -> float:
    with write_temporary_files(inputs.regenerate_uids(images), harness.service.directory) as files:
        transfer = run_storescu(files, router.AE_TITLE, port)
        return harness.pacs.wait_for_report() - transfer.started_at
