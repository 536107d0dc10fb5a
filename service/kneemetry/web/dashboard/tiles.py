"""Image pyramids and their tiles. The tiles contain pixel values, and the browser applies the window."""

import threading
from dataclasses import replace

import cv2
import numpy as np
from cachetools import LRUCache, cached

from kneemetry.errors import NotFoundError
from kneemetry.imaging import Frame, previews
from kneemetry.imaging.pixels import GrayscaleArray, is_inverted
from kneemetry.services.previews import load_preview

TILE_SIZE = 512
_CACHE_BYTES = 300_000_000
_DECODE_SEMAPHORE = threading.BoundedSemaphore(2)  # Decoding a large radiograph uses 300 MB.


def _get_cache_entry_size(levels: list[GrayscaleArray]) -> int:
    """Return the size of a pyramid in bytes, capped at `_CACHE_BYTES` so that a larger one can still be cached
    alone.
    """
    return min(sum(level.nbytes for level in levels), _CACHE_BYTES)


def build_pyramid(frame: Frame) -> list[GrayscaleArray]:
    """Return the levels of `frame` that the viewer opens with: its preview, halved until it fits in one tile."""
    return _build_levels(frame, previews.select_preview_level(frame))


@cached(LRUCache(_CACHE_BYTES, _get_cache_entry_size), condition=threading.Condition())
def _build_levels(frame: Frame, first_level: int) -> list[GrayscaleArray]:
    """Return the levels of `frame` from `first_level`, which is 0 or the preview level, to the coarsest.

    A copy of `frame` is decoded, because a `Frame` caches its pixels and would keep them after the cache evicts them.
    """
    with _DECODE_SEMAPHORE:
        levels = [load_preview(replace(frame)) if first_level else replace(frame).get_pixels()]
    if first_level < previews.select_preview_level(frame) and is_inverted(frame.header):
        # The inversion depends on the extreme values, which differ in the preview. One window must fit all levels.
        levels[0] += build_pyramid(frame)[0].mean() - levels[0].mean()
    while max(levels[-1].shape) > TILE_SIZE:
        levels.append(_downsample_by_two(levels[-1]))
    return levels


def _downsample_by_two(pixels: GrayscaleArray) -> GrayscaleArray:
    """Average 2 x 2 blocks aligned to the top-left corner.

    Odd sizes are padded, as another scale would shift the image.
    """
    odd_rows, odd_columns = len(pixels) % 2, pixels.shape[1] % 2
    padded = np.pad(pixels, ((0, odd_rows), (0, odd_columns)), "edge") if odd_rows or odd_columns else pixels
    return np.asarray(cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.float32)


def encode_tile(frame: Frame, level: int, column: int, row: int) -> bytes:
    """Encode one tile of `frame` with `serialize_pixels`.

    Raise `NotFoundError` if `level`, `column` or `row` is out of range.
    """
    preview_level = previews.select_preview_level(frame)
    first_level = preview_level if level >= preview_level else 0
    levels = _build_levels(frame, first_level)[level - first_level :]
    region = np.s_[row * TILE_SIZE : (row + 1) * TILE_SIZE, column * TILE_SIZE : (column + 1) * TILE_SIZE]
    if not levels or not levels[0][region].size:
        raise NotFoundError(f"There is no tile at level {level}, column {column}, row {row}.")
    return previews.serialize_pixels(levels[0][region])
