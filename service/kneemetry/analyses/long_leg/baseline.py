"""Inference with the baseline HRNet of doi 10.1186/s13018-024-04658-3. The training code also imports this module.

This network does not detect legs or estimate confidence, so the finder and the refiner still do both.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kneemetry.analyses.baseline import MAX_DISAGREEMENT_MM, get_baseline_networks, get_validation_sds
from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.detection import LegDetection
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, apply_affine, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.refinement import LandmarkEstimate, RefinedLeg
from kneemetry.inference import Bundle

FIELD_HEIGHT_MM = 1.3 * preprocessing.NOMINAL_LEG_MM


def prepare_baseline_input(
    radiograph: Radiograph, polarity: int, leg: LegDetection, shape: tuple[int, int]
) -> tuple[FloatImage, Floats]:
    """Return a standardised image of `leg`, oriented as a left leg, and the transform from `radiograph` to it."""
    scale = shape[0] / FIELD_HEIGHT_MM / leg.units_per_mm
    centre = (leg.joints.min(axis=0) + leg.joints.max(axis=0)) / 2
    to_view = build_affine(np.divide(shape[::-1], 2), scale=(scale * leg.lateral_sign, scale)) @ build_affine(-centre)
    view = radiograph.resample_view(to_view, shape) * np.float32(polarity)
    return ((view - view.mean()) / view.std())[None], to_view


def undo_knee_centring(points: Mapping[str, Floats]) -> dict[str, Floats]:
    """Invert `preprocessing.adjust_knee_centres`, which halves each centre's offset from its joint line midpoint."""
    centred = preprocessing.adjust_knee_centres(points)
    return {name: point - 2 * (centred[name] - point) for name, point in points.items()}


def apply_baseline(leg: RefinedLeg, radiograph: Radiograph, polarity: int, bundle: Bundle) -> RefinedLeg:
    """Return `leg` with its landmarks replaced by the predictions of the baseline networks in `bundle`, if any.

    A landmark that is further than `MAX_DISAGREEMENT_MM` from the refiner's gets zero mass, so it is withheld.
    """
    for network_name, network in get_baseline_networks(bundle).items():
        image, to_view = prepare_baseline_input(radiograph, polarity, leg.detection, network.shape[1:])
        view_points = bundle.run_network(network_name, image[None])["points"][0]
        predictions = apply_affine(preprocessing.invert_matrix(to_view), view_points)
        max_distance, sds = MAX_DISAGREEMENT_MM * leg.detection.units_per_mm, get_validation_sds(network)
        predicted_points = dict(zip(network.landmarks, predictions, strict=True))
        accepted = {
            name: predicted_points[name]
            for name in sds
            if math.dist(predicted_points[name], leg.points[name]) <= max_distance
        }
        points = undo_knee_centring(leg.points | accepted)
        estimates = {name: replace(leg.landmarks[name], mass=0.0) for name in sds}
        estimates |= {name: LandmarkEstimate(points[name], sds[name], leg.landmarks[name].mass) for name in accepted}
        leg = _replace_estimates(leg, estimates)
    return leg


def _replace_estimates(leg: RefinedLeg, estimates: Mapping[str, LandmarkEstimate]) -> RefinedLeg:
    regions = {
        region_name: replace(
            prediction,
            landmarks={name: estimates.get(name, estimate) for name, estimate in prediction.landmarks.items()},
        )
        for region_name, prediction in leg.regions.items()
    }
    return replace(leg, regions=regions)
