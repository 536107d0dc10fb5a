"""Training on examples that are synthesised during the run."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from torch import Tensor, nn

from kneemetry_training.engine.sample_buffer import ExampleGenerator, SampleBuffer
from kneemetry_training.engine.trainer import (
    Losses,
    TrainingSchedule,
    fit_network,
    move_to_device,
    read_checkpoint_step,
    seed_torch,
    select_training_device,
)


@dataclass(frozen=True)
class SyntheticTrainer:
    """Trains a network on batches from a `SampleBuffer` that `generate_examples` fills."""

    generate_examples: ExampleGenerator
    compute_losses: Callable[[list[Tensor]], Losses]
    """Returns the loss terms for a batch from the buffer."""
    batch_size: int
    capacity: int
    min_examples: int
    """The number of examples to generate before the first step."""
    steps_per_call: int = 1
    """The number of training steps per call of `generate_examples`, if there are no workers."""
    lr_multiplier: Callable[[str], float] = lambda _name: 1.0
    seed: int = 0
    """Seeds synthesis, batch sampling and augmentation. Call `seed_torch` before building the network as well."""

    def train_network(
        self, network: nn.Module, schedule: TrainingSchedule, run_directory: Path, worker_count: int
    ) -> None:
        """Train `network`, with `worker_count` synthesis processes. A run in `run_directory` resumes with new examples.

        The weights are reproducible from `seed` only on a CPU, without workers, and with no time limit in `schedule`.
        """
        device, step_cycle = select_training_device(), cycle(range(self.steps_per_call))
        start_step = read_checkpoint_step(run_directory)
        seed_torch(self.seed, start_step)
        buffer = SampleBuffer(self.generate_examples, self.capacity, worker_count, device, self.seed, start_step)
        with closing(buffer):
            fit_network(
                move_to_device(device, network),
                lambda: self.compute_losses(buffer.sample_batch(self.batch_size)),
                schedule,
                run_directory,
                self.lr_multiplier,
                use_cuda_graph=True,
                before_step=lambda: None if next(step_cycle) else buffer.refill(self.min_examples),
            )
            print(f"{buffer.generated_count} examples were synthesised.")
