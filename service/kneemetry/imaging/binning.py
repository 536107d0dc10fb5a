"""Reduction of the resolution of a large frame in bounded memory."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from kneemetry.imaging.frame import Frame
from kneemetry.imaging.pixels import GrayscaleArray

_MIN_BINNED_LENGTH = 2800
"""Pixels along the long axis of a radiograph. This gives about 0.4 mm per pixel; the finest crop needs 0.64 mm."""
_MAX_BINNED_PIXELS = 16_000_000
_MAX_STEP_RATIO = 1.34
"""JPEG 2000 may be this much coarser than the requested binning, because each finer level takes four times as long."""
_OPENCV_DTYPES = (np.uint8, np.uint16, np.int16)


class BinnedPixels(NamedTuple):
    """Intensities of a frame, of which each element covers `binning` stored pixels along each axis."""

    pixels: GrayscaleArray
    origin: NDArray[np.float64]
    """The position (x, y) of the outer corner of `pixels` in the stored image."""
    binning: int

    def crop_pixels(self, rows: slice, columns: slice) -> BinnedPixels:
        origin = self.origin + self.binning * np.array([columns.start, rows.start])
        return BinnedPixels(self.pixels[rows, columns], origin, self.binning)


def select_binning(rows: int, columns: int) -> int:
    """Return the largest binning that leaves `_MIN_BINNED_LENGTH`, or more if `_MAX_BINNED_PIXELS` requires it."""
    return max(max(rows, columns) // _MIN_BINNED_LENGTH, math.ceil(math.sqrt(rows * columns / _MAX_BINNED_PIXELS)))


def reduce_for_analysis(frame: Frame) -> tuple[Frame, int]:
    """Call `Frame.reduce_resolution` with the step that the analysis uses, so that `frame` is decoded only once."""
    return _reduce_frame(frame, select_binning(frame.rows, frame.columns))


def _reduce_frame(frame: Frame, binning: int) -> tuple[Frame, int]:
    return frame.reduce_resolution(int(binning * _MAX_STEP_RATIO))


def bin_frame(frame: Frame, binning: int, region: tuple[slice, slice] = np.s_[:, :]) -> BinnedPixels:
    """Return `region` of `frame`, reduced by `binning`. For JPEG 2000, `binning` is rounded to a stored resolution."""
    source, step = _reduce_frame(frame, binning)
    factor = max(binning // step, 1)
    (top, bottom, _), (left, right, _) = (
        (index // step for index in axis.indices(length))
        for axis, length in zip(region, (frame.rows, frame.columns), strict=True)
    )
    if factor == 1:
        pixels = source.get_pixels(np.s_[top:bottom, left:right])
    else:
        bottom, right = bottom - (bottom - top) % factor, right - (right - left) % factor
        bands = source.iter_row_bands(top, bottom, factor)
        stored = np.concatenate([_average_blocks(band[:, left:right], factor) for band in bands])
        pixels = frame.compute_intensities(stored)
    return BinnedPixels(pixels, step * np.array([left, top]) + get_reduced_origin(step), step * factor)


def get_reduced_origin(step: int) -> float:
    """Return the stored coordinate of the outer corner of the frame that `Frame.reduce_resolution` gives with `step`.

    The first low-pass coefficient of JPEG 2000 is centred on the first pixel, not on the first block of pixels.
    """
    return (1 - step) / 2


def _average_blocks(stored: NDArray[Any], factor: int) -> NDArray[Any]:
    values = stored if stored.dtype in _OPENCV_DTYPES else stored.astype(np.float64)
    size = stored.shape[1] // factor, len(stored) // factor
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA).astype(stored.dtype, copy=False)
