"""Coarse localization: whether a stack contains a knee, its side, and the offsets of its anatomical levels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from kneemetry.analyses.knee_mri.contract import (
    CENTRE,
    CHANNELS,
    COARSE_INPUT,
    CONDYLES,
    AnatomicalLevel,
    LandmarkGroup,
    SliceClass,
    SliceFlag,
)
from kneemetry.analyses.knee_mri.level_voting import build_candidate_offsets, compute_level_scores
from kneemetry.analyses.knee_mri.limbs import Limb
from kneemetry.analyses.knee_mri.slice_sampler import Floats, SliceSampler, SliceWindow, WindowPredictions
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Lps
from kneemetry.measurements import Side

_STEP_MM, _PATELLA_RANGE_MM = 7.0, 11.0
"""Slices are sampled at `_STEP_MM`. The refiner cannot correct the sagittal patellar level, so it gets more."""
_CENTRING_QUANTILES, _LATERALITY_QUANTILES = (0.27, 0.5, 0.73), (0.25, 0.42, 0.58, 0.75)
"""Relative positions in the stack of the slices that are sampled."""
_MAX_CENTRING_ITERATIONS, _CENTRING_TOLERANCE_MM = 3, 16.0
_MIN_CLASS_PROBABILITY, _MIN_LEVEL_SCORE = 0.6, 0.5
_DECISIVE_LOG_ODDS, _DECISIVE_SCORE_DIFFERENCE = 1.5, 0.3
_SUFFICIENT_CENTRING_LOG_ODDS = 2 * _DECISIVE_LOG_ODDS
"""If the centring windows give these log odds for a side, no further windows are evaluated for the laterality."""
_REFINER_VOTE_WEIGHT = 1.2
"""Weight of the refiner's mean vote, relative to the mean vote of the coarse network."""
_MAX_ROTATION_DEGREES = 35.0


