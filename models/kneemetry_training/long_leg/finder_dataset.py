"""Training examples for the finder."""

from typing import NamedTuple

import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, apply_affine, apply_homography, build_affine
from kneemetry_training.long_leg.synthesis.body import SyntheticBody
from kneemetry_training.long_leg.synthesis.canvas import WorldCanvas
from kneemetry_training.long_leg.synthesis.detector import render_radiograph, simulate_storage
from kneemetry_training.long_leg.synthesis.knee_types import sample_knee_type
from kneemetry_training.long_leg.synthesis.photos import simulate_photo
from kneemetry_training.long_leg.synthesis.sprite_cache import SpriteCache

COLUMN_COUNT = 128
_PHOTO_COLUMN_COUNT = 240


class FinderExample(NamedTuple):
    """An input image of the finder and its target joints."""

    image: FloatImage
    joints: Floats
    """The (x, y) of the right and then the left hip, knee and ankle. NaN marks a joint that must not be detected."""


def sample_finder_example(sprite_cache: SpriteCache, rng: np.random.Generator) -> FinderExample:
    """Sample a complete or partial radiograph, or a photo of one.

    A negative example has inverted polarity or is upside down, and all its joints are NaN.
    """
    body = SyntheticBody.sample_random(sprite_cache, rng, {-1: sample_knee_type(rng), 1: sample_knee_type(rng)})
    pixels, joints = _render_overview(body, rng)
    pixels, joints = (_convert_to_photo if rng.random() < 0.35 else _pad_to_input_width)(pixels, joints, rng)
    if (negative_draw := rng.random()) < 0.08:
        pixels, joints = -pixels if negative_draw < 0.045 else pixels[::-1, ::-1], joints * np.nan
    image, excess = preprocessing.prepare_finder_input(pixels), pixels.shape[1] - COLUMN_COUNT
    if excess < 0:
        return FinderExample(np.pad(image, ((0, 0), (0, 0), (0, -excess))), joints)
    left = excess // 2 if rng.random() < 0.9 else rng.integers(excess + 1)
    return FinderExample(
        image[..., left : left + COLUMN_COUNT], _mask_outside_image(joints - (left, 0), (len(pixels), COLUMN_COUNT))
    )


def _render_overview(body: SyntheticBody, rng: np.random.Generator) -> tuple[FloatImage, Floats]:
    top, bottom = -rng.uniform(40, 200) - 350 * rng.random() ** 2, 830 + 300 * rng.random() ** 2
    if rng.random() < 0.15:
        top = rng.uniform(-300, 680)
        bottom = top + rng.uniform(280, 750)
    pitch = (bottom - top) / preprocessing.FINDER_ROWS
    leg, is_unilateral = body.legs[rng.integers(2)], rng.random() < 0.5
    width = min(rng.uniform(150, 280) if is_unilateral else rng.uniform(330, 520), 160 * pitch)
    shape = (preprocessing.FINDER_ROWS, round(width / pitch))
    centre_x = (leg.joints[:, 0].mean() if is_unilateral or width < 300 else 0) + rng.normal(0, 12)
    transform = build_affine(np.array(shape[::-1]) / 2, rng.normal(0, 1.5), np.array([rng.normal(1, 0.05), 1]) / pitch)
    canvas = WorldCanvas(transform @ build_affine((-centre_x, -(top + bottom) / 2)), shape)
    pixels = render_radiograph(body, canvas, rng)
    if rng.random() < 0.4:  # Add an unexposed border.
        pixels[: rng.integers(len(pixels)), : rng.integers(1, 3)] = rng.uniform(0.5, 1)
        pixels[: rng.integers(3)] = rng.uniform(0.5, 1)
    joints = apply_affine(canvas.to_pixels, np.vstack([leg.joints for leg in body.legs]))
    return simulate_storage(pixels, rng) if rng.random() < 0.3 else pixels, _mask_outside_image(joints, shape)


def _mask_outside_image(joints: Floats, shape: tuple[int, int]) -> Floats:
    return np.where(((joints < 0) | (joints > shape[::-1])).any(axis=1, keepdims=True), np.nan, joints)


def _convert_to_photo(radiograph: FloatImage, joints: Floats, rng: np.random.Generator) -> tuple[FloatImage, Floats]:
    photo = simulate_photo(radiograph, (preprocessing.FINDER_ROWS, _PHOTO_COLUMN_COUNT), rng)
    return photo.image, apply_homography(photo.film_to_photo, joints)


def _pad_to_input_width(radiograph: FloatImage, joints: Floats, rng: np.random.Generator) -> tuple[FloatImage, Floats]:
    """Pad `radiograph` with a constant or with its edge values, to a width that the finder accepts."""
    extra_columns = rng.integers(48) if rng.random() < 0.3 else 0
    padding = preprocessing.compute_finder_width(radiograph.shape[1] + extra_columns) - radiograph.shape[1]
    widths = ((0, 0), (padding // 2, padding - padding // 2))
    if rng.random() < 0.7:
        return np.pad(radiograph, widths, mode="edge"), np.add(joints, (padding // 2, 0))
    return np.pad(radiograph, widths, constant_values=rng.choice((0, 0, 1))), np.add(joints, (padding // 2, 0))
