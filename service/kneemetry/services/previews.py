"""Stored previews, with which the viewer shows a large radiograph without decoding it."""

from collections.abc import Sequence
from contextlib import suppress

from kneemetry.db.file_store import FileStore, get_preview_path
from kneemetry.errors import UnreadableError
from kneemetry.imaging import Frame, Series, previews
from kneemetry.imaging.pixels import GrayscaleArray


def store_previews(file_store: FileStore, series: Sequence[Series]) -> None:
    """Store the missing preview of each frame of `series` that is slow to reduce. Errors are left to the viewer."""
    for frame in (frame for item in series for frame in item.frames):
        if frame.path and _needs_stored_preview(frame) and not get_preview_path(frame.path).exists():
            with suppress(UnreadableError, OSError):
                file_store.write_preview(frame.path, previews.serialize_pixels(previews.compute_preview(frame)))


def load_preview(frame: Frame) -> GrayscaleArray:
    """Return the stored preview of `frame`, or compute it if that is missing or truncated."""
    if frame.path and _needs_stored_preview(frame):
        with suppress(OSError, ValueError):
            return previews.deserialize_pixels(get_preview_path(frame.path).read_bytes())
    return previews.compute_preview(frame)


def _needs_stored_preview(frame: Frame) -> bool:
    return previews.select_preview_level(frame) > 0 and frame.is_slow_to_reduce and not frame.is_multiframe
