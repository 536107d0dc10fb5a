"""Coarse detection of hips, knees and ankles with the finder network, and their grouping into legs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.inference import Bundle

_MIN_PEAK_SCORE = 0.03
_MIN_VISIBLE_SCORE = 0.3
_MIN_LEG_SCORE = 0.15
_DECISIVE_LEG_SCORE = 0.5
"""A leg above this score determines the polarity. The finder is trained to find no joint in an inverted image."""
_MAX_PEAK_COUNT = 4
_OTHER_SIDE_WEIGHT = 0.3
"""Weight of the opposite side's heatmap. The side of a single joint, especially an ankle, is unreliable."""
_MIN_SIDE_RATIO = 2.0
_ALTERNATIVE_DISTANCE_RANGE = np.array([0.03, 0.15])
"""Distance from a joint within which other peaks are alternatives, relative to the leg length."""
_TIBIA_FEMUR_RATIO_RANGE = (0.6, 1.1)
_MAX_KNEE_ANGLE_DEGREES = 40.0
_MAX_TILT_DEGREES = 30.0
_MIN_LEG_HEIGHT_RATIO = 0.3
_MAX_ASPECT_RATIO = 2.0
_MIN_JOINT_SEPARATION_MM = 32.0
_MAX_HIP_HEIGHT_DIFFERENCE_MM = 55.0


@dataclass(frozen=True)
class LegDetection:
    """The coarse position of one leg."""

    lateral_sign: int
    """+1 for the shape of a left leg, whose lateral direction is +x, and -1 for a right leg."""
    joints: Floats
    """The hip, knee and ankle in radiograph coordinates."""
    score: float
    alternatives: dict[str, list[Floats]] = field(default_factory=dict)
    """Other nearby candidate points for each joint."""

    @property
    def length(self) -> float:
        return float(np.linalg.norm(np.diff(self.joints, axis=0), axis=1).sum())

    @property
    def units_per_mm(self) -> float:
        return self.length / preprocessing.NOMINAL_LEG_MM

    def is_pair_with(self, other_leg: LegDetection) -> bool:
        """Return whether this leg and `other_leg` have opposite sides, separate joints and hips at a similar height."""
        offsets = (self.joints - other_leg.joints) / self.units_per_mm
        is_separate = np.linalg.norm(offsets, axis=1).min() > _MIN_JOINT_SEPARATION_MM
        return bool(
            self.lateral_sign != other_leg.lateral_sign
            and is_separate
            and abs(offsets[0, 1]) < _MAX_HIP_HEIGHT_DIFFERENCE_MM
        )


@dataclass(frozen=True)
class FinderResult:
    """The legs and joints that the finder detected in one radiograph."""

    polarity: int
    """1 if bone is bright, and -1 if bone is dark."""
    legs: list[LegDetection]
    """At most one leg for each side, in order of decreasing score."""
    visible_joints: dict[int, dict[str, Floats]]
    """The clearly detected joints by lateral sign and name, including joints that are not part of a leg."""

    @property
    def sort_key(self) -> tuple[float, int]:
        return sum(leg.score for leg in self.legs), sum(map(len, self.visible_joints.values()))


@dataclass(frozen=True)
class _HeatmapPeak:
    point: Floats
    score: float
    cell: tuple[int, int]


def detect_legs(
    radiograph: Radiograph, bundle: Bundle, zoom: float = 1.0, ratio_tolerance: float = 1.0
) -> FinderResult:
    """Run the finder on `radiograph` and its mirror image, so the result is invariant to mirroring.

    The inverted image is searched too, unless the first search finds a leg above `_DECISIVE_LEG_SCORE`.

    A `zoom` above 1 restricts the input to the central region. `ratio_tolerance` is the factor by which perspective can
    change the tibia-to-femur length ratio.
    """
    width, height = radiograph.size / zoom
    scale = preprocessing.FINDER_ROWS / height
    columns = preprocessing.compute_finder_width(min(width, _MAX_ASPECT_RATIO * height) * scale)
    view_centre = (columns / 2, preprocessing.FINDER_ROWS / 2)
    to_view = build_affine(view_centre, scale=scale) @ build_affine(-radiograph.size / 2)
    image = preprocessing.prepare_finder_input(radiograph.resample_view(to_view, (preprocessing.FINDER_ROWS, columns)))
    to_radiograph = preprocessing.invert_matrix(to_view) @ build_affine(scale=preprocessing.FINDER_STRIDE)
    results = []
    for polarity in (1, -1):
        heatmaps = _predict_heatmaps(image * np.float32(polarity), bundle)
        results.append(_decode_heatmaps(heatmaps, to_radiograph, polarity, height, ratio_tolerance))
        if any(leg.score > _DECISIVE_LEG_SCORE for leg in results[-1].legs):
            break
    return max(results, key=lambda result: result.sort_key)


def _predict_heatmaps(image: FloatImage, bundle: Bundle) -> FloatImage:
    """Return the mean heatmaps of `image` and its mirror image, indexed by side and joint."""
    heatmaps = bundle.run_network("finder", np.stack([image, image[..., ::-1]]))["joints"]
    direct, mirrored = heatmaps.reshape(2, 2, len(preprocessing.JOINTS), *heatmaps.shape[-2:])
    return np.asarray((direct + mirrored[::-1, ..., ::-1]) / 2)


