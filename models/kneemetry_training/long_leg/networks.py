"""The long-leg networks: the finder for a complete radiograph, and the refiner for one region of one leg."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kneemetry.analyses.long_leg import preprocessing
from kneemetry_training.engine.heatmaps import HeatmapHead, compute_weighted_mean, render_gaussians
from kneemetry_training.long_leg.hrnet import W18_SMALL, W24_SMALL, HRNetTrunk

_LANDMARK_WEIGHTS = [
    2.0 if name in preprocessing.CENTRE_LANDMARKS else 1.2 if name.startswith("v") else 0.6
    for name in preprocessing.LANDMARKS
]
_JOINT_LINES = (("v5", "v3"), ("v8", "v6"), ("AM", "AL"))
_LOSS_PER_RADIAN = (25.0, 40.0, 8.0)


class FinderNetwork(HRNetTrunk):
    """Predicts a probability map for the hip, knee and ankle of the right leg and then of the left leg."""

    outputs = ("joints",)

    def __init__(self) -> None:
        super().__init__(W18_SMALL, 32)
        self.head = nn.Conv2d(32, 2 * len(preprocessing.JOINTS), 1)
        self.head.bias = nn.Parameter(torch.full((self.head.out_channels,), -6.0))

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.head(self.extract_features(image)[0]).sigmoid(),)

    def compute_losses(self, image: Tensor, joints: Tensor) -> dict[str, Tensor]:
        """Return the binary KL divergence of the predicted maps from Gaussian maps at `joints`."""
        logits = self.head(self.extract_features(image)[0]).float()
        target = render_gaussians(joints / preprocessing.FINDER_STRIDE, logits, 1)
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, target, reduction="sum")
        target_entropy = (torch.special.entr(target) + torch.special.entr(1 - target)).sum()
        return {"joints": (cross_entropy - target_entropy) / (4 * len(image) * len(preprocessing.JOINTS))}


class RefinerNetwork(HRNetTrunk):
    """Predicts sub-pixel landmarks with their spreads and masses, and the probabilities of `preprocessing.FINDINGS`."""

    outputs = ("points", "spreads", "masses", "findings")
    weights: Tensor
    mixing: Tensor

    def __init__(self) -> None:
        super().__init__(W24_SMALL, 48)
        self.locator = HeatmapHead(48, len(preprocessing.LANDMARKS), 4)
        # The findings classifier. Bundles store its weights under this attribute name.
        self.judge = nn.Linear(2 * W24_SMALL.widths[-1], len(preprocessing.FINDINGS))
        self.register_buffer("weights", torch.tensor(_LANDMARK_WEIGHTS), persistent=False)
        self.register_buffer("mixing", build_mixing_matrix(), persistent=False)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        merged, coarsest = self.extract_features(image)
        return *self.locator(merged), self._classify_findings(coarsest).sigmoid()

    def compute_losses(self, image: Tensor, points: Tensor, findings: Tensor) -> dict[str, Tensor]:
        """Return the landmark and classification losses. NaN values in `points` and `findings` are ignored."""
        merged, coarsest = self.extract_features(image)
        logits = self._classify_findings(coarsest).float()
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, findings.nan_to_num(), reduction="none")
        findings_loss = 3 * compute_weighted_mean(cross_entropy, findings >= 0)
        return self.compute_landmark_losses(merged, points) | {"findings": findings_loss}

    def compute_landmark_losses(self, merged: Tensor, points: Tensor) -> dict[str, Tensor]:
        """Return the heat-map losses and the joint-line angle loss for the feature map `merged`."""
        weights = points[..., 0].isfinite() * self.weights
        losses, predicted = self.locator.compute_losses(merged, points, weights, self.mixing)
        line_losses = (
            weight * _compute_line_angle_loss(predicted, points, *ends)
            for ends, weight in zip(_JOINT_LINES, _LOSS_PER_RADIAN, strict=True)
        )
        return losses | {"lines": torch.stack([*line_losses]).sum()}

    def _classify_findings(self, coarsest: Tensor) -> Tensor:
        logits: Tensor = self.judge(torch.cat([coarsest.mean((2, 3)), coarsest.amax((2, 3))], 1))
        return logits


def build_mixing_matrix() -> Tensor:
    """Return the matrix that combines the errors of correlated landmark pairs.

    The common error of the two ends of a joint line cancels in its angle. The common error of the two knee centres adds
    in HKA. With this matrix, each landmark of a pair learns the spread that gives the correct interval when the service
    treats the two as independent.
    """
    matrix = torch.eye(len(preprocessing.LANDMARKS))
    for pair, sign in (dict.fromkeys(_JOINT_LINES, -1) | {("v4", "v7"): 1}).items():
        first, second = map(preprocessing.LANDMARKS.index, pair)
        matrix[[first, second]] = (matrix[first] + sign * matrix[second]) / 2**0.5
    return matrix


def _compute_line_angle_loss(predicted: Tensor, target: Tensor, start: str, end: str) -> Tensor:
    """Return the angular error of the line from `start` to `end`, which needs more precision than either point."""
    predicted_line, target_line = (
        points[:, preprocessing.LANDMARKS.index(end)] - points[:, preprocessing.LANDMARKS.index(start)]
        for points in (predicted, target)
    )
    labelled, target_line = target_line.isfinite().all(1), target_line.nan_to_num(1)
    cross_products = predicted_line[:, 0] * target_line[:, 1] - predicted_line[:, 1] * target_line[:, 0]
    sines = cross_products / target_line.square().sum(1)
    return compute_weighted_mean(sines.abs().clamp(max=0.15), labelled)
