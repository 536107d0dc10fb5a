"""Estimation of the offset of an anatomical level from the distance distribution that each slice predicts."""

import cv2
import numpy as np

from kneemetry.analyses.knee_mri.contract import LEVEL_BINS_MM, AnatomicalLevel
from kneemetry.analyses.knee_mri.slice_sampler import Floats, WindowPredictions

_UNIFORM_WEIGHT = 0.2
"""Weight of a uniform distribution that is mixed into each vote, so that one outlier slice cannot dominate."""
_UPSAMPLING_FACTOR = 9
_FINE_BINS_MM = LEVEL_BINS_MM[0] + np.diff(LEVEL_BINS_MM)[0] * (
    (np.arange(len(LEVEL_BINS_MM) * _UPSAMPLING_FACTOR) + 0.5) / _UPSAMPLING_FACTOR - 0.5
)


def build_candidate_offsets(predictions: WindowPredictions) -> Floats:
    """Return the offsets, in steps of 0.1 mm, that the distance bins of `predictions` cover."""
    return np.arange(predictions.offsets.min() + LEVEL_BINS_MM[0], predictions.offsets.max() + LEVEL_BINS_MM[-1], 0.1)


def compute_level_scores(
    predictions: WindowPredictions, level: AnatomicalLevel, direction: int, candidate_offsets: Floats
) -> Floats:
    """Return the mean log-likelihood ratio against a uniform distribution for `level` at each candidate offset.

    `direction` is 1 if the distance from the level increases with the slice offset, and -1 if it decreases.
    """
    log_probabilities = cv2.resize(
        np.log(predictions.level_distributions[:, level] + 1e-6),
        None,
        fx=_UPSAMPLING_FACTOR,
        fy=1,
        interpolation=cv2.INTER_CUBIC,
    )
    votes = np.log(np.exp(log_probabilities) * len(LEVEL_BINS_MM) * (1 - _UNIFORM_WEIGHT) + _UNIFORM_WEIGHT)
    pairs = zip(predictions.offsets, votes, strict=True)
    scores: Floats = np.mean(
        [np.interp(direction * (offset - candidate_offsets), _FINE_BINS_MM, vote) for offset, vote in pairs], 0
    )
    return scores
