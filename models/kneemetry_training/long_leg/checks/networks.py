"""The networks that detect stitching faults and side markers, and that estimate the pose of a leg."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kneemetry.analyses.long_leg import markers, pose
from kneemetry_training.engine.heatmaps import compute_weighted_mean
from kneemetry_training.long_leg.hrnet import build_conv_block

_POSE_SCALES = (0.15, 15.0, 15.0)
"""The typical magnitude of each of `pose.PARAMETERS`."""


class ResidualBlock(nn.Module):
    """A convolution block whose input is added to its output."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = build_conv_block(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)  # type: ignore[no-any-return]


def build_encoder(in_channels: int, *stages: tuple[int, int]) -> nn.Sequential:
    """Return an encoder that halves the resolution in each of `stages`: a width and a residual block count."""
    layers: list[nn.Module] = []
    for width, block_count in stages:
        layers += [build_conv_block(in_channels, width, stride=2), *(ResidualBlock(width) for _ in range(block_count))]
        in_channels = width
    return nn.Sequential(*layers)


def _compute_detection_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross-entropy of `logits` per example. NaN values in `targets` are ignored."""
    losses = functional.binary_cross_entropy_with_logits(logits.float(), targets.nan_to_num(), reduction="none")
    return (losses * (targets >= 0)).sum() / len(logits)


class SeamNetwork(nn.Module):
    """Predicts the logit of a stitching fault for each group of `seams.STRIDE` rows of a strip along a leg."""

    outputs = ("faults",)

    def __init__(self) -> None:
        super().__init__()
        self.encoder = build_encoder(3, (24, 1), (40, 3))
        self.head = nn.Sequential(build_conv_block(80, 48), ResidualBlock(48), nn.Conv2d(48, 1, 1))

    def forward(self, image: Tensor) -> tuple[Tensor]:
        features = self.encoder(image)
        rows = torch.cat([features.mean(3, keepdim=True), features.amax(3, keepdim=True)], 1)
        return (self.head(rows)[:, 0, :, 0] - 3,)

    def compute_losses(self, image: Tensor, faults: Tensor) -> dict[str, Tensor]:
        """Return the loss of the rows without a fault, and of the strongest response among the rows with one."""
        logits = self(image)[0].float()
        is_fault = faults > 0
        peaks = logits.masked_fill(~is_fault, -30).amax(1)
        return {
            "missed": (functional.softplus(-peaks) * is_fault.any(1)).mean(),
            "false": 2 * _compute_detection_loss(logits, faults.masked_fill(is_fault, torch.nan)),
        }


class MarkerNetwork(nn.Module):
    """Predicts, at `markers.STRIDE`, the logit of the centre of a marker for each of `markers.SIDES`."""

    outputs = ("letters",)

    def __init__(self) -> None:
        super().__init__()
        self.encoder = build_encoder(2, (16, 0), (32, 1), (48, 3))
        self.head = nn.Conv2d(48, len(markers.SIDES), 1)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.head(self.encoder(image)) - 5,)

    def compute_losses(self, image: Tensor, letters: Tensor) -> dict[str, Tensor]:
        return {"letters": _compute_detection_loss(self(image)[0], letters)}


class PoseNetwork(nn.Module):
    """Predicts `pose.PARAMETERS` and their standard deviations from the crop of one joint."""

    outputs = ("values", "spreads")
    scales: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = build_encoder(3, (16, 0), (40, 1), (64, 1), (80, 1))
        cell_count = (pose.CROP_PIXELS // 16) ** 2
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(80 * cell_count, 96), nn.ReLU(), nn.Linear(96, 2 * len(pose.PARAMETERS))
        )
        self.register_buffer("scales", torch.tensor(_POSE_SCALES), persistent=False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        values, spreads = self.head(self.encoder(image)).float().chunk(2, 1)
        return values * self.scales, (functional.softplus(spreads) + 0.05) * self.scales

    def compute_losses(self, image: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the Gaussian negative log-likelihood of each parameter. NaN values in `targets` are ignored."""
        values, spreads = self(image)
        errors = functional.huber_loss((values - targets.nan_to_num()) / spreads, 0 * values, "none", delta=3)
        losses = errors + (spreads / self.scales).log()
        return {
            name: compute_weighted_mean(losses[:, index], targets[:, index].isfinite())
            for index, name in enumerate(pose.PARAMETERS)
        }
