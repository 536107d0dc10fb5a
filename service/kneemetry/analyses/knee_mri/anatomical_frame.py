"""The anatomical frame of a knee, from the bones in the measured series and in the other series of its study."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from kneemetry.analyses.knee_mri.bone_registration import BoneFit, BonePose, register_bone
from kneemetry.analyses.knee_mri.contract import COARSE_INPUT, CONDYLES, TENDON, AnatomicalLevel, SliceClass, Surface
from kneemetry.analyses.knee_mri.localization import CoarseLocalization
from kneemetry.analyses.knee_mri.slice_sampler import Floats, SliceSampler, SliceWindow
from kneemetry.analyses.knee_mri.surfaces import ContourPoints, SegmentedSlices, is_in_view
from kneemetry.errors import UnreadableError, UnsuitableError
from kneemetry.imaging import Frame, Plane, Series, Stack, tags
from kneemetry.inference import Bundle
from kneemetry.measurements import Z95
from kneemetry.measurements.report import AnatomicalFrame

# Template coordinates of the points from which the registration starts.
_CONDYLES_MM, _SULCUS_Z_MM, _PLATEAU_EDGE_MM = (0, 33, 20), 24, (8, -22, -5)
_TIBIA_START = np.array([0.17, 0, 0, 2, 6, -3, 0])
"""The typical pose of the tibia relative to the femur, as a step of `BonePose.apply_step`."""
_JOINT_RANGE_MM = (-19, 9)
"""The heights between which every axial slice is segmented, because the bones change quickly there."""
_COMPANION_POINTS_MM = {
    Plane.SAGITTAL: ((-26, 0, 0), (-16, 0, 0), (16, 0, 0), (26, 0, 0)),
    Plane.CORONAL: ((0, -3, 0), (0, 6, 0), (0, 15, 0)),
}
"""The template points through which a series of another plane is segmented."""
_COMPANION_MARGIN_MM, _MAX_COMPANION_STEP_MM = 7.0, 6.0
_SD_CALIBRATION = 1.5
"""The ratio of the actual to the predicted rotation error, on synthetic stacks of the training anatomy."""
_MIN_INLIER_FRACTION, _MAX_ROTATION_SD_RADIANS, _SCALE_RANGE = 0.65, math.radians(5), (0.55, 1.4)
_DECISIVE_INLIER_DIFFERENCE = 0.3
_MAX_FLEXION_COSINE = math.cos(math.radians(60))


@dataclass(frozen=True)
class KneeFrame:
    """The pose of the femur, whose axes are those of the frame, and the pose of the tibia if it is known."""

    pose: BonePose
    tibia: BonePose | None
    rotation_sds: Floats
    """The standard deviations of the rotation about each axis of `pose`, in radians."""
    series_uids: Sequence[str] = ()

    @classmethod
    def from_points(
        cls, femur_points: Sequence[ContourPoints], tibia_points: Sequence[ContourPoints], start: BonePose
    ) -> KneeFrame:
        """Register both bones to their points in each series. Raise `UnsuitableError` if the femur does not fit."""
        femur, tibia = _register_bones(femur_points, tibia_points, start)
        if not _is_reliable(femur):
            raise UnsuitableError("The femur could not be outlined well enough to find the axes of the knee.")
        has_tibia = _is_reliable(tibia) and tibia.pose.axes[2] @ femur.pose.axes[2] > _MAX_FLEXION_COSINE
        rotation_sds = _SD_CALIBRATION * np.sqrt(np.diag(femur.rotation_covariance))
        return cls(femur.pose, tibia.pose if has_tibia else None, rotation_sds)

    @property
    def errors(self) -> Floats:
        """The independent errors of the frame, as rotation vectors at one standard deviation."""
        return self.rotation_sds[:, None] * self.pose.axes

    def to_record(self) -> AnatomicalFrame:
        _, posterior, superior = self.pose.axes.round(6)
        return AnatomicalFrame(
            left=np.cross(posterior, superior).round(6).tolist(),
            posterior=posterior.tolist(),
            superior=superior.tolist(),
            uncertainty_degrees=math.ceil(10 * Z95 * math.degrees(self.rotation_sds[1])) / 10,
            series=list(self.series_uids),
        )


def _register_bones(
    femur_points: Sequence[ContourPoints], tibia_points: Sequence[ContourPoints], start: BonePose
) -> tuple[BoneFit, BoneFit]:
    """Register the femur from the pose `start`, and then the tibia from its typical pose relative to the femur."""
    femur = register_bone(Surface.FEMUR, femur_points, start)
    return femur, register_bone(Surface.TIBIA, tibia_points, femur.pose.apply_step(_TIBIA_START))


def _is_reliable(fit: BoneFit) -> bool:
    return bool(
        fit.inlier_fraction >= _MIN_INLIER_FRACTION
        and np.diag(fit.rotation_covariance).max() <= _MAX_ROTATION_SD_RADIANS**2
        and _SCALE_RANGE[0] <= fit.pose.scale <= _SCALE_RANGE[1]
    )


def derive_frame(localization: CoarseLocalization, companions: Sequence[Series]) -> tuple[KneeFrame, SegmentedSlices]:
    """Return the frame of the knee in `localization`, and the coarse segmentation of its stack.

    Those `companions` that show the same knee in the same frame of reference also contribute.
    """
    stack, start = localization.sampler.stack, _estimate_start_pose(localization)
    heights = stack.offsets - start.origin @ stack.normal
    is_added = (heights > _JOINT_RANGE_MM[0]) & (heights < _JOINT_RANGE_MM[1]) & (stack.plane is Plane.AXIAL)
    is_added[localization.limb.slice_indices[-1]] = stack.plane is Plane.AXIAL  # For the femoral cortex.
    measured = SegmentedSlices(stack, localization.extend_predictions(np.flatnonzero(is_added).tolist()))
    segmentations = [measured, *_segment_companions(localization.sampler, companions, start)]
    femur_points, tibia_points = (
        [segmentation.extract_points(bone) for segmentation in segmentations] for bone in (Surface.FEMUR, Surface.TIBIA)
    )
    series_uids = [segmentation.stack.series.uid for segmentation in segmentations]
    return replace(KneeFrame.from_points(femur_points, tibia_points, start), series_uids=series_uids), measured


def score_laterality(localization: CoarseLocalization) -> float:
    """Return the anatomical evidence for a left knee. A value above 1 or below -1 is decisive.

    If the network is undecided, add how much better the bones fit its preferred side than the other.
    """
    score = localization.laterality_score
    if abs(score) >= 1:
        return score
    start, surfaces = (
        _estimate_start_pose(localization),
        SegmentedSlices(localization.sampler.stack, localization.predictions),
    )
    femur_points, tibia_points = ([surfaces.extract_points(bone)] for bone in (Surface.FEMUR, Surface.TIBIA))
    for sign in (1, -1):
        pose = replace(start, axes=start.axes * [[sign], [1], [1]])
        femur, tibia = _register_bones(femur_points, tibia_points, pose)
        score += (
            math.copysign(femur.inlier_fraction + tibia.inlier_fraction, pose.axes[0, 0]) / _DECISIVE_INLIER_DIFFERENCE
        )
    return score


def _estimate_start_pose(localization: CoarseLocalization) -> BonePose:
    """Return an approximate pose of the femur, from the slice orientation and the coarse landmarks."""
    normal = localization.sampler.stack.normal
    if localization.slice_class is SliceClass.AXIAL:
        axes = np.vstack(
            [localization.sampler.compute_axes(localization.mirrored, localization.rotation_degrees), normal]
        )
        origin = localization.estimate_landmarks(CONDYLES).mean(0) - _CONDYLES_MM @ axes
        offset = localization.estimate_level_offset(AnatomicalLevel.SULCUS) - _SULCUS_Z_MM
    else:
        posterior, inferior = localization.sampler.display_axes
        axes = np.array([localization.direction * normal, posterior, -inferior])
        origin = localization.estimate_landmarks(TENDON)[1] - _PLATEAU_EDGE_MM @ axes
        offset = localization.estimate_level_offset(AnatomicalLevel.NOTCH)
    return BonePose(axes, origin + normal * (offset - origin @ normal))


def _segment_companions(
    sampler: SliceSampler, companions: Sequence[Series], pose: BonePose
) -> Iterator[SegmentedSlices]:
    """Yield the segmented slices of each usable series of `companions`. The others are ignored."""
    frame_of_reference = tags.get_text(sampler.stack.series.header, "FrameOfReferenceUID")
    for series in companions:
        if series.plane in _COMPANION_POINTS_MM and frame_of_reference == (
            tags.get_text(series.header, "FrameOfReferenceUID") or None
        ):
            points = pose.to_patient(_COMPANION_POINTS_MM[series.plane])
            with suppress(UnreadableError, UnsuitableError):
                stack = _build_companion_stack(series, points, sampler.bundle)
                mirrored = bool(stack.plane is Plane.CORONAL and pose.axes[0, 0] < 0)
                windows = [
                    SliceWindow(index, pose.origin, mirrored)
                    for index in sorted({stack.locate_point(point)[0] for point in points})
                ]
                yield SegmentedSlices(stack, SliceSampler(stack, sampler.bundle).predict_windows(COARSE_INPUT, windows))


def _build_companion_stack(series: Series, points: Floats, bundle: Bundle) -> Stack:
    """Decode only the slices of `series` near `points`. Raise `UnsuitableError` unless they show all of them."""

    def is_near(frame: Frame) -> bool:
        if frame.image_plane is None:
            return False
        distances = (points - frame.image_plane.position) @ frame.image_plane.orientation.normal
        return bool(distances.min() < _COMPANION_MARGIN_MM and distances.max() > -_COMPANION_MARGIN_MM)

    for stack in Stack.split_series(replace(series, frames=list(filter(is_near, series.frames))), bundle.map_parallel):
        max_distance = np.abs(stack.offsets[:, None] - points @ stack.normal).min(0).max()
        if max_distance < stack.step <= _MAX_COMPANION_STEP_MM and is_in_view(stack, points).all():
            return stack
    raise UnsuitableError("The series does not show this knee.")
