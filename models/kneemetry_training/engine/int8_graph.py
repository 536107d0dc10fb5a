"""Rewriting of part of an ONNX graph with the quantise and dequantise nodes that ONNX Runtime fuses to int8 kernels."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, helper, numpy_helper
from torch import Tensor

_OPERATORS = ("Conv", "Add", "Relu", "Resize")


class ActivationScale(NamedTuple):
    """An activation is its channel's entry in `gains`, times `step`, times its integer minus `zero_point`."""

    gains: Tensor
    step: float
    zero_point: int


class IntegerWeights(NamedTuple):
    """The weights of a convolution, as `values` times the entry in `steps` of each output channel."""

    values: Tensor
    steps: Tensor
    bias: Tensor


def get_data_inputs(node: NodeProto) -> list[str]:
    """Return the inputs of `node` that are activations, not parameters."""
    return list(node.input[: 2 if node.op_type == "Add" else 1])


class Int8Region:
    """The nodes of `model` that have an integer kernel and whose names contain `pattern`."""

    def __init__(self, model: onnx.ModelProto, pattern: re.Pattern[str]) -> None:
        self.model = model
        self.nodes = [node for node in model.graph.node if node.op_type in _OPERATORS and pattern.search(node.name)]
        self.convolutions = [node for node in self.nodes if node.op_type == "Conv"]
        self._producers = {node.output[0]: node for node in self.nodes}
        self._consumers = defaultdict[str, list[NodeProto]](list)
        for node in model.graph.node:
            for name in node.input:
                self._consumers[name].append(node)
        inputs = {name for node in self.nodes for name in get_data_inputs(node)}
        self.activations = {name for name in inputs | self._producers.keys() if not self._is_fused(name)}
        """The tensors that are stored as integers."""

    def get_range_source(self, name: str) -> str:
        """Return the activation whose range applies to the tensor `name`."""
        if self._is_fused(name):
            return str(self._consumers[name][0].output[0])
        producer = self._producers.get(name)
        return self.get_range_source(producer.input[0]) if producer and producer.op_type == "Resize" else name

    def _contains_node(self, node: NodeProto) -> bool:
        return node.output[0] in self._producers

    def _is_fused(self, name: str) -> bool:
        """Return whether only a ReLU reads `name`. The saturation of the integer output then replaces that ReLU."""
        consumers = [(node.op_type, self._contains_node(node)) for node in self._consumers[name]]
        return name in self._producers and consumers == [("Relu", True)]

    def build_model(
        self, scales: Mapping[str, ActivationScale], weights: Mapping[str, IntegerWeights]
    ) -> onnx.ModelProto:
        """Return a copy of `model` with the activations of `scales`, and the convolutions of `weights`, as integers."""
        builder = _GraphBuilder(scales)
        for node in self.model.graph.node:
            if not self._contains_node(node):
                builder.nodes.append(node)
                continue
            inputs, output = get_data_inputs(node), node.output[0]
            sources = [builder.get_source(name) for name in inputs]
            if node.op_type == "Conv":
                sources += builder.iter_parameters(weights[node.name], scales[inputs[0]].step, scales[output].gains)
            result = builder.add_node(node.op_type, *sources, *node.input[len(sources) :])
            builder.nodes[-1].attribute.extend(node.attribute)
            builder.sources[output] = builder.quantize_tensor(result, output) if output in self.activations else result
            if not all(map(self._contains_node, self._consumers[output])):
                builder.add_gains(builder.sources[output], scales[output].gains, output)
        model = copy.deepcopy(self.model)
        used_names = {name for node in builder.nodes for name in node.input}
        initializers = [tensor for tensor in self.model.graph.initializer if tensor.name in used_names]
        del model.graph.node[:], model.graph.initializer[:], model.graph.value_info[:]
        model.graph.node.extend(builder.nodes)
        model.graph.initializer.extend(initializers + builder.constants)
        return model


class _GraphBuilder:
    def __init__(self, scales: Mapping[str, ActivationScale]) -> None:
        self._scales = scales
        self.nodes: list[NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.sources: dict[str, str] = {}
        """For each original tensor, the tensor without gains that integer nodes read."""

    def add_node(self, operator: str, *inputs: str, output: str | None = None, axis: int | None = None) -> str:
        output = output or f"int8/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], f"{operator}/{len(self.nodes)}", axis=axis))
        return output

    def add_gains(self, source: str, gains: Tensor, output: str | None = None) -> str:
        return self.add_node("Mul", source, self._add_constant(gains[None, :, None, None], np.float32), output=output)

    def get_source(self, name: str) -> str:
        """Return the entry of `name` in `sources`. A tensor from a floating-point node is quantised first."""
        if name not in self.sources:
            self.sources[name] = self.quantize_tensor(self.add_gains(name, 1 / self._scales[name].gains), name)
        return self.sources[name]

    def quantize_tensor(self, source: str, name: str) -> str:
        """Round `source` with the scale of the original tensor `name`."""
        _, step, zero_point = self._scales[name]
        scale = self._add_constant(step, np.float32), self._add_constant(zero_point, np.uint8)
        return self.add_node("DequantizeLinear", self.add_node("QuantizeLinear", source, *scale), *scale)

    def iter_parameters(self, weights: IntegerWeights, input_step: float, output_gains: Tensor) -> Iterator[str]:
        """Yield the weight and the bias tensor of a convolution whose output is divided by `output_gains`."""
        steps, bias = weights.steps / output_gains, (weights.bias / weights.steps / input_step).round()
        for values, scale, dtype in ((weights.values, steps, np.int8), (bias, steps * input_step, np.int32)):
            constants = ((values, dtype), (scale, np.float32), (0 * scale, dtype))
            yield self.add_node("DequantizeLinear", *(self._add_constant(*item) for item in constants), axis=0)

    def _add_constant(self, values: ArrayLike, dtype: DTypeLike) -> str:
        name = f"int8/constant/{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name
