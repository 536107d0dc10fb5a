"""Recognition of a leg that two images show from the same exposure."""

from contextlib import suppress
from dataclasses import dataclass, field

import cv2
import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.refinement import RefinedLeg

_CROP_PIXELS, _PITCH_MM = 64, 2.4
_MIN_COPY_CORRELATION = 0.9
_MAX_ITERATION_COUNT, _MIN_IMPROVEMENT = 25, 1e-3
_SHAPE_LANDMARKS = ("v1", "v4", "v7", "v10", "EM", "EL")
_SHAPE_TOLERANCE_MM = 3.0


@dataclass(frozen=True, eq=False)
class LegFingerprint:
    """The fine detail at the joints of a leg, and their positions. Both are invariant to zoom and mirroring."""

    lateral_sign: int
    details: list[FloatImage]
    shape: Floats
    """The `_SHAPE_LANDMARKS` relative to their mean, in millimetres at the nominal leg length."""
    _correlation_cache: dict[LegFingerprint, float] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_leg(cls, leg: RefinedLeg, radiograph: Radiograph, polarity: int) -> LegFingerprint:
        to_mm = np.array([leg.detection.lateral_sign, 1]) / leg.detection.units_per_mm
        to_crop = build_affine(_CROP_PIXELS / 2, scale=to_mm / _PITCH_MM)
        crops = (
            radiograph.resample_view(to_crop @ build_affine(-joint), (_CROP_PIXELS,) * 2)
            for joint in leg.detection.joints
        )
        details = [preprocessing.prepare_finder_input(crop)[0] * np.float32(polarity) for crop in crops]
        shape = np.array([leg.points[name] for name in _SHAPE_LANDMARKS]) * to_mm
        return cls(leg.detection.lateral_sign, details, shape - shape.mean(axis=0))

    def correlate_details(self, other: LegFingerprint) -> float:
        """Return the median correlation of the joints with those of `other`, so that a seam can cross one joint."""
        return float(np.median(list(map(_correlate_aligned, self.details, other.details, strict=True))))

    def is_same_exposure(self, other: LegFingerprint) -> bool:
        if other not in self._correlation_cache:
            self._correlation_cache[other] = self.correlate_details(other)
        return self._correlation_cache[other] > _MIN_COPY_CORRELATION

    def is_same_geometry(self, other: LegFingerprint) -> bool:
        """Return whether `other` has the same side and shape, and so is not mirrored, stretched or stitched anew."""
        difference_mm = float(np.abs(self.shape - other.shape).max())
        return self.lateral_sign == other.lateral_sign and difference_mm < _SHAPE_TOLERANCE_MM


def _correlate_aligned(first: FloatImage, second: FloatImage) -> float:
    """Return the correlation of the two images after an affine alignment, or 0 if the alignment diverges."""
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, _MAX_ITERATION_COUNT, _MIN_IMPROVEMENT
    with suppress(cv2.error):
        return cv2.findTransformECC(first, second, np.eye(2, 3, dtype=np.float32), cv2.MOTION_AFFINE, criteria)[0]
    return 0.0