def _decode_heatmaps(
    heatmaps: FloatImage, to_radiograph: Floats, polarity: int, height: float, ratio_tolerance: float
) -> FinderResult:
    sides = {-1: (heatmaps[0], heatmaps[1]), 1: (heatmaps[1], heatmaps[0])}
    candidates = [
        leg
        for lateral_sign, (same_side, other_side) in sides.items()
        for leg in _generate_leg_candidates(lateral_sign, same_side, other_side, to_radiograph)
        if leg.score > _MIN_LEG_SCORE
        and leg.length > _MIN_LEG_HEIGHT_RATIO * height
        and is_leg_shaped(leg.joints, ratio_tolerance)
    ]
    legs: list[LegDetection] = []
    for leg in sorted(candidates, key=lambda leg: -leg.score):
        if all(leg.is_pair_with(accepted) for accepted in legs):
            legs.append(leg)
    visible_joints = {sign: _find_visible_joints(same_side, to_radiograph) for sign, (same_side, _) in sides.items()}
    return FinderResult(polarity, legs, visible_joints)


def _find_visible_joints(heatmaps: FloatImage, to_radiograph: Floats) -> dict[str, Floats]:
    named_heatmaps = zip(preprocessing.JOINTS, heatmaps, strict=True)
    return {
        name: _find_peaks(heatmap, to_radiograph)[0].point
        for name, heatmap in named_heatmaps
        if heatmap.max() > _MIN_VISIBLE_SCORE
    }


def _find_peaks(heatmap: FloatImage, to_radiograph: Floats) -> list[_HeatmapPeak]:
    """Return the highest local maxima of `heatmap` with sub-cell accuracy, in order of decreasing score."""
    padded = np.pad(heatmap, 1)
    is_maximum = (heatmap >= cv2.dilate(heatmap, np.ones((5, 5), np.uint8))) & (heatmap > _MIN_PEAK_SCORE)
    cells = sorted(np.argwhere(is_maximum).tolist(), key=lambda cell: -heatmap[cell[0], cell[1]])
    peaks = []
    for row, column in cells[:_MAX_PEAK_COUNT]:
        weights = padded[row : row + 3, column : column + 3] ** 2
        offset = np.array([weights.sum(axis=0), weights.sum(axis=1)]) @ (-1, 0, 1) / weights.sum()
        point = preprocessing.apply_affine(to_radiograph, offset + np.array([column, row]) + 0.5)
        peaks.append(_HeatmapPeak(point, float(heatmap[row, column]), (row, column)))
    return peaks


def _generate_leg_candidates(
    lateral_sign: int, same_side: FloatImage, other_side: FloatImage, to_radiograph: Floats
) -> Iterator[LegDetection]:
    """Yield each combination of hip, knee and ankle peaks that scores clearly higher for this side than the other."""
    peaks = [_find_peaks(heatmap, to_radiograph) for heatmap in same_side + _OTHER_SIDE_WEIGHT * other_side]
    same_side_peaks = [_find_peaks(heatmap, to_radiograph) for heatmap in same_side]
    for joint_peaks in itertools.product(*peaks):
        cells = (range(len(joint_peaks)), *np.transpose([peak.cell for peak in joint_peaks]))
        if same_side[cells].sum() > _MIN_SIDE_RATIO * other_side[cells].sum():
            score = math.prod(peak.score for peak in joint_peaks) ** (1 / len(joint_peaks))
            leg_length = math.dist(joint_peaks[0].point, joint_peaks[2].point)
            min_distance, max_distance = _ALTERNATIVE_DISTANCE_RANGE * leg_length
            alternatives = {
                joint: [
                    candidate.point
                    for candidate in candidates
                    if min_distance < math.dist(candidate.point, peak.point) < max_distance
                ]
                for joint, peak, candidates in zip(preprocessing.JOINTS, joint_peaks, same_side_peaks, strict=True)
            }
            yield LegDetection(lateral_sign, np.array([peak.point for peak in joint_peaks]), score, alternatives)


def is_leg_shaped(joints: Floats, ratio_tolerance: float = 1.0) -> bool:
    """Return whether the hip, knee and ankle in `joints` have the angles and proportions of a standing leg."""
    femur, tibia = np.diff(joints, axis=0)
    femur_tilt, tibia_tilt = (math.degrees(math.atan2(*bone)) for bone in (femur, tibia))
    ratio_range = np.multiply(_TIBIA_FEMUR_RATIO_RANGE, (1 / ratio_tolerance, ratio_tolerance))
    min_length, max_length = ratio_range * math.hypot(*femur)
    is_vertical = max(abs(femur_tilt), abs(tibia_tilt)) < _MAX_TILT_DEGREES
    return (
        is_vertical
        and abs(femur_tilt - tibia_tilt) < _MAX_KNEE_ANGLE_DEGREES
        and bool(min_length < math.hypot(*tibia) < max_length)
    )
