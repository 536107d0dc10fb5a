"""The checks of a radiograph for faults of acquisition and export, and their effect on the report of each leg."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kneemetry.analyses.long_leg import markers, pose, seams, wire_grid
from kneemetry.analyses.long_leg.camera import PERTURBATION_STEP
from kneemetry.analyses.long_leg.laterality import compare_markers
from kneemetry.analyses.long_leg.orientation_search import LegSearchResult
from kneemetry.analyses.long_leg.pose import Estimate, LegPose
from kneemetry.analyses.long_leg.preprocessing import build_affine
from kneemetry.analyses.long_leg.refinement import RefinedLeg
from kneemetry.analyses.long_leg.seams import SeamProfile
from kneemetry.analyses.long_leg.uncertainty import KNEE_LINES
from kneemetry.analyses.long_leg.wire_grid import GridBreak
from kneemetry.inference import Bundle
from kneemetry.measurements import Projection
from kneemetry.measurements.long_leg import LENGTH_KEYS, LONG_LEG

_FAULT_LOGIT, _LENGTH_FAULT_LOGIT = 5.0, 3.0
"""Lengths have the lower limit, because lost rows are less visible than a sideways shift and change only lengths."""
_SEAM_CLEARANCE_MM = 30.0
"""A faulty seam within this distance of a landmark changes the shape from which the landmark is predicted."""
_MAX_STRETCH = 0.16
_STRETCH_MODEL_SD = 0.035
"""The part of the error of the stretch that the joints of one patient share, and that averaging cannot reduce."""
_STRETCH_PRIOR_PROBABILITY, _STRETCH_PRIOR_SD = 0.1, 0.17


@dataclass(frozen=True)
class FilmInspection:
    """What the checks found on one radiograph. The mappings are keyed by lateral sign."""

    legs: dict[int, RefinedLeg]
    seam_profile: SeamProfile
    grid_breaks: list[GridBreak]
    poses: dict[int, LegPose]
    marker_agreement: int
    """1 if the side markers confirm the sides of the anatomy, -1 if they contradict them, and otherwise 0."""

    @classmethod
    def from_search_result(cls, search_result: LegSearchResult, bundle: Bundle) -> FilmInspection:
        """Run the checks. Those that `bundle` lacks come from the shipped bundle."""
        radiograph, finder_result, legs = search_result
        detections, polarity = {leg.detection.lateral_sign: leg.detection for leg in legs}, finder_result.polarity
        marker_bundle, seam_bundle, pose_bundle = map(
            bundle.get_provider, (markers.NETWORK, seams.NETWORK, pose.NETWORK)
        )
        side_markers, stitching = bundle.run_pair(
            lambda: markers.detect_markers(radiograph, polarity, legs[0].detection.units_per_mm, marker_bundle),
            lambda: (
                seams.score_seams(radiograph, polarity, [*detections.values()], seam_bundle),
                wire_grid.find_grid_breaks(radiograph, polarity, [*detections.values()]),
            ),
        )
        seam_profile, grid_breaks = stitching
        return cls(
            legs=dict(zip(detections, legs, strict=True)),
            seam_profile=seam_profile,
            grid_breaks=grid_breaks,
            poses={
                sign: pose.estimate_pose(radiograph, polarity, leg, pose_bundle) for sign, leg in detections.items()
            },
            marker_agreement=compare_markers(side_markers, finder_result),
        )

    @cached_property
    def stretch(self) -> Estimate:
        """The logarithm of the factor by which the radiograph is too wide, from all its hips and knees."""
        values, sds = np.transpose([estimate for leg_pose in self.poses.values() for estimate in leg_pose.stretches])
        precision = float((sds**-2).sum())
        return Estimate(float(values @ sds**-2) / precision, math.hypot(precision**-0.5, _STRETCH_MODEL_SD))

    @property
    def stretch_error(self) -> float:
        """The root mean square of the true stretch, given the estimate and that few radiographs are stretched."""
        value, sd = self.stretch
        variance = sd**2 + _STRETCH_PRIOR_SD**2
        log_likelihood_ratio = math.log(sd**2 / variance) / 2 + value**2 * (sd**-2 - 1 / variance) / 2
        probability = 1 / (1 + (1 / _STRETCH_PRIOR_PROBABILITY - 1) * math.exp(-log_likelihood_ratio))
        return math.sqrt(probability) * math.hypot(value, sd)

    @property
    def max_seam_logit(self) -> float:
        return max(self.seam_profile.get_max_logit(*leg.detection.joints[::2, 1]) for leg in self.legs.values())

    def _find_grid_break(self, top: float, bottom: float) -> GridBreak | None:
        return next((gap for gap in self.grid_breaks if gap.top < bottom and gap.bottom > top), None)

    @property
    def has_fault(self) -> bool:
        """Whether the image is stretched or wrongly stitched."""
        return (
            abs(self.stretch.value) > _MAX_STRETCH
            or self.max_seam_logit > _LENGTH_FAULT_LOGIT
            or any(self._find_grid_break(*leg.detection.joints[::2, 1]) for leg in self.legs.values())
        )

    def extend_projection(self, projection: Projection, lateral_sign: int) -> Projection:
        """Return `projection` with the error of the aspect ratio, and with the notes on the pose of the leg."""
        stretched = build_affine(scale=(1 + PERTURBATION_STEP * self.stretch_error, 1)) @ projection.matrix
        changes = {
            "perturbed_matrices": [*projection.perturbed_matrices, stretched.tolist()],
            "notes": projection.notes + self.poses[lateral_sign].list_notes(),
        }
        return projection.model_copy(update=changes)

    def list_faults(self, lateral_sign: int) -> dict[str, str]:
        """Return the reason for each measurement of the leg with `lateral_sign` that a fault falsifies."""
        keys = [definition.key for definition in LONG_LEG.definitions]
        if abs(self.stretch.value) > _MAX_STRETCH:
            reason = (
                f"The image is distorted: the joints are about {abs(math.expm1(self.stretch.value)):.0%} too "
                f"{'wide' if self.stretch.value > 0 else 'narrow'}. Export it again with its original proportions."
            )
            return dict.fromkeys(keys, reason)
        pose_fault = self.poses[lateral_sign].describe_fault()
        return (dict.fromkeys(keys, pose_fault) if pose_fault else {}) | self._list_seam_faults(lateral_sign)

    def _list_seam_faults(self, lateral_sign: int) -> dict[str, str]:
        """Return the reason for each measurement that has landmarks on both sides of a faulty seam, or close to one."""
        leg, profile = self.legs[lateral_sign], self.seam_profile
        clearance, faults = _SEAM_CLEARANCE_MM * leg.detection.units_per_mm, {}
        hip, knee, ankle = leg.detection.joints[:, 1]
        is_in_thigh = profile.get_max_logit(hip, knee) > profile.get_max_logit(knee, ankle)
        knee_break = self._find_grid_break(knee - clearance / 2, knee + clearance / 2)
        for definition in LONG_LEG.definitions:
            names = LONG_LEG.get_source_landmarks(definition)
            heights = [leg.points[name][1] for name in names]
            span, max_logit = np.array([min(heights) - clearance, max(heights) + clearance]), _LENGTH_FAULT_LOGIT
            if definition.key not in LENGTH_KEYS:  # An edge above the hip or below the ankle changes no angle.
                span, max_logit = span.clip(hip, ankle), _FAULT_LOGIT
            if profile.get_max_logit(*span) > max_logit:
                faults[definition.key] = _describe_seam(is_in_thigh=is_in_thigh)
            elif definition.key in LENGTH_KEYS and (gap := self._find_grid_break(*span)):
                faults[definition.key] = _describe_seam(is_in_thigh=gap.top < knee)
            elif knee_break and set(KNEE_LINES).intersection(names):
                faults[definition.key] = _describe_seam(is_in_thigh=knee_break.top < knee)
        return faults


def _describe_seam(*, is_in_thigh: bool) -> str:
    part = "thigh" if is_in_thigh else "lower leg"
    return f"The exposures do not join up in the {part}. Stitch them again or, if the patient moved, repeat them."
