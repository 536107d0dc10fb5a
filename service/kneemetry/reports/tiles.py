"""Rendering of tiles: annotated regions of a frame, scaled and rotated to the standard display orientation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from kneemetry.errors import UnreadableError
from kneemetry.imaging import Frame, Plane, binning
from kneemetry.reports.drawing import FrameAnnotations, Polyline
from kneemetry.reports.fonts import Colour, draw_text, load_font
from kneemetry.reports.formatting import get_label, transliterate_text
from kneemetry.reports.projection import PixelCoordinates

LINE_COLOUR, GUIDE_COLOUR, WHITE, BLACK = (255, 214, 10), (90, 220, 255), (255, 255, 255), (0, 0, 0)
PLAN_COLOUR = (255, 110, 235)

_SUBPIXEL_BITS = 4
_MARKER_RADIUS = 5
_OVERSAMPLING = 2  # Source samples per tile pixel and axis. High-resolution images are subsampled to this rate.
_LABEL_DISTANCES = np.array([22, 45, 80])
_LABEL_DIRECTIONS = np.exp(2j * np.pi * np.arange(16) / 16).view(float).reshape(-1, 2)
_TARGET_CLEARANCE = 20
_LABEL_SIZE, _CAPTION_SIZE = 22, 19
_RIGHT_ANGLE_ROTATIONS = [np.linalg.matrix_power([[0, -1], [1, 0]], count) for count in range(4)]
_STANDARD_ORIENTATIONS = {  # The patient directions of the tile's x and y axes, and its left and top markers.
    Plane.AXIAL: ([[1, 0, 0], [0, 1, 0]], ("R", "A")),
    Plane.SAGITTAL: ([[0, 1, 0], [0, 0, -1]], ("A", "H")),
    Plane.CORONAL: ([[1, 0, 0], [0, 0, -1]], ("R", "H")),
}


def compute_display_matrix(frame: Frame, downward: PixelCoordinates | None) -> NDArray[np.float64]:
    """Return the 2 x 2 matrix from image coordinates to square pixels in the standard display orientation.

    If `frame` has no Image Orientation (Patient), the matrix rotates the vector `downward` to the bottom and never
    mirrors the image.
    """
    aspect_scale = np.diag([1.0, frame.aspect_ratio])
    if frame.orientation:
        cosines = np.array(_STANDARD_ORIENTATIONS[frame.orientation.plane][0]) @ np.transpose(
            [frame.orientation.row_direction, frame.orientation.column_direction]
        )
        candidates = [rotation @ flip for rotation in _RIGHT_ANGLE_ROTATIONS for flip in (np.eye(2), np.diag([-1, 1]))]
        return np.asarray(max(candidates, key=lambda rotation: float((rotation * cosines).sum())) @ aspect_scale)
    down = np.array([0, 1]) if downward is None else aspect_scale @ downward
    return np.asarray(max(_RIGHT_ANGLE_ROTATIONS, key=lambda rotation: float((rotation @ down)[1])) @ aspect_scale)


@dataclass(frozen=True, eq=False)
class Viewport:
    """An affine map from image coordinates to tile coordinates, both measured from the first pixel's outer corner."""

    matrix: NDArray[np.float64]
    centre: PixelCoordinates
    size: tuple[int, int]

    @classmethod
    def from_points(
        cls,
        points: PixelCoordinates,
        rotation: NDArray[np.float64],
        size: tuple[int, int],
        *,
        margin: float,
        min_width: float = 0,
    ) -> Viewport:
        """Return a viewport of `size` (width, height) that covers `margin` times the extent of `points`.

        It is at least `min_width` wide, measured in source pixels after `rotation` is applied.
        """
        rotated = points @ rotation.T
        low, high = rotated.min(axis=0), rotated.max(axis=0)
        zoom = 1 / max(((high - low) * margin / size).max(), min_width / size[0])
        return cls(rotation * zoom, np.linalg.solve(rotation, (low + high) / 2), size)

    def to_tile(self, points: PixelCoordinates) -> PixelCoordinates:
        """Convert `points` from image coordinates to tile coordinates."""
        return np.asarray((points - self.centre) @ self.matrix.T + np.divide(self.size, 2))

    def contains_point(self, point: PixelCoordinates) -> bool:
        """Return whether `point`, in image coordinates, is inside the tile."""
        return bool((np.abs(self.to_tile(point) / self.size - 0.5) < 0.5).all())


