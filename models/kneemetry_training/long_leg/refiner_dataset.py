"""Training examples for the refiner."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import (
    CropRegion,
    FloatImage,
    Floats,
    apply_affine,
    build_affine,
    invert_matrix,
)
from kneemetry_training.long_leg.pseudo_labels import RealJoint
from kneemetry_training.long_leg.synthesis.body import SyntheticBody
from kneemetry_training.long_leg.synthesis.canvas import WorldCanvas
from kneemetry_training.long_leg.synthesis.detector import RadiographSubject, render_radiograph, simulate_storage
from kneemetry_training.long_leg.synthesis.knee_types import KneeType, sample_knee_type
from kneemetry_training.long_leg.synthesis.photos import simulate_photo_patch
from kneemetry_training.long_leg.synthesis.sprite_cache import SpriteCache

_REGION_PROBABILITIES = (0.25, 0.5, 0.2, 0.05)
_NEGATIVE_PROBABILITIES = {
    preprocessing.HIP: 0.14,
    preprocessing.KNEE: 0.04,
    preprocessing.ANKLE: 0.06,
    preprocessing.SHAFT: 0.0,
}
_HIP_HARD_NEGATIVE_OFFSETS = ((-30, -90), (-75, -40), (-25, 80))
"""The offsets in millimetres from the hip to the structures most similar to it: sacroiliac joint, bladder, ischium."""
_MISSING_POINT = np.full(2, np.nan)
_CROP_SHAPE = (preprocessing.CROP_PIXELS, preprocessing.CROP_PIXELS)


class RefinerExample(NamedTuple):
    """An input crop of the refiner and its targets."""

    image: FloatImage
    points: Floats
    """One point for each of `preprocessing.LANDMARKS`, or NaN if the landmark is not visible."""
    findings: Floats


def sample_synthetic_crop(sprite_cache: SpriteCache, rng: np.random.Generator) -> RefinerExample:
    """Sample a crop near one region of a left leg, from a radiograph of random resolution, or a negative example."""
    region = preprocessing.REGIONS[rng.choice(len(preprocessing.REGIONS), p=_REGION_PROBABILITIES)]
    knee_type = sample_knee_type(rng) if region is preprocessing.KNEE else KneeType.NATIVE
    body = SyntheticBody.sample_random(sprite_cache, rng, {1: knee_type})
    hidden_names = ("v6", "v8") if knee_type is KneeType.PARTIAL else ()
    landmarks = {name: point for name, point in body.legs[0].landmarks.items() if name not in hidden_names}
    return _sample_crop(
        body, landmarks, region, knee_type, rng, is_negative=rng.random() < _NEGATIVE_PROBABILITIES[region]
    )


def sample_real_crop(joint: RealJoint, rng: np.random.Generator) -> RefinerExample:
    """Sample a crop of `joint`.

    Negative examples are twice as frequent as for synthetic crops. Otherwise the network would classify any real
    texture as a joint.
    """
    return _sample_crop(
        joint,
        joint.sprite.landmarks,
        joint.region,
        KneeType.NATIVE,
        rng,
        is_negative=rng.random() < 2 * _NEGATIVE_PROBABILITIES[joint.region],
    )


def _sample_crop(
    subject: RadiographSubject,
    landmarks: Mapping[str, Floats],
    region: CropRegion,
    knee_type: KneeType,
    rng: np.random.Generator,
    *,
    is_negative: bool,
) -> RefinerExample:
    hip, knee, ankle = subject.joints
    if region is preprocessing.SHAFT:
        view, landmarks = _sample_shaft_view(landmarks, rng)
    else:
        targets = {
            preprocessing.HIP: (hip, knee - hip),
            preprocessing.KNEE: (knee, ankle - hip),
            preprocessing.ANKLE: (ankle, ankle - knee),
        }
        view = _sample_view(region, *targets[region], rng, is_negative=is_negative)
    is_visible = not is_negative and knee_type is not KneeType.LATERAL_VIEW
    world_points = (
        landmarks.get(name, _MISSING_POINT) if is_visible and name in region.landmarks else _MISSING_POINT
        for name in preprocessing.LANDMARKS
    )
    points = apply_affine(view, list(world_points))
    points[((points < 2) | (points > preprocessing.CROP_PIXELS - 2)).any(axis=1)] = np.nan
    implants = {
        preprocessing.TOTAL_KNEE: knee_type is KneeType.PROSTHESIS,
        preprocessing.PARTIAL_KNEE: knee_type is KneeType.PARTIAL,
        preprocessing.TOTAL_HIP: "cup" in landmarks and region is preprocessing.HIP,
    }
    findings = [float(is_visible and joint == region.name) for joint in preprocessing.JOINTS]
    findings += [implants[name] if is_visible else np.nan for name in preprocessing.IMPLANTS]
    return RefinerExample(
        preprocessing.prepare_refiner_input(_render_crop(subject, view, rng)), points, np.array(findings, np.float64)
    )


def _sample_view(
    region: CropRegion, target: Floats, distal: Floats, rng: np.random.Generator, *, is_negative: bool
) -> Floats:
    """Return a random world-to-crop transform near `target`.

    A negative view is far from `target`, is rotated by a multiple of 90°, or shows a mirrored hip.
    """
    offset = rng.normal(0, 9 if region is preprocessing.SHAFT or rng.random() < 0.22 else 3, 2)
    if region is not preprocessing.SHAFT and rng.random() < 0.1:
        offset = rng.uniform(-42, 42, 2) * region.pitch_mm * 1.2
    mirrored = is_negative and region is preprocessing.HIP and rng.random() < 0.2
    rotation = rng.choice((90, 180, 180, 270)) if is_negative and rng.random() < 0.2 else 0
    if is_negative and not mirrored and not rotation:
        offset = apply_affine(build_affine(degrees=rng.choice((0, 180)) + rng.normal(0, 40)), (0, rng.uniform(70, 150)))
        if region is preprocessing.HIP and rng.random() < 0.7:
            offset = rng.normal(_HIP_HARD_NEGATIVE_OFFSETS[rng.integers(len(_HIP_HARD_NEGATIVE_OFFSETS))], 10)
    distal = apply_affine(build_affine(degrees=rng.normal(rotation, 3.5)), distal)
    return region.compute_crop_transform(target + offset, distal, np.exp(rng.normal(0.02, 0.075)), mirrored=mirrored)


def _sample_shaft_view(landmarks: Mapping[str, Floats], rng: np.random.Generator) -> tuple[Floats, dict[str, Floats]]:
    """Return a view of a shaft, and its landmark: the point where the shaft axis crosses the centre row of the crop."""
    name, upper, lower = ("v2", "v1", "v4") if rng.random() < 0.67 else ("v9", "v7", "v10")
    view = _sample_view(
        preprocessing.SHAFT, landmarks[name], landmarks[lower] - landmarks[upper], rng, is_negative=False
    )
    xs, ys = apply_affine(view, [landmarks[f"{name}_above"], landmarks[name], landmarks[f"{name}_below"]]).T
    centre_row = preprocessing.CROP_PIXELS / 2
    return view, {"shaft": apply_affine(invert_matrix(view), (np.interp(centre_row, ys, xs), centre_row))}


def _render_crop(subject: RadiographSubject, view: Floats, rng: np.random.Generator) -> FloatImage:
    """Render the part of an upright radiograph that `view` covers, and resample it.

    The crop may include an image edge.
    """
    world_corners = apply_affine(invert_matrix(view), preprocessing.get_corners(_CROP_SHAPE))
    low, high = world_corners.min(axis=0) - 3, world_corners.max(axis=0) + 3
    pitch = max(rng.triangular(0.2, 0.6, 2.2), 0.7 * (high - low).max() / preprocessing.CROP_PIXELS)
    centre = (low + high) / 2
    if rng.random() < 0.25:
        axis, edge_distance = int(rng.random() < 0.4), rng.uniform(25, 55)
        if rng.random() < 0.5:
            low[axis] = max(low[axis], centre[axis] - edge_distance)
        else:
            high[axis] = min(high[axis], centre[axis] + edge_distance)
    columns, rows = np.ceil((high - low) / pitch).astype(int).tolist()
    canvas = WorldCanvas(build_affine(scale=1 / pitch) @ build_affine(-low), (rows, columns))
    image = render_radiograph(subject, canvas, rng)
    if rng.random() < 0.12:
        np.rot90(image, int(rng.integers(4)))[:3] = rng.choice((0, 1))
    if rng.random() < 0.2:
        image = simulate_photo_patch(image, pitch, rng)
    return preprocessing.resample_image(
        simulate_storage(image, rng), view @ invert_matrix(canvas.to_pixels), _CROP_SHAPE
    )
