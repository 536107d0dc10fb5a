"""Multiplanar reformatting of a thin-slice stack."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import scipy  # It imports `sparse` on first use.
from numpy.typing import NDArray
from pydicom import Dataset

from kneemetry.errors import UnsuitableError
from kneemetry.imaging.frame import Frame
from kneemetry.imaging.geometry import DISPLAY_DIRECTIONS, Lps, Plane
from kneemetry.imaging.pixels import GrayscaleArray
from kneemetry.imaging.series import Series
from kneemetry.imaging.stack import Stack

MAX_VOLUME_SLICE_MM = 1.6
_MAX_SPACING_TO_THICKNESS = 1.25
_MIN_PIXEL_MM = 0.4
_MIN_SOURCE_AXIS_COSINE = math.cos(math.radians(20))
_COUNT_TOLERANCE = 0.01


class _Axis(NamedTuple):
    """Equally spaced samples along the unit vector `direction`, starting at the patient coordinate `start_mm`."""

    direction: Lps
    start_mm: float
    spacing_mm: float
    sample_count: int

    @property
    def offsets_mm(self) -> NDArray[np.float64]:
        return self.start_mm + self.spacing_mm * np.arange(self.sample_count, dtype=np.float64)


def is_volume_acquisition(series: Series) -> bool:
    """Return whether most frames of `series` state thin, contiguous slices. One header is sufficient."""
    return series.is_slice_stack and 2 * sum(map(_is_thin_slice, series.frames)) > len(series.frames)


def _is_thin_slice(frame: Frame) -> bool:
    if frame.image_plane is None or frame.thickness_mm is None or frame.thickness_mm > MAX_VOLUME_SLICE_MM:
        return False
    return (frame.slice_spacing_mm or 0) <= min(MAX_VOLUME_SLICE_MM, _MAX_SPACING_TO_THICKNESS * frame.thickness_mm)


def reformat_stack(stack: Stack, plane: Plane, step_mm: float = 3.0, points: Sequence[Lps] = ()) -> Stack:
    """Return a virtual stack in `plane` whose slices are averages over `step_mm`, with zeros outside the volume.

    The normal is the nearest axis of `stack` if that is within 20° of the patient axis, and otherwise the patient axis.
    The frames are not DICOM instances, so create landmarks with `stack.create_landmark`. Raise `UnsuitableError` if
    `stack` has a gap or only one slice. If there are `points`, only the slice nearest to each is computed.
    """
    if len(stack) < 2 or stack.gaps:
        raise UnsuitableError("Slices are missing or unreadable, so the volume cannot be reformatted.")
    normal = _select_normal(stack, plane)
    shared_direction = np.cross(stack.normal, normal)  # It lies in both the source planes and the output planes.
    length = float(np.linalg.norm(shared_direction))
    shared_direction = shared_direction / length if length > _COUNT_TOLERANCE else stack.row_direction
    directions = np.array([shared_direction, np.cross(normal, shared_direction)])
    is_transposed = bool(np.abs(directions @ DISPLAY_DIRECTIONS[plane][0]).argmax())
    order = np.s_[:: -1 if is_transposed else 1]
    shared_axis, other_axis = (
        _build_pixel_axis(stack, direction if direction @ display_direction > 0 else -direction)
        for direction, display_direction in zip(directions, DISPLAY_DIRECTIONS[plane][order], strict=True)
    )
    slab_axis = _build_slab_axis(stack, normal, step_mm)
    nearest_indices = {int(np.abs(slab_axis.offsets_mm - point @ normal).argmin()) for point in points}
    slab_indices = sorted(nearest_indices) or range(slab_axis.sample_count)
    volume = _resample_slabs(stack, slab_axis, slab_indices, other_axis, shared_axis)
    x_axis, y_axis = [shared_axis, other_axis][order]
    volume = volume.swapaxes(1, 2) if is_transposed else volume
    frames = [
        _build_frame(stack.series, index + 1, pixels, slab_axis.offsets_mm[index] * normal, x_axis, y_axis)
        for index, pixels in zip(slab_indices, volume, strict=True)
    ]
    return Stack(stack.series, frames, [frame.image_plane for frame in frames if frame.image_plane], stack.skipped)


def _get_source_axes(stack: Stack) -> NDArray[np.float64]:
    return np.array([stack.row_direction, stack.column_direction, stack.normal])


def _select_normal(stack: Stack, plane: Plane) -> Lps:
    patient_axis: Lps = np.eye(3)[list(Plane).index(plane)]
    nearest: Lps = max(_get_source_axes(stack), key=lambda axis: abs(axis @ patient_axis))
    cosine = float(nearest @ patient_axis)
    return nearest * math.copysign(1, cosine) if abs(cosine) >= _MIN_SOURCE_AXIS_COSINE else patient_axis


def _compute_voxel_size(stack: Stack, direction: Lps) -> float:
    """Return the distance in millimetres along `direction` that equals one voxel of `stack`."""
    mean_step_mm = np.ptp(stack.offsets) / (len(stack) - 1)
    return 1 / float(np.linalg.norm(_get_source_axes(stack) @ direction / (*stack.spacing, mean_step_mm)))


def _compute_range(stack: Stack, direction: Lps) -> tuple[float, float]:
    """Return the lowest and highest coordinate of the voxel centres of `stack` along `direction`."""
    frame = stack.frames[0]
    extents_mm = _get_source_axes(stack)[:2] @ direction * stack.spacing * (frame.columns - 1, frame.rows - 1)
    origins_mm = [float(image_plane.position @ direction) for image_plane in stack.image_planes]
    return min(origins_mm) + float(extents_mm.clip(max=0).sum()), max(origins_mm) + float(extents_mm.clip(min=0).sum())


def _build_pixel_axis(stack: Stack, direction: Lps, min_spacing_mm: float = _MIN_PIXEL_MM) -> _Axis:
    low_mm, high_mm = _compute_range(stack, direction)
    spacing_mm = max(_compute_voxel_size(stack, direction), min_spacing_mm)
    return _Axis(direction, low_mm, spacing_mm, int((high_mm - low_mm) / spacing_mm + _COUNT_TOLERANCE) + 1)


def _build_slab_axis(stack: Stack, normal: Lps, step_mm: float) -> _Axis:
    """Return the centres of the slabs that fit into the extent of `stack` along `normal`."""
    low_mm, high_mm = _compute_range(stack, normal)
    slab_count = max(int((high_mm - low_mm + _compute_voxel_size(stack, normal)) / step_mm + _COUNT_TOLERANCE), 1)
    return _Axis(normal, (low_mm + high_mm - (slab_count - 1) * step_mm) / 2, step_mm, slab_count)


def _resample_slabs(
    stack: Stack, slab_axis: _Axis, slab_indices: Sequence[int], other_axis: _Axis, shared_axis: _Axis
) -> GrayscaleArray:
    """Return the averages of the slabs `slab_indices`, indexed by slab, `other_axis` and `shared_axis`.

    The rotation is split into two 2D passes. The first aligns each source slice with `shared_axis`, and the second adds
    its lines to the output lines that they contribute to. Only one source slice is in memory at a time.
    """
    source_axis = _build_pixel_axis(stack, np.cross(stack.normal, shared_axis.direction), min_spacing_mm=0)
    line_count = source_axis.sample_count
    maps = _build_section_maps(stack, source_axis, slab_axis, slab_indices, other_axis)
    weights = _build_weight_matrix(*maps, line_count, len(stack))
    lines = np.zeros((weights.shape[0], shared_axis.sample_count), np.float32)
    for index in range(len(stack)):
        slice_weights = weights[:, index * line_count : (index + 1) * line_count]
        if len(targets := np.unique(slice_weights.indices)):
            lines[targets] += slice_weights[targets] @ _warp_slice(stack, index, shared_axis, source_axis)
    return lines.reshape(len(slab_indices), other_axis.sample_count, -1)


def _build_weight_matrix(
    map_x: NDArray[np.float64], map_y: NDArray[np.float64], line_count: int, slice_count: int
) -> scipy.sparse.csc_array:
    """Return the bilinear weight of each source line (a column) in each output line (a row)."""
    slab_count, row_count, other_count = map_x.shape
    corners = np.indices((2, 2)).reshape(2, -1, 1, 1, 1)
    x, y = np.floor(map_x).astype(np.int32) + corners[0], np.floor(map_y).astype(np.int32) + corners[1]
    weights = ((1 - np.abs(map_x - x)) * (1 - np.abs(map_y - y)) / row_count).astype(np.float32)
    targets = np.broadcast_to(np.arange(slab_count * other_count).reshape(slab_count, 1, -1), x.shape)
    is_inside = (x >= 0) & (x < line_count) & (y >= 0) & (y < slice_count)
    return scipy.sparse.csc_array(
        (weights[is_inside], (targets[is_inside], (y * line_count + x)[is_inside])),
        shape=(slab_count * other_count, slice_count * line_count),
    )


def _build_section_maps(
    stack: Stack, source_axis: _Axis, slab_axis: _Axis, slab_indices: Sequence[int], other_axis: _Axis
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the `source_axis` index and the slice index of each sample, by slab, depth in it and `other_axis`."""
    row_count = math.ceil(slab_axis.spacing_mm / _compute_voxel_size(stack, slab_axis.direction) - _COUNT_TOLERANCE)
    row_offsets_mm = ((np.arange(row_count) + 0.5) / row_count - 0.5) * slab_axis.spacing_mm
    depths_mm = np.add.outer(slab_axis.offsets_mm[list(slab_indices)], row_offsets_mm)[..., None, None]
    points = depths_mm * slab_axis.direction + np.outer(other_axis.offsets_mm, other_axis.direction)
    padded_offsets_mm = np.r_[stack.offsets[0] - stack.step, stack.offsets, stack.offsets[-1] + stack.step]
    map_x = (points @ source_axis.direction - source_axis.start_mm) / source_axis.spacing_mm
    map_y = np.interp(points @ stack.normal, padded_offsets_mm, np.arange(-1, len(stack) + 1))
    return map_x, np.asarray(map_y)


