"""Fine-tuning of the refiner of a bundle."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from kneemetry.analyses.baseline import MAX_DISAGREEMENT_MM
from kneemetry.config.training import TrainingConfig
from kneemetry.inference import Manifest, Network
from kneemetry.measurements import Z95
from kneemetry_training.engine.augmentation import apply_jitter
from kneemetry_training.engine.onnx_export import export_network, read_exported_weights
from kneemetry_training.engine.sample_buffer import Example
from kneemetry_training.engine.trainer import (
    History,
    TrainingSchedule,
    fit_network,
    load_ema_weights,
    move_to_device,
    select_training_device,
)
from kneemetry_training.finetune.config import TrainingRun
from kneemetry_training.finetune.dataset import MIN_CASE_COUNT, ExampleSet, build_batch
from kneemetry_training.finetune.dual_refiner import DualRefiner
from kneemetry_training.finetune.model_spec import ModelSpec, PreparedCase, Rng
from kneemetry_training.finetune.validation import compute_errors, compute_mean_error, compute_sd_inflation

_REFINER = "refiner"
_BATCH_SIZE, _LEARNING_RATE, _HEAD_FACTOR = 8, 4e-4, 8.0
_MIN_STEPS, _STEPS_PER_CASE = 400, 10
_MAX_REPEATS_PER_CASE, _MAX_TOTAL_REPEATS = 10, 800


@dataclass(frozen=True)
class FineTuner:
    """Trains, calibrates and exports a `DualRefiner`."""

    config: TrainingConfig
    run: TrainingRun
    model_spec: ModelSpec
    case_count: int
    """The number of training cases."""
    rng: Rng
    """The source of the random crop offsets, rotations and scales."""

    @property
    def _step_count(self) -> int:
        return self.config.step_count or max(_MIN_STEPS, _STEPS_PER_CASE * self.case_count)

    def build_training_examples(self, prepared_case: PreparedCase) -> Mapping[str, Iterable[Example]]:
        """Return several random crops of each labelled region of `prepared_case`, keyed by network name."""
        total_repeats = min(_MAX_TOTAL_REPEATS, 2 * self._step_count)
        repeat_count = min(_MAX_REPEATS_PER_CASE, math.ceil(total_repeats / self.case_count))
        return {_REFINER: [crop for _ in range(repeat_count) for crop in prepared_case.sample_crops(self.rng)]}

    def build_validation_examples(self, prepared_case: PreparedCase) -> Mapping[str, Iterable[Example]]:
        """Return one random crop of each labelled region of `prepared_case`, keyed by network name."""
        return {_REFINER: prepared_case.sample_crops(self.rng)}

    def train_networks(self, training: ExampleSet, validation: ExampleSet) -> dict[str, tuple[Network, History]]:
        """Fine-tune the refiner. Return its manifest entry and history, keyed by network name."""
        dual_refiner = DualRefiner(self.model_spec, read_exported_weights(self.run.start_bundle, _REFINER))
        validation_examples = validation.examples[_REFINER]
        self._restrict_tuned_outputs(dual_refiner, training)
        history = self._fit_network(dual_refiner, training, validation_examples)
        dual_refiner.sd_scale.fill_(sd_scale := self._estimate_sd_scale(dual_refiner, validation))
        print(f"Calibration on the validation cases multiplies the standard deviations by {sd_scale:.2f}.")
        start_network = Manifest.from_directory(self.run.start_bundle).networks[_REFINER]
        images, _ = build_batch(validation_examples[:4], torch.device("cpu"))
        path = self.run.draft_directory / start_network.file
        exported = export_network(
            dual_refiner, images, self.model_spec.outputs, path, start_network.landmarks, start_network.contract
        )
        return {_REFINER: (exported, history)}

    def _restrict_tuned_outputs(self, dual_refiner: DualRefiner, training: ExampleSet) -> None:
        """Enable the tuned network only for the landmarks and implants that `MIN_CASE_COUNT` cases contain."""
        trained_landmarks, implants = training.find_trainable_landmarks(), training.implants
        previous_mask, channels = dual_refiner.taught.clone(), self.model_spec.channels
        dual_refiner.taught.zero_()
        for name in sorted(trained_landmarks):
            max_distance_mm = MAX_DISAGREEMENT_MM + float(np.median(training.label_distances_mm[name]))
            dual_refiner.taught[channels[name]] = 1
            dual_refiner.max_distances[channels[name]].clamp_(min=max_distance_mm / self.model_spec.pixel_mm[name])
        untrained = [name for name in channels if name not in trained_landmarks]
        reverted_mask = previous_mask > dual_refiner.taught
        if reverted := [name for name in untrained if reverted_mask[channels[name]]]:
            print(f"Warning: The cases do not label {', '.join(reverted)}, so their previous fine-tuning is discarded.")
        if shared := [name for name in untrained if dual_refiner.taught[channels[name]]]:
            print(f"Warning: {', '.join(shared)} will also change, because they share outputs with labelled landmarks.")
        for index, implant in enumerate(self.model_spec.implants):
            dual_refiner.untrained_implants[index] = implants[implant] < MIN_CASE_COUNT
        if rare := [implant for implant in self.model_spec.implants if implants[implant] < MIN_CASE_COUNT]:
            print(f"Implants in fewer than {MIN_CASE_COUNT} cases keep the original network: {', '.join(rare)}.")

    def _fit_network(
        self, dual_refiner: DualRefiner, training: ExampleSet, validation_examples: list[Example]
    ) -> History:
        config, device = self.config, select_training_device()
        schedule = TrainingSchedule(
            config.compute_minutes_per_network(1),
            config.learning_rate or _LEARNING_RATE,
            self._step_count,
            ema_decay=0.9,
            freeze_batch_norm=True,
        )
        tuned = move_to_device(device, dual_refiner.tuned)
        print(f"Fine-tuning the refiner on {len(training.examples[_REFINER])} crops, on the {device.type.upper()}.")
        history = fit_network(
            tuned,
            lambda: self.model_spec.compute_losses(
                tuned, *apply_jitter(*training.sample_batch(_REFINER, config.batch_size or _BATCH_SIZE, device))
            ),
            schedule,
            self.run.directory / _REFINER,
            lambda name: _HEAD_FACTOR if "locator" in name else 1.0,
            validate=lambda ema_network: {"validation_pixels": compute_mean_error(ema_network, validation_examples)},
        )
        load_ema_weights(tuned, self.run.directory / _REFINER)
        return history

    def _estimate_sd_scale(self, dual_refiner: DualRefiner, validation: ExampleSet) -> float:
        """Return the factor, at least 1, by which the spreads must increase to cover 95% of the validation errors."""
        errors, spreads, *_ = compute_errors(dual_refiner.tuned, validation.examples[_REFINER])
        labelled = errors[..., 0].isfinite() & (dual_refiner.taught > 0)
        mixed_errors = errors if self.model_spec.mixing is None else self.model_spec.mixing @ errors.nan_to_num()
        z_quantile = float((mixed_errors / spreads)[labelled].abs().quantile(0.95))
        return max(z_quantile / Z95, 1) * compute_sd_inflation(2 * len(validation.patients))
