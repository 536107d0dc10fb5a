"""Scoring of `kneemetry measure --json` output against the ground truth of synthetic studies."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kneemetry.measurements import AnalysisResult, Report
from kneemetry_training.evaluation import EvaluationMetrics, ValuePair, compute_icc, summarise_agreement
from kneemetry_training.knee_mri.evaluation.cohort import PAPER_INDICES
from kneemetry_training.knee_mri.synthesis.phantom import KneeGroundTruth


def score_results(directory: Path, results: AnalysisResult) -> EvaluationMetrics:
    """Return the counts, index agreement and landmark errors of `results` against the files in `directory /
    "truth"`.
    """
    reports = {report.study: report for report in results.reports}
    pairs = defaultdict[str, list[ValuePair]](list)
    errors = defaultdict[str, list[float]](list)
    counts = Counter[str]()
    for path in sorted((directory / "truth").glob("*.json")):
        truth, report = KneeGroundTruth.model_validate_json(path.read_bytes()), reports.get(path.stem)
        counts.update(_iter_count_labels(truth, report))
        for key, value in truth.values.items():
            pairs[key].append((value, report.measurements.get(key) if report else None))
        for name, error in _iter_landmark_errors(truth, report) if report else ():
            errors[name].append(error)
    return {
        "counts": dict(sorted(counts.items())),
        "indices": {
            key: summarise_agreement(values) | {"icc": compute_icc(values)} for key, values in sorted(pairs.items())
        },
        "landmarks": {
            name: {"placed": len(values), "mean_error_mm": round(float(np.mean(values)), 2)}
            for name, values in sorted(errors.items())
        },
    }


def _iter_count_labels(truth: KneeGroundTruth, report: Report | None) -> Iterator[str]:
    group = f"{'abnormal' if truth.abnormal else 'normal'} stacks"
    yield group
    if report and report.measurements:
        yield f"{group} with {'some indices' if report.withheld else 'every index'}"
    if report and report.measurements.keys() >= PAPER_INDICES[truth.analysis]:
        yield f"{group} with every paper index"
    if report and report.side:
        yield "side right" if report.side is truth.side else "side wrong"
    for artefact in ("Metal", "Movement"):
        if report and any(reason.startswith(artefact) for reason in report.withheld.values()):
            yield f"withheld for {artefact.lower()}"


def _iter_landmark_errors(truth: KneeGroundTruth, report: Report) -> Iterator[tuple[str, float]]:
    """Yield the distance in millimetres of each landmark from the true one, in the true measured plane."""
    for name in report.landmarks.keys() & truth.landmarks.keys():
        landmark = report.landmarks[name]
        point = (1, landmark.x, landmark.y) @ np.array(truth.image_planes[landmark.image])
        yield name, float(np.linalg.norm(truth.plane_axes @ (point - truth.landmarks[name])))
