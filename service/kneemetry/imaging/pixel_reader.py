"""Reading of one frame, or of a range of its rows, without the other pixel data of the file."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from cachetools import cached
from numpy.typing import NDArray
from pydicom import Dataset, uid

from kneemetry.imaging import limits, parsing, pixels, tags
from kneemetry.imaging.file_types import Opener
from kneemetry.imaging.parsing import ElementLocation

_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True)
class NativeFrameReader:
    """Reads the zero-based frame `index` of uncompressed pixel data. Calling it returns all rows."""

    header: Dataset
    opener: Opener
    location: ElementLocation
    index: int

    def __call__(self) -> NDArray[Any]:
        return self.read_rows(0, self.header.Rows)

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Return the stored values of the rows from `start` up to, but not including, `stop`."""
        row_bytes = limits.count_frame_bytes(self.header) // self.header.Rows
        data = np.empty((stop - start) * row_bytes, np.uint8).data  # A writable buffer is decoded without a copy.
        with self.opener() as file:
            file.seek(self.location.offset + (self.index * self.header.Rows + start) * row_bytes)
            if file.readinto(data) < len(data):  # type: ignore[attr-defined]
                raise ValueError(pixels.TRUNCATED_MESSAGE)
        return pixels.decode_pixels(self.header, data, rows=stop - start, number_of_frames=1)


@dataclass(frozen=True)
class EncapsulatedFrameReader:
    """Reads the zero-based frame `index` of compressed pixel data. Calling it returns the full resolution."""

    header: Dataset
    opener: Opener
    location: ElementLocation
    index: int

    def __call__(self) -> NDArray[Any]:
        return self.read_level(0)

    @property
    def has_levels(self) -> bool:
        """Whether `read_level` can return a lower resolution. Its filter is unsuitable for palettes and padding."""
        padding_values = tags.get_numbers(self.header, "PixelPaddingValue")
        is_padding_minimum = not any(padding_values) and not tags.get_number(self.header, "PixelRepresentation")
        return (
            self.header.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes
            and tags.get_term(self.header, "PhotometricInterpretation") != "PALETTE COLOR"
            and (not padding_values or is_padding_minimum)
        )

    def read_level(self, level: int) -> NDArray[Any]:
        """Return the stored values without the `level` finest resolutions, each of which halves both dimensions."""
        rows, columns = (-(-length >> level) for length in (self.header.Rows, self.header.Columns))
        with self.opener() as file:
            file.seek(self.location.offset)
            return pixels.decode_pixels(self.header, file, self.index, rows=rows, columns=columns, skipped_levels=level)


def list_pixel_loaders(
    header: Dataset, opener: Opener | None, *, is_seekable: bool
) -> list[Callable[[], NDArray[Any]]]:
    """Return a function for each frame that decodes its stored values.

    `opener` is None if `header` has the pixel data. Unless the file `is_seekable`, all its frames are read together.
    """
    indices, location = range(limits.count_frames(header)), parsing.get_pixel_data_location(header)
    can_seek = is_seekable or len(indices) == 1
    if opener and location and can_seek and (reader_class := _select_reader_class(header, location)):
        return [reader_class(header, opener, location, index) for index in indices]

    def read_dataset() -> Dataset:
        if opener is None:
            return header
        with opener() as file:
            return parsing.read_with_pixels(file, header)

    get_dataset = cached({}, condition=threading.Condition())(read_dataset) if len(indices) > 1 else read_dataset

    def load_frame(index: int) -> NDArray[Any]:
        dataset = get_dataset()
        return pixels.decode_pixels(dataset, dataset, index)

    return [partial(load_frame, index) for index in indices]


def _select_reader_class(
    header: Dataset, location: ElementLocation
) -> type[NativeFrameReader | EncapsulatedFrameReader] | None:
    """Return the class that reads the pixel data at `location`, or None if its layout requires the whole dataset."""
    syntax = header.file_meta.TransferSyntaxUID
    if location.length == _UNDEFINED_LENGTH:
        return None if syntax in uid.UncompressedTransferSyntaxes else EncapsulatedFrameReader
    bit_count = tags.get_number(header, "BitsAllocated") or 1
    has_whole_rows = (
        syntax in uid.UncompressedTransferSyntaxes
        and bit_count % (16 if syntax == uid.ExplicitVRBigEndian else 8) == 0
        and not (tags.get_number(header, "PlanarConfiguration") and tags.get_number(header, "SamplesPerPixel") != 1)
        and location.length >= limits.count_frame_bytes(header) * limits.count_frames(header)
    )
    return NativeFrameReader if has_whole_rows else None
