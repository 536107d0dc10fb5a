"""Refinement of the four joint-line landmarks of a native knee on one enlarged patch per compartment."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, apply_affine, build_affine
from kneemetry.analyses.long_leg.refinement import (
    MIN_MASS,
    MIN_PROBABILITY,
    LandmarkEstimate,
    LandmarkRefiner,
    RegionPrediction,
)

NETWORK = "joint_lines"
PITCH_MM = 0.45
PATCH_SHAPE = (56, 88)
STRIDE = 4
COMPARTMENTS = (("v5", "v8"), ("v3", "v6"))
"""The condyle and the plateau landmark of the medial and of the lateral compartment."""
_ERROR_CORRELATION = 0.65
"""The correlation between the errors of the two networks on synthetic knees."""


def compute_patch_transform(points: Mapping[str, Floats], compartment: int, units_per_mm: float) -> Floats:
    """Return the transform to the patch of `compartment`, with lateral to the right and the joint line horizontal."""
    lateral = points["v3"] + points["v6"] - points["v5"] - points["v8"]
    lateral = lateral / np.linalg.norm(lateral)
    to_joint = np.eye(3)
    to_joint[:2, :2] = lateral, np.array([-lateral[1], lateral[0]]) * np.sign(lateral[0])
    centre = np.mean([points[name] for name in COMPARTMENTS[compartment]], axis=0)
    to_patch = build_affine(np.divide(PATCH_SHAPE[::-1], 2), scale=1 / (PITCH_MM * units_per_mm))
    return np.asarray(to_patch @ to_joint @ build_affine(-centre))


def prepare_patch_input(patch: FloatImage, compartment: int) -> FloatImage:
    """Return the contrast channels of `patch`, and a constant channel that identifies `compartment`."""
    identifier = np.full((1, *PATCH_SHAPE), 2 * compartment - 1, np.float32)
    return np.concatenate([preprocessing.normalise_contrast(patch, 4.5), identifier])


def refine_knee(knee: RegionPrediction, units_per_mm: float, refiner: LandmarkRefiner) -> RegionPrediction:
    """Return `knee` with the heights of its joint-line landmarks combined with those that the network traces.

    A prosthesis, and a knee that `refiner` did not find, stay unchanged. So does every knee if the bundle has no such
    network: the refiner of a fine-tuned bundle follows the conventions of its site.
    """
    is_found = all(knee.landmarks[name].mass >= MIN_MASS for names in COMPARTMENTS for name in names)
    has_prosthesis = max(knee.implant_probabilities.values()) >= MIN_PROBABILITY
    if NETWORK not in refiner.bundle.manifest.networks or has_prosthesis or not is_found:
        return knee
    points = {name: estimate.point for name, estimate in knee.landmarks.items()}
    transforms = [compute_patch_transform(points, index, units_per_mm) for index in range(len(COMPARTMENTS))]
    patches = [
        prepare_patch_input(
            refiner.radiograph.resample_view(transform, PATCH_SHAPE) * np.float32(refiner.polarity), index
        )
        for index, transform in enumerate(transforms)
    ]
    outputs = refiner.bundle.run_network(NETWORK, np.stack(patches))
    estimates = {
        name: _combine_estimates(knee.landmarks[name], transform, rows, spreads)
        for names, transform, *traces in zip(COMPARTMENTS, transforms, outputs["rows"], outputs["spreads"], strict=True)
        for name, rows, spreads in zip(names, *traces, strict=True)
    }
    return replace(knee, landmarks=knee.landmarks | estimates)


def _combine_estimates(
    estimate: LandmarkEstimate, to_patch: Floats, rows: FloatImage, spreads: FloatImage
) -> LandmarkEstimate:
    """Return the inverse-variance mean of `estimate` and the traced surface in its column of the patch.

    Their disagreement adds to the variance.
    """
    x, y = apply_affine(to_patch, estimate.point)
    columns = (np.arange(len(rows)) + 0.5) * STRIDE
    heights = np.array([y, np.interp(x, columns, rows)])
    sds_mm = np.array([estimate.sd_mm[1], np.interp(x, columns, spreads) * PITCH_MM])
    weights = sds_mm**-2 / (sds_mm**-2).sum()
    first, second = weights * sds_mm
    variance = first**2 + second**2 + 2 * _ERROR_CORRELATION * first * second
    variance += weights.prod() * (PITCH_MM * np.ptp(heights)) ** 2
    point = apply_affine(preprocessing.invert_matrix(to_patch), (x, weights @ heights))
    return replace(estimate, point=point, sd_mm=np.array([estimate.sd_mm[0], np.sqrt(variance)]))
