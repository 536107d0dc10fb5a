"""The demo knee as editable volumes, and helpers that measure variants of it with the shipped networks."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from factories import AXIAL, SAGITTAL, build_mr_series
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.imaging import Series, Stack, read_studies
from kneemetry.inference import Models
from kneemetry.measurements import AnalysisResult, Side

PIXEL_MM = 0.58
TIBIAL_SLICE_COUNT = 7
"""The number of axial slices of the demo knee below the femur."""
MODELS = Models("cpu", threads=1)
TOLERANCES = {"SA": 2, "TFA": 0.05, "TGD": 0.4, "LTI": 1.5, "TT-TG": 1, "patellar_tilt": 1.5, "bisect_offset": 2}
TOLERANCES |= {"SA_bone": 2, "SA_proximal": 3, "central_bump": 0.5, "TT-PCL": 1.5}
TOLERANCES |= {"ISI": 0.03, "MISI": 0.07, "CDI": 0.05, "PTI": 0.04}
TOLERANCES |= {"medial_tibial_slope": 1.5, "lateral_tibial_slope": 1.5}


@dataclass(frozen=True)
class MrScan:
    """Slices in display orientation, ordered from inferior to superior or from the patient's right to left."""

    volume: np.ndarray
    plane: str
    spacing: tuple[float, float] = (PIXEL_MM, PIXEL_MM)
    step: float = 4.0

    def build_images(self, **attributes):
        axial = self.plane == "axial"
        volume = np.ascontiguousarray(self.volume if axial else self.volume[::-1])
        return build_mr_series(volume, AXIAL if axial else SAGITTAL, spacing=self.spacing, step=self.step, **attributes)

    def mirror_volume(self):
        return replace(self, volume=np.flip(self.volume, 2 if self.plane == "axial" else 0))

    def select_slices(self, selection):
        return replace(self, volume=self.volume[selection])


@cache
def load_demo_series(plane) -> Series:
    (study,), _ = read_studies([SAMPLES_DIRECTORY / "knee"])
    (series,) = (candidate for candidate in study.series if candidate.plane == plane)
    return series


@cache
def load_demo_scan(plane) -> MrScan:
    stack = Stack.from_series(load_demo_series(plane))
    return MrScan(stack.get_pixels().astype(np.uint16), plane, tuple(stack.spacing), round(stack.step, 3))


@cache
def get_reference_report(plane):
    (report,) = analyse_images(load_demo_scan(plane).build_images()).reports
    return report


def analyse_images(*series, hints=None) -> AnalysisResult:
    return analyse_study([Series.from_datasets(*images) for images in series], MODELS, hints or Hints())


def get_values(report):
    return {key: measurement.value for key, measurement in report.measurements.items()}


def assert_matches_reference(report, plane, side=Side.RIGHT, tolerance_factor=1):
    values = get_values(report)
    assert report.side is side
    for key, expected in get_reference_report(plane).measurements.items():
        assert key in values, report.withheld[key]
        if isinstance(expected.value, str):
            assert values[key] in (expected.value, *expected.alternatives), key
        else:
            assert values[key] == pytest.approx(expected.value, abs=TOLERANCES[key] * tolerance_factor), key
