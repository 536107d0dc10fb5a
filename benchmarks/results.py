"""Encoding time of the SR, presentation state and key image of one report, compared with highdicom."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from pydicom import Dataset

import highdicom_reference
from benchmarks import inputs
from benchmarks.runner import BenchmarkRunner
from factories import round_trip_dataset
from kneemetry import reports
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.imaging import Series
from kneemetry.inference import Models
from kneemetry.measurements import Report

_ROUND_COUNTER = count(1)


def run_benchmark(runner: BenchmarkRunner) -> None:
    studies = {
        "patellar height, 30 x 512 x 512": partial(inputs.build_knee_series, plane="sagittal"),
        "trochlea, 30 x 512 x 512": inputs.build_knee_series,
        "one leg of 3000 x 9000": inputs.build_radiograph,
    }
    for title, build_images in studies.items():
        series = [Series.from_datasets(*map(round_trip_dataset, build_images()))]
        report = analyse_study(series, Models("cpu"), Hints()).reports[0]
        encoders = {"kneemetry": reports.encode, "plain highdicom": highdicom_reference.encode_reference}
        candidates = {name: partial(_encode_results, encode, report, series) for name, encode in encoders.items()}
        runner.compare_timings(
            f"{title}, {len(report.measurements)} values", candidates, round_count=5, target_speedup=2
        )


def _encode_results(encode: Callable[..., list[Dataset]], report: Report, series: Sequence[Series]) -> None:
    """Encode and serialise `report`. The values change on each call, so that no value-dependent cache is hit."""
    shift = next(_ROUND_COUNTER) / 10
    shifted_measurements = {
        key: measurement
        if isinstance(measurement.value, str)
        else measurement.model_copy(update={"value": round(measurement.value + shift, 2)})
        for key, measurement in report.measurements.items()
    }
    for dataset in encode(report.model_copy(update={"measurements": shifted_measurements}), series):
        dataset.save_as(io.BytesIO(), enforce_file_format=True)
