"""Quantisation of a network to int8 for the CPU: the choice of scales and integer weights, from calibration images.

ONNX Runtime allows one scale for each activation tensor, but the channels of a tensor differ in range by a factor of
30 or more. Each channel therefore gets a gain, which is folded into the weights that write and read it. The weights
are rounded by GPTQ, which compensates each rounding error with the weights that remain.
"""

import copy
import hashlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from kneemetry.inference import Manifest
from kneemetry.inference.manifest import Int8GraphFile
from kneemetry.inference.runners import open_session
from kneemetry_training.engine.int8_graph import ActivationScale, Int8Region, IntegerWeights, get_data_inputs
from kneemetry_training.engine.onnx_export import convert_to_float16

_MAX_WEIGHT = 64
"""Without VNNI, x86 adds two products of 8-bit activations and weights in 16 bits. A larger weight could saturate."""
_GAIN_EXPONENT, _MIN_RELATIVE_RANGE = 0.8, 0.03
"""An exponent of 1 gives all channels the same range, which leaves too few levels for the weights that read them."""
_RANGE_QUANTILE = 0.998
"""The fraction of the calibration images that a channel's range must contain. Clipping costs more than rounding."""
_PATCHES_PER_IMAGE, _DAMPING = 64, 0.01


class _Calibration(NamedTuple):
    ranges: dict[str, Tensor]
    """The lowest and the highest value of each channel, for each activation."""
    input_moments: dict[str, Tensor]
    """The second moments of the input patches of each convolution."""


def quantize_network(bundle: Path, name: str, layer_pattern: str, images: Tensor) -> None:
    """Add an int8 graph to the network `name` of `bundle`, calibrated on `images`.

    Only the nodes whose names contain the regular expression `layer_pattern` become integer operations.
    """
    manifest = Manifest.from_directory(bundle)
    network = manifest.networks[name]
    model = _fold_constants(network.read_graph(bundle))
    region = Int8Region(model, re.compile(layer_pattern))
    calibration = _calibrate_region(region, images)
    scales = _compute_scales(region, calibration.ranges)
    initializers = {tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    weights = {
        node.name: _round_weights(
            [initializers[tensor] for tensor in node.input[1:]],
            scales[node.input[0]].gains,
            calibration.input_moments[node.name],
        )
        for node in region.convolutions
    }
    graph, file = convert_to_float16(region.build_model(scales, weights)).SerializeToString(), f"{name}.int8.onnx"
    (bundle / file).write_bytes(graph)
    network.int8 = Int8GraphFile(file=file, sha256=hashlib.sha256(graph).hexdigest(), source_sha256=network.sha256)
    manifest.write_file(bundle)


def _fold_constants(graph: bytes) -> onnx.ModelProto:
    """Return `graph` with float32 weights, and with batch normalisation folded into the convolutions."""
    with tempfile.TemporaryDirectory() as directory:
        options = ort.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, 3
        options.optimized_model_filepath = str(Path(directory) / "folded.onnx")
        ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def _iter_activations(model: onnx.ModelProto, names: Sequence[str], images: Tensor) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors `names` of `model` for each of `images`."""
    probe = copy.deepcopy(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(probe.SerializeToString())
    for image in images:
        outputs = session.run(names, {"image": image[None].contiguous().numpy()})
        yield dict(zip(names, map(torch.from_numpy, outputs), strict=True))


def _calibrate_region(region: Int8Region, images: Tensor) -> _Calibration:
    extrema, moments = defaultdict[str, list[Tensor]](list), defaultdict[str, Tensor](lambda: torch.zeros(()))
    generator = torch.Generator().manual_seed(0)
    for activations in _iter_activations(region.model, sorted(region.activations), images):
        for name, values in activations.items():
            extrema[name].append(torch.stack(values[0].flatten(1).aminmax(dim=1)))
        for node in region.convolutions:
            options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            patches = functional.unfold(
                activations[node.input[0]], options["kernel_shape"], 1, options["pads"][:2], options["strides"]
            )[0]
            patches = patches[:, torch.randperm(patches.shape[1], generator=generator)[:_PATCHES_PER_IMAGE]]
            moments[node.name] = torch.addmm(moments[node.name], patches, patches.T)
    ranges = {}
    for name, rows in extrema.items():
        lows, highs = torch.stack(rows, 1)
        ranges[name] = torch.stack(
            [lows.quantile(1 - _RANGE_QUANTILE, 0).clamp(max=0), highs.quantile(_RANGE_QUANTILE, 0).clamp(min=0)]
        )
    return _Calibration(ranges, moments)


def _compute_scales(region: Int8Region, ranges: Mapping[str, Tensor]) -> dict[str, ActivationScale]:
    """Return the scale of each activation. The tensors that element-wise operations connect share their gains."""
    groups = {name: {name} for node in region.nodes for name in (*get_data_inputs(node), *node.output)}
    for node in region.nodes:
        if node.op_type != "Conv":
            group = set[str]().union(*(groups[name] for name in (*get_data_inputs(node), *node.output)))
            groups |= dict.fromkeys(group, group)
    scales = {}
    for name, group in groups.items():
        magnitudes = torch.cat([ranges[member] for member in group & ranges.keys()]).abs().amax(0)
        gains = (magnitudes / magnitudes.max()).clamp(min=_MIN_RELATIVE_RANGE) ** _GAIN_EXPONENT
        low, high = (ranges[region.get_range_source(name)] / gains).aminmax()
        step = float(high - low) / 255
        scales[name] = ActivationScale(gains, step, round(-float(low) / step))
    return scales


def _round_weights(parameters: Sequence[Tensor], input_gains: Tensor, input_moments: Tensor) -> IntegerWeights:
    """Return the integer form of `parameters`, the weights and any bias of a convolution, for inputs without gains."""
    weights, *bias = parameters
    gains = input_gains.repeat_interleave(weights[0, 0].numel())
    columns, moments = (weights.flatten(1) * gains).T, (input_moments / gains / gains[:, None]).double()
    steps, order = columns.abs().amax(0).clamp(min=1e-8) / _MAX_WEIGHT, moments.diag().argsort(descending=True)
    columns, moments = columns[order] / steps, moments[order][:, order]
    moments.diagonal().add_(_DAMPING * moments.diag().mean())
    factor = torch.linalg.cholesky(moments.inverse(), upper=True).float()
    for index, column in enumerate(columns):
        rounded = column.round().clamp(-_MAX_WEIGHT, _MAX_WEIGHT)
        columns[index + 1 :].addr_(factor[index, index + 1 :], (rounded - column) / factor[index, index])
        column.copy_(rounded)
    return IntegerWeights(columns[order.argsort()].T.reshape(weights.shape), steps, bias[0] if bias else 0 * steps)