def render_tile(
    annotations: FrameAnnotations, viewport: Viewport, caption: str, label_keys: Sequence[str]
) -> Image.Image:
    """Render `viewport` with `annotations`, `caption` and the labels of the measurements `label_keys`."""
    canvas = cv2.cvtColor(_resample_frame(annotations.frame, viewport), cv2.COLOR_GRAY2RGB)
    _draw_polylines(canvas, annotations.polylines, viewport, LINE_COLOUR, GUIDE_COLOUR)
    _draw_polylines(canvas, annotations.plan_polylines, viewport, PLAN_COLOUR, PLAN_COLOUR)
    for point in annotations.landmarks.values():
        centre = _to_fixed_point(viewport.to_tile(point)).tolist()
        for colour, width in ((BLACK, 3), (WHITE, 1)):
            cv2.circle(canvas, centre, _MARKER_RADIUS << _SUBPIXEL_BITS, colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)
    image = Image.fromarray(canvas)
    _draw_labels(image, annotations, viewport, label_keys)
    _draw_outlined_text(image, (10, viewport.size[1] - 8), caption, _CAPTION_SIZE, "ld")
    if plane := annotations.frame.plane:
        left, top = _STANDARD_ORIENTATIONS[plane][1]
        _draw_outlined_text(image, (8, viewport.size[1] / 2), left, _CAPTION_SIZE, "lm")
        _draw_outlined_text(image, (viewport.size[0] / 2, 6), top, _CAPTION_SIZE, "ma")
    return image


def _draw_polylines(
    canvas: cv2.typing.MatLike,
    polylines: Sequence[Polyline],
    viewport: Viewport,
    line_colour: Colour,
    guide_colour: Colour,
) -> None:
    for is_guide, colour, width in ((True, guide_colour, 1), (False, BLACK, 3), (False, line_colour, 2)):
        lines = [_to_fixed_point(viewport.to_tile(line.points)) for line in polylines if line.is_guide == is_guide]
        cv2.polylines(canvas, lines, False, colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)


def _resample_frame(frame: Frame, viewport: Viewport) -> NDArray[np.uint8]:
    """Return the 8-bit pixels of `viewport`, windowed on its content.

    Unreadable pixels give a black tile, so that the text of the key image is still delivered.
    """
    frame, pixel_size = binning.reduce_for_analysis(frame)
    centre = (viewport.centre - binning.get_reduced_origin(pixel_size)) / pixel_size
    viewport = Viewport(viewport.matrix * pixel_size, centre, viewport.size)
    half_extent = np.abs(np.linalg.inv(viewport.matrix)) @ np.divide(viewport.size, 2) + 3
    start = np.clip(viewport.centre - half_extent, 0, [frame.columns - 1, frame.rows - 1]).astype(int)
    end = np.maximum(viewport.centre + half_extent, start + 1).astype(int)
    zoom = np.minimum(np.abs(viewport.matrix).max(axis=0), 1)
    stride = np.maximum(1 / (_OVERSAMPLING * zoom), 1).astype(int)
    try:
        crop = frame.get_pixels(np.s_[start[1] : end[1] : stride[1], start[0] : end[0] : stride[0]])
    except UnreadableError:
        return np.zeros(viewport.size[::-1], np.uint8)
    extent = np.array(crop.shape[::-1]) * stride
    resized_size = np.ceil(extent * zoom).astype(int)
    resized = cv2.resize(crop, resized_size.tolist(), interpolation=cv2.INTER_AREA)
    left, top = resized_size // 24  # Exclude borders and side markers from the window estimate.
    low, high = np.percentile(resized[top : resized_size[1] - top : 2, left : resized_size[0] - left : 2], [0.5, 99.5])
    levels = np.clip((resized - float(low)) * float(235 / ((high - low) or 1)), 0, 255).astype(np.uint8)
    step = extent / resized_size
    first_centre = viewport.to_tile(start + (1 - stride + step) / 2) - 0.5  # OpenCV counts from pixel centres.
    affine = np.column_stack([viewport.matrix * step, first_centre])
    return np.asarray(cv2.warpAffine(levels, affine, viewport.size, flags=cv2.INTER_CUBIC), np.uint8)


