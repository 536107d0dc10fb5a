"""Export of PyTorch networks to ONNX, and import of their weights.

Weights are stored as float16 under their PyTorch names, and batch normalisation is not folded, so training can continue
from the exported file. ONNX Runtime folds the casts and batch normalisation when it loads the graph.
"""

import copy
import hashlib
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper
from pydantic import JsonValue
from torch import Tensor, nn

from kneemetry.errors import ModelError
from kneemetry.inference import Manifest, Network
from kneemetry_training.engine.low_rank import match_factorisation
from kneemetry_training.engine.trainer import CHECKPOINT

_FLOAT16_SUFFIX = ".half"


def export_network(
    module: nn.Module,
    images: Tensor,
    output_names: Sequence[str],
    path: Path,
    landmarks: Sequence[str],
    contract: Mapping[str, JsonValue],
    *,
    has_dynamic_size: bool = False,
    tolerance: float = 0.02,
) -> Network:
    """Write `module` to the ONNX file `path`, and return its manifest entry.

    `module` maps a batch of images to a tuple that corresponds to `output_names`. Raise `ModelError` if the ONNX and
    PyTorch outputs for `images`, which should be realistic, differ by more than `tolerance`. `has_dynamic_size` makes
    the size of the input and the outputs dynamic; the outputs must then be spatial maps.
    """
    module = copy.deepcopy(module).cpu().eval()
    for parameter in module.parameters():
        if parameter.ndim > 1:
            parameter.data = parameter.data.half().float()
    model = _add_untraced_weights(_trace_module(module, images[:1], output_names, has_dynamic_size), module)
    graph = convert_to_float16(model).SerializeToString()
    _verify_export(graph, module, images, output_names, tolerance)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(graph)
    _, channels, rows, columns = images.shape
    return Network(
        file=path.name,
        sha256=hashlib.sha256(graph).hexdigest(),
        shape=(channels, rows, columns),
        landmarks=list(landmarks),
        contract=dict(contract),
    )


def copy_network(bundle: Path, name: str, output_directory: Path) -> Network:
    """Copy the network `name` from `bundle` to `output_directory`, and return its manifest entry."""
    network = Manifest.from_directory(bundle).networks[name]
    output_directory.mkdir(parents=True, exist_ok=True)
    for graph_file in network.graph_files:
        (output_directory / graph_file.file).write_bytes(graph_file.read_graph(bundle))
    return network


def collect_networks(
    names: Iterable[str],
    export_run: Callable[[str], Network],
    runs_directory: Path,
    output_directory: Path,
    base_bundle: Path | None,
) -> dict[str, Network]:
    """Return the manifest entry of each of `names`, exported by `export_run`.

    A network without a checkpoint in `runs_directory` is copied from `base_bundle` instead, if that is given.
    """
    return {
        name: copy_network(base_bundle, name, output_directory)
        if base_bundle and not (runs_directory / name / CHECKPOINT).exists()
        else export_run(name)
        for name in names
    }


def read_exported_weights(bundle: Path, name: str) -> dict[str, Tensor]:
    """Return the float32 weights of the network `name` in `bundle`, keyed by their PyTorch names."""
    graph = onnx.load_from_string(Manifest.from_directory(bundle).networks[name].read_graph(bundle)).graph
    arrays = {tensor.name.removesuffix(_FLOAT16_SUFFIX): numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:  # PyTorch exports duplicate weights as Identity nodes.
        if node.op_type == "Identity" and node.input[0] in arrays:
            arrays[node.output[0]] = arrays[node.input[0]]
    return {name: torch.tensor(array.astype(np.float32)) for name, array in arrays.items()}


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load `weights` into `module`, after factorising the convolutions that are factorised in `weights`.

    Raise `ModelError` if a weight is missing or has a different shape.
    """
    match_factorisation(module, weights)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            if name not in weights or weights[name].shape != tensor.shape:
                shape = tuple(tensor.shape)
                raise ModelError(f"The bundle holds another kind of network: it has no weight {name} of shape {shape}.")
            tensor.copy_(weights[name])


def _trace_module(
    module: nn.Module, image: Tensor, output_names: Sequence[str], has_dynamic_size: bool
) -> onnx.ModelProto:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (image,),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=list(output_names),
            dynamic_axes={
                name: {0: "batch"} | ({2: f"{name}_rows", 3: f"{name}_columns"} if has_dynamic_size else {})
                for name in ["image", *output_names]
            },
            opset_version=17,
            do_constant_folding=False,
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def _add_untraced_weights(model: onnx.ModelProto, module: nn.Module) -> onnx.ModelProto:
    """Add the weights of the training-only heads, which tracing omits but continued training needs."""
    traced_names = {tensor.name for tensor in model.graph.initializer} | {
        name for node in model.graph.node for name in node.output
    }
    for name, tensor in module.state_dict().items():
        if name not in traced_names and tensor.is_floating_point():
            model.graph.initializer.append(numpy_helper.from_array(tensor.numpy(), name))
    return model


def convert_to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store the float32 weight matrices and kernels of `model` as float16. It still computes in float32."""
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            name, half_name = tensor.name, tensor.name + _FLOAT16_SUFFIX
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), half_name))
            model.graph.node.insert(0, helper.make_node("Cast", [half_name], [name], to=onnx.TensorProto.FLOAT))
    return model


def _verify_export(
    graph: bytes, module: nn.Module, images: Tensor, output_names: Sequence[str], tolerance: float
) -> None:
    options = ort.SessionOptions()
    options.log_severity_level = 3  # Suppress the warning about each unused, training-only weight.
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    actual = session.run(None, {"image": images.numpy()})
    with torch.no_grad():
        expected = module(images)
    for name, torch_output, onnx_output in zip(output_names, expected, actual, strict=True):
        if not np.allclose(torch_output.numpy(), onnx_output, atol=tolerance, rtol=1e-3):
            difference = np.abs(torch_output.numpy() - onnx_output).max()
            raise ModelError(f"ONNX output {name} differs from PyTorch by {difference:.3g} (tolerance {tolerance}).")
