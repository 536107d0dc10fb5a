"""A radiograph in head-up orientation, with square pixels and without padding."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, apply_affine, build_affine
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Frame, read_patient_orientation
from kneemetry.imaging.binning import BinnedPixels, bin_frame, select_binning

_DIRECTIONS = {"L": (1, 0), "R": (-1, 0), "F": (0, 1), "H": (0, -1)}
_PADDING_RANGE_RATIO = 0.012
"""A row or column is padding if its intensity range is below this fraction of the image's. Allows for JPEG noise."""
_MIN_SIZE_PIXELS = 32


@dataclass(frozen=True)
class Radiograph:
    """The pixels of a radiograph and their transform to radiograph coordinates.

    In these coordinates, x points to the patient's left and y points down, from the top left corner. The unit is the
    width of a stored pixel.
    """

    pixels: FloatImage
    """The stored pixels without the padding."""
    origin: Floats
    """The position of `pixels` in the stored image."""
    orientation: Floats
    """The transform from `pixels` to radiograph coordinates, without the translation."""
    is_oriented: bool
    """Whether the header has a Patient Orientation, and the anatomy confirms its superior direction."""
    binning: int = field(default=1, kw_only=True)
    """The number of stored pixels along each axis that were averaged into one element of `pixels`."""

    @classmethod
    def from_frame(cls, frame: Frame) -> Radiograph:
        """Load `frame`, bin it and remove its padding. Raise `UnsuitableError` if it is blank or too small."""
        pixels, origin, binning = _read_content(frame)
        if min(pixels.shape) < _MIN_SIZE_PIXELS:
            raise UnsuitableError("The image is blank or too small.")
        orientation = read_orientation_matrix(frame) @ build_affine(scale=binning)
        is_oriented = read_patient_orientation(frame.header) is not None
        return cls(pixels, origin, orientation, is_oriented, binning=binning)

    @cached_property
    def _from_pixels(self) -> Floats:
        corners = apply_affine(self.orientation, preprocessing.get_corners(self.pixels.shape))
        return np.asarray(build_affine(-corners.min(axis=0)) @ self.orientation)

    @cached_property
    def size(self) -> Floats:
        """The width and height in radiograph coordinates."""
        return np.asarray(apply_affine(self._from_pixels, preprocessing.get_corners(self.pixels.shape)).max(axis=0))

    @property
    def max_pixel_size(self) -> float:
        return float(np.abs(self.orientation[:2, :2]).max())

    def with_rotation(self, degrees: int) -> Radiograph:
        if not degrees:
            return self
        return replace(self, orientation=build_affine(degrees=degrees) @ self.orientation, is_oriented=False)

    def resample_view(self, to_view: Floats, shape: tuple[int, int]) -> FloatImage:
        """Return an image of `shape`. `to_view` transforms radiograph coordinates to that image."""
        return preprocessing.resample_image(self.pixels, to_view @ self._from_pixels, shape)

    def contains_point(self, point: Floats, margin: float = 0.0) -> bool:
        return bool(((point >= margin) & (point <= self.size - margin)).all())

    @property
    def from_stored(self) -> Floats:
        """The transform from the stored image to radiograph coordinates."""
        return np.asarray(self._from_pixels @ build_affine(scale=1 / self.binning) @ build_affine(-self.origin))

    def to_stored_point(self, point: Floats) -> Floats:
        return preprocessing.apply_homography(preprocessing.invert_matrix(self.from_stored), point)

    def from_stored_point(self, stored_point: Floats) -> Floats:
        return preprocessing.apply_homography(self.from_stored, stored_point)


def read_orientation_matrix(frame: Frame) -> Floats:
    """Return the transform to square pixels with the patient's left at +x, according to the header of `frame`."""
    orientation = np.eye(3)
    letters = read_patient_orientation(frame.header) or ("L", "F")
    orientation[:2, :2] = np.transpose([_DIRECTIONS[letter] for letter in letters])
    return np.asarray(orientation @ build_affine(scale=(1, frame.aspect_ratio)))


def _read_content(frame: Frame) -> BinnedPixels:
    """Return the binned pixels of `frame` without the padding. A small content is read again with less binning."""
    binning = _select_binning(frame, frame.rows, frame.columns)
    content = _read_unpadded_region(frame, binning)
    size = content.binning * np.array(content.pixels.shape)
    if (content_binning := _select_binning(frame, *size.tolist())) >= binning:
        return content
    start = content.origin[::-1].astype(int)
    low, high = np.maximum(start - content.binning, 0), start + size + 2 * content.binning
    return _read_unpadded_region(frame, content_binning, np.s_[low[0] : high[0], low[1] : high[1]])


def _select_binning(frame: Frame, rows: int, columns: int) -> int:
    return max(min(select_binning(rows, columns), min(frame.rows, frame.columns) // _MIN_SIZE_PIXELS), 1)


def _read_unpadded_region(frame: Frame, binning: int, region: tuple[slice, slice] = np.s_[:, :]) -> BinnedPixels:
    binned = bin_frame(frame, binning, region)
    if not np.isfinite(binned.pixels).all():
        np.nan_to_num(binned.pixels, copy=False, posinf=0, neginf=0)
    return binned.crop_pixels(*_find_content_bounds(binned.pixels))


def _find_content_bounds(pixels: FloatImage) -> tuple[slice, slice]:
    """Return the rows and columns of `pixels` that are not padding.

    Two passes are required, because horizontal and vertical padding can have different intensities.
    """
    threshold = _PADDING_RANGE_RATIO * float(np.ptp(pixels))
    rows, columns = slice(0, pixels.shape[0]), slice(0, pixels.shape[1])
    for _ in range(2):
        rows = _find_extent(np.ptp(pixels[:, columns], axis=1) > threshold)
        columns = _find_extent(np.ptp(pixels[rows], axis=0) > threshold)
    return rows, columns


def _find_extent(mask: NDArray[np.bool_]) -> slice:
    indices = np.flatnonzero(mask)
    return slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 1)
