"""Heat maps as probability distributions over position: losses, and sub-pixel decoding that exports to ONNX.

Points are (x, y) in input pixels from the first pixel's outer corner. `stride` is input pixels per heat-map cell.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

TARGET_SD_CELLS = 0.7
WINDOW_CELLS = 3.5
HEAT_GAIN = 3
"""Scale factor of the heat-map logits, which lets the peaks become sharp within a short training run."""
_DEGREES_OF_FREEDOM = 8
"""Degrees of freedom of the Student's t distribution with which `HeatmapHead` models its position errors."""


class DecodedLandmarks(NamedTuple):
    """The landmarks that `HeatmapHead` predicts for a batch."""

    points: Tensor
    """Batch x landmarks x 2: the mean position near the peak."""
    spreads: Tensor
    """Batch x landmarks x 2: the standard deviation of that position."""
    masses: Tensor
    """Batch x landmarks: the probability mass within `WINDOW_CELLS` of the peak."""


def _compute_cell_centres(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = logits.shape[-2:]
    return torch.arange(columns, device=logits.device) + 0.5, torch.arange(rows, device=logits.device) + 0.5


def _apply_spatial_softmax(heatmaps: Tensor) -> Tensor:
    return heatmaps.flatten(2).softmax(2).view_as(heatmaps)


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)


def render_gaussians(cells: Tensor, heatmaps: Tensor, sd_cells: float) -> Tensor:
    """Return Gaussians of peak 1 centred on `cells`, on the grid of `heatmaps`. A NaN position gives an empty map."""
    return torch.exp(-(_compute_squared_distances(heatmaps, cells.nan_to_num(-99)) / (2 * sd_cells**2)).clamp(max=30))


def _compute_squared_distances(heatmaps: Tensor, cells: Tensor) -> Tensor:
    xs, ys = _compute_cell_centres(heatmaps)
    return (xs - cells[..., :1])[..., None, :] ** 2 + (ys - cells[..., 1:])[..., None] ** 2


def _compute_kl_divergence(logits: Tensor, cells: Tensor) -> Tensor:
    """Return the KL divergence between a narrow Gaussian at each true position in `cells` and its heat map."""
    log_density = -_compute_squared_distances(logits, cells) / (2 * TARGET_SD_CELLS**2)
    log_target = log_density.flatten(2).log_softmax(2).clamp(min=-30)
    return (log_target.exp() * (log_target - logits.flatten(2).log_softmax(2))).sum(2)


def _crop_to_peak(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each distribution renormalised to a window around its peak, and the probability mass in that window.

    The losses also use this window, because a window around the true position would leak the label.
    """
    xs, ys = _compute_cell_centres(logits)
    peak_index = logits.flatten(2).argmax(2, keepdim=True).float()
    row = torch.floor((peak_index + 0.5) / logits.shape[-1])
    in_window_x = (xs - 0.5 - (peak_index - row * logits.shape[-1])).abs() <= WINDOW_CELLS
    in_window_y = (ys - 0.5 - row).abs() <= WINDOW_CELLS
    windowed = _apply_spatial_softmax(logits) * in_window_x.float()[:, :, None, :] * in_window_y.float()[:, :, :, None]
    masses = windowed.sum((2, 3))
    return windowed / masses[..., None, None], masses


def _compute_mean_position(probability: Tensor) -> Tensor:
    """Return the expected (x, y) of each distribution, in cells."""
    marginals = zip((probability.sum(2), probability.sum(3)), _compute_cell_centres(probability), strict=True)
    return torch.cat([(marginal * position).sum(2, keepdim=True) for marginal, position in marginals], 2)


class HeatmapHead(nn.Module):
    """A landmark head that predicts a heat map, a sub-cell offset and a standard deviation for each landmark.

    The standard deviations (`spreads`) are trained on the position errors of the head.
    """

    def __init__(self, channels: int, landmark_count: int, stride: float) -> None:
        super().__init__()
        self.stride = stride
        self.heat = nn.Conv2d(channels, landmark_count, 1)
        self.detail = nn.Linear(channels, 4 * landmark_count)
        nn.init.normal_(self.detail.weight, std=0.01)

    def forward(self, features: Tensor) -> DecodedLandmarks:
        distribution, masses = _crop_to_peak(self._compute_logits(features))
        return DecodedLandmarks(*self._decode_points(features, distribution), masses)

    def compute_losses(
        self, features: Tensor, points: Tensor, weights: Tensor, mixing: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the named loss terms, and the predicted points for use in geometric losses.

        The terms are `heat` (heat-map divergence), `miss` (position error) and `spread` (likelihood of that error).
        `weights` (batch x landmarks) is zero for a landmark that is not visible; its point may be NaN. Each row of the
        optional `mixing` matrix (landmarks x landmarks) is the linear combination of errors that the landmark's
        standard deviation models. By default it models the landmark's own error.
        """
        with torch.autocast(features.device.type, enabled=False):
            features, points = features.float(), points.nan_to_num()
            logits = self._compute_logits(features)
            predicted_points, spreads = self._decode_points(features, _crop_to_peak(logits)[0])
            errors, degrees_of_freedom = predicted_points - points, _DEGREES_OF_FREEDOM
            mixed_errors = errors.detach() if mixing is None else mixing @ (errors.detach() * (weights > 0)[..., None])
            negative_log_likelihood = (
                spreads.log()
                + (degrees_of_freedom + 1) / 2 * ((mixed_errors / spreads) ** 2 / (degrees_of_freedom - 2)).log1p()
            )
            position_loss = (errors**2 + 1e-3).sqrt().mean(2).clamp(max=WINDOW_CELLS * self.stride / 2)
            terms = {
                "heat": _compute_kl_divergence(logits, points / self.stride),
                "miss": position_loss,
                "spread": 0.1 * negative_log_likelihood.mean(2),
            }
            return {name: compute_weighted_mean(term, weights) for name, term in terms.items()}, predicted_points

    def _compute_logits(self, features: Tensor) -> Tensor:
        logits: Tensor = HEAT_GAIN * self.heat(features).contiguous()
        return logits

    def _decode_points(self, features: Tensor, distribution: Tensor) -> tuple[Tensor, Tensor]:
        """Return points and standard deviations, from `features` pooled with each landmark's `distribution`."""
        pooled = distribution.flatten(2) @ features.flatten(2).transpose(1, 2)
        weight = self.detail.weight.view(-1, 4, self.detail.in_features)
        detail = (pooled[:, :, None] * weight).sum(3) + self.detail.bias.view(-1, 4)
        points = _compute_mean_position(distribution) * self.stride + detail[..., :2]
        return points, functional.softplus(detail[..., 2:]) + 0.02
