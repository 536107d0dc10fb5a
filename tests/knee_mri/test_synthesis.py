"""Tests of acquisition artefacts, their labels and the losses. They do not need the source anatomy."""

import numpy as np
import pytest
import torch

from kneemetry.analyses.knee_mri.contract import (
    INPUT_SPECS,
    LANDMARKS,
    REFINER_INPUT,
    SULCUS,
    AnatomicalLevel,
    SliceClass,
    SliceFlag,
    Surface,
)
from kneemetry_training.engine.sample_buffer import collate_examples
from kneemetry_training.knee_mri.batches import KneeBatch, KneeBatchBuilder, generate_wraparound, iter_examples
from kneemetry_training.knee_mri.networks import DecodedKneeUNet, KneeUNet, UNetOutputs
from kneemetry_training.knee_mri.sampling import SLICE_SIZE, TrainingStack
from kneemetry_training.knee_mri.synthesis.contrast import NO_SATURATION, MrAcquisition, MrContrast, SignalComponent
from kneemetry_training.knee_mri.synthesis.distance_fields import to_column
from kneemetry_training.knee_mri.synthesis.lesions import compute_segment_distance
from kneemetry_training.knee_mri.synthesis.meshes import find_optional_source, load_separate_bones
from kneemetry_training.knee_mri.synthesis.mr_renderer import render_stack
from kneemetry_training.knee_mri.synthesis.slab import LAYER_COUNT
from kneemetry_training.knee_mri.synthesis.slices import LabelledSlice
from kneemetry_training.knee_mri.synthesis.tissues import KneeTissue
from kneemetry_training.knee_mri.train import KneeLoss, compute_depth_loss

PIXEL_MM = 0.45
CLEAN_ACQUISITION = MrAcquisition(*[0.0] * len(MrAcquisition._fields))._replace(
    read_mm=0.6, phase_mm=0.6, ghost_mm=20, white_level=NO_SATURATION
)
SQUARE_REGION = np.s_[100:108, 100:108]


def build_labels(tissue, region=np.s_[:]):
    labels = np.zeros((SLICE_SIZE, SLICE_SIZE, LAYER_COUNT), np.uint8)
    labels[region] = tissue
    return labels


def build_contrast(**overrides):
    signal_table = np.zeros((len(KneeTissue), len(SignalComponent)), np.float32)
    signal_table[KneeTissue.FLUID, SignalComponent.WATER], signal_table[KneeTissue.FAT, SignalComponent.FAT] = 1, 0.1
    return MrContrast(signal_table, CLEAN_ACQUISITION._replace(**overrides))


def render_image(labels, seed=0, **overrides):
    return render_stack(
        np.random.default_rng(seed), labels[None], PIXEL_MM, 4, build_contrast(**overrides), False
    ).images[0]


def build_batch(labels):
    labelled_slice = LabelledSlice(
        labels, None, SliceClass.AXIAL, np.full((len(LANDMARKS), 2), np.nan), np.zeros(len(AnatomicalLevel)), False
    )
    examples = iter_examples(np.random.default_rng(0), TrainingStack([labelled_slice] * 4, 4, False), REFINER_INPUT)
    torch.manual_seed(0)
    return KneeBatchBuilder(REFINER_INPUT)(*collate_examples(list(examples)))


