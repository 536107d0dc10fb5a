"""Tests of int8 quantisation, and of the choice between the graphs of a network."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from bundles import copy_shipped_bundle, replace_network
from demo_scans import MODELS, load_demo_series
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.errors import ModelError
from kneemetry.evaluation.bundle_validation import validate_bundle
from kneemetry.inference import Manifest, Models
from kneemetry.inference.bundle_copy import copy_bundle
from kneemetry_training.engine.onnx_export import copy_network, export_network
from kneemetry_training.engine.quantization import quantize_network
from kneemetry_training.precision import summarise_differences


class UnevenNetwork(nn.Module):
    """A residual network with upsampling. The ranges of its hidden channels differ by a factor of 30."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 2, 1)
        self.down, self.up = nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(16, 16, (1, 3), padding=(0, 1), bias=False)
        gains = torch.logspace(0, np.log10(30), 16)
        self.down.weight.data *= gains[:, None, None, None]
        self.up.weight.data /= gains[:, None, None]

    def forward(self, images):
        features = self.stem(images)
        return (
            self.head(
                (features + functional.interpolate(self.up(self.down(features).relu()), scale_factor=2.0)).relu()
            ),
        )


def run_network(bundle, name, images, **options):
    return Models("cpu", {"knee-mri": bundle}, **options).get_bundle("knee-mri").run_network(name, images)


def test_quantised_network_approximates_the_original_without_saturating_weights(tmp_path):
    torch.manual_seed(0)
    calibration_images, images = torch.randn(200, 1, 16, 16), torch.randn(8, 1, 16, 16)
    network = export_network(UnevenNetwork(), images, ["maps"], tmp_path / "uneven.onnx", [], {})
    Manifest(name="knee-mri", version="1", networks={"uneven": network}, training_data=[]).write_file(tmp_path)
    quantize_network(tmp_path, "uneven", "down|up|Add|Relu|Resize", calibration_images)
    actual, expected = (
        run_network(tmp_path, "uneven", images.numpy(), use_int8=flag)["maps"] for flag in (True, False)
    )
    assert 0 < (actual - expected).std() < 0.04 * expected.std()
    arrays = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "uneven.int8.onnx").graph.initializer)
    assert [np.abs(array).max() for array in arrays if array.dtype == np.int8 and array.ndim == 4] == [64, 64]


def test_int8_moves_no_value_of_the_demo_knee_by_more_than_a_fifth_of_its_half_width():
    series = [load_demo_series(plane) for plane in ("axial", "sagittal")]
    results = (analyse_study(series, models, Hints()).reports for models in (MODELS, Models("cpu", use_int8=False)))
    metrics = summarise_differences(zip(*results, strict=True))
    assert metrics["within_limit"] == metrics["values"] == 17
    assert metrics["largest_half_widths"] > 0


def test_int8_graph_of_a_replaced_network_is_ignored(tmp_path):
    bundle, images = (
        copy_shipped_bundle("knee-mri", tmp_path / "bundle"),
        np.random.default_rng(0).random((1, 3, 160, 160)),
    )
    model = onnx.load(bundle / "refiner.onnx")
    model.doc_string = "Another graph."
    replace_network(bundle, "refiner", model.SerializeToString())
    actual, expected = (run_network(bundle, "refiner", images, use_int8=flag)["points"] for flag in (True, False))
    np.testing.assert_array_equal(actual, expected)


def test_copies_of_a_bundle_and_of_a_network_include_the_int8_graph(tmp_path):
    bundle = copy_shipped_bundle("knee-mri", tmp_path / "source")
    (tmp_path / "bundle").mkdir()
    copy_bundle(bundle, tmp_path / "bundle")
    copy_network(bundle, "refiner", tmp_path / "network")
    assert len({path.read_bytes() for path in tmp_path.glob("*/refiner.int8.onnx")}) == 1
    assert len(list(tmp_path.glob("*/refiner.int8.onnx"))) == 3


def test_damaged_int8_graph_is_rejected(tmp_path):
    bundle = copy_shipped_bundle("knee-mri", tmp_path / "bundle")
    (bundle / "refiner.int8.onnx").write_bytes(b"damaged")
    with pytest.raises(ModelError, match=r"refiner\.int8\.onnx does not match its checksum"):
        validate_bundle(bundle)
