"""Metrics and output helpers for the evaluation commands of both models."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pydantic import JsonValue
from rich.console import Console
from rich.progress import track

from kneemetry.evaluation import statistics
from kneemetry.evaluation.statistics import ValuePair as ValuePair
from kneemetry.inference import Manifest

EvaluationMetrics = dict[str, JsonValue]


def summarise_agreement(pairs: Sequence[ValuePair], within: Sequence[float] = ()) -> EvaluationMetrics:
    """Return the counts and agreement statistics of `pairs`, in the unit of the values, for a bundle manifest.

    For each limit in `within`, the result includes the number of errors within that limit.
    """
    result = statistics.compute_agreement(pairs, within)
    counts = {"cases": result.cases, "reported": result.reported}
    if not (result.bias and result.error):
        return {**counts}
    metrics = {
        "offset": result.bias.value,
        "sd": result.sd,
        "worst": result.error.worst,
        "slope": result.slope,
        "correlation": result.correlation,
        "median_half_width": float(np.median(statistics.ReportedValues.from_pairs(pairs).half_width)),
    }
    return {
        **counts,
        **{f"within_{limit}": count for limit, count in result.within.items()},
        "interval_holds": result.interval_holds,
        **{name: value and round(value, 3) for name, value in metrics.items()},
    }


def compute_icc(pairs: Sequence[ValuePair]) -> float | None:
    """Return the intraclass correlation of `pairs` for absolute agreement, or None if it is undefined."""
    estimate = statistics.compute_agreement(pairs).icc
    return round(estimate.value, 3) if estimate else None


def track_progress[T](items: Iterable[T]) -> Iterable[T]:
    """Iterate over `items` with a progress bar on stderr."""
    return track(items, "Measuring", transient=True, console=Console(stderr=True))


def report_metrics(name: str, metrics: EvaluationMetrics, bundle: Path, record: bool) -> None:
    """Print `metrics` as JSON. If `record` is true, also store them under `name` in the manifest of `bundle`."""
    print(json.dumps(metrics, indent=2))
    if record:
        manifest = Manifest.from_directory(bundle)
        manifest.accuracy[name] = metrics
        manifest.write_file(bundle)
