"""Landmarks in the planes of the anatomical frame. Each gets a standard deviation or a rejection reason."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kneemetry.analyses.baseline import MAX_DISAGREEMENT_MM, get_baseline_networks, get_validation_sds
from kneemetry.analyses.knee_mri.anatomical_frame import KneeFrame
from kneemetry.analyses.knee_mri.baseline import predict_baseline_landmarks
from kneemetry.analyses.knee_mri.bone_registration import BonePose
from kneemetry.analyses.knee_mri.contract import (
    CHANNELS,
    CONDYLES,
    LANDMARK_SURFACES,
    REFINER_INPUT,
    SULCUS,
    LandmarkGroup,
    SliceClass,
    SliceFlag,
    Surface,
)
from kneemetry.analyses.knee_mri.localization import CoarseLocalization
from kneemetry.analyses.knee_mri.slice_sampler import Floats
from kneemetry.analyses.knee_mri.surface_landmarks import SurfacePoint
from kneemetry.analyses.knee_mri.surfaces import (
    SegmentedSlices,
    compute_regression_weights,
    compute_surface_step,
    is_in_view,
)
from kneemetry.imaging import Lps, Stack
from kneemetry.measurements import MeasurementSet

_MIN_VISIBILITY, _MIN_MASS, _MAX_SCATTER_MM = 0.4, 0.6, 2.0
_MOTION_LOG_ODDS = 1.5
_MAX_SURFACE_STEP_MM, _MAX_SURFACE_DISTANCE_MM, _MAX_ATTACHMENT_GAP_MM = 2.0, 1.5, 2.2
_SURROUNDINGS_MM = {"TT": [(-11, 8), (0, 8), (11, 8)]}
"""The points around a landmark that must have been acquired. The middle of the tendon depends on both of its edges."""
_END_MARGINS_MM = {"PL": 6.0, "PM": 6.0}
"""The length of stack that must lie beyond a landmark. The width of the patella changes too slowly to show a peak."""
_MIN_SD_MM = 0.1
# Calibrated on synthetic stacks.
_SD_PER_SPREAD = {SliceClass.AXIAL: 0.8, SliceClass.SAGITTAL: 0.82}
_SLICE_CORRELATION = 0.6
"""The correlation between the errors of one landmark on adjacent slices."""
_SURFACE_WEIGHT = 0.5
"""The weight of the segmented surface, against that of the heatmap, in the position across the surface."""
_SURFACE_CORRELATION = 0.3
"""The correlation between the errors of nearby points across one surface."""


@dataclass
class LandmarkLocator:
    """Locates the landmarks of one knee in one stack, and holds the results in patient coordinates."""

    localization: CoarseLocalization
    measurement_set: MeasurementSet
    frame: KneeFrame
    coarse_surfaces: SegmentedSlices
    source: Stack
    """The stored slices. They differ from `stack` if a 3D acquisition was reformatted."""
    points: dict[str, Lps] = field(default_factory=dict)
    sds: dict[str, Floats] = field(default_factory=dict)
    """Standard deviations in millimetres, along `axes`."""
    correlated_errors: list[dict[str, Lps]] = field(default_factory=list)
    """Independent error sources, such as the choice of a level. Each maps landmarks to their shifts at one SD."""
    landmark_errors: dict[str, str] = field(default_factory=dict)
    """The reason for each rejected landmark."""
    indistinct: set[str] = field(default_factory=set)
    """The landmarks that were rejected only because their heatmaps are weak or disagree between slices."""

    @cached_property
    def axes(self) -> Floats:
        """The x and y directions of the measured plane: lateral and posterior, or posterior and inferior."""
        lateral, posterior, superior = self.frame.pose.axes
        return np.array([lateral, posterior] if self._is_axial else [posterior, -superior])

    @property
    def normal(self) -> Lps:
        """The normal of the measured plane: superior or lateral."""
        return np.asarray(self.frame.pose.axes[2 if self._is_axial else 0])

    @property
    def stack(self) -> Stack:
        return self.localization.sampler.stack

    @property
    def follows_surfaces(self) -> bool:
        """Whether landmarks are refined on the surfaces. That requires one training run for both.

        A site's labels, a baseline network or a single-slice refiner can follow other surfaces than the model's.
        """
        bundle = self.localization.sampler.bundle
        has_surfaces = bundle.manifest.networks[REFINER_INPUT.network].shape == REFINER_INPUT.shape
        return has_surfaces and not bundle.manifest.patients and not get_baseline_networks(bundle)

    @property
    def _is_axial(self) -> bool:
        return self.localization.slice_class is SliceClass.AXIAL

    def locate_group(self, group: LandmarkGroup, slices: SegmentedSlices, level: Lps, level_sd_mm: float) -> None:
        """Locate the landmarks of `group` in the plane through `level`, from the refiner's predictions in `slices`.

        Each landmark has a position on each slice. A regression through these gives its position in the plane, and
        the shift that an error of `level_sd_mm` in the level would cause.
        """
        level_error = {}
        for name in group.landmarks:
            if (slope := self._estimate_landmark(name, slices, level, group.anatomy)) is not None:
                level_error[name] = slope * level_sd_mm
        self.correlated_errors.append(level_error)
        self._apply_baseline(group)

    def add_surface_points(
        self, points: Mapping[str, SurfacePoint], slices: SegmentedSlices, sd_factor: float, sd_mm: float = _MIN_SD_MM
    ) -> None:
        """Add the landmarks `points` from `slices`. Scale their errors by `sd_factor`, and add `sd_mm` on each axis.

        The network's SD includes errors that move a whole surface, which cancel in an angle or a short distance.
        """
        for name, (point, error) in points.items():
            anatomy = self.measurement_set.landmarks[name]
            if not np.isfinite(point + error).all():
                self.reject_landmarks([name], f"The {anatomy} is out of view or was not recognised.")
            elif artefact := describe_artefact(slices, point):
                self.reject_landmarks([name], f"{artefact} at the {anatomy}.")
            else:
                self.landmark_errors.pop(name, None)
                self.points[name], self.sds[name] = point, np.hypot(sd_factor * self.axes @ error, sd_mm)

    def correlate_errors(self, names: Sequence[str]) -> None:
        """Turn part of the y errors of `names`, which lie near each other on one surface, into one common error."""
        names = [name for name in names if name in self.points]
        shifts = {name: self.axes[1] * self.sds[name][1] * math.sqrt(_SURFACE_CORRELATION) for name in names}
        self.correlated_errors.append(shifts)
        self.sds |= {name: self.sds[name] * (1, math.sqrt(1 - _SURFACE_CORRELATION)) for name in names}

    def reject_landmarks(self, names: Iterable[str], reason: str) -> None:
        """Remove the landmarks `names` and record `reason` for each."""
        for name in names:
            self.points.pop(name, None)
            self.landmark_errors[name] = reason

    def require_landmarks(self, required: Sequence[str], dependents: Sequence[str]) -> bool:
        """Return whether all of `required` were located. Otherwise, reject `dependents` for the same reason."""
        if missing := next((name for name in required if name not in self.points), None):
            self.reject_landmarks(dependents, self.landmark_errors[missing])
        return not missing

    def require_tibia(self, dependents: Sequence[str]) -> BonePose | None:
        """Return the pose of the tibia. If it is unknown, reject the landmarks `dependents`."""
        if self.frame.tibia is None:
            self.reject_landmarks(dependents, "The top of the tibia is out of view or could not be outlined.")
        return self.frame.tibia

    def add_directional_error(self, name: str, direction: Lps, sd_mm: float) -> None:
        """Add an independent error of `sd_mm` along `direction` to the landmark `name`, unless it was rejected."""
        if name in self.points:
            self.correlated_errors.append({name: direction * (sd_mm / math.hypot(*direction))})

    def check_distance(self, start: str, end: str, direction: Floats | None, range_mm: tuple[float, float]) -> None:
        """Reject the landmarks `start` and `end` unless their distance is within `range_mm`.

        If `direction` is given, the distance is signed and is measured along that vector in the coordinates of `axes`.
        """
        if start in self.points and end in self.points:
            displacement = self.axes @ (self.points[end] - self.points[start])
            distance = np.linalg.norm(displacement) if direction is None else displacement @ direction
            if not range_mm[0] <= distance <= range_mm[1]:
                start_anatomy, end_anatomy = self.measurement_set.landmarks[start], self.measurement_set.landmarks[end]
                self.reject_landmarks(
                    (start, end),
                    f"The {start_anatomy} and the {end_anatomy} were not found where they can lie in a knee.",
                )

    def _estimate_landmark(self, name: str, slices: SegmentedSlices, level: Lps, site: str) -> Lps | None:
        """Store the landmark `name` and return its shift per millimetre of level, or reject it and return None."""
        predictions, channel, anatomy = slices.predictions, CHANNELS[name], self.measurement_set.landmarks[name]
        track, spreads = predictions.points[:, channel], predictions.spreads[:, channel]
        visibilities, masses = predictions.visibilities[:, channel], predictions.masses[:, channel]
        heights, step = (track - level) @ self.normal, self.stack.step
        visibility = np.average(visibilities, weights=np.maximum(compute_regression_weights(heights, step)[0], 0))
        if name in SULCUS.landmarks + CONDYLES.landmarks:
            # The frame sets these levels, which can be just outside the range in which the network reports a landmark.
            visibility = visibilities[heights < 1.5 * step].max(initial=0)
        priors = np.maximum(visibilities, 0.3) * masses**2 / np.square(spreads).sum(1)
        # A peak with less than half of the probability mass can be on another structure.
        priors = priors * (masses > 0.5) + 1e-9
        weights, slope_weights = compute_regression_weights(heights, step, priors)
        point, slope = weights @ track, slope_weights @ track
        point -= self.normal * ((point - level) @ self.normal)
        residuals = (track - point - np.outer(heights, slope)) @ self.axes.T
        scatter = np.sqrt(np.average(residuals**2, 0, np.abs(weights)))
        surface_distance, _ = slices.sample_distances(LANDMARK_SURFACES[name], point)
        surroundings = point + np.array(_SURROUNDINGS_MM.get(name, [(0, 0)])) @ self.axes
        if _is_padding(self.stack, point, surroundings):
            self.reject_landmarks([name], f"The images are blank at {site}.")
        elif reason := _check_coverage(name, slices, point, site):
            self.reject_landmarks([name], reason)
        elif artefact := describe_artefact(slices, point):
            self.reject_landmarks([name], f"{artefact} at {site}.")
        elif visibility < _MIN_VISIBILITY or not is_in_view(self.stack, point):
            self.reject_landmarks([name], f"The {anatomy} is out of view or was not recognised.")
            self.indistinct.add(name)
        elif np.average(masses, weights=np.abs(weights)) < _MIN_MASS or np.linalg.norm(scatter) > _MAX_SCATTER_MM:
            self.reject_landmarks([name], f"The {anatomy} could not be placed with confidence.")
            self.indistinct.add(name)
        elif self.follows_surfaces and abs(surface_distance) > _MAX_SURFACE_DISTANCE_MM:
            self.reject_landmarks([name], f"The {anatomy} was not found on the outline of its bone.")
        else:
            variance = (
                _SLICE_CORRELATION * (weights @ spreads) ** 2 + (1 - _SLICE_CORRELATION) * weights**2 @ spreads**2
            )
            variance *= _SD_PER_SPREAD[self.localization.slice_class] ** 2
            self.points[name] = point + self._compute_refinement(name, slices, point)
            self.sds[name] = np.sqrt(variance + scatter**2 + _MIN_SD_MM**2)
            return np.asarray(slope)
        return None

    def _compute_refinement(self, name: str, slices: SegmentedSlices, point: Lps) -> Lps:
        """Return the shift of the landmark `name` from `point` toward its surface."""
        step, _ = compute_surface_step(slices, LANDMARK_SURFACES[name], point, self.axes)
        if not self.follows_surfaces or not np.isfinite(step).all():
            return np.zeros(3)
        return np.asarray(step * _SURFACE_WEIGHT / (1 + (np.linalg.norm(step) / _MAX_SURFACE_STEP_MM) ** 4))

    def _apply_baseline(self, group: LandmarkGroup) -> None:
        """Replace the landmarks of `group` with the predictions of the bundle's baseline networks, if it has any."""
        sampler = self.localization.sampler
        for network_name, network in get_baseline_networks(sampler.bundle).items():
            sds = get_validation_sds(network)
            if not (names := [name for name in sds if name in group.landmarks and name in self.points]):
                continue
            slice_index, *_ = self.stack.locate_point(np.mean([self.points[name] for name in names], 0))
            points = predict_baseline_landmarks(self.localization, network_name, slice_index)
            rotation = self.axes @ sampler.compute_axes(self.localization.mirrored).T
            for name in names:
                if np.linalg.norm(self.axes @ (points[name] - self.points[name])) > MAX_DISAGREEMENT_MM:
                    anatomy = self.measurement_set.landmarks[name]
                    self.reject_landmarks([name], f"The model's two networks disagree about the {anatomy}.")
                else:
                    self.points[name], self.sds[name] = points[name], np.sqrt(rotation**2 @ sds[name] ** 2)


