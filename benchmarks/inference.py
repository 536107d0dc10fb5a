"""CPU analysis time, compared with the baseline networks in default ONNX Runtime sessions. Needs the train extra."""

import io
import time
import warnings
from collections.abc import Sequence
from functools import partial
from timeit import timeit

import numpy as np
import onnxruntime as ort
import torch
from pydicom import Dataset
from torch import nn

from benchmarks import inputs
from benchmarks.runner import BenchmarkRunner, TimedCallable
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.imaging import Series
from kneemetry.inference import Models
from kneemetry.measurements import Report
from kneemetry_training.knee_mri.baseline import BaselineUNet
from kneemetry_training.long_leg.hrnet import HRNet, HRNetSize

_W32 = HRNetSize((32, 64, 128, 256), 64, 4, 4, (1, 4, 3))
_SPIN_SECONDS = 0.2
"""Delay after a baseline run. The threads of a default session busy-wait, which would slow the next candidate."""


class _HeatmapUNet(BaselineUNet):
    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.compute_logits(images),)


class _PoseHRNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = HRNet(_W32), nn.Conv2d(_W32.widths[0], 10, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        heatmaps: torch.Tensor = self.head(self.backbone(images)[0])
        return heatmaps


def analyse_series(models: Models, *series: Sequence[Dataset]) -> list[Report]:
    """Decode and analyse the in-memory `series`. Raise `RuntimeError` if any report has no measurements."""
    reports = analyse_study([Series.from_datasets(*images) for images in series], models, Hints()).reports
    if not reports or not all(report.measurements for report in reports):
        raise RuntimeError("An analysis produced no measurements, so its timing is not representative.")
    return reports


def _build_onnx_baseline(network: nn.Module, shape: tuple[int, int, int], pass_count: int) -> TimedCallable:
    """Return a callable that times `pass_count` ONNX Runtime passes of `network`, without pre- or post-processing.

    The weights are random, which does not affect the run time.
    """
    buffer, image = io.BytesIO(), np.random.default_rng(0).random((1, *shape), np.float32)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (torch.tensor(image),), buffer, input_names=["image"], dynamo=False)  # type: ignore[arg-type]
    session = ort.InferenceSession(buffer.getvalue(), providers=["CPUExecutionProvider"])

    def time_passes() -> float:
        seconds = timeit(partial(session.run, None, {"image": image}), number=pass_count)
        time.sleep(_SPIN_SECONDS)
        return seconds

    return time_passes


def run_benchmark(runner: BenchmarkRunner) -> None:
    models, knee = Models("cpu"), [inputs.build_knee_series(plane=plane) for plane in ("axial", "sagittal")]
    unet = _build_onnx_baseline(_HeatmapUNet(5), (1, 320, 320), 1 if runner.quick else sum(map(len, knee)))
    candidates = {"kneemetry": partial(analyse_series, models, *knee), "fp32 U-Net on every slice": unet}
    runner.compare_timings("30 axial and 30 sagittal slices of 512 x 512", candidates, round_count=3, target_speedup=30)
    hrnet = _build_onnx_baseline(_PoseHRNet(), (3, 640, 320), 1)
    for rows, columns in ((2400, 800), (9000, 3000)):
        analyse_radiograph = partial(analyse_series, models, inputs.build_radiograph(rows, columns))
        candidates = {"kneemetry": analyse_radiograph, "one pass of fp32 HRNet-W32": hrnet}
        runner.compare_timings(f"both legs on {columns} x {rows} pixels", candidates, target_speedup=2)
