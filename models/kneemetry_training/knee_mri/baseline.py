"""The baseline of Barbosa et al. 2024 (doi 10.1007/s00330-024-10596-9): one U-Net for each of three selected slices.

The paper does not specify the heat-map width or the initial bias of the last layer, so this module chooses them.
"""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kneemetry.analyses.knee_mri.baseline import FIELD_OF_VIEW_MM
from kneemetry_training.engine.baseline import BaselineNetwork, BaselineRecipe, find_peaks
from kneemetry_training.engine.heatmaps import render_gaussians
from kneemetry_training.engine.trainer import Losses

_SIGMA_PIXELS, _MIN_SIGMA_PIXELS = 4.0, 1.5
_DROPOUTS = (0.1, 0.1, 0.2, 0.2, 0.3)
_BACKGROUND_LOG_ODDS = 6.0
_WIDTH = 32
_MASKED_LOG_PROBABILITY = -1e4


def _build_level(in_channels: int, out_channels: int, dropout: float) -> nn.Sequential:
    first = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    second = nn.Conv2d(out_channels, out_channels, 3, padding=1)
    for layer in (first, second):
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(layer.get_parameter("bias"))
    return nn.Sequential(first, nn.ReLU(inplace=True), nn.Dropout(dropout), second, nn.ReLU(inplace=True))


class BaselineUNet(BaselineNetwork):
    """The U-Net of the paper. `downscale` divides both the channel counts and the image size."""

    def __init__(self, landmark_count: int, downscale: int = 1) -> None:
        super().__init__()
        width = _WIDTH // downscale
        widths, self._downscale = [width * 2**depth for depth in range(len(_DROPOUTS))], downscale
        self.down = nn.ModuleList(map(_build_level, [1, *widths], widths, _DROPOUTS, strict=False))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(deep, skip, 2, 2) for deep, skip in pairwise(widths[::-1]))
        self.up = nn.ModuleList(map(_build_level, widths[:0:-1], widths[-2::-1], _DROPOUTS[-2::-1], strict=True))
        self.head = nn.Conv2d(width, landmark_count + 1, 1)
        self.head.bias = nn.Parameter(torch.tensor([0.0] * landmark_count + [_BACKGROUND_LOG_ODDS]))

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return one logit map per landmark, followed by one for the background."""
        skips = [self.down[0](images)]
        for level in self.down[1:]:
            skips.append(level(F.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for upsample, level in zip(self.widen, self.up, strict=True):
            features = level(torch.cat([upsample(features), skips.pop()], 1))
        logits: Tensor = self.head(features)
        return logits

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (find_peaks(self.compute_logits(images).softmax(1)[:, :-1], 1, self._downscale),)

    def compute_losses(self, images: Tensor, points: Tensor) -> Losses:
        sigma = max(_SIGMA_PIXELS / self._downscale, _MIN_SIGMA_PIXELS)
        return {"entropy": compute_cross_entropy(self.compute_logits(images).float(), points, sigma)}


def build_target_heatmaps(points: Tensor, template: Tensor, sigma: float) -> Tensor:
    """Return the targets of equation 1 on the grid of `template`. Overlapping Gaussians are scaled to sum to 1."""
    heatmaps = render_gaussians(points, template, sigma)
    heatmaps = heatmaps / heatmaps.sum(1, keepdim=True).clamp(min=1)
    return torch.cat([heatmaps, (1 - heatmaps.sum(1, keepdim=True)).clamp(min=0)], 1)


def compute_cross_entropy(logits: Tensor, points: Tensor, sigma: float) -> Tensor:
    """Return the loss of equation 2. The channel of an unlabelled (NaN) landmark is merged into the background."""
    log_probabilities, labelled = logits.log_softmax(1), F.pad(points[..., 0].isfinite(), (0, 1))[..., None, None]
    background = log_probabilities.masked_fill(labelled, _MASKED_LOG_PROBABILITY).logsumexp(1, keepdim=True)
    return -(build_target_heatmaps(points, logits, sigma) * log_probabilities.where(labelled, background)).sum(1).mean()


RECIPES = [
    BaselineRecipe(
        name,
        landmarks,
        partial(BaselineUNet, len(landmarks)),
        (320, 320),
        FIELD_OF_VIEW_MM,
        batch_size=16,
        size_multiple=16,
    )
    for name, landmarks in {
        "trochlear-sulcus": ("T1", "T2", "T3", "T4", "T5"),
        "proximal-trochlea": ("T6", "T7"),
        "patellar-height": ("P1", "P2", "P3", "P4", "P5", "P6"),
    }.items()
]
