"""Computation of the wedge angles that move the weight-bearing line to a target."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from kneemetry.measurements.catalog import QUANTITIES
from kneemetry.measurements.compute import Z95
from kneemetry.measurements.geometry import DegenerateError, Points
from kneemetry.measurements.long_leg import compute_weight_bearing_percent
from kneemetry.measurements.osteotomy.deformity import VALGUS_SIGNS
from kneemetry.measurements.osteotomy.geometry import Correction, Wedge
from kneemetry.measurements.osteotomy.records import Bone
from kneemetry.measurements.osteotomy.settings import OsteotomySettings
from kneemetry.measurements.records import Pair

type WedgeAngles = Mapping[Bone, float]
"""The angle of each cut, in degrees in the direction of the correction."""

_NORMAL_JLCA_DEGREES = 2.0
_MAX_ITERATION_COUNT, _TOLERANCE = 30, 1e-4
_DIFFERENCE_STEP = 1e-3


def get_angle_limits(settings: OsteotomySettings, bone: Bone) -> Pair:
    """Return the lower and the upper limit of the joint orientation angle of `bone`."""
    if bone is Bone.FEMUR:
        return settings.osteotomy_min_mldfa, settings.osteotomy_max_mldfa
    return settings.osteotomy_min_mmpta, settings.osteotomy_max_mmpta


def list_independent_errors(
    points: Points, sds: Mapping[str, ArrayLike], correlated_errors: Sequence[Mapping[str, ArrayLike]]
) -> list[Points]:
    """Return one error for each axis of each point's (x, y) `sds`, followed by `correlated_errors`."""
    errors: list[Points] = [{name: shift} for name in points for shift in np.diag(np.asarray(sds[name], float))]
    return errors + [{name: np.asarray(shift, float) for name, shift in error.items()} for error in correlated_errors]


@dataclass(frozen=True)
class CorrectionSolver:
    points: Points
    wedges: Mapping[Bone, Wedge]
    direction: int
    """1 for a correction toward valgus, and -1 toward varus."""
    target_percent: float
    has_jlca: bool
    settings: OsteotomySettings

    def build_correction(self, angles: WedgeAngles, points: Points | None = None) -> Correction:
        """Return the correction with `angles` and with the expected closing of the JLCA of `points`."""
        joint_degrees = 0.0
        if self.has_jlca and self.direction > 0:
            excess = QUANTITIES["JLCA"].formula(points or self.points) - _NORMAL_JLCA_DEGREES
            joint_degrees = self.settings.osteotomy_soft_tissue_fraction * max(excess, 0)
        signed_angles = {bone: self.direction * angle for bone, angle in angles.items()}
        return Correction(self.wedges, signed_angles, joint_degrees)

    def predict_value(self, key: str, angles: WedgeAngles) -> float:
        return QUANTITIES[key].formula(self.build_correction(angles).move_landmarks(self.points))

    def get_limit(self, bone: Bone) -> float:
        """Return the limit toward which the correction moves the joint orientation angle of `bone`."""
        return get_angle_limits(self.settings, bone)[self.direction * VALGUS_SIGNS[bone.angle_key] > 0]

    @cached_property
    def max_angles(self) -> dict[Bone, float]:
        """The largest wedge angle of each bone within the limits. It is negative if the bone already exceeds one."""
        return {bone: min(self._solve_limit(bone), self.settings.osteotomy_max_wedge_degrees) for bone in Bone}

    def _solve_limit(self, bone: Bone) -> float:
        limit = self.get_limit(bone)
        return math.floor(10 * _find_root(lambda angle: self.predict_value(bone.angle_key, {bone: angle}) - limit)) / 10

    def solve_angles(self, bones: Sequence[Bone], fixed: WedgeAngles | None = None) -> dict[Bone, float]:
        """Return `fixed` and the angles of `bones` that reach the target, in proportion to `max_angles`, to 0.1°."""
        weights = {bone: max(self.max_angles[bone], self.settings.osteotomy_min_wedge_degrees) for bone in bones}

        def split_angle(total: float) -> dict[Bone, float]:
            shares = {bone: total * weight / sum(weights.values()) for bone, weight in weights.items()}
            return {**shares, **(fixed or {})}

        total = _find_root(lambda total: self._predict_percent(split_angle(total), self.points) - self.target_percent)
        return {bone: round(angle, 1) for bone, angle in split_angle(total).items()}

    def solve_with_minimum(self, bones: Sequence[Bone]) -> dict[Bone, float]:
        """Return the result of `solve_angles`. The smaller of two wedges is raised to the minimum wedge angle."""
        angles, min_angle = self.solve_angles(bones), self.settings.osteotomy_min_wedge_degrees
        smallest, *others = sorted(bones, key=angles.__getitem__)
        if others and angles[smallest] < min_angle <= sum(angles.values()) / 2:
            return self.solve_angles(others, {smallest: min_angle})
        return angles

    def is_within_limits(self, angles: WedgeAngles) -> bool:
        return all(angle <= self.max_angles[bone] for bone, angle in angles.items())

    def compute_uncertainties(self, angles: WedgeAngles, errors: Sequence[Points]) -> dict[Bone, float]:
        """Return the change of each angle that alone offsets the 95% interval of the corrected weight-bearing line."""
        percent = self._predict_percent(angles, self.points)

        def compute_change(error: Points) -> float:
            shifted = {name: point + _DIFFERENCE_STEP * error.get(name, 0) for name, point in self.points.items()}
            return (self._predict_percent(angles, shifted) - percent) / _DIFFERENCE_STEP

        half_width = Z95 * math.hypot(*map(compute_change, errors))
        return {
            bone: half_width / abs(self._predict_percent({**angles, bone: angle + 1}, self.points) - percent)
            for bone, angle in angles.items()
        }

    def _predict_percent(self, angles: WedgeAngles, points: Points) -> float:
        return compute_weight_bearing_percent(self.build_correction(angles, points).move_landmarks(points))


def _find_root(function: Callable[[float], float]) -> float:
    """Return the root of a nearly linear `function` by the secant method. Raise `DegenerateError` if it diverges."""
    previous, current, previous_value = 0.0, 5.0, function(0.0)
    for _ in range(_MAX_ITERATION_COUNT):
        if abs(value := function(current)) < _TOLERANCE:
            return current
        if value == previous_value:
            break
        previous, current = current, current - value * (current - previous) / (value - previous_value)
        previous_value = value
    raise DegenerateError
