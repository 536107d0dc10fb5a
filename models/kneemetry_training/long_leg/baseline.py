"""The published method (doi 10.1186/s13018-024-04658-3), implemented as a baseline.

One HRNet takes a complete leg at 640 x 320. One branch predicts a Gaussian heat map for each of ten landmarks. The
other predicts the direction of each edge between landmarks, and is only an auxiliary training task. The paper does not
specify the HRNet width, the edges, the edge loss weight or the augmentation, so this module chooses them.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from kneemetry.analyses.long_leg.baseline import FIELD_HEIGHT_MM
from kneemetry.errors import ModelError
from kneemetry_training.engine.baseline import EPOCHS, BaselineNetwork, BaselineRecipe, find_peaks
from kneemetry_training.engine.heatmaps import compute_weighted_mean, render_gaussians
from kneemetry_training.engine.trainer import Losses
from kneemetry_training.long_leg.hrnet import IMAGENET_CHECKPOINT, W18, HRNet, HRNetSize, build_conv_block

ANGLES = ("HKA", "JLCA", "AMA", "mLDFA", "mMPTA")
LANDMARKS = tuple(f"v{number}" for number in range(1, 11))
_EDGES = ((1, 2), (2, 4), (1, 4), (3, 5), (6, 8), (7, 9), (9, 10), (7, 10))
_STRIDE, _SD_CELLS = 4, 2
_EDGE_WEIGHT = 0.001


class LongLegBaselineNetwork(BaselineNetwork):
    """An HRNet with a heat-map branch and an edge branch. `shrink` is the divisor of the input size."""

    def __init__(self, shrink: int = 1, size: HRNetSize = W18) -> None:
        super().__init__()
        self._shrink = shrink
        self.backbone, width = HRNet(size), sum(size.widths)
        self.heatmaps, self.edges = (
            nn.Sequential(build_conv_block(width, width, 1), nn.Conv2d(width, count, 1))
            for count in (len(LANDMARKS), 2 * len(_EDGES))
        )
        for branch in (self.heatmaps, self.edges):
            for parameter in branch[1].parameters():
                nn.init.normal_(parameter, std=0.001)

    def load_initial_weights(self, imagenet: Path | None) -> None:
        try:
            self.backbone.load_imagenet(imagenet)
        except Exception as error:  # huggingface_hub, its HTTP client and safetensors raise unrelated types.
            raise ModelError(
                f"The recipe starts from ImageNet weights, which could not be loaded ({type(error).__name__}). "
                f"Download model.safetensors of {IMAGENET_CHECKPOINT} from huggingface.co and pass it with --imagenet."
            ) from error

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (find_peaks(self.heatmaps(self._extract_features(image)), _STRIDE, _STRIDE * self._shrink),)

    def compute_losses(self, images: Tensor, points: Tensor) -> Losses:
        features = self._extract_features(images)
        maps, edges = self.heatmaps(features).float(), self.edges(features).float().unflatten(1, (-1, 2))
        targets = render_gaussians(points / _STRIDE, maps, max(_SD_CELLS / self._shrink, 1))
        directions = torch.stack([points[:, end - 1] - points[:, start - 1] for start, end in _EDGES], 1)
        errors = (edges - functional.normalize(directions.nan_to_num(), dim=2)[..., None, None]).square().sum(2)
        endpoint_targets = torch.stack([targets[:, start - 1] + targets[:, end - 1] for start, end in _EDGES], 1)
        edge_weights = endpoint_targets * directions.isfinite().all(2)[..., None, None]
        heatmap_loss = compute_weighted_mean((maps - targets).square().mean((2, 3)), points[..., 0].isfinite())
        return {"heat": heatmap_loss, "edges": _EDGE_WEIGHT * compute_weighted_mean(errors, edge_weights)}

    def _extract_features(self, image: Tensor) -> Tensor:
        finest, *coarser = self.backbone(image.expand(-1, 3, -1, -1))
        return torch.cat([finest, *(functional.interpolate(x, finest.shape[2:], mode="bilinear") for x in coarser)], 1)


def _compute_step_decay(progress: float) -> float:
    return 1.0 if progress < 120 / EPOCHS else 0.1 if progress < 170 / EPOCHS else 0.01


RECIPES = [
    BaselineRecipe(
        "hrnet",
        LANDMARKS,
        LongLegBaselineNetwork,
        (640, 320),
        FIELD_HEIGHT_MM,
        batch_size=32,
        size_multiple=32,
        lr_curve=_compute_step_decay,
    )
]
