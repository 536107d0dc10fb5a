"""Comparison of the starting model and the new model on the validation cases, measured as in the service."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rich import box
from rich.table import Table
from scipy import stats

from kneemetry.datasets import DataSet, DataSetCase
from kneemetry.evaluation.cases import EvaluationCase
from kneemetry.evaluation.landmark_reference import evaluate_against_landmarks
from kneemetry.evaluation.summary import collect_landmark_errors, collect_value_pairs
from kneemetry.inference import Models
from kneemetry.measurements import QUANTITIES
from kneemetry_training.evaluation import track_progress

ALL_LANDMARKS = "All landmarks, mm"
_MAX_ERROR_RATIO = 1.25
_COVERAGE, _SIGNIFICANCE_LEVEL = 0.95, 0.05


@dataclass(frozen=True)
class ValidationScore:
    """The validation metrics of one model. The field names are keys in the bundle manifest."""

    errors: dict[str, float]
    """The mean error over all landmarks, of each landmark, and of each measurement."""
    values: int
    """The number of reference values."""
    reported: int
    held: int
    """The number of reported values whose 95% interval contains the reference value."""

    @classmethod
    def from_cases(cls, models: Models, data_set: DataSet, cases: Sequence[DataSetCase]) -> ValidationScore:
        """Evaluate `models` against the reference landmarks of `cases`."""
        evaluated_cases = [
            result
            for result in track_progress(evaluate_against_landmarks(data_set, cases, models))
            if isinstance(result, EvaluationCase)
        ]
        landmark_errors = {
            f"{name}, mm": [error_mm for error_mm in values if error_mm is not None]
            for name, values in collect_landmark_errors(evaluated_cases).items()
        }
        all_errors = [error_mm for values in landmark_errors.values() for error_mm in values]
        errors = {ALL_LANDMARKS: all_errors} | landmark_errors
        pairs, covered = collect_value_pairs(evaluated_cases), []
        for key, values in pairs.items():
            errors_and_intervals = [
                (abs(predicted.value_and_uncertainty[0] - reference), predicted.value_and_uncertainty[1])
                for reference, predicted in values
                if predicted
            ]
            errors[f"{key}, {QUANTITIES[key].unit}"] = [error for error, _ in errors_and_intervals]
            covered += [round(error, 9) <= half_width for error, half_width in errors_and_intervals]
        means = {name: round(fmean(values), 3) for name, values in errors.items() if values}
        return cls(means, sum(map(len, pairs.values())), len(covered), sum(covered))

    @property
    def cells(self) -> Mapping[str, str]:
        """The formatted metrics, keyed by row heading."""
        counts = {"Values reported": (self.reported, self.values), "Interval coverage": (self.held, self.reported)}
        means = {name: f"{error:.2f}" for name, error in self.errors.items()}
        return means | {name: f"{count} of {total}" for name, (count, total) in counts.items()}


def build_score_table(before: ValidationScore, after: ValidationScore) -> Table:
    """Return a table with one row for each metric, and one column for each model."""
    table = Table("Mean error in validation", box=box.SIMPLE_HEAD)
    for heading in ("Before", "After"):
        table.add_column(heading, justify="right")
    for name in {**before.errors, **after.errors, **before.cells}:
        table.add_row(name, before.cells.get(name, "-"), after.cells.get(name, "-"))
    return table


def find_regressions(before: ValidationScore, after: ValidationScore) -> Iterator[str]:
    """Yield a warning if `after` is less accurate than `before`, withholds more values, or has too low a coverage."""
    ratios = {name: error / (before.errors[name] or 1) for name, error in after.errors.items() if name in before.errors}
    if ratios.get(ALL_LANDMARKS, 0) >= 1:
        yield "The mean landmark error of the new model is no better than that of the starting model."
    names = [name for name, ratio in ratios.items() if ratio > _MAX_ERROR_RATIO and name != ALL_LANDMARKS]
    if worse_names := [name.split(",")[0] for name in names]:
        yield f"The mean error increased by more than {_MAX_ERROR_RATIO - 1:.0%} in {', '.join(worse_names)}."
    if after.reported < before.reported:
        withheld_before, withheld_after = before.values - before.reported, after.values - after.reported
        yield f"The new model withholds {withheld_after} values. The starting model withholds {withheld_before}."
    if stats.binom.cdf(after.held, after.reported, _COVERAGE) < _SIGNIFICANCE_LEVEL:
        yield f"The 95% intervals of the new model contain only {after.held} of {after.reported} reference values."
