"""The fine-tuned refiner, which combines the frozen original network with a copy that is trained on a site's labels.

The labels contain no information about slice selection, laterality, metal or wrong anatomy, and a site has too few such
examples to prevent forgetting. The original therefore provides those outputs unchanged. It was trained on many more
poor images, so it also validates the copy: no spread is smaller than the original's, and a point that is too far from
the original's has zero mass.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from kneemetry_training.engine.onnx_export import load_weights
from kneemetry_training.finetune.model_spec import ModelSpec

_LOCALIZATION_OUTPUT_COUNT = 3
_IMPLANT_THRESHOLD = 0.5


class DualRefiner(nn.Module):
    """Selects, for each landmark, the output of the `tuned` or the `original` refiner."""

    taught: Tensor
    """1 for each landmark that `tuned` predicts. Bundles store this buffer by name."""
    untrained_implants: Tensor
    """1 for each prosthesis type that `tuned` was not trained on. `original` predicts the landmarks of such a joint."""
    max_distances: Tensor
    """For each landmark, the maximum distance in pixels between the points of `tuned` and `original`."""
    sd_scale: Tensor
    """The calibration factor for the spreads of `tuned`."""

    def __init__(self, model_spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
        """Load `weights`, which are those of a single refiner or of a previous `DualRefiner`."""
        super().__init__()
        self.original, self.tuned = model_spec.build_refiner(), model_spec.build_refiner()
        self.register_buffer("taught", torch.zeros(max(model_spec.channels.values()) + 1))
        self.register_buffer("untrained_implants", torch.zeros(len(model_spec.implants)), persistent=False)
        self.register_buffer("max_distances", torch.zeros_like(self.taught), persistent=False)
        self.register_buffer("sd_scale", torch.ones(()), persistent=False)
        if "taught" in weights:
            load_weights(self, weights)
        else:
            load_weights(self.original, weights)
            load_weights(self.tuned, weights)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        original, (points, spreads, masses, *_) = self.original(images), self.tuned(images)
        use_tuned = self.taught[None] > 0
        if implant_count := len(self.untrained_implants):
            untrained_probabilities = original[-1][:, -implant_count:] * self.untrained_implants
            use_tuned = use_tuned & (untrained_probabilities.amax(1, keepdim=True) < _IMPLANT_THRESHOLD)
        within_limit = (points - original[0]).square().sum(2) <= self.max_distances.square()
        return (
            points.where(use_tuned[..., None], original[0]),
            (spreads * self.sd_scale).maximum(original[1]).where(use_tuned[..., None], original[1]),
            (masses * within_limit).where(use_tuned, original[2]),
            *original[_LOCALIZATION_OUTPUT_COUNT:],
        )
