"""Training, compression and export of the knee MRI networks."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kneemetry.analyses.knee_mri.contract import (
    BUNDLE_NAME,
    CENTRE,
    COARSE_INPUT,
    INPUT_SPECS,
    LANDMARKS,
    LEVEL_BINS_MM,
    OUTPUTS,
    REFINER_INPUT,
    SULCUS,
    InputSpec,
    SliceFlag,
)
from kneemetry.inference import Manifest, Network
from kneemetry_training.engine.compression import LabelledBatch, NetworkCompressor, TeacherNetwork
from kneemetry_training.engine.heatmaps import compute_weighted_mean
from kneemetry_training.engine.onnx_export import collect_networks, export_network, load_weights, read_exported_weights
from kneemetry_training.engine.quantization import quantize_network
from kneemetry_training.engine.sample_buffer import Example, collate_examples
from kneemetry_training.engine.synthetic_trainer import SyntheticTrainer
from kneemetry_training.engine.trainer import TrainingSchedule, load_ema_weights, seed_torch, select_training_device
from kneemetry_training.knee_mri.batches import KneeBatch, KneeBatchBuilder, iter_examples
from kneemetry_training.knee_mri.networks import IMAGENET_REPOSITORY, DecodedKneeUNet, KneeUNet, UNetOutputs
from kneemetry_training.knee_mri.sampling import iter_training_stacks
from kneemetry_training.knee_mri.synthesis.anatomy import KneeAnatomy
from kneemetry_training.knee_mri.synthesis.distance_fields import Rng

TRAINING_DATA = [
    "Synthetic slices only, built on the sources below.",
    "SPL knee atlas (Surgical Planning Laboratory, Brigham and Women's Hospital), Apache-2.0.",
    "GIAS3 lower-limb shape model LLP26 (Auckland Bioengineering Institute), MPL-2.0.",
    "Mean bones and one label map from hmc-humble/patellar-instability-skm, BSD-3-Clause.",
    "30 tibiae with fibulae from aaronsfox/tibial-geometry (doi 10.6084/m9.figshare.20454462), CC BY 4.0.",
    "Two lower legs and patellae from the HuBMAP CCF 3D Reference Object Library, CC BY 4.0.",
    "One femur and lower leg from lauracarman/llbone_measurement_visualiser, MIT.",
    f"Encoders started from ImageNet weights: {IMAGENET_REPOSITORY}, BSD-3-Clause.",
]
_BUFFER_CAPACITY = {"cuda": 60_000, "cpu": 10_000}
# The groove landmarks have higher weights, because an error of 1 mm changes the sulcus angle by 6 degrees.
_LANDMARK_WEIGHTS = {CENTRE: 0.3, "T3": 1.2, "T4": 1.6, "T5": 1.4}
_MAX_DEPTH_ERROR_PIXELS = 6.0
# The weight of each `Surface`. The ligament and metal cover few pixels, so they need high weights.
_SURFACE_WEIGHTS = {
    COARSE_INPUT: (1.2, 1.5, 0.5, 0.6, 0.3, 0.3, 7.0, 2.0),
    REFINER_INPUT: (1.0, 0.8, 1.2, 1.6, 0.6, 0.7, 0.1, 3.0),
}
_CPU_STEPS_PER_KNEE = 9
_INT8_LAYERS = r"/layer|/summary|/up[48]|/detail\.1|unet/(Add_5|Relu_1)$|/surfaces/(mix|Add_2$|Relu_1$)"
"""All but the layers that read the pixels, which are no faster in int8, and those that write the outputs."""
_CALIBRATION_KNEE_COUNT, _CALIBRATION_WINDOWS_PER_KNEE = 40, 20


class KneeLoss(nn.Module):
    bins: Tensor
    weights: Tensor
    surface_weights: Tensor

    def __init__(self, input_spec: InputSpec) -> None:
        super().__init__()
        self._level_falloff_mm, self._position_weight = (40, 0.4) if input_spec is COARSE_INPUT else (8, 1.2)
        self.register_buffer("bins", torch.tensor(LEVEL_BINS_MM, dtype=torch.float32))
        self.register_buffer("weights", torch.tensor([_LANDMARK_WEIGHTS.get(name, 1.0) for name in LANDMARKS]))
        self._band_mm = 2.5 if input_spec is COARSE_INPUT else 1.5
        self.register_buffer("surface_weights", torch.tensor(_SURFACE_WEIGHTS[input_spec])[:, None, None])

    def forward(self, unet: KneeUNet, batch: KneeBatch) -> dict[str, Tensor]:
        outputs, visible, flags = unet(batch.images), ~batch.points[..., 0].isnan(), batch.flags.nan_to_num()
        artefact_weight = 1 - 0.85 * torch.maximum(flags[:, SliceFlag.METAL], flags[:, SliceFlag.MOTION])[:, None]
        landmark_losses, predicted_points = unet.locator.compute_losses(
            outputs.features, batch.points, visible * self.weights * artefact_weight
        )
        depth_loss = compute_depth_loss(predicted_points, batch.points, artefact_weight[:, 0])
        visibility_weights = 1 - flags[:, SliceFlag.MIRRORED, None].expand_as(visible)
        return (
            landmark_losses
            | self._compute_surface_losses(outputs, batch)
            | {
                "miss": self._position_weight * landmark_losses["miss"],
                "depth": 0.5 * self._position_weight * depth_loss,
                "shown": 2 * _compute_weighted_bce(outputs.visibility, visible.float(), visibility_weights),
                "kind": 0.4 * F.cross_entropy(outputs.slice_classes, batch.slice_classes, label_smoothing=0.01),
                "signs": 2 * _compute_weighted_bce(outputs.flags, flags * 0.996 + 0.002, ~batch.flags.isnan()),
                "levels": 2 * self._compute_level_loss(outputs.levels.float(), batch.levels, artefact_weight),
            }
        )

    def _compute_surface_losses(self, outputs: UNetOutputs, batch: KneeBatch) -> dict[str, Tensor]:
        """Return the distance error near the true and the predicted surfaces, its likelihood, and the sign error."""
        band_mm, predicted, expected = self._band_mm, outputs.distances, batch.distances
        weights = batch.distance_weights * self.surface_weights.clamp(max=1)
        errors = (predicted - expected.clamp(-3 * band_mm, 3 * band_mm)).abs()
        near_weights = torch.where(
            expected.abs() < band_mm,
            batch.distance_weights * self.surface_weights,
            weights * (predicted.detach().abs() < band_mm),
        )
        # The standard deviation of a Laplace distribution is √2 times its mean absolute error.
        likelihoods = outputs.distance_sds.log() + 2**0.5 * errors.detach() / outputs.distance_sds
        sign_errors = (band_mm - predicted * expected.sign()).clamp(min=0) * (expected.abs() >= band_mm)
        return {
            "surface": 6 * compute_weighted_mean(errors, near_weights),
            "surface_sd": 0.3 * compute_weighted_mean(likelihoods, near_weights),
            "sign": 20 * compute_weighted_mean(sign_errors, weights),
        }

    def _compute_level_loss(self, logits: Tensor, levels: Tensor, artefact_weight: Tensor) -> Tensor:
        """Return the loss of the level distributions. The target widens, and its weight falls, with the distance."""
        labelled, levels = ~levels.isnan(), levels.nan_to_num().clamp(LEVEL_BINS_MM[0], LEVEL_BINS_MM[-1])[..., None]
        target = (-0.5 * ((self.bins - levels) / (1.2 + 0.05 * levels.abs())) ** 2).softmax(2)
        divergence = F.kl_div(logits.log_softmax(2), target, reduction="none").sum(2)
        return compute_weighted_mean(
            divergence, labelled * artefact_weight / (1 + (levels[..., 0] / self._level_falloff_mm) ** 2)
        )


def compute_depth_loss(predicted: Tensor, expected: Tensor, weights: Tensor) -> Tensor:
    """Return the mean error in pixels of the depth of T4 below the line T3-T5, weighted per image by `weights`.

    This error dominates that of the sulcus angle. Images in which `expected` lacks T3, T4 or T5 are excluded.
    """

    def compute_depth(points: Tensor) -> Tensor:
        lateral, groove, medial = (points[:, channel] for channel in SULCUS.channels)
        (chord_x, chord_y), (x, y) = (lateral - medial).unbind(1), (groove - medial).unbind(1)
        return (chord_x * y - chord_y * x) / (chord_x**2 + chord_y**2 + 1).sqrt()

    expected_depths = compute_depth(expected)
    errors = (compute_depth(predicted) - expected_depths.nan_to_num()).abs().clamp(max=_MAX_DEPTH_ERROR_PIXELS)
    return compute_weighted_mean(errors, weights * expected_depths.isfinite())


def _compute_weighted_bce(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return compute_weighted_mean(F.binary_cross_entropy_with_logits(logits, targets, reduction="none"), weights.float())


def load_unet(bundle: Path, input_spec: InputSpec) -> KneeUNet:
    """Return the network of `input_spec` with the exported weights in `bundle`."""
    load_weights(DecodedKneeUNet(unet := KneeUNet(input_spec)), read_exported_weights(bundle, input_spec.network))
    return unet


def generate_examples(rng: Rng, anatomy: KneeAnatomy, input_spec: InputSpec) -> list[Example]:
    """Return the buffer examples of one random knee."""
    stacks = iter_training_stacks(rng, anatomy, input_spec)
    return [example for stack in stacks for example in iter_examples(rng, stack, input_spec)]


def train_network(
    anatomy: KneeAnatomy,
    input_spec: InputSpec,
    runs_directory: Path,
    schedule: TrainingSchedule,
    batch_size: int,
    worker_count: int,
    base_bundle: Path | None,
    seed: int = 0,
) -> None:
    """Train one network from ImageNet weights or from `base_bundle`, with checkpoints under `runs_directory`.

    `seed` seeds the initial weights and the examples. With `schedule.freeze_batch_norm`, all layers except those of
    the surface head and the neighbouring slices get a lower learning rate.
    """
    seed_torch(seed)
    unet, device = KneeUNet(input_spec), select_training_device()
    if base_bundle:
        decoded = DecodedKneeUNet(unet)
        load_weights(decoded, decoded.state_dict() | read_exported_weights(base_bundle, input_spec.network))
    else:
        unet.load_imagenet_weights()

    def get_lr_multiplier(name: str) -> float:
        if name.startswith(("surfaces", "neighbours")):
            return 1.0 if name.startswith("surfaces") else 0.2
        return {"stem": 0.1, "laye": 0.5}.get(name[:4], 1.0) * (0.15 if schedule.freeze_batch_norm else 1)

    batch_builder, criterion = KneeBatchBuilder(input_spec).to(device), KneeLoss(input_spec).to(device)
    trainer = SyntheticTrainer(
        lambda rng: generate_examples(rng, anatomy, input_spec),
        lambda columns: criterion(unet, batch_builder(*columns)),
        batch_size,
        _BUFFER_CAPACITY[device.type],
        min_examples=(20 if schedule.freeze_batch_norm else 2) * batch_size,
        steps_per_call=_CPU_STEPS_PER_KNEE,
        lr_multiplier=get_lr_multiplier,
        seed=seed,
    )
    trainer.train_network(unet, schedule, runs_directory / input_spec.network, worker_count)


def compress_network(
    anatomy: KneeAnatomy, input_spec: InputSpec, runs_directory: Path, compressor: NetworkCompressor, base_bundle: Path
) -> None:
    """Compress one network of `base_bundle`, with checkpoints under `runs_directory`."""
    unet, batch_builder = load_unet(base_bundle, input_spec), KneeBatchBuilder(input_spec)

    def prepare_batch(columns: list[Tensor]) -> LabelledBatch:
        batch = batch_builder(*columns)
        return batch.images, batch.points

    compressor.compress_network(
        TeacherNetwork(unet, OUTPUTS, DecodedKneeUNet),
        lambda rng: generate_examples(rng, anatomy, input_spec),
        prepare_batch,
        runs_directory / input_spec.network,
    )


def quantize_refiner(anatomy: KneeAnatomy, bundle: Path, seed: int = 0) -> None:
    """Add an int8 graph to the refiner of `bundle`, calibrated on synthetic windows that `seed` determines.

    The survey network stays in float32, because its rounding errors move the refiner's windows and so the values.
    """
    seed_torch(seed)
    rng, batch_builder, batches = np.random.default_rng(seed), KneeBatchBuilder(REFINER_INPUT), []
    for _ in range(_CALIBRATION_KNEE_COUNT):
        images = batch_builder(*collate_examples(generate_examples(rng, anatomy, REFINER_INPUT))).images
        batches.append(images[torch.randperm(len(images))[:_CALIBRATION_WINDOWS_PER_KNEE]])
    quantize_network(bundle, REFINER_INPUT.network, _INT8_LAYERS, torch.cat(batches))


def export_bundle(
    anatomy: KneeAnatomy, runs_directory: Path, output_directory: Path, version: str, base_bundle: Path | None = None
) -> None:
    """Write the checkpoints under `runs_directory` as a bundle. A network without one is copied from `base_bundle`."""

    def export_run(name: str) -> Network:
        load_ema_weights(unet := KneeUNet(input_spec := INPUT_SPECS[name]), runs_directory / name)
        examples = generate_examples(np.random.default_rng(0), anatomy, input_spec)[:4]
        images = KneeBatchBuilder(input_spec)(*collate_examples(examples)).images
        return export_network(
            DecodedKneeUNet(unet), images, OUTPUTS, output_directory / f"{name}.onnx", LANDMARKS, input_spec.contract
        )

    networks = collect_networks(INPUT_SPECS, export_run, runs_directory, output_directory, base_bundle)
    manifest = Manifest(name=BUNDLE_NAME, version=version, networks=networks, training_data=TRAINING_DATA)
    manifest.write_file(output_directory)
