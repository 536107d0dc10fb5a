"""Detection of stitching faults: rows at which the exposures of a radiograph do not continue the same anatomy."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.detection import LegDetection
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.inference import Bundle

NETWORK = "seams"
PITCH_MM = 1.5
STRIP_SHAPE = (576, 128)
STRIDE = 4
_TOP_MM = -40.0
"""The first row of a strip, relative to the hip."""
_PRIOR_LOGIT = -3.0
"""The log odds of a fault in one output row of the training examples. Every logit of the network includes it."""


class SeamProfile(NamedTuple):
    """The evidence for a stitching fault along a leg."""

    heights: Floats
    """Heights in radiograph coordinates, in increasing order."""
    logits: Floats
    """The log odds of a fault at each of `heights`."""

    def get_max_logit(self, top: float, bottom: float) -> float:
        """Return the highest logit from `top` to `bottom`, including the rows that contain these two heights."""
        margin = np.diff(self.heights).max()
        return float(
            self.logits.max(where=(self.heights > top - margin) & (self.heights < bottom + margin), initial=-np.inf)
        )


def score_seams(radiograph: Radiograph, polarity: int, legs: Sequence[LegDetection], bundle: Bundle) -> SeamProfile:
    """Return the profile along one or two `legs`. A seam crosses the whole radiograph, so their evidence adds up."""
    strips = np.stack([_extract_strip(radiograph, polarity, leg) for leg in legs])
    profiles = [
        SeamProfile(
            leg.joints[0, 1] + (_TOP_MM + (np.arange(len(logits)) + 0.5) * STRIDE * PITCH_MM) * leg.units_per_mm, logits
        )
        for leg, logits in zip(legs, bundle.run_network(NETWORK, strips)["faults"].astype(np.float64), strict=True)
    ]
    return profiles[0] if len(profiles) == 1 else _combine_profiles(*profiles)


def _combine_profiles(first: SeamProfile, second: SeamProfile) -> SeamProfile:
    """Return the evidence of both legs at the heights of both. A fault can be visible in one leg only."""
    heights = np.union1d(first.heights, second.heights)
    lower, higher = np.sort([np.interp(heights, *first), np.interp(heights, *second)], axis=0)
    return SeamProfile(heights, higher + (lower - _PRIOR_LOGIT).clip(min=_PRIOR_LOGIT))


def prepare_seam_input(strip: FloatImage) -> FloatImage:
    """Return the fine and the coarse detail along each row of `strip`, and its gradient across the rows.

    Each row is normalised separately, so that a step in exposure at a correct seam does not change the detail.
    """
    details = [strip - cv2.blur(strip, (width, 1), borderType=cv2.BORDER_REPLICATE) for width in (7, 31)]
    floor = 2e-3 * strip.std() + np.float32(1e-12)
    fine_scale, coarse_scale = (np.abs(detail).mean(axis=1, keepdims=True) + floor for detail in details)
    gradient = np.diff(strip, axis=0, prepend=strip[:1]) / coarse_scale
    return preprocessing.compute_arcsinh(np.stack([details[0] / fine_scale, details[1] / coarse_scale, gradient]))


def _extract_strip(radiograph: Radiograph, polarity: int, leg: LegDetection) -> FloatImage:
    """Return the input for `leg`. It is sheared to follow the leg and not rotated, so that a seam stays in one row."""
    hip, _, ankle = leg.joints
    pitch = PITCH_MM * leg.units_per_mm
    shear = np.array([[1, -(ankle[0] - hip[0]) / (ankle[1] - hip[1]), 0], [0, 1, 0], [0, 0, 1]])
    to_strip = (
        build_affine((STRIP_SHAPE[1] / 2, -_TOP_MM / PITCH_MM), scale=np.array([leg.lateral_sign, 1]) / pitch)
        @ shear
        @ build_affine(-hip)
    )
    return prepare_seam_input(radiograph.resample_view(to_strip, STRIP_SHAPE) * np.float32(polarity))