def _warp_slice(stack: Stack, index: int, x_axis: _Axis, y_axis: _Axis) -> GrayscaleArray:
    """Sample slice `index` of `stack` on the grid of `x_axis` and `y_axis`, which are parallel to the slice."""
    origin = sum(axis.start_mm * axis.direction for axis in (x_axis, y_axis)) - stack.image_planes[index].position
    grid = np.column_stack([x_axis.spacing_mm * x_axis.direction, y_axis.spacing_mm * y_axis.direction, origin])
    matrix = _get_source_axes(stack)[:2] @ grid / np.reshape(stack.spacing, (2, 1))
    size, flags = (x_axis.sample_count, y_axis.sample_count), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(stack.frames[index].get_pixels(), matrix, size, flags=flags), np.float32)


def _build_frame(
    series: Series, number: int, pixels: GrayscaleArray, offset: Lps, x_axis: _Axis, y_axis: _Axis
) -> Frame:
    """Return a frame in the plane that contains the point `offset`, which is perpendicular to both axes."""
    header = Dataset()
    header.Rows, header.Columns = pixels.shape
    position = offset + x_axis.start_mm * x_axis.direction + y_axis.start_mm * y_axis.direction
    header.ImagePositionPatient = position.round(6).tolist()
    header.ImageOrientationPatient = np.r_[x_axis.direction, y_axis.direction].round(9).tolist()
    header.PixelSpacing = [round(y_axis.spacing_mm, 9), round(x_axis.spacing_mm, 9)]
    return Frame(f"Reformat of {series.uid}", number, header, lambda: pixels)
