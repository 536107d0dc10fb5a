"""Previews: the pyramid level of a large frame that fills a screen, and the binary format of viewer tiles."""

import cv2
import numpy as np

from kneemetry.imaging.binning import bin_frame
from kneemetry.imaging.frame import Frame
from kneemetry.imaging.pixels import GrayscaleArray

_MAX_PREVIEW_LENGTH = 2800
_MAX_UINT16 = 65_535
_HEADER_FIELD_COUNT = 4


def select_preview_level(frame: Frame) -> int:
    """Return how often the resolution of `frame` is halved for its preview. A small frame is its own preview."""
    length_level = ((max(frame.rows, frame.columns) - 1) // _MAX_PREVIEW_LENGTH).bit_length()
    return min(length_level, min(frame.rows, frame.columns).bit_length() - 1)


def compute_preview(frame: Frame) -> GrayscaleArray:
    """Return the intensities of `frame` at its preview level, in blocks that are aligned to the top-left corner."""
    pixels, origin, binning = bin_frame(frame, 1 << select_preview_level(frame))
    if binning == 1:
        return pixels
    size = -(-frame.columns // binning), -(-frame.rows // binning)
    matrix = np.column_stack([np.eye(2), origin / binning])
    return np.asarray(cv2.warpAffine(pixels, matrix, size, borderMode=cv2.BORDER_REPLICATE), np.float32)


def serialize_pixels(pixels: GrayscaleArray) -> bytes:
    """Return width, height, intercept and slope as float32, then one uint16 per pixel, all little-endian.

    The pixel value is `intercept + slope * stored`.
    """
    pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    intercept = pixels.min()
    slope = (pixels.max() - intercept) / _MAX_UINT16 or 1
    header = np.array([*pixels.shape[::-1], intercept, slope], "<f4")
    return b"".join([header.tobytes(), np.rint((pixels - intercept) / slope).astype("<u2").tobytes()])


def deserialize_pixels(content: bytes) -> GrayscaleArray:
    """Invert `serialize_pixels`. Raise ValueError if `content` is truncated."""
    header = np.frombuffer(content, "<f4", _HEADER_FIELD_COUNT)
    width, height, intercept, slope = header
    stored = np.frombuffer(content, "<u2", offset=header.nbytes).reshape(int(height), int(width))
    return np.asarray(intercept + slope * stored, np.float32)
