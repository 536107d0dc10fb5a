"""The errors of a network on validation examples."""

from collections.abc import Sequence

import torch
from scipy import stats
from torch import Tensor, nn

from kneemetry.measurements import Z95
from kneemetry_training.engine.sample_buffer import Example
from kneemetry_training.finetune.dataset import build_batch

_BATCH_SIZE = 8


@torch.no_grad()
def compute_errors(network: nn.Module, examples: Sequence[Example]) -> list[Tensor]:
    """Return the point errors of `network` in pixels (NaN where there is no label), followed by its other outputs."""
    device, batch_outputs = next(network.parameters()).device, []
    for start in range(0, len(examples), _BATCH_SIZE):
        images, points = build_batch(examples[start : start + _BATCH_SIZE], device)
        predicted, *other_outputs = network.eval()(images)
        batch_outputs.append([predicted - points, *other_outputs])
    return [torch.cat(column).cpu() for column in zip(*batch_outputs, strict=True)]


def compute_mean_error(network: nn.Module, examples: Sequence[Example]) -> float:
    """Return the mean Euclidean error in pixels over the labelled points of `examples`."""
    return float(compute_errors(network, examples)[0].norm(dim=2).nanmean())


def compute_sd_inflation(sample_count: int) -> float:
    """Return the small-sample factor t(0.975, df=`sample_count`) / 1.96 for a standard deviation."""
    return float(stats.t.ppf(0.975, sample_count) / Z95)
