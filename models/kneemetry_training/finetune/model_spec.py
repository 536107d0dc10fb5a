"""The interface between the generic fine-tuning code and each type of bundle."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from kneemetry.datasets import DataSetCase
from kneemetry.imaging import Series
from kneemetry.inference import Bundle
from kneemetry_training.engine.baseline import BaselineRecipe
from kneemetry_training.engine.sample_buffer import Example
from kneemetry_training.engine.trainer import Losses

Floats = NDArray[np.float64]
Rng = np.random.Generator


class PreparedCase(Protocol):
    """A labelled case after localization by the starting model. An example is an image and its target points."""

    @property
    def label_distances_mm(self) -> Mapping[str, float]:
        """The distance of each label from the starting model's point."""

    @property
    def implants(self) -> Sequence[str]: ...

    def sample_crops(self, rng: Rng) -> Iterator[Example]:
        """Yield one refiner example for each labelled region, with a random offset, rotation and scale."""

    def build_baseline_examples(self, recipe: BaselineRecipe, shape: tuple[int, int]) -> Iterator[Example]: ...


@dataclass(frozen=True)
class ModelSpec:
    """The functions and constants that are needed to train one type of bundle."""

    prepare_case: Callable[[DataSetCase, Series, Bundle], PreparedCase]
    """Raises `UnsuitableError` for a case that the service would not measure."""
    build_refiner: Callable[[], nn.Module]
    """Returns a network whose first three outputs are points, spreads and masses."""
    outputs: Sequence[str]
    compute_losses: Callable[[nn.Module, Tensor, Tensor], Losses]
    """Returns the losses of a refiner for a batch of images and target points."""
    channels: Mapping[str, int]
    """The refiner output channel of each landmark."""
    pixel_mm: Mapping[str, float]
    """The pixel size of the crop of each landmark."""
    recipes: Sequence[BaselineRecipe]
    implants: Sequence[str] = ()
    """The implant types whose probabilities are the last columns of the refiner's last output."""
    mixing: Tensor | None = None
    """The matrix that combines correlated landmark errors, as in `HeatmapHead.compute_losses`."""


def build_example(image: NDArray[np.float32], points: Mapping[int, Floats], channel_count: int) -> Example:
    """Return `image` and its targets. A target is NaN if its channel is not in `points` or it is outside the image."""
    targets = np.full((channel_count, 2), np.nan, np.float32)
    for channel, point in points.items():
        if ((point > 2) & (point < np.subtract(image.shape[:0:-1], 2))).all():
            targets[channel] = point
    return image.astype(np.float16), targets
