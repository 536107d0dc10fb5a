"""Tests of interpolation, contour extraction and ray casting on the exact distance maps of a sphere."""

import dataclasses

import cv2
import numpy as np
import pytest

from factories import build_mr_series
from kneemetry.analyses.knee_mri.bone_registration import BonePose
from kneemetry.analyses.knee_mri.contract import SURFACE_STRIDE, Surface
from kneemetry.analyses.knee_mri.slice_sampler import WindowPredictions
from kneemetry.analyses.knee_mri.surface_landmarks import find_cruciate_landmarks, find_tendon_offset, has_cartilage_gap
from kneemetry.analyses.knee_mri.surfaces import SegmentedSlices, SurfaceSamples, cast_rays, compute_surface_step
from kneemetry.imaging import Series, Stack

CENTRE, RADIUS_MM, SD_MM = np.array([3.0, -2, 1]), 20.0, 0.4
CELL_COUNT, PIXEL_MM = 64, 0.5
DIRECTIONS = np.array([(1, 0, 0), (0, -1, 0), (0, 0, 1), (0.6, 0, -0.8), (-0.48, 0.64, 0.6)])
TOLERANCE_MM = 0.35
"""Smoothing across slices with an SD of 2.5 mm shrinks the sphere by about 0.15 mm."""


def segment_sphere(*, mirrored=False, slice_selection=slice(None), has_metal=False) -> SegmentedSlices:
    """Return the distance maps of the sphere on oblique slices. `has_metal` marks all points with x > 10 as metal."""
    orientation = cv2.Rodrigues(np.radians((8.0, -5, 15)))[0][:2]
    stack = Stack.from_series(
        Series.from_datasets(*build_mr_series(np.ones((17, 96, 96), np.uint16), orientation.ravel()))
    )
    offsets = stack.offsets[slice_selection]
    steps = orientation * PIXEL_MM * [[-1 if mirrored else 1], [1]]
    corners = np.outer(offsets, stack.normal) - CELL_COUNT * SURFACE_STRIDE / 2 * steps.sum(0)
    cell_centres = np.moveaxis(np.indices((CELL_COUNT, CELL_COUNT))[::-1] + 0.5, 0, -1) * SURFACE_STRIDE
    points = corners[:, None, None] + cell_centres @ steps
    distances = np.full((len(offsets), len(Surface), CELL_COUNT, CELL_COUNT), 10, np.float32)
    distances[:, Surface.FEMUR] = np.linalg.norm(points - CENTRE, axis=-1) - RADIUS_MM
    if has_metal:
        distances[:, Surface.METAL] = 10 - points[..., 0]
    unused = dict.fromkeys((field.name for field in dataclasses.fields(WindowPredictions)), offsets)
    geometry = {"offsets": offsets, "corners": corners, "steps": np.tile(steps, (len(offsets), 1, 1))}
    maps = {"distances": distances, "distance_sds": np.full_like(distances, SD_MM)}
    return SegmentedSlices(stack, WindowPredictions(**unused | geometry | maps))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("distance_mm", [-2, 0, 2])
def test_distances_are_interpolated_between_slices(mirrored, distance_mm):
    points = CENTRE + (RADIUS_MM + distance_mm) * DIRECTIONS
    values, sds = segment_sphere(mirrored=mirrored).sample_distances(Surface.FEMUR, points)
    assert values == pytest.approx(distance_mm, abs=TOLERANCE_MM)
    assert sds == pytest.approx(SD_MM)


def test_distances_are_unknown_outside_the_windows_and_in_a_gap():
    slices = segment_sphere(slice_selection=[0, 1, 2, 10, 11, 12])
    normal, row_direction = slices.stack.normal, slices.stack.row_direction
    points = np.array([12 * normal, 17 * normal, 22 * normal, -8 * normal, 12 * normal + 40 * row_direction])
    values, _ = slices.sample_distances(Surface.FEMUR, points)
    assert np.isfinite(values).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("mirrored", [False, True])
def test_contour_points_lie_on_the_sphere(mirrored):
    slices = segment_sphere(mirrored=mirrored)
    points, slice_step = slices.extract_points(Surface.FEMUR)
    assert np.linalg.norm(points - CENTRE, axis=1) == pytest.approx(RADIUS_MM, abs=0.02)
    assert points.mean(0) == pytest.approx(CENTRE, abs=1)
    assert slice_step == pytest.approx(4 * slices.stack.normal, abs=1e-4)


def test_contour_points_in_a_metal_artefact_are_excluded():
    points, _ = segment_sphere(has_metal=True).extract_points(Surface.FEMUR)
    assert 9 < points[:, 0].max() < 10


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_rays_leave_the_sphere_at_its_radius(direction):
    starts = CENTRE + np.array([(0, 0, 0), (4, -3, 2), (-5, 1, -3)])
    fractions, sds = cast_rays(segment_sphere(), Surface.FEMUR, starts, 30 * direction)
    exits = starts + np.outer(fractions, 30 * direction)
    assert np.linalg.norm(exits - CENTRE, axis=1) == pytest.approx(RADIUS_MM, abs=TOLERANCE_MM)
    assert sds == pytest.approx(SD_MM)