def _to_fixed_point(points: PixelCoordinates) -> NDArray[np.int32]:
    return np.asarray(np.round((points - 0.5) * 2**_SUBPIXEL_BITS), np.int32)


def _draw_labels(image: Image.Image, annotations: FrameAnnotations, viewport: Viewport, keys: Sequence[str]) -> None:
    """Draw each label and landmark name as near to its anchor as the lines and the previous labels allow."""
    polylines = [*annotations.polylines, *annotations.plan_polylines]
    segments = (pair for polyline in polylines for pair in pairwise(viewport.to_tile(polyline.points)))
    obstacles = [np.linspace(a, b, 2 + int(np.linalg.norm(b - a) / 4)) for a, b in segments]
    obstacles.append(
        viewport.to_tile(np.reshape([annotations.landmarks[name] for name in annotations.named_landmarks], (-1, 2)))
    )
    labels = [(get_label(key), annotations.label_anchors[key]) for key in keys]
    for text, point in labels + [(name, annotations.landmarks[name]) for name in annotations.named_landmarks]:
        anchor = viewport.to_tile(point)
        half_size = np.array([load_font(_LABEL_SIZE).getlength(text) / 2 + 4, _LABEL_SIZE / 2 + 2])
        centre = _find_label_position(anchor, half_size, np.concatenate(obstacles), viewport)
        edge = np.clip(anchor, centre - half_size, centre + half_size)
        ImageDraw.Draw(image).line([*anchor, *edge], fill=WHITE)
        _draw_outlined_text(image, (centre[0], centre[1]), text, _LABEL_SIZE, "mm")
        box = np.stack(np.meshgrid(*np.linspace(centre - half_size, centre + half_size, 7).T), axis=-1).reshape(-1, 2)
        obstacles += [box, np.linspace(anchor, edge, 8)]


def _find_label_position(
    anchor: PixelCoordinates, half_size: PixelCoordinates, obstacles: PixelCoordinates, viewport: Viewport
) -> PixelCoordinates:
    candidates = (anchor + _LABEL_DIRECTIONS * (half_size + _LABEL_DISTANCES[:, None, None])).reshape(-1, 2)

    def compute_distances(points: PixelCoordinates) -> NDArray[np.float64]:
        """Return the distances from the label box at each candidate (rows) to each of `points` (columns)."""
        x, y = (np.maximum(np.abs(points[:, axis] - candidates[:, axis, None]) - half_size[axis], 0) for axis in (0, 1))
        return np.asarray(np.sqrt(x * x + y * y))

    is_near = (np.abs(obstacles - anchor) < 2 * half_size + _LABEL_DISTANCES[-1] + _TARGET_CLEARANCE).all(axis=1)
    clearances = compute_distances(obstacles[is_near]).min(axis=1, initial=_TARGET_CLEARANCE)
    costs = compute_distances(anchor[None])[:, 0] - 4 * clearances
    costs[((candidates < half_size) | (candidates + half_size > viewport.size)).any(axis=1)] = np.inf
    return np.asarray(candidates[costs.argmin()])


def _draw_outlined_text(image: Image.Image, position: tuple[float, float], text: str, size: int, anchor: str) -> None:
    draw_text(image, position, transliterate_text(text), WHITE, size, anchor, outlined=True)
