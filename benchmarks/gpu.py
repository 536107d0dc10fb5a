"""GPU inference: agreement with the CPU, and speed compared with unbatched runs. Needs the gpu and train extras."""

import multiprocessing
import os
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.synchronize import Barrier

import numpy as np
import onnx
import onnxruntime as ort
from pydicom import Dataset

from benchmarks import inputs
from benchmarks.inference import analyse_series
from benchmarks.runner import BenchmarkRunner, TimedCallable
from kneemetry.inference import Models
from kneemetry.inference.models import SHIPPED_DIRECTORY
from kneemetry.inference.runners import CudaRunner, ImageBatch
from kneemetry_training.precision import MAX_HALF_WIDTH_FRACTION, MIN_AGREEING_FRACTION, iter_relative_differences

_BATCH_SIZE, _DURATION_SECONDS, _MAX_WORKERS = 32, 10, 8


def _build_studies() -> dict[str, list[list[Dataset]]]:
    return {
        "knee": [inputs.build_knee_series(plane=plane) for plane in ("axial", "sagittal")],
        "legs": [inputs.build_radiograph()],
    }


def run_benchmark(runner: BenchmarkRunner) -> None:
    models = Models("auto")
    if models.device != "cuda":
        runner.print_skipped("GPU", "ONNX Runtime has no usable GPU")
        return
    for name, study in _build_studies().items():
        _check_cpu_agreement(models, study)
        print(f"  {name}: the GPU values agree with the CPU values")
    for name in models.bundle_names:
        _compare_networks(runner, models, name)
    worker_count = min(os.cpu_count() or 1, _MAX_WORKERS)
    for name in _build_studies():
        runner.print_metric(f"{name}, {worker_count} processes", _measure_throughput(name, worker_count), "studies/s")


def _check_cpu_agreement(models: Models, study: Sequence[Sequence[Dataset]]) -> None:
    """Raise `RuntimeError` unless 95% of the values of `study` are within a fifth of a half-width of float32's."""
    differences, cpu_models = list[float](), Models("cpu", use_int8=False)
    for gpu_report, cpu_report in zip(*(analyse_series(item, *study) for item in (models, cpu_models)), strict=True):
        if gpu_report.measurements.keys() != cpu_report.measurements.keys():
            raise RuntimeError("The GPU and the CPU withhold different values.")
        differences += iter_relative_differences(gpu_report, cpu_report)
    if (fraction := np.less_equal(differences, MAX_HALF_WIDTH_FRACTION).mean()) < MIN_AGREEING_FRACTION:
        raise RuntimeError(f"Only {fraction:.0%} of {len(differences)} GPU values agree with the CPU values.")


def _compare_networks(runner: BenchmarkRunner, models: Models, name: str) -> None:
    bundle = models.get_bundle(name)
    for key, network in bundle.manifest.networks.items():
        images = np.random.default_rng(0).random((_BATCH_SIZE, *network.shape), np.float32)
        baseline = _build_unbatched_baseline(network.read_graph(SHIPPED_DIRECTORY / name), images)
        candidates = {"kneemetry": partial(bundle.run_network, key, images), "unbatched, with heat maps": baseline}
        runner.compare_timings(f"{name} {key}, {_BATCH_SIZE} images", candidates, round_count=21, target_speedup=8)
        network_runner = bundle.runners[key]
        if not (isinstance(network_runner, CudaRunner) and network_runner.graph_sessions[_BATCH_SIZE]):
            print("    The network ran WITHOUT a CUDA graph.")


def _build_unbatched_baseline(graph: bytes, images: ImageBatch) -> TimedCallable:
    model = onnx.load_from_string(graph)
    heatmap_outputs = [node.output[0] for node in model.graph.node if node.name.endswith("/heat/Conv")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in heatmap_outputs)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(
        model.SerializeToString(), options, ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    return lambda: [session.run(None, {"image": image[None]}) for image in images]


def _measure_throughput(name: str, worker_count: int) -> float:
    """Return the total studies per second of `worker_count` processes, which overlap image decoding with GPU work."""
    with multiprocessing.get_context("spawn").Manager() as manager:
        barrier = manager.Barrier(worker_count)
        with multiprocessing.get_context("spawn").Pool(worker_count) as pool:
            return sum(pool.starmap(_run_throughput_worker, [(name, barrier)] * worker_count, chunksize=1))


def _run_throughput_worker(name: str, barrier: Barrier) -> float:
    models, study = Models("auto", threads=1), _build_studies()[name]
    analyse_series(models, *study)
    barrier.wait(300)
    start_time, study_count = time.monotonic(), 0
    while (seconds := time.monotonic() - start_time) < _DURATION_SECONDS:
        analyse_series(models, *study)
        study_count += 1
    return study_count / seconds
