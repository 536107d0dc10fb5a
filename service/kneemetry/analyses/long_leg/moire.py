"""Suppression of the moire pattern in a photo of a monitor.

The power spectrum of anatomy falls along each ray from the origin. Moire is a peak, so it exceeds the power at lower
frequencies of its own direction.
"""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kneemetry.analyses.long_leg.preprocessing import FloatImage

_TILE_PIXELS, _MAX_TILES_PER_AXIS = 129, 12
_REFERENCE_FREQUENCY_RATIOS = (0.55, 0.75)
_MIN_POWER_RATIO = 2.5
"""The factor by which a peak must exceed the power at a lower frequency."""


def suppress_moire(pixels: FloatImage) -> FloatImage:
    """Return `pixels` with each peak of its spectrum reduced to the power around it, or `pixels` if there is none."""
    if min(pixels.shape) < _TILE_PIXELS:
        return pixels
    power, centre = _estimate_power_spectrum(pixels), _TILE_PIXELS // 2
    scalings = (cv2.getRotationMatrix2D((centre, centre), 0, 1 / ratio) for ratio in _REFERENCE_FREQUENCY_RATIOS)
    reference = np.min([cv2.warpAffine(power, scaling, power.shape) for scaling in scalings], axis=0)
    if not (is_peak := power > _MIN_POWER_RATIO * reference).any():
        return pixels
    is_near_peak = cv2.dilate(is_peak.astype(np.uint8), np.ones((5, 5), np.uint8))
    gains = np.where(is_near_peak, np.minimum(reference / power, 1), 1)
    kernel = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(gains)).real)
    return np.asarray(cv2.filter2D(pixels, -1, kernel), np.float32)


def _estimate_power_spectrum(pixels: FloatImage) -> FloatImage:
    """Return the geometric mean of the spectra of tiles, with the origin at the centre. It ignores local edges."""
    windows = sliding_window_view(pixels, (_TILE_PIXELS, _TILE_PIXELS))
    row_step, column_step = (max(count // _MAX_TILES_PER_AXIS, _TILE_PIXELS // 2) for count in windows.shape[:2])
    tiles = windows[::row_step, ::column_step].reshape(-1, _TILE_PIXELS, _TILE_PIXELS)
    taper = np.hanning(_TILE_PIXELS).astype(np.float32)
    tapered = (tiles - tiles.mean((1, 2), keepdims=True)) * np.outer(taper, taper)
    powers = np.square(np.abs(np.fft.fft2(tapered)))
    power = np.exp(np.log(powers + 1e-3 * np.median(powers) + 1e-20).mean(0))
    return np.asarray(cv2.blur(np.fft.fftshift(power), (3, 3)), np.float32)
