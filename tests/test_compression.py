"""Tests of low-rank factorisation and network compression."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from kneemetry.errors import ModelError
from kneemetry.inference import Manifest
from kneemetry_training.engine.compression import NetworkCompressor, TeacherNetwork
from kneemetry_training.engine.low_rank import FactoredConv2d, LayerStatistics
from kneemetry_training.engine.onnx_export import export_network, load_weights, read_exported_weights
from kneemetry_training.engine.trainer import load_ema_weights

FIRST_KERNELS = [(3, 1), (1, 3), (3, 3), (1, 1)]


def compute_layer_statistics(convolution, images):
    patches = nn.functional.unfold(images, 3, padding=1, stride=convolution.stride).mT.flatten(0, 1)
    position_count = convolution(images)[0, 0].numel()
    return LayerStatistics(
        convolution, position_count, patches.T @ patches / len(patches), torch.eye(convolution.out_channels)
    )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("first_kernel", FIRST_KERNELS)
def test_factorisation_recovers_exact_low_rank_convolution(first_kernel, stride):
    torch.manual_seed(0)
    convolution, images = nn.Conv2d(32, 40, 3, stride, 1), torch.randn(16, 32, 11, 14)
    first_factor, second_factor = FactoredConv2d(convolution, 8, first_kernel).requires_grad_(False)
    convolution.weight.data = (second_factor.weight[:, :, None] * first_factor.weight).sum(1)
    layer = compute_layer_statistics(convolution, images)
    assert torch.allclose(layer.build_factored(first_kernel, 8)(images), convolution(images), atol=1e-4)
    exact = [choice for choice in layer.iter_choices() if choice.rank == 8 and abs(choice.error) < 1e-6]
    assert [choice.first_kernel for choice in exact] == [first_kernel]


def test_factorisation_choices_report_actual_error_and_lower_cost():
    torch.manual_seed(0)
    convolution, images = nn.Conv2d(24, 24, 3, 1, 1), torch.randn(32, 24, 12, 12).cumsum(3) / 3
    layer = compute_layer_statistics(convolution, images)
    unchanged, *pairs = layer.iter_choices()
    assert {choice.first_kernel for choice in pairs} == set(FIRST_KERNELS)
    for choice in pairs:
        errors = layer.build_factored(choice.first_kernel, choice.rank)(images) - convolution(images)
        assert layer.compute_output_error(errors).item() == pytest.approx(choice.error, rel=0.02)
        assert choice.cost < unchanged.cost


class RedundantNetwork(nn.Module):
    """A compressible network: all channels of its wide layers are derived from one input channel."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, 1), nn.Conv2d(32, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1)
        )
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, images):
        return ((20 * self.head(self.layers(images))).sigmoid(),)


def compress_network(network, run_directory, seed=0):
    def generate_examples(rng):
        return [(rng.standard_normal((1, 12, 12), np.float32), np.zeros((1, 2), np.float32)) for _ in range(8)]

    NetworkCompressor(0.5, minutes=0.002, calibration_image_count=64, seed=seed).compress_network(
        TeacherNetwork(network, ["joints"]), generate_examples, tuple, run_directory
    )
    load_ema_weights(student := RedundantNetwork(), run_directory)
    return student.eval()


def test_compressed_network_is_smaller_matches_teacher_and_reloads(tmp_path):
    torch.manual_seed(0)
    network, images = RedundantNetwork(), torch.randn(4, 1, 12, 12)
    student = compress_network(network, tmp_path)
    assert sum(map(torch.numel, student.parameters())) < 0.8 * sum(map(torch.numel, network.parameters()))
    (outputs,) = network(images)
    assert (student(images)[0] - outputs).std() < 0.1 * outputs.std()
    assert math.isclose(compress_network(network, tmp_path)(images)[0].sum().item(), student(images)[0].sum().item())

    entry = export_network(student, images, ["joints"], tmp_path / "slim.onnx", [], {})
    Manifest(name="slim", version="1", networks={"slim": entry}, training_data=[]).write_file(tmp_path)
    load_weights(restored := RedundantNetwork(), read_exported_weights(tmp_path, "slim"))
    assert torch.allclose(restored.eval()(images)[0], student(images)[0], atol=0.02)
    with pytest.raises(ModelError, match="slimmed already"):
        compress_network(restored, tmp_path / "again")


def test_factorisation_depends_only_on_seed(tmp_path):
    network = RedundantNetwork()

    def factor_weights(name, seed):
        compress_network(network, tmp_path / name, seed)
        return torch.cat([tensor.flatten().float() for tensor in torch.load(tmp_path / name / "factored.pt").values()])

    weights = factor_weights("first", 0)
    assert torch.equal(weights, factor_weights("same", 0))
    assert not torch.equal(weights, factor_weights("other", 1))
