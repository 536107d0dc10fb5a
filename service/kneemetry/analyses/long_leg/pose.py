"""Estimation of the rotation and flexion of a leg, and of the aspect ratio of its image, from its hip and knee."""

import math
from typing import NamedTuple

import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.detection import LegDetection
from kneemetry.analyses.long_leg.preprocessing import CropRegion, FloatImage, Floats, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.inference import Bundle
from kneemetry.measurements import Z95

NETWORK = "pose"
CROP_PIXELS = 64
PARAMETERS = ("stretch", "rotation", "flexion")
"""The logarithm of the factor by which the image is too wide, and the external rotation and the flexion in degrees."""
PITCHES_MM = {preprocessing.HIP: 1.6, preprocessing.KNEE: 2.1}
_MAX_ROTATION_DEGREES, _MAX_FLEXION_DEGREES, _MAX_HKA_ERROR_DEGREES = 25.0, 30.0, 3.0
_NOTABLE_DEGREES = 15.0
_MODEL_SDS = np.array([0.0, 4.0, 5.0])
"""The assumed further error of `PARAMETERS` on real knees. Only synthetic knees taught the rotation and the flexion."""
_KNEE_SHIFT_WEIGHTS = dict.fromkeys(preprocessing.KNEE.landmarks, 1.0) | {"v2": 0.5, "v9": 0.5}


def compute_pose_transform(region: CropRegion, joint: Floats, units_per_mm: float, lateral_sign: int) -> Floats:
    """Return the transform to the crop of `region` at `joint`. It keeps the image axes, as a stretch does."""
    scale = np.array([lateral_sign, 1]) / (PITCHES_MM[region] * units_per_mm)
    return np.asarray(build_affine(CROP_PIXELS / 2, scale=scale) @ build_affine(-joint))


def prepare_pose_input(image: FloatImage) -> FloatImage:
    return preprocessing.normalise_contrast(image, 2.5)


class Estimate(NamedTuple):
    """A value and its standard deviation."""

    value: float
    sd: float

    @property
    def min_magnitude(self) -> float:
        """The smallest absolute value in the 95% interval."""
        return max(abs(self.value) - Z95 * self.sd, 0.0)


class LegPose(NamedTuple):
    """The estimates of `PARAMETERS` for one leg."""

    stretches: list[Estimate]
    """The estimates of the hip and the knee."""
    rotation: Estimate
    flexion: Estimate

    @property
    def hka_error_degrees(self) -> float:
        """The part of the flexion that the rotation certainly turns into the frontal plane, where it mimics HKA."""
        return self.flexion.min_magnitude * math.sin(math.radians(self.rotation.min_magnitude))

    @property
    def knee_error(self) -> dict[str, tuple[float, float]]:
        """The shifts in millimetres, at one standard deviation, that put `hka_error_degrees` in the interval."""
        shift_mm = preprocessing.NOMINAL_LEG_MM / 4 * math.radians(self.hka_error_degrees) / Z95
        return {name: (weight * shift_mm, 0.0) for name, weight in _KNEE_SHIFT_WEIGHTS.items()}

    def describe_fault(self) -> str | None:
        """Return the withholding reason if the leg is too far from the frontal, extended position."""
        is_tolerated = (
            self.rotation.min_magnitude < _MAX_ROTATION_DEGREES
            and self.flexion.min_magnitude < _MAX_FLEXION_DEGREES
            and self.hka_error_degrees < _MAX_HKA_ERROR_DEGREES
        )
        if is_tolerated:
            return None
        position = self._describe_position(_MAX_HKA_ERROR_DEGREES)
        return f"{position} Repeat with the knee straight and the patella facing forward."

    def list_notes(self) -> list[str]:
        """Return a note if the position is tolerated, but clearly not the standard one."""
        is_notable = max(self.rotation.min_magnitude, self.flexion.min_magnitude) > _NOTABLE_DEGREES
        return [self._describe_position(_NOTABLE_DEGREES)] if is_notable and not self.describe_fault() else []

    def _describe_position(self, min_degrees: float) -> str:
        direction = "outward" if self.rotation.value > 0 else "inward"
        parts = [
            f"{name} by about {5 * round(abs(estimate.value) / 5)}°"
            for name, estimate in ((f"rotated {direction}", self.rotation), ("flexed", self.flexion))
            if estimate.min_magnitude > min_degrees
        ]
        return f"The knee appears {' and '.join(parts)}."


def estimate_pose(radiograph: Radiograph, polarity: int, leg: LegDetection, bundle: Bundle) -> LegPose:
    """Return the pose of `leg`. Only the knee shows its rotation and flexion."""
    transforms = (
        compute_pose_transform(region, joint, leg.units_per_mm, leg.lateral_sign)
        for region, joint in zip(PITCHES_MM, leg.joints[:2], strict=True)
    )
    crops = [prepare_pose_input(radiograph.resample_view(transform, (CROP_PIXELS,) * 2)) for transform in transforms]
    outputs = bundle.run_network(NETWORK, np.stack(crops) * np.float32(polarity))
    hip, knee = (
        list(map(Estimate, values, spreads, strict=True))
        for values, spreads in zip(
            outputs["values"].tolist(), np.hypot(outputs["spreads"], _MODEL_SDS).tolist(), strict=True
        )
    )
    return LegPose([hip[0], knee[0]], *knee[1:])
