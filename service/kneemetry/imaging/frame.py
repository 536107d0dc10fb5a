"""Two-dimensional frames of single-frame and multi-frame instances."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from kneemetry.errors import UnreadableError
from kneemetry.imaging import limits, parsing, pixels, tags
from kneemetry.imaging.file_types import Opener
from kneemetry.imaging.geometry import ImagePlane, Lps, Orientation, Plane, Spacing, read_spacing
from kneemetry.imaging.magnification import is_consistent_spacing, is_placeholder_spacing
from kneemetry.imaging.pixel_cache import PixelCache
from kneemetry.imaging.pixel_reader import EncapsulatedFrameReader, NativeFrameReader, list_pixel_loaders
from kneemetry.imaging.pixels import GrayscaleArray
from kneemetry.measurements.records import Landmark

PIXEL_CACHE = PixelCache(170 * limits.MB)
_MAX_CACHED_FRAME_BYTES = 64 * limits.MB
_BAND_PIXELS = 1_000_000
_FUNCTIONAL_GROUP_KEYWORDS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_MACRO_KEYWORDS = (
    "PixelMeasuresSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "FrameContentSequence",
    "FrameAnatomySequence",
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "FrameDisplayShutterSequence",
    "MRDiffusionSequence",
    "MREchoSequence",
    "MRImageFrameTypeSequence",
    "MRTimingAndRelatedParametersSequence",
)


@dataclass(frozen=True, eq=False)
class Frame:
    """One two-dimensional image, with its header and lazily decoded pixels."""

    source: str
    """The SOP Instance UID, or the name of a JPEG or PNG file."""
    number: int
    """The frame number within the instance, starting at 1."""
    header: Dataset = field(repr=False)
    """The attributes of the instance, with this frame's functional groups copied to the top level."""
    load_pixels: Callable[[], NDArray[Any]] = field(repr=False)
    is_raster_file: bool = False
    """Whether the source is a JPEG or PNG file. Its EXIF orientation is applied and its header is synthetic."""
    path: Path | None = field(default=None, repr=False)
    """The DICOM file, unless the frame is in memory or in an archive."""

    @property
    def rows(self) -> int:
        return int(self.header.Rows)

    @property
    def columns(self) -> int:
        return int(self.header.Columns)

    @property
    def is_multiframe(self) -> bool:
        """Whether the instance has more than one frame."""
        return limits.count_frames(self.header) > 1

    @cached_property
    def spacing(self) -> Spacing | None:
        """Pixel Spacing, unless it contradicts Imager Pixel Spacing. For a radiograph, use `calibrate_spacing`."""
        spacing, imager_spacing = (read_spacing(self.header, name) for name in ("PixelSpacing", "ImagerPixelSpacing"))
        if spacing and imager_spacing and not is_consistent_spacing(spacing, imager_spacing, self.header):
            return None
        return spacing

    @cached_property
    def aspect_ratio(self) -> float:
        """The pixel height divided by the pixel width."""
        keywords = ("ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
        spacing = self.spacing
        if spacing is None or is_placeholder_spacing(spacing):
            spacing = next(filter(None, (read_spacing(self.header, keyword) for keyword in keywords)), None)
        return spacing.y / spacing.x if spacing else 1.0

    @cached_property
    def thickness_mm(self) -> float | None:
        """Slice Thickness, or None if it is absent or zero."""
        return abs(tags.get_number(self.header, "SliceThickness") or 0) or None

    @cached_property
    def slice_spacing_mm(self) -> float | None:
        """The magnitude of Spacing Between Slices, or None if it is absent or zero."""
        return abs(tags.get_number(self.header, "SpacingBetweenSlices") or 0) or None

    @property
    def acquisition_number(self) -> float:
        """Frame Acquisition Number or Acquisition Number, or 0 if both are absent."""
        return tags.get_first_number(self.header, "FrameAcquisitionNumber", "AcquisitionNumber")

    @cached_property
    def position(self) -> Lps | None:
        position = tags.get_numbers(self.header, "ImagePositionPatient")
        return np.array(position) if len(position) == 3 else None

    @cached_property
    def orientation(self) -> Orientation | None:
        return Orientation.from_header(self.header)

    @cached_property
    def image_plane(self) -> ImagePlane | None:
        if self.position is None or self.orientation is None or self.spacing is None:
            return None
        return ImagePlane(self.position, self.orientation, self.spacing)

    @cached_property
    def plane(self) -> Plane | None:
        return self.orientation.plane if self.orientation else None

    @property
    def image_type(self) -> list[str]:
        return tags.get_terms(self.header, "FrameType") or tags.get_terms(self.header, "ImageType")

    @property
    def stored_pixels(self) -> NDArray[Any]:
        """The stored pixel values, decoded on demand and cached. Raises UnreadableError if decoding fails."""
        return self._get_cached_level(0, self.load_pixels)

    def _get_cached_level(self, level: int, load: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        with _translate_decoding_errors():
            return PIXEL_CACHE.get_array(self, level, self._byte_count >> 2 * level, load)

    @cached_property
    def _byte_count(self) -> int:
        return limits.count_frame_bytes(self.header)

    @property
    def _band_reader(self) -> NativeFrameReader | None:
        """The reader of this frame if it is uncompressed and too large to be kept in memory."""
        reader = self.load_pixels
        return reader if isinstance(reader, NativeFrameReader) and self._byte_count > _MAX_CACHED_FRAME_BYTES else None

    @property
    def is_slow_to_reduce(self) -> bool:
        """Whether a lower resolution requires decoding the whole frame, or reading a very large one."""
        reader = self.load_pixels
        if isinstance(reader, EncapsulatedFrameReader):
            return not reader.has_levels
        return self._band_reader is not None or not isinstance(reader, NativeFrameReader)

    def iter_row_bands(self, start: int, stop: int, row_multiple: int = 1) -> Iterator[NDArray[Any]]:
        """Yield the stored values of rows `start` to `stop` in bands, whose height is a multiple of `row_multiple`."""
        height = row_multiple * max(_BAND_PIXELS // (self.columns * row_multiple), 1)
        for top in range(start, stop, height):
            bottom, reader = min(top + height, stop), self._band_reader
            with _translate_decoding_errors():
                band = reader.read_rows(top, bottom) if reader else None
            yield self.stored_pixels[top:bottom] if band is None else band

    def get_stored_region(self, region: tuple[slice, slice]) -> NDArray[Any]:
        """Return the stored values of `region`, without loading the whole frame if it is very large."""
        start, stop, step = region[0].indices(self.rows)
        if self._band_reader is None or start >= stop:
            return self.stored_pixels[region]
        return np.concatenate([band[::step, region[1]].copy() for band in self.iter_row_bands(start, stop, step)])

    def reduce_resolution(self, max_step: int) -> tuple[Frame, int]:
        """Return this frame at a resolution that is faster to decode, and its pixel size in pixels of this frame.

        That size is a power of 2 up to `max_step`. It is 1, with this frame itself, unless the frame is JPEG 2000.
        """
        reader = self.load_pixels
        if isinstance(reader, EncapsulatedFrameReader) and reader.has_levels:
            for level in range(max_step.bit_length() - 1, 0, -1):
                with suppress(UnreadableError):  # The codestream may have fewer levels.
                    stored = self._get_cached_level(level, partial(reader.read_level, level))
                    return self._with_pixels(stored), 1 << level
        return self, 1

    def _with_pixels(self, stored: NDArray[Any]) -> Frame:
        header = parsing.copy_header(self.header)
        header.add_new("Rows", "US", stored.shape[0])
        header.add_new("Columns", "US", stored.shape[1])
        return replace(self, header=header, load_pixels=lambda: stored)

    def get_pixels(self, region: tuple[slice, slice] = np.s_[:, :]) -> GrayscaleArray:
        """Return a new (rows, columns) array of `region` in which bone and MR signal have high values.

        The values of a partial region may differ from those of the full frame by a constant offset.
        """
        return self.compute_intensities(self.get_stored_region(region))

    def compute_intensities(self, stored: NDArray[Any]) -> GrayscaleArray:
        """Convert the values `stored` of this frame as `get_pixels` does."""
        try:
            return pixels.compute_intensities(stored, self.header)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise build_unreadable_error("The modality look-up table is malformed", error) from error

    def create_landmark(self, x: float, y: float) -> Landmark:
        """Return a landmark on this frame at the image coordinates (`x`, `y`), rounded to 0.01 pixels."""
        return Landmark(image=self.source, frame=self.number, x=round(float(x), 2), y=round(float(y), 2))


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each decoder raises its own exception types.
        raise build_unreadable_error("The pixels cannot be read", error) from error


def list_frames(header: Dataset, opener: Opener | None = None, path: Path | None = None) -> list[Frame]:
    """Return the frames of an instance, or an empty list if it is not an image.

    If `header` has no pixel data, `opener` must open its file. `path` is that file, unless it is in an archive.
    Raise UnreadableError if the image size is malformed or exceeds a limit.
    """
    if not (tags.get_number(header, "Rows") and tags.get_number(header, "Columns")):
        return []
    sizes = [tags.get_values(header, keyword) for keyword in ("Rows", "Columns")]
    if not all(len(size) == 1 and isinstance(size[0], int) and size[0] > 0 for size in sizes):
        raise UnreadableError("The header is corrupt: its image size is not two numbers.")
    limits.check_image_size(header)
    uid = tags.get_text(header, "SOPInstanceUID")
    loaders = list_pixel_loaders(header, opener, is_seekable=path is not None)
    return [
        Frame(uid, index + 1, _build_frame_header(header, index), load, path=path) for index, load in enumerate(loaders)
    ]


def _build_frame_header(header: Dataset, index: int) -> Dataset:
    shared, per_frame = (tags.get_items(header, keyword) for keyword in _FUNCTIONAL_GROUP_KEYWORDS)
    if not shared and not per_frame:
        return header
    frame_header = parsing.copy_header(header)
    for group in shared[:1] + per_frame[index : index + 1]:
        for macro in _MACRO_KEYWORDS:
            for item in tags.get_items(group, macro)[:1]:
                frame_header.update({tag: element for tag, element in item.items() if not tag.is_private})
    return frame_header


def build_unreadable_error(summary: str, cause: Exception) -> UnreadableError:
    """Return an error with the message "`summary`: detail of `cause`."

    The detail is the last line of the message of `cause`, which is where pydicom puts the decoder's message.
    """
    detail = cause.strerror if isinstance(cause, OSError) and cause.strerror else str(cause) or type(cause).__name__
    return UnreadableError(f"{summary}: {detail.splitlines()[-1].strip().rstrip('.')}.")
