"""Simulation of phone photos of a film on a light box or a screen."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags
from PIL import Image as pillow

from kneemetry.analyses.long_leg.camera import FULL_FRAME_DIAGONAL_MM, build_rotation_matrix
from kneemetry.analyses.long_leg.preprocessing import (
    FloatImage,
    Floats,
    apply_affine,
    apply_homography,
    build_affine,
    get_corners,
)
from kneemetry_training.long_leg.synthesis.detector import simulate_storage
from kneemetry_training.long_leg.synthesis.sprite import sample_smooth_noise

_MAX_TILT_DEGREES = 25
_MAX_HANGING_DEGREES = 6
_PORTRAIT_SHAPE, _LANDSCAPE_SHAPE = (2000, 1500), (1500, 2000)


class SimulatedPhoto(NamedTuple):
    """A simulated photo and its camera geometry."""

    image: FloatImage
    film_to_photo: Floats
    """The homography from film pixels to photo pixels."""
    focal_mm: float
    """The 35 mm equivalent focal length."""


def simulate_photo(film: FloatImage, shape: tuple[int, int], rng: np.random.Generator) -> SimulatedPhoto:
    """Render a photo of `shape` in which the complete `film` (values from 0 to 1) fills 50 to 95% of the height."""
    focal_mm, size = rng.uniform(24, 36), np.array(shape[::-1])
    focal = focal_mm / FULL_FRAME_DIAGONAL_MM * float(np.hypot(*shape))
    camera_rotation = build_rotation_matrix(
        np.array([*rng.uniform(-_MAX_TILT_DEGREES, _MAX_TILT_DEGREES, 2), rng.normal(0, 4)])
    )
    offset = rng.normal(0, 0.04, 2) * size / focal
    distance, min_margin = focal * len(film) / shape[0] / rng.uniform(0.5, 0.95), -1.0
    while min_margin < 0:
        camera_pose = np.c_[camera_rotation[:, :2], np.array([*offset, 1]) * distance]
        film_to_camera = camera_pose @ build_affine(-np.array(film.shape[::-1]) / 2)
        film_to_photo = build_affine(size / 2, scale=focal) @ film_to_camera
        projected_corners = apply_homography(film_to_photo, get_corners(film.shape))
        min_margin, distance = float(np.min([projected_corners - 2, size - 2 - projected_corners])), distance * 1.03
    image = _render_background(shape, rng)
    for panel, grey in _sample_mount_panels(film.shape, rng):
        _fill_polygon(image, apply_homography(film_to_photo, panel), grey)
    displayed_film = rng.uniform(0.01, 0.12) + rng.uniform(0.4, 0.9) * film ** rng.uniform(0.8, 1.3)
    image = _composite_film(image, displayed_film.astype(np.float32), film_to_photo)
    return SimulatedPhoto(add_photo_artefacts(image, shape[0], rng), film_to_photo, focal_mm)


def write_photo(film: FloatImage, path: Path, rng: np.random.Generator) -> SimulatedPhoto:
    """Write a 3-megapixel JPEG photo of `film` to `path`.

    Half of the photos are tinted and stored rotated, with EXIF orientation and focal length. The others have no tags,
    and half of those are greyscale.
    """
    photo = simulate_photo(
        (film - film.min()) / np.ptp(film), _PORTRAIT_SHAPE if rng.random() < 0.8 else _LANDSCAPE_SHAPE, rng
    )
    image = pillow.fromarray((photo.image[..., None] * rng.uniform(215, 255, 3)).astype(np.uint8))
    exif = pillow.Exif()
    if (variant := rng.random()) < 0.25:
        image = image.convert("L")
    elif variant >= 0.5:
        image, exif[ExifTags.Base.Orientation] = image.transpose(pillow.Transpose.ROTATE_90), 6
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = round(photo.focal_mm)
    image.save(path, quality=int(rng.integers(75, 95)), exif=exif)
    return photo


def simulate_photo_patch(image: FloatImage, pitch_mm: float, rng: np.random.Generator) -> FloatImage:
    """Return `image`, a part of a radiograph with pixels of `pitch_mm`, as a photo shows it after rectification."""
    dimmed = simulate_storage(image, rng) * rng.uniform(0.3, 1)
    return add_photo_artefacts(dimmed, rng.uniform(1100, 2000) / pitch_mm, rng)


def add_photo_artefacts(image: FloatImage, photo_rows: float, rng: np.random.Generator) -> FloatImage:
    """Add uneven lighting, glare, moire, blur and noise to `image`, which is part of a photo of `photo_rows` rows."""
    ys, xs = np.indices(image.shape, np.float32)
    image = image * (
        1 - rng.uniform(0, 0.2) * (1 + np.tanh(sample_smooth_noise(rng, image.shape, photo_rows, photo_rows)))
    )
    for _ in range(rng.integers(4)):
        (x, y), (width, height) = rng.random(2) * image.shape[::-1], rng.uniform(0.02, 0.2, 2) * photo_rows
        glare = np.exp(-(((xs - x) / width) ** 2 + ((ys - y) / height) ** 2).clip(max=30))
        image += rng.uniform(0.05, 0.6) * glare * (1.05 - image)
    if rng.random() < 0.4:
        frequency_x, frequency_y = rng.normal(0, 0.6, 2).tolist()
        image *= 1 + rng.uniform(0, 0.04) * np.sin(
            frequency_x * xs + frequency_y * ys + 2 * sample_smooth_noise(rng, image.shape, 60, 60)
        )
    image = np.asarray(cv2.GaussianBlur(image, (0, 0), 0.3 + rng.uniform(0, 0.0007) * photo_rows))
    return np.asarray((image + rng.uniform(0, 0.015) * rng.standard_normal(image.shape, np.float32)).clip(0, 1))


def _render_background(shape: tuple[int, int], rng: np.random.Generator) -> FloatImage:
    """Render a textured wall with randomly oriented rectangles."""
    mean, amplitude = rng.uniform(0.05, 0.8), rng.uniform(0, 0.15)
    background = mean + amplitude * sample_smooth_noise(rng, shape, *rng.uniform(0.05, 0.6, 2) * shape[0])
    for _ in range(rng.integers(9)):
        transform = build_affine(
            rng.random(2) * shape[::-1], rng.normal(0, rng.choice((4, 40))), rng.uniform(0.01, 0.6, 2)
        )
        _fill_polygon(
            background, apply_affine(transform, get_corners((shape[0], shape[0])) - shape[0] / 2), rng.random()
        )
    texture = sample_smooth_noise(rng, shape, *np.exp(rng.uniform(0, np.log(0.05 * shape[0]), 2)))
    return np.asarray(background + rng.uniform(0, 0.3) ** 2 * texture, np.float32)


def _sample_mount_panels(shape: tuple[int, ...], rng: np.random.Generator) -> list[tuple[Floats, float]]:
    """Return the corners and grey level of each rectangle behind the film, from back to front.

    The rectangles form a light box or a screen. The list is empty for a film with no mount. Half of the light
    boxes are rotated against the film by up to `_MAX_HANGING_DEGREES`, so the film can overlap their rim.
    """
    mount_type, size = rng.integers(3), np.array(shape[::-1])
    margins = rng.uniform(0.01, (0.35, 0.06) if mount_type == 1 else (0.6, 0.06), (2, 2)) * shape[0]
    outline = get_corners((1, 1)) * (size + margins.sum(axis=0)) - margins[0]
    rim = (2 * get_corners((1, 1)) - 1) * rng.uniform(0.01, 0.06) * shape[0]
    if mount_type == 0:
        return []
    if mount_type == 1:
        degrees = rng.uniform(-_MAX_HANGING_DEGREES, _MAX_HANGING_DEGREES) if rng.random() < 0.5 else 0.0
        rotation = build_affine(size / 2, degrees) @ build_affine(-size / 2)
        return [
            (apply_affine(rotation, outline + rim), rng.uniform(0.1, 0.7)),
            (apply_affine(rotation, outline), rng.uniform(0.8, 1)),
        ]
    buttons = [
        (outline[0] + rng.random(2) * (margins[0, 0], shape[0]) + get_corners((1, 1)) * extent, rng.uniform(0.1, 0.9))
        for extent in rng.uniform(0.004, (0.15, 0.04), (rng.integers(20), 2)) * shape[0]
    ]
    return [(outline + rim, rng.uniform(0.03, 0.4)), (outline, rng.uniform(0.01, 0.2)), *buttons]


def _fill_polygon(image: FloatImage, outline: Floats, grey: float) -> None:
    mask = np.zeros(image.shape, np.uint8)
    cv2.fillConvexPoly(mask, (16 * outline[[0, 1, 3, 2]] - 8).round().astype(np.int32), 255, cv2.LINE_AA, 4)
    image += (np.float32(grey) - image) * mask / 255


def _composite_film(image: FloatImage, film: FloatImage, film_to_photo: Floats) -> FloatImage:
    height = float(np.ptp(apply_homography(film_to_photo, get_corners(film.shape))[:, 1]))
    size = np.maximum(np.array(film.shape[::-1]) * min(1, 1.3 * height / len(film)), 2).round().astype(int)
    downsampled = cv2.resize(film, size.tolist(), interpolation=cv2.INTER_AREA)
    matrix = build_affine(-0.5) @ film_to_photo @ build_affine(scale=film.shape[::-1] / size) @ build_affine(0.5)
    warped, alpha = (
        cv2.warpPerspective(layer, matrix, image.shape[::-1]) for layer in (downsampled, np.ones_like(downsampled))
    )
    return np.asarray(warped + (1 - alpha) * image, np.float32)
