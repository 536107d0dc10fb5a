"""Training of the published baseline networks, from initial weights or from a previous bundle."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from kneemetry.analyses.baseline import MAX_DISAGREEMENT_MM, VALIDATION_SD_KEY
from kneemetry.config.training import TrainingConfig
from kneemetry.datasets import DataSetError
from kneemetry.errors import ConflictError
from kneemetry.inference import Manifest, Network
from kneemetry_training.engine.augmentation import apply_baseline_augmentation
from kneemetry_training.engine.baseline import EPOCHS, BaselineNetwork, BaselineRecipe
from kneemetry_training.engine.onnx_export import export_network, load_weights, read_exported_weights
from kneemetry_training.engine.sample_buffer import Example
from kneemetry_training.engine.trainer import (
    CHECKPOINT,
    History,
    Losses,
    fit_network,
    load_ema_weights,
    move_to_device,
    select_training_device,
)
from kneemetry_training.finetune.config import TrainingRun
from kneemetry_training.finetune.dataset import ExampleSet, build_batch
from kneemetry_training.finetune.model_spec import ModelSpec, PreparedCase
from kneemetry_training.finetune.validation import compute_errors, compute_mean_error, compute_sd_inflation

_LEARNING_RATE, _FINETUNE_LEARNING_RATE = 1e-3, 1e-4
_MIN_SD_MM = 0.1
_EXPORT_TOLERANCE_PIXELS = 1.0
"""Rounding differences in ONNX Runtime can move the maximum of a heat map to an adjacent pixel."""


@dataclass(frozen=True)
class BaselineTrainer:
    """Trains and exports the baseline networks of `model_spec`."""

    config: TrainingConfig
    run: TrainingRun
    model_spec: ModelSpec

    def __post_init__(self) -> None:
        for recipe in self._recipes:
            if any(size % (recipe.size_multiple * self._get_shrink_factor(recipe)) for size in recipe.shape):
                raise ConflictError(
                    f"The input of network {recipe.name} cannot be shrunk by {self.config.shrink_factor}. "
                    "Give another value for --shrink."
                )

    @cached_property
    def _start_networks(self) -> Mapping[str, Network]:
        return Manifest.from_directory(self.run.start_bundle).networks if self.config.recipe == "fine-tune" else {}

    @property
    def _recipes(self) -> list[BaselineRecipe]:
        return [
            recipe
            for recipe in self.model_spec.recipes
            if not self._start_networks or recipe.name in self._start_networks
        ]

    def _get_shrink_factor(self, recipe: BaselineRecipe) -> int:
        start_network = self._start_networks.get(recipe.name)
        return recipe.shape[0] // start_network.shape[1] if start_network else self.config.shrink_factor

    def _get_input_shape(self, recipe: BaselineRecipe) -> tuple[int, int]:
        return recipe.shape[0] // self._get_shrink_factor(recipe), recipe.shape[1] // self._get_shrink_factor(recipe)

    def build_training_examples(self, prepared_case: PreparedCase) -> Mapping[str, Iterable[Example]]:
        """Return the examples of `prepared_case`, keyed by network name."""
        return {
            recipe.name: prepared_case.build_baseline_examples(recipe, self._get_input_shape(recipe))
            for recipe in self._recipes
        }

    build_validation_examples = build_training_examples

    def train_networks(self, training: ExampleSet, validation: ExampleSet) -> dict[str, tuple[Network, History]]:
        """Train each network that has labels in both sets. Return its manifest entry and history, keyed by name."""
        trained_landmarks = training.find_trainable_landmarks() & validation.label_distances_mm.keys()
        recipes = [recipe for recipe in self._recipes if not trained_landmarks.isdisjoint(recipe.landmarks)]
        if not recipes:
            raise DataSetError("No landmark of the paper recipe is labelled in both the training and validation cases.")
        minutes, trained = self.config.compute_minutes_per_network(len(recipes)), {}
        for recipe in recipes:
            network, validation_examples = self._build_network(recipe), validation.examples[recipe.name]
            history = self._fit_network(recipe, network, training, validation_examples, minutes)
            errors = compute_errors(network, validation_examples)[0]
            contract = {VALIDATION_SD_KEY: self._estimate_landmark_sds(recipe, errors, trained_landmarks)}
            images, _ = build_batch(validation_examples[:2], torch.device("cpu"))
            path = self.run.draft_directory / f"{recipe.name}.onnx"
            exported = export_network(
                network, images, ["points"], path, recipe.landmarks, contract, tolerance=_EXPORT_TOLERANCE_PIXELS
            )
            trained[recipe.name] = exported, history
        return trained

    def _build_network(self, recipe: BaselineRecipe) -> BaselineNetwork:
        network = recipe.build_network(self._get_shrink_factor(recipe))
        if recipe.name in self._start_networks:
            load_weights(network, read_exported_weights(self.run.start_bundle, recipe.name))
        elif not (self.run.directory / recipe.name / CHECKPOINT).exists():
            network.load_initial_weights(self.config.imagenet_path)
        return network

    def _fit_network(
        self,
        recipe: BaselineRecipe,
        network: BaselineNetwork,
        training: ExampleSet,
        validation_examples: list[Example],
        minutes: float,
    ) -> History:
        config, device, example_count = self.config, select_training_device(), len(training.examples[recipe.name])
        batch_size, pixel_mm = config.batch_size or recipe.batch_size, self._compute_pixel_mm(recipe)
        step_count = config.step_count or EPOCHS * math.ceil(example_count / batch_size)
        default_rate = _FINETUNE_LEARNING_RATE if recipe.name in self._start_networks else _LEARNING_RATE

        def compute_losses() -> Losses:
            images, points = training.sample_batch(recipe.name, batch_size, device)
            return network.compute_losses(*apply_baseline_augmentation(images, points))

        def validate_network(ema_network: nn.Module) -> dict[str, float]:
            return {"validation_mm": compute_mean_error(ema_network, validation_examples) * pixel_mm}

        print(f"Training {recipe.name} on {example_count} images, on the {device.type.upper()}.")
        history = fit_network(
            move_to_device(device, network),
            compute_losses,
            recipe.build_schedule(minutes, step_count, config.learning_rate or default_rate),
            self.run.directory / recipe.name,
            validate=validate_network,
        )
        load_ema_weights(network, self.run.directory / recipe.name)
        return history

    def _compute_pixel_mm(self, recipe: BaselineRecipe) -> float:
        return recipe.height_mm / self._get_input_shape(recipe)[0]

    def _estimate_landmark_sds(
        self, recipe: BaselineRecipe, errors: Tensor, trained_landmarks: Collection[str]
    ) -> JsonValue:
        errors_by_name = zip(recipe.landmarks, errors.unbind(1), strict=True)
        return {
            name: [*estimate_sd(landmark_errors * self._compute_pixel_mm(recipe))]
            for name, landmark_errors in errors_by_name
            if name in trained_landmarks
        }


def estimate_sd(errors_mm: Tensor) -> list[float]:
    """Return the x and y standard deviations in millimetres of `errors_mm`, which has shape (n, 2).

    They are root mean squares, so they include any bias. Errors above `MAX_DISAGREEMENT_MM` are excluded, because the
    service withholds those points.
    """
    inliers = errors_mm[errors_mm.norm(dim=1) <= MAX_DISAGREEMENT_MM]
    if not len(inliers):
        return [MAX_DISAGREEMENT_MM] * 2
    sds = inliers.square().mean(0).sqrt() * compute_sd_inflation(len(inliers))
    return [round(sd, 2) for sd in sds.clamp(_MIN_SD_MM, MAX_DISAGREEMENT_MM).tolist()]