def describe_artefact(slices: SegmentedSlices, point: Lps) -> str | None:
    """Return the start of a sentence about an artefact in `slices` that can displace `point`, or None."""
    if slices.sample_distances(Surface.METAL, point).values < 0:
        return "Metal distorts the images"
    has_motion = slices.predictions.flag_log_odds[:, SliceFlag.MOTION].mean() > _MOTION_LOG_ODDS
    return "Movement blurs the images" if has_motion else None


def _is_padding(stack: Stack, point: Lps, surroundings: Floats) -> bool:
    """Return whether any of `surroundings` is in the blank border of a reformat, on the slice nearest to `point`."""
    index, *_ = stack.locate_point(point)
    pixels, radius = stack.frames[index].stored_pixels, math.ceil(2 / min(stack.spacing))
    corners = np.maximum(np.array([stack.image_planes[index].to_image(item) for item in surroundings]) - radius, 0)
    patches = (pixels[y : y + 2 * radius, x : x + 2 * radius] for x, y in corners.astype(int).tolist())
    return any(patch.size and patch.max() == pixels.min() for patch in patches)


def _check_coverage(name: str, slices: SegmentedSlices, point: Lps, site: str) -> str | None:
    """Return the reason why the slices do not cover the landmark `name` at `point`, or None.

    In a truncated stack the last slice scores best even if the true level is beyond it. A landmark on that slice is
    accepted only if it is the tuberosity and the tendon is seen to attach there.
    """
    stack = slices.stack
    distances = np.abs(stack.offsets - point @ stack.normal)
    if distances.min() > max(0.6 * stack.step, 2.0):
        return f"The series has no slice through {site}."
    if distances[[0, -1]].min() > max(distances.min(), _END_MARGINS_MM.get(name, 1.5)):
        return None
    if name == "TT":
        on_slice = point + stack.normal * (stack.offsets[distances.argmin()] - point @ stack.normal)
        gap = sum(
            slices.sample_distances(surface, on_slice).values for surface in (Surface.TIBIA, Surface.PATELLAR_TENDON)
        )
        if gap < _MAX_ATTACHMENT_GAP_MM:
            return None
    return f"The series does not reach beyond {site}."
