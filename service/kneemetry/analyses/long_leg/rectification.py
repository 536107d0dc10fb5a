"""Perspective correction for photos of a film or a monitor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from kneemetry.analyses.long_leg.camera import (
    PERTURBATION_STEP,
    FilmEdge,
    PinholeCamera,
    compute_edge_tilt,
    select_innermost_edges,
)
from kneemetry.analyses.long_leg.detection import LegDetection
from kneemetry.analyses.long_leg.edges import find_edges
from kneemetry.analyses.long_leg.moire import suppress_moire
from kneemetry.analyses.long_leg.pose_estimation import estimate_pose
from kneemetry.analyses.long_leg.preprocessing import Floats, apply_homography, build_affine, invert_matrix
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.stance import build_stance_lines
from kneemetry.imaging import Frame, tags

_CAMERA_MODALITY = "XC"
_PHOTO_MODALITIES = (_CAMERA_MODALITY, "OT", "SC", "")
_FILM_EDGE_COUNT = 4
_MIN_SKEW_DEGREES = 1.0
_MAX_FILM_WIDTH_RATIO = 0.7
_MAX_FILM_WIDTH_MM = 650.0
_SIDE_CLEARANCE_MM, _SIDE_INSET_MM = 30.0, 3.0
_MARGINS_MM = ((330, 170), (330, 130))
"""The margins that are kept around the joints: (left, top) and (right, bottom)."""


@dataclass(frozen=True)
class RectifiedPhoto(Radiograph):
    """A photo after perspective correction, with the camera pose that was used."""

    photo: Radiograph
    to_photo: Floats
    camera: PinholeCamera
    pose: Floats
    pose_errors: Floats
    edges: Sequence[FilmEdge]
    """The innermost accepted edge in each direction, in the coordinates of `photo`."""

    @cached_property
    def _side_xs(self) -> list[float]:
        """The x coordinate of each vertical edge."""
        from_photo = invert_matrix(self.to_photo)
        return [apply_homography(from_photo, edge.endpoints)[:, 0].mean() for edge in self.edges if edge.is_vertical]

    def is_between_sides(self, point: Floats) -> bool:
        """Return whether `point` is between the two vertical edges. Return True if either edge is missing."""
        return len(self._side_xs) < 2 or bool(min(self._side_xs) < point[0] < max(self._side_xs))

    def remove_surroundings(self, legs: Sequence[LegDetection]) -> RectifiedPhoto:
        """Return the photo with the film's border repeated beyond each vertical edge that is clear of `legs`.

        The networks expect that border. They can mistake an object beside the film for a marker or a fault.
        """
        joint_xs, width = np.hstack([leg.joints[:, 0] for leg in legs]), self.pixels.shape[1]
        clearance, inset = np.array([_SIDE_CLEARANCE_MM, _SIDE_INSET_MM]) * legs[0].units_per_mm
        left = max([0, *(x + inset for x in self._side_xs if x < joint_xs.min() - clearance)])
        right = min([width - 1, *(x - inset for x in self._side_xs if x > joint_xs.max() + clearance)])
        if (left, right) == (0, width - 1):
            return self
        return replace(self, pixels=self.pixels.take(np.arange(width).clip(round(left), round(right)), axis=1))

    def contains_point(self, point: Floats, margin: float = 0.0) -> bool:
        if not super().contains_point(point, margin):
            return False
        return self.photo.contains_point(apply_homography(self.to_photo, point), margin)

    @property
    def from_stored(self) -> Floats:
        return np.asarray(invert_matrix(self.to_photo) @ self.photo.from_stored)

    @property
    def perturbed_homographies(self) -> list[Floats]:
        """`from_stored` for the poses that differ by `PERTURBATION_STEP` standard deviations along each pose error."""
        shift = invert_matrix(self.camera.compute_homography(self.pose) @ self.to_photo)
        poses = self.pose + PERTURBATION_STEP * self.pose_errors
        return [shift @ self.camera.compute_homography(pose) @ self.photo.from_stored for pose in poses]

    @property
    def note(self) -> str:
        if len(self.edges) == _FILM_EDGE_COUNT:
            return "Photo: its perspective was corrected by the edges around the film."
        return "Photo: the intervals allow for an unknown tilt. Show all four edges of the film to get every angle."


def is_from_camera(frame: Frame) -> bool:
    return tags.get_term(frame.header, "Modality") == _CAMERA_MODALITY


def may_be_photo(frame: Frame) -> bool:
    return tags.get_term(frame.header, "Modality") in _PHOTO_MODALITIES


def generate_rectifications(
    frame: Frame, radiograph: Radiograph, legs: Sequence[LegDetection]
) -> Iterator[RectifiedPhoto]:
    """Yield rectifications of `radiograph` if it is a photo: its modality is XC, or it shows a skewed film.

    The first uses the detected edges. Because an edge can be false, the second uses no edges: it leaves the perspective
    uncorrected and has larger pose errors.
    """
    edges = find_edges(radiograph, legs)
    if is_from_camera(frame) or _is_skewed_film(radiograph, legs[0], edges):
        yield _rectify_photo(frame, radiograph, legs, edges)
        if edges:
            yield _rectify_photo(frame, radiograph, legs, [])


def _rectify_photo(
    frame: Frame, radiograph: Radiograph, legs: Sequence[LegDetection], edges: Sequence[FilmEdge]
) -> RectifiedPhoto:
    joints, size = np.vstack([leg.joints for leg in legs]), np.array([frame.columns, frame.rows])
    focal_mm = tags.get_number(frame.header, "FocalLengthIn35mmFilm")
    camera = PinholeCamera(
        radiograph.from_stored_point(size / 2), float(np.hypot(*size)), focal_mm, joints.mean(axis=0)
    )
    pose, pose_errors, edges = estimate_pose(camera, edges, build_stance_lines(legs))
    homography = camera.compute_homography(pose)
    low, high = _compute_bounds(apply_homography(homography, joints), legs[0].units_per_mm, edges, homography)
    to_rectified = build_affine(-low) @ homography
    translation = build_affine(radiograph.from_stored_point(radiograph.origin))
    matrix = build_affine(-0.5) @ to_rectified @ translation @ radiograph.orientation @ build_affine(0.5)
    extent = np.ceil(high - low).astype(int).tolist()
    pixels = cv2.warpPerspective(
        radiograph.pixels, matrix, extent, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return RectifiedPhoto(
        pixels=suppress_moire(np.asarray(pixels, np.float32)),
        origin=np.zeros(2),
        orientation=np.eye(3),
        is_oriented=False,
        photo=radiograph,
        to_photo=invert_matrix(to_rectified),
        camera=camera,
        pose=pose,
        pose_errors=pose_errors,
        edges=edges,
    )


def _is_skewed_film(radiograph: Radiograph, leg: LegDetection, edges: Sequence[FilmEdge]) -> bool:
    """Return whether one of `edges` is tilted and the image includes background around the film.

    Edges alone are not sufficient, because a digital radiograph can contain rulers and plates.
    """
    innermost = select_innermost_edges(sorted(edges, key=lambda edge: -edge.probability))
    sides = [edge.endpoints[:, 0].mean() for edge in innermost if edge.is_vertical]
    is_framed = len(sides) == 2 and len(innermost) > 2 and np.ptp(sides) < _MAX_FILM_WIDTH_RATIO * radiograph.size[0]
    is_wider_than_film = radiograph.size[0] > _MAX_FILM_WIDTH_MM * leg.units_per_mm
    if not (is_framed or is_wider_than_film):
        return False
    return any(abs(compute_edge_tilt(edge, np.eye(3))) > _MIN_SKEW_DEGREES for edge in innermost)


def _compute_bounds(
    joints: Floats, units_per_mm: float, edges: Sequence[FilmEdge], homography: Floats
) -> tuple[Floats, Floats]:
    """Return the minimum and maximum corners of the rectified image, limited by the horizontal `edges`.

    Vertical edges are not used: a ruler can be detected as an edge, with the second leg beyond it.
    """
    low_margin, high_margin = np.array(_MARGINS_MM) * units_per_mm
    low, high = joints.min(axis=0) - low_margin, joints.max(axis=0) + high_margin
    for edge_y in (apply_homography(homography, edge.endpoints)[:, 1].mean() for edge in edges if not edge.is_vertical):
        if edge_y < joints[:, 1].mean():
            low[1] = max(low[1], edge_y)
        else:
            high[1] = min(high[1], edge_y)
    return low, high
