"""Detection of the letters R and L that mark a side of the patient, as lead markers or as burned-in text."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.inference import Bundle
from kneemetry.measurements import Side

NETWORK = "markers"
PITCH_MM = 1.5
TILE_PIXELS = 64
STRIDE = 8
SIDES = (Side.RIGHT, Side.LEFT)
"""The side that each output channel detects."""
_MAX_SIZE_MM = (900, 1800)
"""The width and height of the central region that is searched."""
_MIN_CANDIDATE_LOGIT, _MAX_CANDIDATE_COUNT = -2.0, 6
_MIN_LOGIT = 2.0
_VIEW_SCALES = np.array([(0.8, 0.8), (-0.9, 0.9), (1.1, 1.1), (-1.3, 1.3)])
"""The views in which a candidate is verified. Anatomy resembles a letter in few of them."""


class SideMarker(NamedTuple):
    """A letter that marks `side`, at `point` in radiograph coordinates."""

    side: Side
    point: Floats
    logit: float


def prepare_marker_input(image: FloatImage) -> FloatImage:
    return preprocessing.normalise_contrast(image, 2.5)[:2]


def detect_markers(radiograph: Radiograph, polarity: int, units_per_mm: float, bundle: Bundle) -> list[SideMarker]:
    """Return the side markers on `radiograph`: the candidates in the whole image that their own tiles confirm."""

    def compute_logits(transforms: Sequence[Floats], shape: tuple[int, int]) -> FloatImage:
        views = [prepare_marker_input(radiograph.resample_view(transform, shape)) for transform in transforms]
        return bundle.run_network(NETWORK, np.stack(views) * np.float32(polarity))["letters"]

    def verify_candidate(point: Floats) -> SideMarker:
        transforms = [
            build_affine((TILE_PIXELS + STRIDE) / 2, scale=scale * factor) @ build_affine(-point)
            for factor in _VIEW_SCALES
        ]
        logits = compute_logits(transforms, (TILE_PIXELS, TILE_PIXELS))[..., 3:6, 3:6].max(axis=(2, 3)).mean(axis=0)
        return SideMarker(SIDES[logits.argmax()], point, float(logits.max()))

    scale = 1 / (PITCH_MM * units_per_mm)
    size = STRIDE * np.ceil(np.minimum(radiograph.size / units_per_mm, _MAX_SIZE_MM) / PITCH_MM / STRIDE).astype(int)
    to_view = build_affine(size / 2, scale=scale) @ build_affine(-radiograph.size / 2)
    cells = _find_candidate_cells(compute_logits([to_view], (size[1], size[0]))[0].max(axis=0))
    points = preprocessing.apply_affine(preprocessing.invert_matrix(to_view), cells * STRIDE)
    return [marker for marker in bundle.map_parallel(verify_candidate, points) if marker.logit > _MIN_LOGIT]


def _find_candidate_cells(logits: FloatImage) -> Floats:
    """Return the (x, y) centres of the highest local maxima of `logits`."""
    is_peak = (logits >= cv2.dilate(logits, np.ones((5, 5), np.uint8))) & (logits > _MIN_CANDIDATE_LOGIT)
    order = np.argsort(-logits[is_peak])[:_MAX_CANDIDATE_COUNT]
    return np.argwhere(is_peak)[order, ::-1] + 0.5
