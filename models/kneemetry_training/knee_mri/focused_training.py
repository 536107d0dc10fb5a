"""Fine-tuning of the refiner on one landmark group, without changing its outputs elsewhere.

Further training on all groups makes the refiner worse on real images. Here, only the windows of one group are trained
on their labels. The windows of the other groups are trained on the outputs of the original network.
"""

import copy
import math
from collections.abc import Mapping
from contextlib import closing
from itertools import count
from pathlib import Path

import torch

from kneemetry.analyses.knee_mri.contract import OUTPUTS, REFINER_INPUT, LandmarkGroup
from kneemetry_training.engine.compression import TeacherNetwork, compute_output_losses
from kneemetry_training.engine.sample_buffer import Example, SampleBuffer
from kneemetry_training.engine.trainer import (
    Losses,
    TrainingSchedule,
    fit_network,
    move_to_device,
    read_checkpoint_step,
    seed_torch,
)
from kneemetry_training.knee_mri.batches import KneeBatchBuilder, iter_examples
from kneemetry_training.knee_mri.networks import DecodedKneeUNet
from kneemetry_training.knee_mri.sampling import REFINER_SLICE_COUNTS, iter_training_stacks
from kneemetry_training.knee_mri.synthesis.anatomy import KneeAnatomy
from kneemetry_training.knee_mri.synthesis.distance_fields import Rng
from kneemetry_training.knee_mri.train import KneeLoss, load_unet

_LEARNING_RATE = 3e-4
_LABELLED_BATCH_SIZE, _DISTILLED_BATCH_SIZE = 6, 4
_STEPS_PER_LABELLED_KNEE, _STEPS_PER_DISTILLED_KNEE = 2, 25
_CONTRASTS_PER_STACK, _ADDITIONAL_SLICE_COUNT = 2, 1
_BUFFER_CAPACITY, _MAX_INITIAL_EXAMPLE_COUNT = 4000, 400


def train_group(
    anatomy: KneeAnatomy, group: LandmarkGroup, base_bundle: Path, runs_directory: Path, step_count: int, seed: int = 0
) -> None:
    """Train the refiner of `base_bundle` on `group` for `step_count` steps on the CPU, under `runs_directory`."""
    cpu, run_directory = torch.device("cpu"), runs_directory / REFINER_INPUT.network
    start_step = read_checkpoint_step(run_directory)
    seed_torch(seed, start_step)
    unet = load_unet(base_bundle, REFINER_INPUT)
    batch_builder, criterion = KneeBatchBuilder(REFINER_INPUT), KneeLoss(REFINER_INPUT)
    move_to_device(cpu, unet)
    teacher = TeacherNetwork(copy.deepcopy(unet).eval().requires_grad_(False), OUTPUTS, DecodedKneeUNet)
    for layer in (unet.stem, unet.neighbours, unet.layer1):
        layer.requires_grad_(False)

    def create_buffer(slice_counts: Mapping[LandmarkGroup, int]) -> SampleBuffer:
        def generate_examples(rng: Rng) -> list[Example]:
            stacks = list(iter_training_stacks(rng, anatomy, REFINER_INPUT, slice_counts)) * _CONTRASTS_PER_STACK
            return [example for stack in stacks for example in iter_examples(rng, stack, REFINER_INPUT)]

        return SampleBuffer(generate_examples, _BUFFER_CAPACITY, 0, cpu, seed, start_step)

    def refill_buffers() -> None:
        step = next(steps)
        for buffer, interval in ((labelled, _STEPS_PER_LABELLED_KNEE), (distilled, _STEPS_PER_DISTILLED_KNEE)):
            if step % interval == 0:
                buffer.refill(min(step_count, _MAX_INITIAL_EXAMPLE_COUNT))

    def compute_losses() -> Losses:
        batch = batch_builder(*distilled.sample_batch(_DISTILLED_BATCH_SIZE))
        outputs, teacher_outputs = (teacher.compute_outputs(net, batch.images) for net in (unet, teacher.network))
        differences = compute_output_losses(outputs, teacher_outputs, batch.points)
        losses: Losses = criterion(unet, batch_builder(*labelled.sample_batch(_LABELLED_BATCH_SIZE)))
        return {**losses, "distillation": torch.stack(list(differences.values())).sum()}

    steps, other_counts = count(), dict(REFINER_SLICE_COUNTS)
    with (
        closing(create_buffer({group: other_counts.pop(group) + _ADDITIONAL_SLICE_COUNT})) as labelled,
        closing(create_buffer(other_counts)) as distilled,
    ):
        fit_network(
            unet,
            compute_losses,
            TrainingSchedule(math.inf, _LEARNING_RATE, step_count, weight_decay=0, freeze_batch_norm=True),
            run_directory,
            lambda name: 0.5 if name.startswith("layer") else 1.0,
            before_step=refill_buffers,
        )