@pytest.mark.parametrize(
    ("start", "vector"),
    [((0, 0, 0), (15, 0, 0)), ((-25, 0, 0), (25, 0, 0)), ((-10, 25, 0), (20, 0, 0))],
    ids=["inside", "entering", "outside"],
)
def test_ray_that_does_not_leave_the_sphere_has_no_fraction(start, vector):
    fractions, _ = cast_rays(segment_sphere(), Surface.FEMUR, CENTRE + np.array([start]), np.array(vector))
    assert np.isnan(fractions).all()


def test_ray_that_leaves_the_segmented_slices_has_no_fraction():
    slices = segment_sphere(slice_selection=slice(5, 11))
    fractions, _ = cast_rays(slices, Surface.FEMUR, CENTRE[None], 30 * slices.stack.normal)
    assert np.isnan(fractions).all()


def test_surface_step_ends_on_the_sphere():
    direction = np.array([0.6, -0.8, 0])
    point = CENTRE + (RADIUS_MM + 1.5) * direction
    step, normal = compute_surface_step(segment_sphere(), Surface.FEMUR, point, np.eye(2, 3))
    assert step == pytest.approx(-1.5 * direction, abs=TOLERANCE_MM)
    assert normal == pytest.approx(direction, abs=0.02)


@dataclasses.dataclass
class AngledPatella:
    """Bone from z = 0 to z = -32 with a corner at y = `corner_mm`, and cartilage of `thicknesses_mm` at equal steps."""

    thicknesses_mm: list[float]
    corner_mm: float

    def sample_distances(self, surface, points):
        thicknesses = np.interp(-points[..., 2], np.linspace(0, 32, len(self.thicknesses_mm)), self.thicknesses_mm)
        distances = points[..., 1] - np.interp(-points[..., 2], (0, 24, 32), (0, self.corner_mm, 0))
        distances -= thicknesses * (surface is Surface.PATELLAR_CARTILAGE)
        return SurfaceSamples(distances, 0 * distances)


@pytest.mark.parametrize(
    ("thicknesses_mm", "corner_mm", "expected"),
    [
        ([0, 2, 2, 2, 2, 2, 0.8, 2, 0], 4, True),
        ([0, 2, 2, 2, 2, 2, 0.8, 2, 0], 0, False),
        ([0, 2, 2, 2, 2, 2, 1.5, 2, 0], 4, False),
        ([0, 2, 0.3, 2, 2, 2, 2, 1, 0], 4, False),
        ([0, 2, 2, 2, 2, 1, 0.1, 0.5, 0], 4, False),
    ],
    ids=["gap at the corner", "gap on a flat surface", "slight thinning", "proximal defect", "negligible distal layer"],
)
def test_only_a_distal_gap_makes_the_end_of_the_patellar_cartilage_ambiguous(thicknesses_mm, corner_mm, expected):
    top, bottom, posterior = np.array([(0.0, 0, 0), (0, 0, -32), (0, 1, 0)])
    assert has_cartilage_gap(AngledPatella(thicknesses_mm, corner_mm), top, bottom, posterior) is expected


@dataclasses.dataclass
class WedgedTendon:
    """A tendon of `width_mm` that is centred on x = 4, and that becomes thicker toward positive x."""

    width_mm: float

    def sample_distances(self, surface, points):
        x, y = points[..., 0] - 4, points[..., 1] + 3
        distances = np.maximum(np.abs(x) - self.width_mm / 2, np.abs(y) - 2 - 0.1 * x)
        return SurfaceSamples(distances, 0 * distances)


@pytest.mark.parametrize(("width_mm", "expected_mm"), [(26, 4), (9, 0)], ids=["whole tendon", "fragment"])
def test_tendon_offset_is_midway_between_its_edges(width_mm, expected_mm):
    assert find_tendon_offset(WedgedTendon(width_mm), np.zeros(3), np.eye(2, 3)) == pytest.approx(expected_mm, abs=0.1)


@dataclasses.dataclass
class CruciateProfile:
    """A ligament at y = 22 with the smallest distances `distances_mm` at equal steps from x = -16 to x = 8."""

    distances_mm: list[float]

    def sample_distances(self, surface, points):
        distances = np.interp(points[..., 0], np.linspace(-16, 8, len(self.distances_mm)), self.distances_mm)
        return SurfaceSamples(distances + 0.3 * np.abs(points[..., 1] - 22), 0 * distances)


@pytest.mark.parametrize(
    ("distances_mm", "expected_x"),
    [
        ([2.4, 1.3, 0.1, -1.1, -0.9, 0.5, 2], -7.5),
        ([1.7, 0.4, 0.4, 0.4, -0.3, 0.2, 1.4], np.nan),
        ([1.7, 0.1, 1.2, 0.2, -1, -0.4, 1], np.nan),
    ],
    ids=["distinct border", "medial plateau", "second medial minimum"],
)
def test_pcl_border_is_found_only_if_it_is_distinct(distances_mm, expected_x):
    point, _ = find_cruciate_landmarks(CruciateProfile(distances_mm), BonePose(np.eye(3), np.zeros(3)))["PCL"]
    assert point[0] == pytest.approx(expected_x, nan_ok=True)
