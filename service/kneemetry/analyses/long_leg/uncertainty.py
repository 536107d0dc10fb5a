"""The standard deviations and the rejection reasons of the landmarks of a leg."""

import math

import numpy as np

from kneemetry.analyses.long_leg.detection import is_leg_shaped
from kneemetry.analyses.long_leg.preprocessing import CENTRE_LANDMARKS, JOINTS, PARTIAL_KNEE, TOTAL_HIP, Floats
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.rectification import RectifiedPhoto
from kneemetry.analyses.long_leg.refinement import (
    MIN_MASS,
    MIN_PROBABILITY,
    LandmarkEstimate,
    RefinedLeg,
    RegionPrediction,
)
from kneemetry.measurements.long_leg import LONG_LEG, rename_as_contralateral

KNEE_LINES, _ANKLE_LINE = ("v3", "v5", "v6", "v8"), ("AM", "AL")
_SHAFTS = ("v2", "v9")
_MAX_PIXEL_MM = 3.0
_MAX_JOINT_LINE_PIXEL_MM = 1.8
_MARGINS_MM = {"v1": 15.0, "v10": 15.0, "GT": 3.0}
"""Minimum distance from the image edge. A bone that the edge truncates can be mistaken for its joint."""
_MAX_NECK_LENGTH_MM = 70.0
"""Maximum distance from the tip of the trochanter to the femoral head. A more distant head is a false detection."""
_HIGH_SD_MM, _MIN_PROBABILITY_AT_HIGH_SD = 1.5, 0.9
_CENTRE_SD_MM = 1.0
_DEFINITION_SD_MM = dict.fromkeys(KNEE_LINES + _ANKLE_LINE, 0.15) | {"v4": 0.3, "v7": 0.3, "HT": 0.5}
"""Error due to the ambiguity of a landmark's definition. It is larger for a centre than for an edge."""
_HEAD_TOP_ERROR = {"HT": (0.0, 1.5)}
CORRELATED_ERRORS = [
    _HEAD_TOP_ERROR | rename_as_contralateral(_HEAD_TOP_ERROR),
    *(dict.fromkeys(("v4", "v7"), shift) for shift in ((_CENTRE_SD_MM, 0.0), (0.0, _CENTRE_SD_MM))),
]
"""The errors of the two knee centres add up in HKA. The errors of the two femoral head tops cancel in LLD."""
_MANUAL_EDGE_SD_MM = 0.35
_CUP_SD_MM = 2.5
_UNRECOGNISED_REASONS = {
    "hip": "The femoral head is out of view or cannot be made out.",
    "knee": "The knee cannot be made out, or is not seen from the front.",
    "ankle": "The ankle joint is out of view or cannot be made out.",
    "femur": "The femoral shaft cannot be made out.",
    "tibia": "The tibial shaft cannot be made out.",
}


def is_confirmed_leg(leg: RefinedLeg) -> bool:
    """Return whether the refiner recognises at least two of the three joints of `leg`."""
    return sum(leg.regions[joint].joint_probability >= MIN_PROBABILITY for joint in JOINTS) >= 2


def compute_landmark_sds(leg: RefinedLeg) -> dict[str, Floats]:
    """Return the independent (x, y) standard deviations of each landmark, in millimetres at the nominal leg length."""
    sds = {name: compute_landmark_sd(name, estimate) for name, estimate in leg.landmarks.items()}
    return sds | ({"HT": np.hypot(leg.landmarks["HT"].sd_mm, _CUP_SD_MM)} if TOTAL_HIP in leg.implants else {})


def compute_landmark_sd(name: str, estimate: LandmarkEstimate) -> Floats:
    """Return the standard deviations of `estimate`, including the ambiguity of the definition of landmark `name`."""
    return np.hypot(estimate.sd_mm, _DEFINITION_SD_MM.get(name, _CENTRE_SD_MM))


def get_manual_sd(name: str) -> tuple[float, float]:
    """Return the assumed (x, y) standard deviations, in millimetres, of the manually placed landmark `name`."""
    return _CENTRE_SD_MM, _MANUAL_EDGE_SD_MM if name in KNEE_LINES + _ANKLE_LINE else _CENTRE_SD_MM


def find_landmark_errors(leg: RefinedLeg, radiograph: Radiograph) -> dict[str, str]:
    """Return the rejection reason for each landmark of `leg` that must not be used."""
    pixel_mm = radiograph.max_pixel_size / leg.detection.units_per_mm
    if pixel_mm > _MAX_PIXEL_MM:
        return dict.fromkeys(leg.landmarks, "The image is too coarse to measure.")
    if not is_leg_shaped(leg.detection.joints):
        return dict.fromkeys(leg.landmarks, "The hip, knee and ankle that were found do not fit one leg.")
    errors: dict[str, str] = {}
    for region_name, prediction in leg.regions.items():
        unreliable = [name for name in prediction.landmarks if not _is_reliable(leg, name, radiograph)]
        if _is_unrecognised(prediction) or any(name in CENTRE_LANDMARKS for name in unreliable):
            errors |= dict.fromkeys(prediction.landmarks, _UNRECOGNISED_REASONS[region_name])
        else:
            errors |= {name: f"The {LONG_LEG.landmarks[name]} is out of view or unclear." for name in unreliable}
    neck_mm = math.dist(leg.points["v1"], leg.points["GT"]) / leg.detection.units_per_mm
    if "GT" not in errors and neck_mm > _MAX_NECK_LENGTH_MM:
        errors |= dict.fromkeys(leg.regions["hip"].landmarks, _UNRECOGNISED_REASONS["hip"])
    if PARTIAL_KNEE in leg.implants:
        errors = dict.fromkeys(KNEE_LINES, "A partial knee prosthesis hides the joint line.") | errors
    if pixel_mm > _MAX_JOINT_LINE_PIXEL_MM:
        return dict.fromkeys(KNEE_LINES + _ANKLE_LINE, "The image is too coarse to show the joint line.") | errors
    return errors


def _is_unrecognised(prediction: RegionPrediction) -> bool:
    """Return whether the joint probability is too low. The threshold is higher if the centre has a high SD.

    If noise hides a joint, the refiner can give another structure a moderate probability and a high SD.
    """
    has_high_sd = any(
        estimate.sd_mm[0] > _HIGH_SD_MM for name, estimate in prediction.landmarks.items() if name in CENTRE_LANDMARKS
    )
    return prediction.joint_probability < (_MIN_PROBABILITY_AT_HIGH_SD if has_high_sd else MIN_PROBABILITY)


def _is_reliable(leg: RefinedLeg, name: str, radiograph: Radiograph) -> bool:
    estimate, margin = leg.landmarks[name], _MARGINS_MM.get(name, 0) * leg.detection.units_per_mm
    if name in _SHAFTS and isinstance(radiograph, RectifiedPhoto) and not radiograph.is_between_sides(estimate.point):
        return False  # The refiner does not classify shafts, so it can mistake a film edge for one.
    return estimate.mass >= MIN_MASS and radiograph.contains_point(estimate.point, margin)
