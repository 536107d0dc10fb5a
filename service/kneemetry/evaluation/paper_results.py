"""The published results of the two source papers, for comparison with the results of a site."""

from collections.abc import Iterator
from typing import NamedTuple

from kneemetry.evaluation.summary import AnalysisSummary
from kneemetry.registry import REGISTRY

KNEE_PAPER = (
    "Barbosa et al. 2024 (doi 10.1007/s00330-024-10596-9): 13 patients, on slices that a radiologist had chosen, "
    "against that radiologist. Here the model chooses its slices."
)
LEG_PAPER = (
    "doi 10.1186/s13018-024-04658-3: 204 radiographs of one scanner, against the mean of two surgeons. Films with "
    "severe deformity, rotation, flexion or poor quality were excluded."
)
_GOOD_ICC_RANGE = "0.75 to 0.9"
_ICC = {"SA": _GOOD_ICC_RANGE, "TFA": _GOOD_ICC_RANGE, "TGD": "0.918", "LTI": "0.907"}
_ICC |= {"ISI": "0.985", "MISI": _GOOD_ICC_RANGE, "CDI": "0.921", "PTI": "0.967"}
_ERRORS_MM = {"P4": "0.63 ± 0.34 (lowest error)", "T7": "1.38 ± 0.76 (highest error)"}
_WITHIN_3_MM = {f"T{n}": "at least 97.3%" for n in range(1, 6)} | {"T6": "100%", "T7": "100%"}
_WITHIN_3_MM |= {f"P{n}": "at least 94.9%" for n in range(1, 7)}
_WITHIN_1_DEGREE = {
    "without": {"HKA": 92.22, "JLCA": 79.38, "AMA": 87.94, "mLDFA": 79.82, "mMPTA": 80.16},
    "with": {"HKA": 90.14, "JLCA": 93.66, "AMA": 86.62, "mLDFA": 83.80, "mMPTA": 85.92},
}
_LEG_LANDMARKS = [f"v{n}" for n in range(1, 11)]
PAPER_MEASUREMENTS = (*_ICC, *_WITHIN_1_DEGREE["with"])
"""The keys of the measurements that the papers evaluate."""


class PaperComparisonRow(NamedTuple):
    """A metric with the formatted values of the site and of the paper."""

    metric: str
    site_value: str
    paper_value: str


def format_proportion(count: int, total: int) -> str:
    return f"{count / total:.0%} ({count} of {total})" if total else "–"


def compare_with_paper(analysis: str, summary: AnalysisSummary) -> tuple[str, list[PaperComparisonRow]]:
    """Return a description of the paper for `analysis`, and a row for each of its metrics that `summary` also has."""
    papers = {"long-leg": (LEG_PAPER, _generate_leg_rows), "knee-mri": (KNEE_PAPER, _generate_knee_rows)}
    if (bundle := REGISTRY[analysis].bundle) not in papers:
        return "", []
    paper, generate_rows = papers[bundle]
    return paper, list(generate_rows(summary))


def _generate_knee_rows(summary: AnalysisSummary) -> Iterator[PaperComparisonRow]:
    for key, paper_value in _ICC.items():
        if (agreement := summary.measurements.get(key)) and (icc := agreement.icc):
            yield PaperComparisonRow(f"ICC of {key}", f"{icc.value:.3f} ({icc.low:.3f} to {icc.high:.3f})", paper_value)
    for name, detection in summary.landmarks.items():
        if name in _ERRORS_MM and detection.error:
            yield PaperComparisonRow(
                f"Error of {name}, mm", f"{detection.error.mean:.2f} ± {detection.error.sd or 0:.2f}", _ERRORS_MM[name]
            )
    common_landmarks = {name: detection for name, detection in summary.landmarks.items() if name in _WITHIN_3_MM}
    for name, detection in common_landmarks.items():
        yield PaperComparisonRow(
            f"{name} within 3 mm", format_proportion(detection.sdr["3"], detection.cases), _WITHIN_3_MM[name]
        )
    if common_landmarks:
        site_value = format_proportion(
            sum(detection.sdr["5"] for detection in common_landmarks.values()),
            sum(detection.cases for detection in common_landmarks.values()),
        )
        yield PaperComparisonRow("These landmarks within 5 mm", site_value, "100%")


def _generate_leg_rows(summary: AnalysisSummary) -> Iterator[PaperComparisonRow]:
    """Yield the long-leg rows. The paper withholds no values, so a withheld value counts as outside the limit."""
    groups = summary.by["prosthesis"].groups if "prosthesis" in summary.by else {}
    for prosthesis_status, percentages in _WITHIN_1_DEGREE.items():
        matching_groups = [group for name, group in groups.items() if name.partition(",")[0] == prosthesis_status]
        for key, paper_value in percentages.items():
            if agreements := [group.measurements[key] for group in matching_groups if key in group.measurements]:
                site_value = format_proportion(
                    sum(agreement.within["1"] for agreement in agreements),
                    sum(agreement.cases for agreement in agreements),
                )
                yield PaperComparisonRow(
                    f"{key} within 1°, {prosthesis_status} a prosthesis", site_value, f"{paper_value:.1f}%"
                )
    for key in _WITHIN_1_DEGREE["with"]:
        if (agreement := summary.measurements.get(key)) and agreement.limits:
            paper_limits = "slightly beyond ±2°" if key == "mMPTA" else "within ±2°"
            yield PaperComparisonRow(
                f"Limits of agreement of {key}", "{:+.1f}° to {:+.1f}°".format(*agreement.limits), paper_limits
            )
    errors = [
        (detection.placed, detection.error.mean)
        for name, detection in summary.landmarks.items()
        if name in _LEG_LANDMARKS and detection.error
    ]
    if errors:
        mean = sum(count * error for count, error in errors) / sum(count for count, _ in errors)
        yield PaperComparisonRow("Mean radial error of v1 to v10", f"{mean:.2f} mm", "2.447, unit not stated")