@pytest.mark.parametrize("phase_is_vertical", [0.0, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_ghosts_follow_phase_axis_and_do_not_displace_primary_image(phase_is_vertical, seed):
    labels = build_labels(KneeTissue.FLUID, SQUARE_REGION)
    image = render_image(labels, seed, ghost=0.3, phase_is_vertical=phase_is_vertical)
    along_phase, along_read = image[:90, 100:108].max(), image[100:108, :90].max()
    if not phase_is_vertical:
        along_phase, along_read = along_read, along_phase
    assert along_phase > 0.03
    assert along_read < 0.01
    shifts = range(-8, 9)
    overlaps = [np.roll(image, shift, int(not phase_is_vertical))[SQUARE_REGION].sum() for shift in shifts]
    assert shifts[np.argmax(overlaps)] == 0


@pytest.mark.parametrize("resolution_mm", [0.5, 0.9])
def test_noise_sd_is_independent_of_resolution(resolution_mm):
    image = render_image(build_labels(KneeTissue.FLUID), noise=0.05, read_mm=resolution_mm, phase_mm=resolution_mm)
    assert image.std() == pytest.approx(0.05, rel=0.3)


def test_white_level_saturates_bright_tissue():
    assert render_image(build_labels(KneeTissue.FLUID, SQUARE_REGION), white_level=0.6).max() == pytest.approx(0.6)


def test_fat_suppression_failure_raises_fat_signal_locally_and_preserves_water():
    fat, water = (
        render_image(build_labels(tissue), 1, fat_suppression_failure=1)
        for tissue in (KneeTissue.FAT, KneeTissue.FLUID)
    )
    assert np.percentile(fat, 10) == pytest.approx(0.1, abs=0.02)
    assert fat.max() > 0.4
    assert water == pytest.approx(1, abs=1e-3)


def test_pulsation_adds_ghosts_to_uniform_image():
    assert render_image(build_labels(KneeTissue.FLUID), pulsation=0.1).std() > 0.01


@pytest.mark.parametrize(
    ("overrides", "expected"), [({"ghost": 0.45, "pulsation": 0.1, "noise": 0.1}, 0), ({"motion_mm": 2.5}, 1)]
)
def test_only_displacement_is_labelled_as_motion(monkeypatch, overrides, expected):
    monkeypatch.setattr(MrContrast, "sample_random", lambda *_, **__: build_contrast(**overrides))
    assert (build_batch(build_labels(KneeTissue.FLUID)).flags[:, SliceFlag.MOTION] == expected).all()


def test_slice_without_distances_is_excluded_from_surface_loss():
    assert not build_batch(build_labels(KneeTissue.FLUID)).distance_weights.any()


def test_metal_distances_are_negative_around_signal_void_on_nearby_slices_only():
    labels, position = np.stack([build_labels(KneeTissue.FLUID)] * 7), {"metal_x_mm": 9, "metal_z_mm": -8}
    images, distances = render_stack(
        np.random.default_rng(0), labels, PIXEL_MM, 4, build_contrast(metal_mm=4, **position), False
    )
    assert np.unravel_index(distances.argmin(), distances.shape) == pytest.approx((1, 104, 124), abs=3)
    assert distances[images < 0.5].max() < 0
    assert distances[5:].min() > 0
    without_metal = render_stack(np.random.default_rng(0), labels[:1], PIXEL_MM, 4, build_contrast(), False)
    assert without_metal.metal_distances.min() > 8


@pytest.mark.slow
@pytest.mark.parametrize("input_spec", INPUT_SPECS.values())
def test_network_uses_neighbours_regardless_of_their_order(input_spec):
    torch.manual_seed(0)
    network, images = DecodedKneeUNet(KneeUNet(input_spec)).eval(), torch.rand(1, *input_spec.shape)
    with torch.no_grad():
        network.unet.neighbours.weight.normal_(std=0.1)
        outputs, swapped, centre_only = (network(images[:, order]) for order in ([0, 1, 2], [2, 1, 0], [1, 1, 1]))
    torch.testing.assert_close(swapped, outputs)
    assert not torch.allclose(centre_only[-2], outputs[-2], atol=1e-3)


def test_surface_loss_penalises_displacement_and_wrong_sign_but_not_far_distances():
    expected = torch.linspace(-8, 8, 80).expand(1, len(Surface), 80, 80)

    def compute_losses(distances, sd=1.0, weight=1.0):
        outputs = UNetOutputs(None, distances, torch.full_like(distances, sd), *[None] * 4)
        batch = KneeBatch(None, expected, torch.full((1, 1, 80, 80), weight), *[None] * 4)
        losses = KneeLoss(REFINER_INPUT)._compute_surface_losses(outputs, batch)
        return {name: loss.item() for name, loss in losses.items()}

    saturated, displaced = compute_losses(expected.clamp(-2, 2)), compute_losses(expected + 0.5)
    assert (saturated["surface"], saturated["sign"]) == (0, 0)
    assert displaced["surface"] == pytest.approx(2 * compute_losses(expected + 0.25)["surface"], rel=1e-3)
    assert displaced["surface"] > 0
    assert compute_losses(expected.where(expected < 6, -5))["sign"] > 0
    sd_losses = [compute_losses(expected + 0.5, sd)["surface_sd"] for sd in (0.5, 0.5 * 2**0.5, 1)]
    assert np.argmin(sd_losses) == 1
    assert not any(compute_losses(-expected, weight=0.0).values())


def test_optional_anatomy_source_is_reported_and_must_be_complete(tmp_path, capsys):
    assert load_separate_bones(tmp_path) == ([], [], [])
    assert "Anatomy source hubmap is missing" in capsys.readouterr().err
    (tmp_path / "bones").mkdir()
    (tmp_path / "bones" / "femur.obj").touch()
    assert find_optional_source(tmp_path, "bones", "*.obj") == [tmp_path / "bones" / "femur.obj"]
    assert "Found anatomy source bones" in capsys.readouterr().err
    with pytest.raises(FileNotFoundError, match=r"no file tibia\.obj"):
        find_optional_source(tmp_path, "bones", "femur.obj", "tibia.obj")


def test_segment_distance_uses_nearest_point_between_endpoints():
    points = np.array([[5, 3, 0], [-3, 0, 4], [12, 0, 0]], np.float32).T
    assert compute_segment_distance(points, to_column((0, 0, 0)), to_column((10, 0, 0))) == pytest.approx([3, 5, 2])


def test_depth_loss_ignores_translation_and_images_without_groove():
    expected = torch.full((2, len(LANDMARKS), 2), torch.nan)
    expected[0, SULCUS.channels] = torch.tensor([[120.0, 70], [80, 82], [50, 70]])
    predicted = expected.nan_to_num() + 3
    assert compute_depth_loss(predicted, expected, torch.ones(2)) == pytest.approx(0, abs=1e-4)
    predicted[:, SULCUS.channels[1], 1] += 2
    assert compute_depth_loss(predicted, expected, torch.ones(2)) == pytest.approx(2, abs=0.01)


def test_wraparound_shifts_tissue_by_one_field_of_view_in_some_images():
    images = torch.zeros(40, 1, SLICE_SIZE, SLICE_SIZE)
    images[..., -6:-2] = 1
    grid = torch.nn.functional.affine_grid(
        torch.eye(2, 3).expand(40, 2, 3), [40, 1, SLICE_SIZE, SLICE_SIZE], align_corners=False
    )
    torch.manual_seed(0)
    profiles = generate_wraparound(images, grid)[:, 0, SLICE_SIZE // 2]
    aliased = profiles[profiles.amax(1) > 0]
    assert 0 < len(aliased) < 20
    shifts_mm = (SLICE_SIZE - 4 - aliased.argmax(1)) * 0.8
    assert ((shifts_mm > 117) & (shifts_mm < 153)).all()


def test_fat_suppression_fails_beyond_signal_void_of_screw():
    radii_mm = np.hypot(*np.indices((SLICE_SIZE, SLICE_SIZE)) - SLICE_SIZE / 2) * PIXEL_MM
    images = np.array([render_image(build_labels(KneeTissue.FAT), seed, metal_mm=3) for seed in range(4)])
    assert images[:, radii_mm < 1].max() < 0.1
    assert images[:, radii_mm > 11].max() > 0.4
    assert images[:, radii_mm > 30].max() < 0.12
