"""Simulation of radiograph acquisition: foreign objects, detector response and display processing."""

import string
from typing import Protocol

import cv2
import numpy as np

from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, apply_affine
from kneemetry_training.long_leg.synthesis.canvas import WorldCanvas


class RadiographSubject(Protocol):
    """Anatomy that `render_radiograph` can image."""

    @property
    def joints(self) -> Floats:
        """The world positions of the hip, knee and ankle of one leg."""

    def render_attenuation(self, canvas: WorldCanvas, rng: np.random.Generator) -> FloatImage: ...


def render_radiograph(subject: RadiographSubject, canvas: WorldCanvas, rng: np.random.Generator) -> FloatImage:
    """Return a radiograph of `subject` on `canvas`, with values from 0 to 1 and bright bone."""
    attenuation = subject.render_attenuation(canvas, rng) + _render_foreign_objects(subject.joints, canvas, rng)
    scatter = np.exp(-rng.uniform(2.6, 7))
    signal = -np.log(np.exp(-attenuation.clip(-1, 20)) + np.float32(scatter))
    noise_sd = np.exp(rng.uniform(np.log(0.0008), np.log(0.012))) / max(canvas.pitch, 0.6)
    signal += _render_markings(canvas, rng) * np.exp(-signal * rng.uniform(0, 0.4))
    blurred = _blur_signal(signal, rng)
    signal = blurred + noise_sd * np.exp(0.35 * signal) * rng.standard_normal(canvas.shape, np.float32)
    return _apply_display_processing(_add_stitching_seams(signal, canvas, rng), canvas, rng)


def simulate_storage(image: FloatImage, rng: np.random.Generator) -> FloatImage:
    """Return `image` after random quantisation to fewer grey levels and random JPEG compression."""
    if rng.random() < 0.25:
        return image
    grey = (image * rng.uniform(70, 255)).round().astype(np.uint8)
    if rng.random() < 0.65:
        encoded = cv2.imencode(".jpg", grey, (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(65, 98))))[1]
        grey = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
    return np.asarray(grey / 255, np.float32)


def _render_foreign_objects(joints: Floats, canvas: WorldCanvas, rng: np.random.Generator) -> FloatImage:
    """Return the attenuation of a random gonad shield, lead apron, wedge filter, calibration ball and footstep."""
    total, x, y = canvas.create_zeros(), canvas.x, canvas.y
    if canvas.top < 150 and rng.random() < 0.5:
        centre, radius = rng.normal((0, -10), (18, 40)), rng.uniform(22, 38)
        lobes = centre + radius * np.array([(-0.9, -0.5), (0.9, -0.5), (0, 0.9)]) * rng.choice((-1, 1))
        distance = np.minimum.reduce([np.hypot(x - centre_x, y - centre_y) for centre_x, centre_y in lobes.tolist()])
        total += ((radius - distance) / rng.uniform(1, 5)).clip(0, 1) * rng.uniform(0.5, 4)
    if rng.random() < 0.4:
        total += ((rng.uniform(-260, -25) - y) / rng.uniform(4, 35)).clip(0, 1) * rng.uniform(1, 5)
    if rng.random() < 0.4:
        total += ((y - rng.uniform(50, 450)) / rng.uniform(20, 600)).clip(0, 1) * rng.uniform(0.3, 2)
    if rng.random() < 0.1:
        centre_x, centre_y = (joints[rng.integers(2)] + rng.normal(0, 60, 2)).tolist()
        total += 3 * np.sqrt((1 - (np.square(x - centre_x) + np.square(y - centre_y)) / 14**2).clip(0))
    if rng.random() < 0.6:
        floor = float(joints[2, 1]) + rng.uniform(60, 120)
        total += canvas.render_line(y - floor - 40, rng.uniform(30, 90)) * rng.uniform(0.5, 4)
    return total


def _render_markings(canvas: WorldCanvas, rng: np.random.Generator) -> FloatImage:
    """Return the signal of a random wire grid, ruler and lead letters."""
    total = canvas.create_zeros()
    if rng.random() < 0.55:
        step, strength, skew = rng.uniform(45, 62), np.exp(rng.uniform(-2.6, 0.4)), rng.normal(0, 0.015)
        for position in (canvas.x + skew * canvas.y, canvas.y - skew * canvas.x):
            steps = (position + rng.uniform(0, 2 * step)) / step
            nearest = np.rint(steps)
            line_weight = 1 - rng.uniform(0, 1.4) * np.abs(nearest / 2 - np.rint(nearest / 2))
            total += canvas.render_line((steps - nearest) * step, 0.8) * line_weight * strength
    if rng.random() < 0.5:
        total += _render_ruler(canvas, rng.normal(0, 15 if rng.random() < 0.7 else 100), rng) * rng.uniform(0.1, 1)
    if rng.random() < (0.8 if canvas.pitch > 2 else 0.1):
        letters = np.zeros(canvas.shape, np.uint8)
        text = "".join(rng.choice(list(string.ascii_uppercase), rng.integers(1, 4)))
        position = (rng.random(2) * canvas.shape[::-1]).astype(int).tolist()
        cv2.putText(
            letters,
            text,
            position,
            cv2.FONT_HERSHEY_SIMPLEX,
            rng.uniform(0.4, 1.2) / canvas.pitch,
            255,
            1 + int(2 / canvas.pitch),
        )
        total += letters * np.float32(rng.uniform(0.3, 2.5) / 255)
    return total


