"""Worker time and memory with ten times the usual input, and the throughput of one and two workers."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import psutil
from pydicom import Dataset

import peers
from benchmarks import inputs
from benchmarks.harness import BenchmarkHarness, run_service, sum_worker_seconds
from benchmarks.runner import BenchmarkRunner

_INPUTS = {
    "30 x 512 x 512": inputs.build_knee_series,
    "a radiograph of 3000 x 9000": inputs.build_radiograph,
} | inputs.LARGE_STUDIES
_MATMUL_SCRIPT = """
import sys, timeit, numpy
square = numpy.ones((512, 512), "f")
print(timeit.timeit(lambda: square @ square, number=int(sys.argv[1])))
"""


def run_benchmark(runner: BenchmarkRunner) -> None:
    roles = "listener", "worker", "worker", "sender", "sweeper", "web"
    with run_service(runner.directory, *roles, threads="1") as harness:
        processes = harness.service.http.get("/api/v1/status").json()["processes"]
        workers = [psutil.Process(process["pid"]) for process in processes if process["role"] == "worker"]
        try:
            _measure_throughput(runner, harness, workers)
            _suspend_workers(harness, workers[1:])
            workers[0].resume()
            _measure_input_scaling(runner, harness, workers[0])
        finally:
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.resume()


def _measure_throughput(runner: BenchmarkRunner, harness: BenchmarkHarness, workers: Sequence[psutil.Process]) -> None:
    series, series_count = inputs.build_knee_series(), 2 if runner.quick else 6

    def time_backlog(worker_count: int) -> float:
        _suspend_workers(harness, workers)
        for _ in range(series_count):
            harness.send_images(inputs.regenerate_uids(series), no_delay=True)
        start_time = time.perf_counter()
        for worker in workers[:worker_count]:
            worker.resume()
        seconds = max(harness.pacs.wait_for_report() for _ in range(series_count)) - start_time
        harness.wait_until_done()
        return seconds

    candidates = {"two workers": partial(time_backlog, 2), "one worker": partial(time_backlog, 1)}
    medians = runner.compare_timings(
        f"{series_count} queued series, one thread per worker", candidates, round_count=3, target_speedup=1.7
    )
    for name, seconds in medians.items():
        runner.print_metric(f"  {name}", 3600 * series_count / seconds, "series per hour")
    control = {"two processes": partial(_time_matmul, 2), "one process": partial(_time_matmul, 1)}
    runner.compare_timings("control: matrix multiplication", control, round_count=3)


def _time_matmul(process_count: int) -> float:
    """Return the seconds for a fixed matrix workload that is split among `process_count` processes.

    This measures the parallel speed-up of the machine, which is below 2 for two hardware threads of one core.
    """
    command = [sys.executable, "-c", _MATMUL_SCRIPT, str(200 // process_count)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(process_count)]
    return max(float(process.communicate()[0]) for process in processes)


def _suspend_workers(harness: BenchmarkHarness, workers: Sequence[psutil.Process]) -> None:
    """Suspend `workers` while holding the database write lock, so that none is suspended while it holds that lock."""
    lock = os.open(harness.service.directory / "data/incoming", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    for worker in workers:
        worker.suspend()
    peers.wait_until(lambda: all(worker.status() == psutil.STATUS_STOPPED for worker in workers))
    os.close(lock)


def _measure_input_scaling(runner: BenchmarkRunner, harness: BenchmarkHarness, worker: psutil.Process) -> None:
    _time_worker(harness, inputs.build_radiograph(3000, 1000))
    for title, build_images in _INPUTS.items():
        peers.reset_peak_rss(worker.pid)
        runner.print_metric(title, 1000 * _time_worker(harness, build_images()), "ms in the worker")
        runner.print_metric("", peers.read_peak_rss_megabytes(worker.pid), "MB peak RSS (target 700)")


def _time_worker(harness: BenchmarkHarness, images: Sequence[Dataset]) -> float:
    harness.send_images(images, no_delay=True)
    harness.pacs.wait_for_report()
    jobs = harness.wait_for_jobs(images)
    while not harness.pacs.report_times.empty():
        harness.pacs.wait_for_report()
    return sum_worker_seconds(jobs)
