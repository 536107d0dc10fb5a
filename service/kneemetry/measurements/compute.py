"""Computation of measurements. Each is reported with its 95% interval or withheld with a reason."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kneemetry.measurements.age_bands import AgeBand, select_normal_range
from kneemetry.measurements.catalog import DEFINITIONS, MEASUREMENT_SETS, QUANTITIES
from kneemetry.measurements.definition import (
    Classification,
    MeasurementDefinition,
    MeasurementSet,
    NormalRange,
    OrderConstraint,
    Quantity,
)
from kneemetry.measurements.geometry import DegenerateError, Points
from kneemetry.measurements.records import Measurement

Z95 = 1.959964
"""The half-width of a 95% interval of a normal distribution, in standard deviations."""
_DIFFERENCE_STEP = 1e-6


def evaluate_measurements(
    analysis: str,
    points: Mapping[str, ArrayLike],
    sds: Mapping[str, ArrayLike],
    *,
    age_years: int | None,
    correlated_errors: Sequence[Mapping[str, ArrayLike]] = (),
    landmark_errors: Mapping[str, str] | None = None,
    blocked_measurements: Mapping[str, str] | None = None,
    normal_ranges: Mapping[str, Sequence[AgeBand]] | None = None,
) -> tuple[dict[str, Measurement], dict[str, str]]:
    """Compute every measurement of `analysis`. Return the reported measurements and the withholding reasons, by key.

    `points` are in millimetres, in the frame that the module of the measurement set defines. `sds` gives the
    independent standard deviation of each point, as one value or one per axis. Each of `correlated_errors` maps several
    points to their shifts at one standard deviation. `landmark_errors` and `blocked_measurements` give the reasons why
    landmarks and measurements are excluded. `normal_ranges` overrides the default ranges.
    """
    measurement_set = MEASUREMENT_SETS[analysis]
    vectors = {name: np.asarray(point, float) for name, point in points.items()}
    errors = [{name: shift} for name in vectors for shift in np.diag(np.broadcast_to(np.asarray(sds[name], float), 2))]
    errors += [{name: np.asarray(shift, float) for name, shift in error.items()} for error in correlated_errors]
    unusable = _find_unusable_landmarks(measurement_set, vectors, landmark_errors or {})
    evaluator = _MeasurementEvaluator(
        vectors, errors, age_years, normal_ranges or {}, blocked_measurements or {}, unusable
    )
    results = {definition.key: evaluator.evaluate_definition(definition) for definition in measurement_set.definitions}
    reported = {key: result for key, result in results.items() if isinstance(result, Measurement)}
    return reported, {key: result for key, result in results.items() if isinstance(result, str)}


def widen_intervals(
    measurements: Mapping[str, Measurement], half_widths: Mapping[str, float]
) -> dict[str, Measurement]:
    """Widen the intervals to at least `half_widths`, and update the `borderline` flags and the alternative types."""
    widened = dict(measurements)
    for key in widened.keys() & half_widths.keys() & QUANTITIES.keys():
        measurement = widened[key]
        value, uncertainty = measurement.value_and_uncertainty
        half_width, limits = max(uncertainty, half_widths[key]), measurement.normal
        borderline = bool(limits and NormalRange("", limits.low, limits.high).is_borderline(value, half_width))
        widened[key] = measurement.model_copy(update={"uncertainty": half_width, "borderline": borderline})
    return {key: _update_alternatives(DEFINITIONS[key], widened) for key in widened}


def _update_alternatives(definition: MeasurementDefinition, measurements: Mapping[str, Measurement]) -> Measurement:
    """Return the measurement of `definition`. A type is classified again if the reported criteria determine it."""
    previous = measurements[definition.key]
    if not isinstance(definition, Classification):
        return previous
    quantities = [criterion.quantity for criterion in definition.criteria]
    inputs = [measurements.get(item.key) if item is QUANTITIES.get(item.key) else None for item in quantities]
    return _classify_measurements(definition, inputs) or previous


def remove_finding(measurement: Measurement) -> Measurement:
    """Return only the value and the interval of `measurement`, for a position at which its limits do not apply."""
    return Measurement(
        value=measurement.value, unit=measurement.unit, uncertainty=measurement.uncertainty, finding=None
    )


def withhold_all_measurements(analysis: str, reason: str) -> dict[str, str]:
    """Return a mapping of every measurement key of `analysis` to `reason`."""
    return {definition.key: reason for definition in MEASUREMENT_SETS[analysis].definitions}


def _find_unusable_landmarks(
    measurement_set: MeasurementSet, points: Points, landmark_errors: Mapping[str, str]
) -> dict[str, str]:
    """Return the reason for each unusable landmark, with the most specific reasons first."""
    reasons = dict(landmark_errors)
    for name in measurement_set.landmarks:
        if name not in points or not np.isfinite(points[name]).all():
            reasons.setdefault(name, measurement_set.describe_missing_landmark(name))
    for constraint in measurement_set.order_constraints:
        is_applicable = reasons.keys().isdisjoint(constraint.landmarks + constraint.reference_landmarks)
        if is_applicable and constraint.margin(points) < 0:
            reasons |= dict.fromkeys(constraint.landmarks, _describe_violation(measurement_set, constraint))
    return reasons


def _describe_violation(measurement_set: MeasurementSet, constraint: OrderConstraint) -> str:
    if constraint.reason:
        return constraint.reason
    first, second, *_ = (measurement_set.landmarks[name] for name in constraint.landmarks)
    return f"The {first} and the {second} were found the wrong way round."


def _get_withholding_reason(definition: MeasurementDefinition, unusable: Mapping[str, str]) -> str | None:
    required = definition.landmarks + (definition.contralateral_landmarks if isinstance(definition, Quantity) else ())
    return next((reason for name, reason in unusable.items() if name in required), None)


@dataclass(frozen=True)
class _MeasurementEvaluator:
    points: Points
    errors: Sequence[Points]
    """Mutually independent errors. Each maps landmarks to their shifts at one standard deviation."""
    age_years: int | None
    normal_ranges: Mapping[str, Sequence[AgeBand]]
    blocked_measurements: Mapping[str, str]
    unusable_landmarks: Mapping[str, str]

    def evaluate_definition(self, definition: MeasurementDefinition) -> Measurement | str:
        """Return the measurement for `definition`, or the reason why it is withheld."""
        if reason := self.blocked_measurements.get(definition.key):
            return reason
        if reason := _get_withholding_reason(definition, self.unusable_landmarks):
            return reason
        if isinstance(definition, Classification):
            return self._evaluate_classification(definition)
        assert isinstance(definition, Quantity)
        return self._evaluate_quantity(definition)

    def _evaluate_quantity(self, quantity: Quantity) -> Measurement | str:
        try:
            value = quantity.formula(self.points)
            half_width = Z95 * self._propagate_errors(quantity, value)
        except DegenerateError:
            return "Two of its landmarks coincide."
        if not quantity.plausible_range[0] <= value <= quantity.plausible_range[1]:
            return "Its landmarks give a value that anatomy does not allow."
        if not half_width <= quantity.max_half_width:
            limit = quantity.format_value(quantity.max_half_width)
            return f"It is too uncertain: the 95% interval is wider than ±{limit}."
        return self._add_finding(quantity, _round_measurement(quantity, value, half_width))

    def _propagate_errors(self, quantity: Quantity, value: float) -> float:
        """Return the standard deviation of `quantity` at `value`, by first-order error propagation."""

        def evaluate_shifted(error: Points) -> float:
            shifted = {
                name: self.points[name] + _DIFFERENCE_STEP * error[name] for name in error.keys() & self.points.keys()
            }
            return quantity.formula({**self.points, **shifted})

        relevant_errors = (
            error
            for error in self.errors
            if not error.keys().isdisjoint(quantity.landmarks + quantity.contralateral_landmarks)
        )
        with np.errstate(invalid="ignore"):
            return math.hypot(*((evaluate_shifted(error) - value) / _DIFFERENCE_STEP for error in relevant_errors))

    def _add_finding(self, quantity: Quantity, measurement: Measurement) -> Measurement:
        """Return `measurement` with the finding for its rounded value and the patient's age."""
        bands = self.normal_ranges.get(quantity.key, ())
        normal = select_normal_range(quantity.normal, bands, self.age_years)
        if normal is None:
            return measurement.model_copy(update={"no_limit_for_age": bool(quantity.normal or bands)})
        if (normal.low, normal.high) == (None, None):
            return measurement
        value, uncertainty = measurement.value_and_uncertainty
        changes = {
            "finding": normal.classify_value(value),
            "borderline": normal.is_borderline(value, uncertainty),
            "normal": normal.limits,
        }
        return measurement.model_copy(update=changes)

    def _evaluate_classification(self, classification: Classification) -> Measurement | str:
        """Return the type. The limits are part of the definition, so age and `normal_ranges` do not change them."""
        results = [self.evaluate_definition(criterion.quantity) for criterion in classification.criteria]
        inputs = [result if isinstance(result, Measurement) else None for result in results]
        measurement = _classify_measurements(classification, inputs)
        return measurement or next(result for result in results if isinstance(result, str))


def _classify_measurements(classification: Classification, inputs: Sequence[Measurement | None]) -> Measurement | None:
    """Return the type, or None if `inputs` do not determine it. The input of a withheld criterion is None."""
    result = classification.classify_intervals([item.value_and_uncertainty if item else None for item in inputs])
    if result is None:
        return None
    value, alternatives = result
    return Measurement(
        value=value,
        unit="type",
        uncertainty=None,
        finding=None,
        borderline=bool(alternatives),
        alternatives=alternatives,
    )


def _round_measurement(quantity: Quantity, value: float, half_width: float) -> Measurement:
    """Round `value` to the nearest and `half_width` up."""
    scale = 10**quantity.decimals
    value = round(value, quantity.decimals) + 0.0  # Adding zero turns -0.0 into 0.0.
    uncertainty = max(math.ceil(half_width * scale), 1) / scale
    return Measurement(value=value, unit=quantity.unit.value, uncertainty=uncertainty, finding=None)