def _render_ruler(canvas: WorldCanvas, centre_x: float, rng: np.random.Generator) -> FloatImage:
    if not canvas.left - 30 < centre_x < canvas.right + 30:
        return canvas.create_zeros()
    ruler_mask = np.abs(canvas.x - centre_x) < rng.uniform(4, 10)
    ticks = canvas.render_line(canvas.y - 5 * np.rint(canvas.y / 5), 1) * ruler_mask
    digits = np.zeros(canvas.shape, np.uint8)
    for level in np.arange(canvas.top, canvas.bottom, 22):
        for offset in (-24, 12):
            position = apply_affine(canvas.to_pixels, (centre_x + offset, level)).astype(int).tolist()
            cv2.putText(
                digits,
                str(rng.integers(10, 99)),
                position,
                cv2.FONT_HERSHEY_SIMPLEX,
                0.35 / canvas.pitch,
                255,
                1,
                cv2.LINE_AA,
            )
    return np.asarray(ticks + digits * np.float32(0.6 / 255 / max(canvas.pitch, 1)))


def _blur_signal(signal: FloatImage, rng: np.random.Generator) -> FloatImage:
    return np.asarray(cv2.GaussianBlur(signal, (0, 0), rng.uniform(0.25, 0.75)))


def _add_stitching_seams(signal: FloatImage, canvas: WorldCanvas, rng: np.random.Generator) -> FloatImage:
    """Simulate stitched plates: each has its own gain and offset, and a bright or dark seam separates them."""
    if rng.random() < 0.3:
        return signal
    for seam in rng.uniform(-60, 370) + np.array([0, 420, 840]):
        if canvas.top < seam < canvas.bottom:
            seam_distance = canvas.y - float(seam) + rng.normal(0, 0.005) * canvas.x
            step = (seam_distance / (canvas.pitch if rng.random() < 0.7 else 30)).clip(0, 1)
            signal = signal * (1 + step * rng.uniform(-0.2, 0.3)) + step * rng.normal(0, 0.3)
            signal += canvas.render_line(seam_distance, rng.uniform(1, 5)) * rng.uniform(-0.3, 1.5)
            signal += canvas.render_line(seam_distance + 12, rng.uniform(10, 24)) * rng.uniform(0, 0.25)
    return signal


def _sample_ringing_kernel(rng: np.random.Generator) -> FloatImage:
    """Return a sharp low-pass kernel, which reproduces the ringing at wires and seams in a downscaled radiograph."""
    taps = np.arange(-6, 7)
    kernel = np.sinc(taps * rng.uniform(0.7, 0.95)) * np.sinc(taps / 9)
    return np.asarray(kernel / kernel.sum(), np.float32)


def _apply_display_processing(signal: FloatImage, canvas: WorldCanvas, rng: np.random.Generator) -> FloatImage:
    """Equalise, sharpen, window and apply a tone curve."""
    rows, columns = canvas.shape
    downsampled = cv2.resize(
        signal,
        (max(2, int(columns * canvas.pitch / 25)), max(2, int(rows * canvas.pitch / 25))),
        interpolation=cv2.INTER_AREA,
    )
    if rng.random() < 0.5:
        low_pass = cv2.resize(cv2.blur(downsampled, (3, 3)), (columns, rows), interpolation=cv2.INTER_CUBIC)
        signal = signal - rng.uniform(0, 0.6) * low_pass
    if rng.random() < 0.5:
        signal = signal + rng.uniform(0, 1.8) * (signal - cv2.GaussianBlur(signal, (0, 0), rng.uniform(0.8, 3)))
    if rng.random() < 0.35:
        kernel = _sample_ringing_kernel(rng)
        signal = np.asarray(cv2.sepFilter2D(signal, -1, kernel, kernel))
    low, high = np.percentile(signal[::3, ::3], (rng.uniform(0, 4), rng.uniform(98.5, 100))).tolist()
    window_width = max(high - low, 0.3)
    image = ((signal - low) / window_width + rng.uniform(-0.08, 0.25)) / rng.uniform(1.15, 1.6)
    if rng.random() < 0.15:
        levels = np.linspace(0, 1, 17)
        equalised = np.interp(image, np.quantile(image[::3, ::3], levels), levels)
        image = (image + rng.uniform(0.3, 0.9) * (equalised - image)).astype(np.float32)
    return np.asarray(image.clip(0, 1) ** rng.uniform(0.7, 1.7), np.float32)
