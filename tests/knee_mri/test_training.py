"""Tests of knee MRI synthesis, training and export."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from kneemetry.analyses.knee_mri import contract
from kneemetry.analyses.knee_mri.contract import (
    BUNDLE_NAME,
    CHANNELS,
    COARSE_INPUT,
    INPUT_SPECS,
    LANDMARK_SURFACES,
    LANDMARKS,
    OUTPUTS,
    REFINER_INPUT,
    SURFACE_STRIDE,
    AnatomicalLevel,
    SliceClass,
    SliceFlag,
    Surface,
)
from kneemetry.datasets import DataSet
from kneemetry.evaluation.landmark_reference import evaluate_against_landmarks
from kneemetry.inference import Models
from kneemetry.inference.models import SHIPPED_DIRECTORY
from kneemetry.measurements import MEASUREMENT_SETS
from kneemetry_training import imaginary_site
from kneemetry_training.engine.compression import NetworkCompressor, TeacherNetwork
from kneemetry_training.engine.sample_buffer import collate_examples
from kneemetry_training.engine.trainer import CHECKPOINT, TrainingSchedule
from kneemetry_training.knee_mri import train
from kneemetry_training.knee_mri.__main__ import app
from kneemetry_training.knee_mri.batches import KneeBatchBuilder, iter_examples
from kneemetry_training.knee_mri.networks import DecodedKneeUNet, KneeUNet
from kneemetry_training.knee_mri.sampling import SLICE_SIZE, TrainingStack
from kneemetry_training.knee_mri.synthesis.anatomy import KneeAnatomy
from kneemetry_training.knee_mri.synthesis.slab import LAYER_COUNT
from kneemetry_training.knee_mri.synthesis.slices import LabelledSlice, PositionedKnee
from kneemetry_training.knee_mri.synthesis.tibia import KneeTibia
from kneemetry_training.knee_mri.synthesis.tissues import KneeTissue
from kneemetry_training.knee_mri.synthesis.true_landmarks import TrueAnatomy

SOURCE = Path(__file__).parents[3] / "shared" / "data" / "anatomy"
PIXEL_MM = 0.7


@pytest.fixture(scope="module")
def anatomy(request):
    if not SOURCE.exists():
        pytest.skip("shared/data/anatomy is missing")
    # `SOURCE` lacks the optional sources, so its fields must not share a cache with those of a training run.
    return KneeAnatomy.load(SOURCE, request.config.rootpath / "runs" / "tests")


def synthesise_slice(anatomy, seed, group):
    positioned_knee = PositionedKnee(np.random.default_rng(seed), anatomy, abnormal=bool(seed % 2))
    plane = (
        positioned_knee.axes[group.slice_class],
        positioned_knee.centres[group.slice_class],
        positioned_knee.compute_offset(group),
    )
    slab = positioned_knee.build_slab(*plane, 3, SLICE_SIZE, PIXEL_MM)
    return positioned_knee.knee, positioned_knee.label_stack(group.slice_class, [slab])[0]


def get_neighbouring_tissues(labelled_slice, name):
    x, y = labelled_slice.points[CHANNELS[name]].astype(int)
    return set(labelled_slice.labels[y - 2 : y + 3, x - 2 : x + 3].ravel())


@pytest.mark.slow
def test_landmark_groove_depth_correlates_with_synthesised_depth(anatomy):
    expected, measured = [], []
    for seed in range(14):
        knee, labelled_slice = synthesise_slice(anatomy, seed, contract.SULCUS)
        t3, t4, t5 = labelled_slice.points[contract.SULCUS.channels]
        (dx, dy), (ex, ey) = t3 - t5, t4 - t5
        expected.append(knee.femur.groove_depth)
        measured.append((dx * ey - dy * ex) / np.hypot(dx, dy) * PIXEL_MM)
        assert KneeTissue.FEMORAL_CARTILAGE in get_neighbouring_tissues(labelled_slice, "T4")
    assert min(expected) < 1
    assert max(expected) > 5
    assert np.corrcoef(expected, measured)[0, 1] > 0.85


@pytest.mark.parametrize(
    ("group", "tissues"),
    [
        (contract.LONGEST_PATELLA, {KneeTissue.PATELLA}),
        (contract.WIDEST_PATELLA, {KneeTissue.PATELLA}),
        (contract.TROCHLEA, {KneeTissue.FEMUR}),
        (contract.TENDON, {KneeTissue.TIBIA}),
        (contract.TUBEROSITY, {KneeTissue.TIBIA, KneeTissue.PATELLAR_TENDON}),
    ],
)
def test_landmarks_are_adjacent_to_expected_tissues(anatomy, group, tissues):
    for seed in range(3):
        _, labelled_slice = synthesise_slice(anatomy, seed, group)
        assert all(tissues <= get_neighbouring_tissues(labelled_slice, name) for name in group.landmarks)


@pytest.mark.parametrize("input_spec", INPUT_SPECS.values())
def test_batch_warp_moves_landmark_with_its_pixels(input_spec):
    labels, points = np.zeros((SLICE_SIZE, SLICE_SIZE, LAYER_COUNT), np.uint8), np.full((len(LANDMARKS), 2), np.nan)
    labels[92:100, 112:120], points[CHANNELS["T4"]] = KneeTissue.FLUID, (116, 96)
    cell_centres = np.indices((SLICE_SIZE // 2,) * 2) * 2 + 1
    distances = np.hypot(cell_centres[1] - 116, cell_centres[0] - 96) / 2 - 4
    marker_slice = LabelledSlice(labels, distances, SliceClass.AXIAL, points, np.zeros(len(AnatomicalLevel)), False)
    examples = iter_examples(np.random.default_rng(0), TrainingStack([marker_slice] * 18, 4, False), input_spec)
    torch.manual_seed(0)
    batch = KneeBatchBuilder(input_spec)(*collate_examples(list(examples)))
    labelled = ~batch.points[:, CHANNELS["T4"], 0].isnan()
    assert labelled.sum() > 7
    assert not batch.flags[labelled, SliceFlag.MIRRORED].any()
    masks = batch.distances[labelled, Surface.FEMUR] < 0
    for mask, point in zip(masks, batch.points[labelled, CHANNELS["T4"]], strict=True):
        assert torch.dist((mask.nonzero().float().mean(0).flip(0) + 0.5) * SURFACE_STRIDE, point) < 1.2


@pytest.mark.parametrize("group", [contract.WIDEST_PATELLA, contract.LONGEST_PATELLA])
def test_example_distances_agree_with_tissue_labels(anatomy, group):
    _, labelled_slice = synthesise_slice(anatomy, 0, group)
    stack, tissues = TrainingStack([labelled_slice] * 3, 4, False), labelled_slice.labels[::2, ::2, LAYER_COUNT // 2]
    images, distances, *_ = next(iter_examples(np.random.default_rng(0), stack, REFINER_INPUT))
    assert images.shape == (3, SLICE_SIZE, SLICE_SIZE)
    distances_mm = distances / 16
    masks = {
        Surface.FEMUR: tissues == KneeTissue.FEMUR,
        Surface.PATELLA: np.isin(tissues, [KneeTissue.PATELLA, KneeTissue.DENSE_PATELLA]),
    }
    for surface, mask in masks.items():
        assert (distances_mm[surface][mask] < 0.5).mean() > 0.98
        assert mask[distances_mm[surface] < -3].mean() > 0.8
    is_cartilage = tissues == KneeTissue.PATELLAR_CARTILAGE
    outer_mm, bone_mm = (
        distances_mm[surface][is_cartilage] for surface in (Surface.PATELLAR_CARTILAGE, Surface.PATELLA)
    )
    assert np.median(outer_mm) < 0 < np.median(bone_mm)


@pytest.mark.slow
def test_true_anatomy_has_every_landmark_on_its_surface(anatomy):
    true_anatomy = TrueAnatomy(PositionedKnee(np.random.default_rng(0), anatomy, abnormal=False))
    axes = true_anatomy.frame.pose.axes
    assert axes @ axes.T == pytest.approx(np.eye(3), abs=1e-6)
    assert np.diag(axes).min() > np.cos(np.radians(20))
    surfaces = LANDMARK_SURFACES | dict.fromkeys(("T3b", "T4b", "T5b", "B1", "B2"), Surface.FEMUR)
    surfaces |= dict.fromkeys(("C1", "C2", "S3", "S4", "S5", "S6"), Surface.TIBIA)
    for slice_class, analysis in ((SliceClass.AXIAL, "trochlea"), (SliceClass.SAGITTAL, "patellar-height")):
        points = true_anatomy.locate_landmarks(slice_class)
        assert points.keys() == set(MEASUREMENT_SETS[analysis].editable_landmarks)
        for name in points.keys() & surfaces.keys():
            assert abs(true_anatomy.sample_distances(surfaces[name], points[name][None]).values[0]) < 1, name


@pytest.mark.slow
def test_imaginary_site_labels_are_near_but_not_on_the_predicted_landmarks(anatomy, monkeypatch, tmp_path):
    monkeypatch.setattr(KneeAnatomy, "load", lambda *_, **__: anatomy)
    imaginary_site.main("knee-mri", SOURCE, tmp_path, train_count=1, validation_count=0, test_count=0)
    data_set = DataSet.read(tmp_path)
    cases = list(evaluate_against_landmarks(data_set, data_set.list_cases(), Models("cpu", threads=1)))
    assert {name for case in cases for name in case.landmarks} == CHANNELS.keys() - {contract.CENTRE}
    for case in cases:
        assert 1.5 < np.median([error.in_plane_mm for error in case.landmark_errors.values() if error]) < 6


def test_distillation_loss_of_knee_network_is_zero_unless_surfaces_change():
    torch.manual_seed(0)
    teacher = TeacherNetwork(KneeUNet(COARSE_INPUT).eval().requires_grad_(False), OUTPUTS, DecodedKneeUNet)
    batch = torch.rand(1, *COARSE_INPUT.shape), torch.ones(1, len(LANDMARKS), 2)
    layers, student = teacher.calibrate_layers([batch]), copy.deepcopy(teacher.network)
    assert all(layer.sensitivity.isfinite().all() for layer in layers.values())
    assert not any(teacher.compute_losses(student, layers, *batch).values())
    student.surfaces.distances.bias += 0.1
    losses = teacher.compute_losses(student, layers, *batch)
    assert losses["distances"] > 0 == losses["points"]


@pytest.mark.slow
def test_shipped_bundle_can_be_retrained_and_exported(anatomy, tmp_path):
    base_bundle = SHIPPED_DIRECTORY / BUNDLE_NAME
    for freeze_batch_norm, input_spec in enumerate(reversed(INPUT_SPECS.values())):
        schedule = TrainingSchedule(np.inf, learning_rate=1e-5, steps=1, freeze_batch_norm=bool(freeze_batch_norm))
        train.train_network(anatomy, input_spec, tmp_path, schedule, 3 - 2 * freeze_batch_norm, 0, base_bundle)
        train.export_bundle(anatomy, tmp_path, tmp_path / BUNDLE_NAME, "test", base_bundle)
        exported, shipped = (
            (directory / BUNDLE_NAME / "survey.onnx").read_bytes() for directory in (tmp_path, SHIPPED_DIRECTORY)
        )
        assert (exported == shipped) is (input_spec is REFINER_INPUT)
    batch = KneeBatchBuilder(REFINER_INPUT)(
        *collate_examples(train.generate_examples(np.random.default_rng(1), anatomy, REFINER_INPUT))
    )
    points = (
        Models("cpu", directory=tmp_path)
        .get_bundle(BUNDLE_NAME)
        .run_network(REFINER_INPUT.network, batch.images.numpy())["points"]
    )
    assert np.nanmedian(np.linalg.norm(points - batch.points.numpy(), axis=2)) * REFINER_INPUT.pixel_mm < 1


@pytest.fixture
def run_command(anatomy, monkeypatch):
    """A function that runs `python -m kneemetry_training.knee_mri` in this process, with the cached anatomy."""
    monkeypatch.setattr(KneeAnatomy, "load", lambda *_, **__: anatomy)

    def invoke_app(*arguments):
        result = CliRunner().invoke(app, ["--threads", str(torch.get_num_threads()), *map(str, arguments)])
        assert result.exit_code == 0, result.exception

    return invoke_app


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="GPU kernels are not deterministic")
def test_train_command_weights_depend_only_on_seed(run_command, tmp_path):
    def train_weights(name, *seed_option):
        options = "--steps", 2, "--batch", 2, "--runs", tmp_path / name, "--start", SHIPPED_DIRECTORY / BUNDLE_NAME
        run_command("train", "survey", SOURCE, *options, *seed_option)
        state = torch.load(tmp_path / name / "survey" / CHECKPOINT, map_location="cpu")["network"]
        return torch.cat([tensor.flatten().float() for tensor in state.values()])

    weights = train_weights("default")
    assert torch.equal(weights, train_weights("same", "--seed", 0))
    assert not torch.equal(weights, train_weights("other", "--seed", 1))


@pytest.mark.slow
def test_focus_command_trains_the_refiner_except_its_first_layers(run_command, tmp_path):
    base_bundle = SHIPPED_DIRECTORY / BUNDLE_NAME
    run_command("focus", "TT", SOURCE, base_bundle, "--steps", 2, "--runs", tmp_path)
    checkpoint = torch.load(tmp_path / "refiner" / CHECKPOINT, map_location="cpu")
    unet = train.load_unet(base_bundle, REFINER_INPUT)
    changed_layers = {
        name.split(".")[0]
        for name, weights in unet.named_parameters()
        if (weights != checkpoint["network"][name]).any()
    }
    assert changed_layers >= {"layer2", "locator", "surfaces"}
    assert changed_layers.isdisjoint({"stem", "neighbours", "layer1"})
    assert 0 < checkpoint["history"][-1]["distillation"] < 0.1


def test_tendon_attaches_near_the_crest_of_the_tuberosity(anatomy):
    """In clinical series, the bone 8 mm lateral to the tendon's middle is about as anterior as that 8 mm medial."""
    rng, differences_mm = np.random.default_rng(0), []
    for _ in range(30):
        tibia = KneeTibia(rng, anatomy.tibias, lateralised=False, rough=False)
        xs = np.float32([tibia.insertion_x - 8, tibia.insertion_x + 8])
        medial_y, lateral_y = tibia.find_anterior_points(xs, tibia.insertion_z - contract.TUBEROSITY_DEPTH_MM)[1]
        differences_mm.append(lateral_y - medial_y)
    assert abs(np.mean(differences_mm)) < 2.5


def test_slim_command_passes_seed_to_compressor(run_command, tmp_path, monkeypatch):
    seeds = []
    monkeypatch.setattr(NetworkCompressor, "compress_network", lambda compressor, *_: seeds.append(compressor.seed))
    for seed_option in ([], ["--seed", 7]):
        run_command("slim", "survey", SOURCE, SHIPPED_DIRECTORY / BUNDLE_NAME, 0.5, 1, "--runs", tmp_path, *seed_option)
    assert seeds == [0, 7]
