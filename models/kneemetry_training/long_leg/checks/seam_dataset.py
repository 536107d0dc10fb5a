"""Training examples for the seam network: parts of legs with no seam, a correct seam or a faulty one."""

import cv2
import numpy as np

from kneemetry.analyses.long_leg import seams
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, build_affine, resample_image
from kneemetry_training.long_leg.checks.scenes import Scene
from kneemetry_training.long_leg.synthesis.detector import simulate_storage
from kneemetry_training.long_leg.synthesis.sprite import sample_smooth_noise
from kneemetry_training.long_leg.synthesis.stitching import Stitch, compute_seam_distance, stitch_exposures

TILE_SHAPE = (48, seams.STRIP_SHAPE[1])
_SCENE_MM = (230, 240)
_TILES_PER_SCENE = 8
_TOLERATED_MM, _MIN_FAULT_MM, _MAX_FAULT_MM = 1.5, 4.0, 50.0


def sample_seam_examples(scene: Scene, rng: np.random.Generator) -> list[tuple[FloatImage, Floats]]:
    """Return tiles of `scene`, each with a target per output row: 1 at a fault, NaN beside it, and otherwise 0."""
    pitch_mm = rng.uniform(0.9, 1.8)
    rows, columns = (round(size_mm / pitch_mm) for size_mm in _SCENE_MM)
    image = scene.render_view((rows, columns), pitch_mm, rng)
    if rng.random() < 0.6:  # The window of a whole radiograph leaves few grey levels for one part of it.
        image = simulate_storage(rng.uniform(0, 0.3) + rng.uniform(0.3, 0.7) * image, rng)
    return [_sample_tile(image, pitch_mm, rng) for _ in range(_TILES_PER_SCENE)]


def _sample_tile(image: FloatImage, pitch_mm: float, rng: np.random.Generator) -> tuple[FloatImage, Floats]:
    is_faulty = rng.random() < 0.5
    stitch = _sample_stitch(len(image) / 2 + rng.uniform(-35, 35) / pitch_mm, pitch_mm, rng, is_faulty=is_faulty)
    if rng.random() < (0.3 if is_faulty else 0.6):
        image = _mark_seam(stitch_exposures(image, _vary_exposure(image, rng), stitch), stitch, pitch_mm, rng)
    elif is_faulty:
        image = stitch_exposures(image, image, stitch)
    image = _add_image_edge(image, stitch, pitch_mm, rng)
    if rng.random() < 0.3:
        image = simulate_storage(image.clip(0, 1), rng)
    seam_row = rng.uniform(0.22, 0.78) * TILE_SHAPE[0]
    shear = np.array([[1, rng.normal(0, 0.04), 0], [0, 1, 0], [0, 0, 1]])
    scale = pitch_mm / seams.PITCH_MM * np.exp(rng.normal(0, 0.07, 2)) * (rng.choice((1, 1, 1, -1)), 1)
    to_tile = (
        build_affine((TILE_SHAPE[1] / 2 + rng.normal(0, 8), seam_row), scale=scale)
        @ shear
        @ build_affine((-image.shape[1] / 2, -stitch.row))
    )
    distances = np.abs((np.arange(TILE_SHAPE[0] // seams.STRIDE) + 0.5) * seams.STRIDE - seam_row)
    extent = seams.STRIDE + stitch.blend_rows * scale[1] / 2
    targets = np.where(distances < extent, 1, np.where(distances < extent + 2 * seams.STRIDE, np.nan, 0))
    tile = seams.prepare_seam_input(resample_image(image, to_tile, TILE_SHAPE))
    return tile, targets if is_faulty else np.zeros(len(targets))


def _sample_stitch(row: float, pitch_mm: float, rng: np.random.Generator, *, is_faulty: bool) -> Stitch:
    offsets_mm = rng.uniform(-_TOLERATED_MM, _TOLERATED_MM, 2) * (rng.random() < 0.4)
    if is_faulty:
        is_offset = ((True, False), (False, True), (True, True))[rng.choice(3, p=(0.25, 0.68, 0.07))]
        sizes_mm = _MIN_FAULT_MM + (_MAX_FAULT_MM - _MIN_FAULT_MM) * rng.random(2) ** (1.4, 1.4)
        offsets_mm = np.where(is_offset, sizes_mm * np.sign(rng.random(2) - (0.5, 0.3)), offsets_mm)
    offsets = offsets_mm / pitch_mm
    shift, lost_rows = (offsets.round() if rng.random() < 0.6 else offsets).tolist()
    # Blending makes a small vertical fault invisible. As examples, such faults would only teach false detections.
    is_blended = rng.random() < 0.2 and not (
        is_faulty and abs(offsets_mm[0]) < _MIN_FAULT_MM and abs(offsets_mm[1]) < 25
    )
    blend_rows = rng.uniform(3, 40) / pitch_mm if is_blended else 0
    return Stitch(round(row), shift, lost_rows, blend_rows, rng.normal(0, 0.02) if rng.random() < 0.25 else 0)


def _vary_exposure(image: FloatImage, rng: np.random.Generator) -> FloatImage:
    """Return `image` as another exposure shows it: with other noise, sharpness, scatter and tone curve."""
    strength, detail = rng.uniform(0.3, 1), image - cv2.GaussianBlur(image, (0, 0), 1)
    noise = (
        rng.uniform(0, 1.5) * float(np.median(np.abs(detail[::4, ::4]))) * rng.standard_normal(image.shape, np.float32)
    )
    toned = (image + rng.uniform(-0.8, 0.5) * detail + noise).clip(0, 1) ** np.exp(strength * rng.normal(0, 0.4))
    scatter = 0.05 * sample_smooth_noise(rng, image.shape, 90, 70) + rng.normal(0, 0.1)
    return np.asarray(toned * np.exp(strength * rng.normal(0, 0.3)) + strength * scatter, np.float32).clip(0, 1)


def _mark_seam(image: FloatImage, stitch: Stitch, pitch_mm: float, rng: np.random.Generator) -> FloatImage:
    """Add the edge of an imaging plate, which can hide the anatomy, and the band in which two plates overlap."""
    distance_mm = compute_seam_distance(image.shape, stitch) * pitch_mm
    if rng.random() < 0.7:
        line = ((rng.uniform(0.5, 2.5) - np.abs(distance_mm)) / pitch_mm + 0.5).clip(0, 1)
        opacity = (rng.uniform(0, 1.2) + 0.3 * sample_smooth_noise(rng, image.shape, 50, 60)).clip(0, 1)
        image = image + line * opacity * (np.float32(rng.random() < 0.85) - image)
    if rng.random() < 0.3:
        image = image + (np.abs(distance_mm - rng.normal(0, 8)) < rng.uniform(3, 15)) * np.float32(rng.normal(0, 0.05))
    return np.asarray(image, np.float32)


def _add_image_edge(image: FloatImage, stitch: Stitch, pitch_mm: float, rng: np.random.Generator) -> FloatImage:
    """Crop one side of `image`. Each exposure has its own unexposed border, which can step at a correct seam."""
    if rng.random() < 0.5:
        return image
    image = image.copy()
    view, seam_row = image[:, :: rng.choice((1, -1))], int(stitch.row)
    edge = round(image.shape[1] / 2 - rng.uniform(35, 100) / pitch_mm)
    for rows in (slice(seam_row), slice(seam_row, None)):
        if rng.random() < 0.4:
            view[rows, : edge + rng.integers(1, 8)] = rng.choice((0, 1, 1))
    view[:, :edge] = view[:, edge : edge + 1]
    return image
