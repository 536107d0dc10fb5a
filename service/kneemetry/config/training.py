"""The validated options of `kneemetry train`, which the command passes to the training package as JSON."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt


class TrainingConfig(BaseModel):
    """The configuration of one training run. For a field that is None, the trainer chooses the value."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data_set_directory: Path
    output_directory: Path
    model_name: str | None = None
    start_bundle: Path | None = None
    """The directory of the bundle to start from. The default is the shipped bundle."""
    recipe: Literal["fine-tune", "paper"] = "fine-tune"
    version: str | None = None
    step_count: PositiveInt | None = None
    """The number of steps for each network."""
    minutes: PositiveFloat | None = None
    """The time limit for all networks together."""
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    shrink_factor: PositiveInt = 1
    """The divisor of the input size of a baseline network."""
    imagenet_path: Path | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    thread_count: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def compute_minutes_per_network(self, network_count: int) -> float:
        """Divide the time limit equally among `network_count` networks. Return infinity if there is no limit."""
        return (self.minutes or math.inf) / network_count
