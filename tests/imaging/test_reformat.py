import tracemalloc

import cv2
import numpy as np
import pytest

from factories import AXIAL, CORONAL, SAGITTAL, build_enhanced_mr, build_mr_series, build_radiograph
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Plane, Series, Stack, is_volume_acquisition, reformat_stack

CENTRE, MARKER = np.array([60.0, -20, 35]), np.array([62.3, -23.1, 36.7])


def build_stack(datasets):
    return Stack.from_series(Series.from_datasets(*datasets))


def list_voxel_centres(stack):
    y, x = np.mgrid[: stack.frames[0].rows, : stack.frames[0].columns][..., None] + 0.5
    return np.array([image_plane.to_patient(x, y) for image_plane in stack.image_planes])


def build_marker_stack(orientation, rotation_degrees=(0, 0, 0), shear_mm=0.0, spacing=(0.8, 0.6)):
    """Return a stack that shows a Gaussian at `MARKER`. `shear_mm` is the in-plane shift between adjacent slices."""
    axes = np.reshape(orientation, (2, 3)) @ cv2.Rodrigues(np.radians(rotation_degrees))[0]
    shape = 30, round(32 / spacing[1]), round(36 / spacing[0])
    datasets = build_mr_series(np.zeros(shape, np.uint16), axes.ravel(), spacing=spacing, step=1.1, centre=CENTRE)
    for index, dataset in enumerate(datasets):
        dataset.ImagePositionPatient = (dataset.ImagePositionPatient + axes[0] * shear_mm * index).round(6).tolist()
    stack = build_stack(datasets)
    for frame, points in zip(stack.frames, list_voxel_centres(stack), strict=True):
        frame.stored_pixels[:] = 60_000 * np.exp(-((points - MARKER) ** 2).sum(-1) / 12)
    return stack


def assert_marker_is_preserved(source, result):
    weights = result.get_pixels().astype(float)
    np.testing.assert_allclose(np.tensordot(weights, list_voxel_centres(result), 3) / weights.sum(), MARKER, atol=0.03)
    integrals = [stack.get_pixels().sum() * stack.step * np.prod(stack.spacing) for stack in (source, result)]
    assert integrals[1] == pytest.approx(integrals[0], rel=0.01)


@pytest.mark.parametrize("plane", [Plane.AXIAL, Plane.SAGITTAL])
@pytest.mark.parametrize("orientation", [AXIAL, SAGITTAL, CORONAL, (0, -1, 0, -1, 0, 0)])
@pytest.mark.parametrize("rotation_degrees", [(0, 0, 0), (6, -9, 12), (35, 40, -25)])
def test_marker_keeps_its_patient_coordinates(orientation, rotation_degrees, plane):
    source = build_marker_stack(orientation, rotation_degrees)
    result = reformat_stack(source, plane)
    assert (result.plane, result.series, result.gaps) == (plane, source.series, [])
    assert result.step == pytest.approx(3, abs=1e-4)
    assert result.normal.max() > np.cos(np.radians(20))
    assert_marker_is_preserved(source, result)


@pytest.mark.parametrize("plane", list(Plane))
def test_sheared_stack_is_reformatted(plane):
    source = build_marker_stack(SAGITTAL, shear_mm=0.1)
    assert_marker_is_preserved(source, reformat_stack(source, plane, step_mm=2))


def test_points_select_their_nearest_slices():
    source = build_marker_stack(SAGITTAL)
    whole = reformat_stack(source, Plane.AXIAL)
    selected = reformat_stack(source, Plane.AXIAL, points=[whole.to_patient(index, 3, 4) + 1 for index in (5, 2, 5)])
    assert selected.offsets == pytest.approx(whole.offsets[[2, 5]])
    np.testing.assert_array_equal(selected.get_pixels(), whole.get_pixels()[[2, 5]])


def test_pixel_spacing_follows_the_source_down_to_the_limit():
    source = build_marker_stack(SAGITTAL, spacing=(0.25, 0.25))
    result = reformat_stack(source, Plane.AXIAL)
    assert result.spacing == pytest.approx((1.1, 0.4))
    np.testing.assert_allclose([*result.row_direction, *result.column_direction], AXIAL)
    assert_marker_is_preserved(source, result)


def test_slices_are_slab_averages():
    volume = np.random.default_rng(0).integers(0, 1000, (9, 6, 8), np.uint16)
    result = reformat_stack(build_stack(build_mr_series(volume, step=1)), Plane.AXIAL)
    np.testing.assert_allclose(result.get_pixels(), volume.reshape(3, 3, 6, 8).mean(1), atol=0.01)


def test_pixels_outside_the_volume_are_zero():
    datasets = build_mr_series(np.full((20, 20, 20), 100, np.uint16), (0.8, 0.6, 0, 0, 0, -1), step=1)
    pixels = reformat_stack(build_stack(datasets), Plane.SAGITTAL).get_pixels()
    assert (pixels.min(), pixels.max()) == pytest.approx((0, 100))


@pytest.mark.parametrize("indices", [[0], [0, 1, 2, 4, 5]])
def test_incomplete_volume_is_refused(indices):
    datasets = build_mr_series(step=1)
    with pytest.raises(UnsuitableError, match="cannot be reformatted"):
        reformat_stack(build_stack(datasets[index] for index in indices), Plane.SAGITTAL)


@pytest.mark.slow
def test_memory_is_bounded():
    stack = build_stack(build_mr_series(np.ones((320, 512, 512), np.uint16), SAGITTAL, spacing=(0.4, 0.4), step=0.5))
    tracemalloc.start()
    try:
        reformat_stack(stack, Plane.AXIAL)
        assert tracemalloc.get_traced_memory()[1] < 250e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("thickness", "spacing", "expected"),
    [(0.7, None, True), (1.5, 1.5, True), (1.4, -0.7, True), (1, 1.5, False), (3, 1.5, False), (None, 1, False)],
)
def test_volume_acquisition_is_detected_from_one_header(thickness, spacing, expected):
    image = build_mr_series(SliceThickness=thickness, SpacingBetweenSlices=spacing)[0]
    assert is_volume_acquisition(Series.from_datasets(image)) is expected


def test_enhanced_mr_is_a_volume_acquisition_and_a_radiograph_is_not():
    assert is_volume_acquisition(Series.from_datasets(build_enhanced_mr(build_mr_series(step=1))))
    assert not is_volume_acquisition(Series.from_datasets(build_radiograph(SliceThickness=1)))
