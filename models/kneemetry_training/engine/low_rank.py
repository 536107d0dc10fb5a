"""Low-rank factorisation of a 3 x 3 convolution into two smaller convolutions.

The factorisations are those of Jaderberg et al. 2014 and Zhang et al. 2015. The approximation error is weighted by the
second moments of the layer's inputs, and by the sensitivity of the network's outputs to the layer.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

KernelSize = tuple[int, int]
RANK_STEP = 8
"""Ranks are multiples of this value, because ONNX Runtime's kernels process channels in blocks of eight."""
_FIRST_KERNELS = ((3, 1), (1, 3), (3, 3), (1, 1))
_DAMPING = 1e-3
_COST_OVERHEAD = 1.08
"""The run time of a pair of convolutions relative to the time that their multiplication count predicts."""


class FactoredConv2d(nn.Sequential):
    """Two convolutions with `rank` intermediate channels that replace `convolution`.

    Along each axis, one of the two has the original kernel size and stride, and the other has size 1.
    """

    def __init__(self, convolution: nn.Conv2d, rank: int, first_kernel: KernelSize) -> None:
        def build_convolution(in_channels: int, out_channels: int, kernel: KernelSize, *, bias: bool) -> nn.Conv2d:
            rows, columns = kernel
            stride = convolution.stride[0] if rows > 1 else 1, convolution.stride[1] if columns > 1 else 1
            return nn.Conv2d(in_channels, out_channels, kernel, stride, (rows // 2, columns // 2), bias=bias)

        super().__init__(
            build_convolution(convolution.in_channels, rank, first_kernel, bias=False),
            build_convolution(
                rank, convolution.out_channels, _get_second_kernel(first_kernel), bias=convolution.bias is not None
            ),
        )


def is_factorable(module: nn.Module) -> bool:
    """Return whether `module` is a 3 x 3 convolution with enough input channels to benefit from factorisation."""
    return isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3) and module.in_channels >= 2 * RANK_STEP


def match_factorisation(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Replace each convolution of `network` that is factorised in `weights` with a `FactoredConv2d` of that shape."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d) and (first_weight := weights.get(f"{name}.0.weight")) is not None:
            rank, _, rows, columns = first_weight.shape
            network.set_submodule(name, FactoredConv2d(module, rank, (rows, columns)).to(module.weight.device))


class FactorisationChoice(NamedTuple):
    """The cost and the error of one candidate factorisation of a layer."""

    cost: float
    """The number of multiplications per image."""
    error: float
    first_kernel: KernelSize | None = None
    """The kernel size of the first convolution, or None for no factorisation."""
    rank: int = 0


@dataclass(frozen=True)
class LayerStatistics:
    """A 3 x 3 convolution and its statistics on the calibration images."""

    convolution: nn.Conv2d
    position_count: int
    """The number of spatial positions in the output."""
    input_moments: Tensor
    """The second moments of the input patches, sampled by importance."""
    sensitivity: Tensor
    """The second moments of the gradients of the network's outputs with respect to this layer's output."""

    def compute_output_error(self, errors: Tensor) -> Tensor:
        """Return the mean squared change in the network's outputs that `errors` in this layer's output cause."""
        channels_last = errors.movedim(1, -1)
        return ((channels_last @ self.sensitivity) * channels_last).sum(-1).mean()

    def iter_choices(self) -> Iterator[FactorisationChoice]:
        """Yield the unfactorised choice, and then every kernel size and rank that does not cost more."""
        weight, moments = self._weight, self._damped_input_moments
        full_cost = weight.numel() * self.position_count
        yield FactorisationChoice(full_cost, 0.0)
        weighted_kernel = _compute_matrix_power(self.sensitivity, 0.5) @ weight
        total_energy = float(((weighted_kernel @ moments) * weighted_kernel).sum())
        for first_kernel in _FIRST_KERNELS:
            cost = _COST_OVERHEAD * self._compute_channel_cost(first_kernel)
            rank_limit = min(int(full_cost / cost), len(weight) * math.prod(_get_second_kernel(first_kernel)))
            if max_rank := rank_limit // RANK_STEP * RANK_STEP:
                filters = _expand_filters(self._compute_filters(first_kernel)[:max_rank], first_kernel)
                cholesky_factor = torch.linalg.cholesky(filters @ moments @ filters.T)
                cross_moments = filters @ moments @ weighted_kernel.T
                gains = torch.linalg.solve_triangular(cholesky_factor, cross_moments, upper=False).square()
                errors = total_energy - gains.reshape(max_rank // RANK_STEP, -1).sum(1).cumsum(0)
                for step, error in enumerate(errors.tolist(), 1):
                    yield FactorisationChoice(cost * step * RANK_STEP, error, first_kernel, step * RANK_STEP)

    def build_factored(self, first_kernel: KernelSize, rank: int) -> FactoredConv2d:
        """Return the factorisation with `first_kernel` and `rank`. The second weight is the least-squares solution."""
        pair, filters = FactoredConv2d(self.convolution, rank, first_kernel), self._compute_filters(first_kernel)[:rank]
        expanded_filters = _expand_filters(filters, first_kernel)
        second_weight = torch.linalg.solve(
            expanded_filters @ self._damped_input_moments @ expanded_filters.T,
            expanded_filters @ self._damped_input_moments @ self._weight.T,
        ).T
        balance = (second_weight.std() / filters.std()).sqrt()  # Equal scales let both share a learning rate.
        weights = self.convolution.state_dict(prefix="1.") | {
            "0.weight": filters * balance,
            "1.weight": second_weight / balance,
        }
        pair.load_state_dict({name: weights[name].reshape(tensor.shape) for name, tensor in pair.state_dict().items()})
        return pair

    @property
    def _weight(self) -> Tensor:
        return self.convolution.weight.detach().flatten(1).double()

    @cached_property
    def _damped_input_moments(self) -> Tensor:
        return _add_damping(self.input_moments)

    def _compute_channel_cost(self, first_kernel: KernelSize) -> float:
        oversampling = math.prod(
            stride for stride, size in zip(self.convolution.stride, first_kernel, strict=True) if size == 1
        )
        first_taps = self.convolution.in_channels * math.prod(first_kernel) * oversampling
        second_taps = self.convolution.out_channels * math.prod(_get_second_kernel(first_kernel))
        return self.position_count * (first_taps + second_taps)

    def _compute_filters(self, first_kernel: KernelSize) -> Tensor:
        """Return the filters of the first convolution, in descending order of importance.

        The input moments are approximated as separable between the taps of the first and the second kernel.
        """
        patch_indices = _build_patch_indices(self.convolution.in_channels, first_kernel)
        taps = math.prod(_get_second_kernel(first_kernel))
        order = patch_indices.flatten()
        blocks = self._damped_input_moments[order][:, order].view(*patch_indices.shape, *patch_indices.shape)
        within_moments = torch.einsum("titj->ij", blocks) / taps
        between_moments = torch.einsum("siuj,ij->su", blocks, torch.linalg.inv(within_moments))
        weighted_kernel = _compute_matrix_power(_add_damping(self.sensitivity), 0.5) @ self._weight
        whitened = _compute_matrix_power(between_moments, 0.5) @ weighted_kernel[:, patch_indices]
        matrix = whitened.flatten(0, 1) @ _compute_matrix_power(within_moments, 0.5)
        filters: Tensor = torch.linalg.svd(matrix, full_matrices=False).Vh @ _compute_matrix_power(within_moments, -0.5)
        return filters


def _get_second_kernel(kernel: KernelSize) -> KernelSize:
    return 3 // kernel[0], 3 // kernel[1]


def _build_patch_indices(channels: int, first_kernel: KernelSize) -> Tensor:
    """Return, for each tap of the second kernel, the indices in a flattened 3 x 3 patch that the first kernel reads."""
    (rows, columns), (second_rows, second_columns) = first_kernel, _get_second_kernel(first_kernel)
    indices = torch.arange(9 * channels).view(channels, rows, second_rows, columns, second_columns)
    return indices.permute(2, 4, 0, 1, 3).flatten(2).flatten(0, 1)


def _expand_filters(filters: Tensor, first_kernel: KernelSize) -> Tensor:
    """Embed each filter in a flattened 3 x 3 patch, once for each tap of the second kernel."""
    patch_indices = _build_patch_indices(filters.shape[1] // math.prod(first_kernel), first_kernel)
    expanded_filters = filters.new_zeros(len(filters), len(patch_indices), patch_indices.numel())
    expanded_filters[:, torch.arange(len(patch_indices))[:, None], patch_indices] = filters[:, None]
    return expanded_filters.flatten(0, 1)


def _add_damping(moments: Tensor) -> Tensor:
    return moments.double() + _DAMPING * moments.diag().mean() * torch.eye(len(moments))


def _compute_matrix_power(moments: Tensor, exponent: float) -> Tensor:
    eigenvalues, eigenvectors = torch.linalg.eigh(moments.double())
    result: Tensor = (eigenvectors * eigenvalues.clamp(min=0) ** exponent) @ eigenvectors.T
    return result