@dataclass(frozen=True)
class CoarseLocalization:
    """The coarse network's predictions for one limb, and the estimates that are derived from them."""

    sampler: SliceSampler
    limb: Limb
    slice_class: SliceClass
    centre: Lps
    left_log_odds: float
    """The log odds that an axial stack shows a left knee."""
    mirrored: bool
    """Whether the windows are mirrored. This is required for axial slices of a right knee."""
    _prediction_cache: dict[tuple[int, bool], WindowPredictions] = field(default_factory=dict)

    @classmethod
    def from_limb(cls, sampler: SliceSampler, limb: Limb, slice_class: SliceClass) -> CoarseLocalization:
        """Move the window iteratively from the tissue centroid of `limb` to the centre that the network predicts.

        Axial slices are evaluated both unmirrored and mirrored, which cancels any left-right bias of the network.
        """
        mirror_options, centre = (False, True) if slice_class is SliceClass.AXIAL else (False,), limb.centre
        for _ in range(_MAX_CENTRING_ITERATIONS):
            windows = [
                SliceWindow(index, centre, is_mirrored)
                for is_mirrored in mirror_options
                for index in _select_quantiles(limb.slice_indices, _CENTRING_QUANTILES)
            ]
            predictions = sampler.predict_windows(COARSE_INPUT, windows)
            weights = (
                predictions.masses[:, CHANNELS[CENTRE]] * predictions.class_probabilities[:, slice_class]
            ) ** 2 + 1e-9
            previous, centre = centre, np.average(predictions.points[:, CHANNELS[CENTRE]], 0, weights)
            if np.linalg.norm(sampler.display_axes @ (centre - previous)) < _CENTRING_TOLERANCE_MM:
                break
        localization = cls(sampler, limb, slice_class, centre, 0.0, False)
        if slice_class is not SliceClass.AXIAL:
            return localization
        left_log_odds = _compute_left_log_odds(predictions)
        if abs(left_log_odds) < _SUFFICIENT_CENTRING_LOG_ODDS:
            slice_indices = _select_quantiles(localization._slice_indices, _LATERALITY_QUANTILES)
            keys = [(slice_index, is_mirrored) for is_mirrored in mirror_options for slice_index in slice_indices]
            left_log_odds = _compute_left_log_odds(localization._predict_slices(keys))
        return replace(localization, left_log_odds=left_log_odds, mirrored=left_log_odds < 0)

    def with_side(self, side: Side | None) -> CoarseLocalization:
        """Return the localization with axial windows that are mirrored as `side` requires, if it is known."""
        mirrored = self.slice_class is SliceClass.AXIAL and side is Side.RIGHT if side else self.mirrored
        return self if mirrored == self.mirrored else replace(self, mirrored=mirrored)

    @cached_property
    def predictions(self) -> WindowPredictions:
        return self._predict_slices([(index, self.mirrored) for index in self._slice_indices])

    @cached_property
    def _dense_predictions(self) -> WindowPredictions:
        """`predictions`, with all sagittal slices near the middle of the patella."""
        if self.slice_class is SliceClass.AXIAL:
            return self.predictions
        candidates = build_candidate_offsets(self.predictions)
        scores = compute_level_scores(self.predictions, AnatomicalLevel.LONGEST_PATELLA, self.direction, candidates)
        is_near = np.abs(self.sampler.stack.offsets - candidates[scores.argmax()]) < _PATELLA_RANGE_MM
        return self.extend_predictions(np.flatnonzero(is_near).tolist())

    def extend_predictions(self, slice_indices: Sequence[int]) -> WindowPredictions:
        """Return the predictions for `slice_indices` and for all slices that were predicted before, in slice order."""
        slice_indices = [
            *slice_indices,
            *(index for index, mirrored in self._prediction_cache if mirrored == self.mirrored),
        ]
        return self._predict_slices(
            [(index, self.mirrored) for index in sorted({*self._slice_indices, *slice_indices})]
        )

    @cached_property
    def rotation_degrees(self) -> float:
        """The window rotation that makes the posterior condylar line of an axial stack horizontal."""
        if self.slice_class is not SliceClass.AXIAL:
            return 0.0
        dx, dy = self.sampler.compute_axes(self.mirrored) @ np.subtract(*self.estimate_landmarks(CONDYLES))
        degrees = math.degrees(math.atan2(dy, dx))
        return degrees if abs(degrees) < _MAX_ROTATION_DEGREES else 0.0

    @property
    def _slice_indices(self) -> list[int]:
        stride = max(1, round(_STEP_MM / (self.sampler.stack.step or 1)))
        indices: list[int] = self.limb.slice_indices[::stride].tolist()
        return indices

    def _predict_slices(self, keys: Sequence[tuple[int, bool]]) -> WindowPredictions:
        """Return the predictions for each `(slice index, mirrored)` in `keys`. The results are cached."""
        if missing := [key for key in dict.fromkeys(keys) if key not in self._prediction_cache]:
            windows = [[SliceWindow(index, self.centre, mirrored)] for index, mirrored in missing]
            self._prediction_cache.update(zip(missing, self.sampler.predict_groups(COARSE_INPUT, windows), strict=True))
        return WindowPredictions.concatenate_rows([self._prediction_cache[key] for key in keys])

    @cached_property
    def _score_cache(self) -> dict[AnatomicalLevel, Floats]:
        return {}

    @cached_property
    def laterality_score(self) -> float:
        """The anatomical evidence for a left knee. A value above 1 or below -1 is decisive."""
        if self.slice_class is SliceClass.AXIAL:
            return self.left_log_odds / _DECISIVE_LOG_ODDS
        left_score, right_score = (self._compute_peak_score(AnatomicalLevel.NOTCH, direction) for direction in (1, -1))
        return (left_score - right_score) / _DECISIVE_SCORE_DIFFERENCE

    @property
    def direction(self) -> int:
        """1 if offsets increase superiorly or laterally, else -1. Sagittal offsets increase to the patient's left."""
        return -1 if self.slice_class is SliceClass.SAGITTAL and self.laterality_score < 0 else 1

    def require_knee(self) -> None:
        """Raise `UnsuitableError` unless the slices show a knee in the expected plane and in a consistent order."""
        level = AnatomicalLevel.SULCUS if self.slice_class is SliceClass.AXIAL else AnatomicalLevel.NOTCH
        level_score = self._compute_peak_score(level, self.direction)
        class_probability = self.predictions.class_probabilities[:, self.slice_class].mean()
        if class_probability < _MIN_CLASS_PROBABILITY or level_score < _MIN_LEVEL_SCORE:
            raise UnsuitableError("The images were not recognised as a knee.")

    def _compute_peak_score(self, level: AnatomicalLevel, direction: int) -> float:
        candidate_offsets = build_candidate_offsets(self.predictions)
        return float(compute_level_scores(self.predictions, level, direction, candidate_offsets).max())

    def estimate_level_offset(
        self, level: AnatomicalLevel, refiner_predictions: WindowPredictions | None = None
    ) -> float:
        """Return the offset of `level` from the votes of the coarse network and of any `refiner_predictions`."""
        candidate_offsets = build_candidate_offsets(self._dense_predictions)
        if level not in self._score_cache:
            self._score_cache[level] = compute_level_scores(
                self._dense_predictions, level, self.direction, candidate_offsets
            )
        scores = self._score_cache[level]
        # The refiner's field of view is too small to identify the middle of the patella.
        if refiner_predictions and level is not AnatomicalLevel.LONGEST_PATELLA:
            refiner_scores = compute_level_scores(refiner_predictions, level, self.direction, candidate_offsets)
            scores = scores + _REFINER_VOTE_WEIGHT * refiner_scores
        return float(candidate_offsets[scores.argmax()])

    def estimate_group_offset(self, group: LandmarkGroup) -> float:
        """Return the offset of the slice that is nearest to the landmarks of `group`."""
        offsets = [self.estimate_level_offset(level) for level in group.levels]
        return min(offsets) if self.direction > 0 else max(offsets)

    def estimate_landmarks(self, group: LandmarkGroup) -> Floats:
        """Return coarse patient coordinates of the landmarks of `group`, from the slices nearest to its level."""
        predictions, channels = self._dense_predictions, group.channels
        proximity = np.exp(-np.abs(predictions.offsets - self.estimate_group_offset(group)) / 2)[:, None]
        best_rows = (proximity * predictions.masses[:, channels] * predictions.visibilities[:, channels]).argmax(0)
        points: Floats = predictions.points[best_rows, channels]
        return points


def _compute_left_log_odds(predictions: WindowPredictions) -> float:
    """Return the log odds of a left knee. The second half of `predictions` is for the mirrored first half."""
    direct, mirrored = predictions.flag_log_odds[:, SliceFlag.MIRRORED].reshape(2, -1)
    return float((mirrored - direct).mean() / 2)


def _select_quantiles(slice_indices: ArrayLike, quantiles: Sequence[float]) -> list[int]:
    selected: list[int] = np.quantile(np.asarray(slice_indices), quantiles, method="nearest").tolist()
    return selected
