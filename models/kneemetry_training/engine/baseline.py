"""Common code for the baseline methods of the knee MRI paper and the long-leg paper."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from kneemetry_training.engine.trainer import Losses, TrainingSchedule

EPOCHS = 200


class BaselineNetwork(nn.Module):
    """A baseline network, which maps a batch of uncropped images to a tuple that contains their landmark points."""

    def compute_losses(self, images: Tensor, points: Tensor) -> Losses:
        """Return the named loss terms for a batch. NaN `points` are ignored."""
        raise NotImplementedError

    def load_initial_weights(self, imagenet: Path | None) -> None:
        """Load the pretrained weights that the paper uses, if any, from the file `imagenet`."""


@dataclass(frozen=True)
class BaselineRecipe:
    """The network, input size and training parameters of one baseline."""

    name: str
    """The name of the network in a bundle."""
    landmarks: tuple[str, ...]
    build_network: Callable[[int], BaselineNetwork]
    """Builds the network. Its argument is the factor by which the images are smaller than those of the paper."""
    shape: tuple[int, int]
    height_mm: float
    batch_size: int
    size_multiple: int
    """The row and column counts of an input image must be multiples of this value."""
    lr_curve: Callable[[float], float] = lambda _progress: 1.0

    def build_schedule(self, minutes: float, steps: float, learning_rate: float = 1e-3) -> TrainingSchedule:
        """Return a schedule for Adam without warm-up, weight decay or weight averaging."""
        return TrainingSchedule(
            minutes,
            learning_rate,
            steps,
            self.lr_curve,
            warmup_steps=1,
            weight_decay=0,
            betas=(0.9, 0.999),
            ema_decay=0,
        )


def find_peaks(heatmaps: Tensor, stride: int, upsampling: int) -> Tensor:
    """Return the (x, y) of each heat map's maximum in input pixels, after bicubic upsampling by `upsampling`.

    `stride` is the number of input pixels per heat-map cell.
    """
    if upsampling > 1:
        heatmaps = functional.interpolate(heatmaps, scale_factor=upsampling, mode="bicubic")
    peak_index, columns = heatmaps.flatten(2).argmax(2), heatmaps.shape[3]
    return (torch.stack([peak_index % columns, peak_index // columns], 2) + 0.5) * (stride / upsampling)
