"""The CPU time of one listener with and without each optimisation that uses pynetdicom's internals."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import psutil
from pydicom import Dataset
from pynetdicom import AE, build_context
from pynetdicom.sop_class import Verification

import peers
from benchmarks import inputs, listener_variant
from benchmarks.harness import run_storescu, write_temporary_files
from benchmarks.runner import BenchmarkRunner

_VARIANTS = (listener_variant.UNMODIFIED, listener_variant.WITHOUT_FAST_PATH, listener_variant.WITHOUT_BLOCKING)
_STUDY_COUNT, _IDLE_ASSOCIATION_COUNT, _IDLE_SECONDS = 4, 10, 3


def run_benchmark(runner: BenchmarkRunner) -> None:
    with ExitStack() as stack:
        listeners = {}
        for index, variant in enumerate(_VARIANTS):
            (directory := runner.directory / str(index)).mkdir()
            service = peers.ServiceProcess(directory, data_dir=str(directory / "data"))
            service.environment[listener_variant.VARIANT_VARIABLE] = variant
            program = (sys.executable, "-P", listener_variant.__file__)
            supervisor = stack.enter_context(service.run_server("listener", program=program))
            listeners[variant] = service, psutil.Process(supervisor.pid)
        series, radiograph = inputs.build_knee_series(), inputs.build_radiograph()
        workloads = {
            f"{_STUDY_COUNT} series of 30 slices": partial(_send_studies, series),
            f"{_STUDY_COUNT} radiographs of 54 MB": partial(_send_studies, radiograph),
            f"{_IDLE_ASSOCIATION_COUNT} associations idle for {_IDLE_SECONDS} s": _hold_idle_associations,
        }
        for title, workload in workloads.items():
            candidates = {
                variant: partial(_measure_cpu_seconds, supervisor, partial(workload, service))
                for variant, (service, supervisor) in listeners.items()
            }
            runner.compare_timings(f"CPU time: {title}", candidates, round_count=5)


def _measure_cpu_seconds(supervisor: psutil.Process, workload: Callable[[], None]) -> float:
    """Return the user and system time that the child processes of `supervisor` use during `workload`."""

    def read_cpu_seconds() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in supervisor.children())

    start_seconds = read_cpu_seconds()
    workload()
    return read_cpu_seconds() - start_seconds


def _send_studies(images: Sequence[Dataset], service: peers.ServiceProcess) -> None:
    for _ in range(_STUDY_COUNT):
        with write_temporary_files(inputs.regenerate_uids(images), service.directory) as files:
            run_storescu(files, "KNEEMETRY", service.dicom_port)


def _hold_idle_associations(service: peers.ServiceProcess) -> None:
    with ExitStack() as stack:
        for _ in range(_IDLE_ASSOCIATION_COUNT):
            association = AE().associate("127.0.0.1", service.dicom_port, [build_context(Verification)])
            assert association.is_established
            stack.callback(association.release)
        time.sleep(_IDLE_SECONDS)
