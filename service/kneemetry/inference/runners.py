"""Batch inference with one network on the CPU or on a CUDA device."""

import ctypes
import logging
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from kneemetry.errors import DeviceError
from kneemetry.inference.thread_pool import InferenceThreadPool

log = logging.getLogger(__name__)

type ImageBatch = NDArray[np.float32]
type NetworkOutputs = dict[str, NDArray[np.float32]]

_CUDA_PROVIDER, _CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"
_LOG_SEVERITY_FATAL = 4
_MAX_ERROR_LENGTH = 400
_BATCH_SIZES = (8, 32)
"""A CUDA graph has a fixed batch size, so each batch is padded to one of these sizes."""
_CUDA_EXECUTOR = ThreadPoolExecutor(1, "cuda")
"""Makes all CUDA calls. CUDA graphs are not thread-safe, and an allocation by another thread aborts a capture."""


class CpuRunner:
    """Runs a network on the CPU, with the images of a batch distributed over `thread_pool`."""

    on_cuda = False

    def __init__(self, graph: bytes, thread_pool: InferenceThreadPool) -> None:
        self._session, self._thread_pool = open_session(graph, batch_size=1), thread_pool

    def __call__(self, images: ImageBatch) -> NetworkOutputs:
        outputs = self._thread_pool.map_parallel(lambda image: _run_session(self._session, image[None]), images)
        return _concatenate_outputs(outputs)


class CudaRunner:
    """Runs a network with CUDA graphs for images of `shape`, because launching its small kernels dominates the time.

    A CUDA graph is used only after its outputs have matched those of the eager session, which uses no graph.
    """

    def __init__(self, graph: bytes, shape: tuple[int, ...], *, cuda: bool = True) -> None:
        self._graph, self._shape, self.on_cuda = graph, shape, cuda
        self._eager_session = _CUDA_EXECUTOR.submit(open_session, graph, cuda=cuda).result()
        self.graph_sessions: dict[int, CudaGraphSession | None] = {}
        """The session for each batch size, or None if graph capture failed."""

    def verify_device(self, images: ImageBatch) -> None:
        """Run the eager session, which loads cuDNN and its kernels. ONNX Runtime errors propagate."""
        _CUDA_EXECUTOR.submit(_run_session, self._eager_session, images).result()

    def __call__(self, images: ImageBatch) -> NetworkOutputs:
        max_size = _BATCH_SIZES[-1]
        batches = [images[start : start + max_size] for start in range(0, len(images), max_size)]
        try:
            return _concatenate_outputs(list(_CUDA_EXECUTOR.map(self._run_batch, batches)))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise DeviceError(f"The GPU failed: {describe_error(error)}") from error

    def _run_batch(self, images: ImageBatch) -> NetworkOutputs:
        size = next(size for size in _BATCH_SIZES if size >= len(images))
        if images.shape[1:] != self._shape:
            return _run_session(self._eager_session, images)
        padded = np.resize(images, (size, *self._shape))
        if size not in self.graph_sessions:
            self.graph_sessions[size] = self._capture_graph(padded)
        graph_session = self.graph_sessions[size]
        outputs = graph_session(padded) if graph_session else _run_session(self._eager_session, padded)
        return {name: values[: len(images)] for name, values in outputs.items()}

    def _capture_graph(self, images: ImageBatch) -> CudaGraphSession | None:
        expected = _run_session(self._eager_session, images)
        try:
            graph_session = CudaGraphSession(self._graph, images, expected, cuda=self.on_cuda)
            # Capture with a different input, so that the comparison below detects a graph that ignores new inputs.
            graph_session(np.ascontiguousarray(images[..., ::-1, :]))
            actual = graph_session(images)
        except Exception:  # noqa: BLE001  ONNX Runtime's errors have no common base.
            log.warning("CUDA graph capture failed. The network runs without a CUDA graph, which is slower.")
            return None
        if all(np.allclose(actual[name], values, rtol=1e-2, atol=1e-2) for name, values in expected.items()):
            return graph_session
        log.warning("CUDA graph outputs are incorrect. The network runs without a CUDA graph, which is slower.")
        return None


class CudaGraphSession:
    """A session whose input and outputs are bound to fixed device addresses, as a CUDA graph requires."""

    def __init__(self, graph: bytes, images: ImageBatch, outputs: NetworkOutputs, *, cuda: bool) -> None:
        self._session = open_session(graph, cuda=cuda, batch_size=len(images))
        self._binding, device = self._session.io_binding(), "cuda" if cuda else "cpu"
        self._input = ort.OrtValue.ortvalue_from_numpy(images.copy(), device)
        self._outputs = {
            name: ort.OrtValue.ortvalue_from_numpy(0 * template, device) for name, template in outputs.items()
        }
        self._binding.bind_ortvalue_input("image", self._input)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)

    def __call__(self, images: ImageBatch) -> NetworkOutputs:
        self._input.update_inplace(images)
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return {name: value.numpy().copy() for name, value in self._outputs.items()}


def open_session(graph: bytes, *, cuda: bool = False, batch_size: int | None = None) -> ort.InferenceSession:
    """Create a single-threaded session for `graph`. With `cuda`, a `batch_size` enables CUDA graph capture.

    With a fixed batch size, all shapes become constants, so more operators are fused and CUDA leaves none to the CPU.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _LOG_SEVERITY_FATAL
    options.enable_cpu_mem_arena = False  # Each session's arena would retain its peak size, 45 MB in total.
    if batch_size:
        options.add_free_dimension_override_by_name("batch", batch_size)
    # TF32 rounds each factor to 10 mantissa bits. That moves a value by less than a fifth of its half-width.
    cuda_provider = (
        _CUDA_PROVIDER,
        {"use_tf32": 1, "cudnn_conv_algo_search": "HEURISTIC", "enable_cuda_graph": int(bool(batch_size))},
    )
    # With fallback enabled, ONNX Runtime moves a session to the CPU after any CUDA error and raises no exception.
    session = ort.InferenceSession(
        graph, options, providers=[cuda_provider, _CPU_PROVIDER] if cuda else [_CPU_PROVIDER], enable_fallback=False
    )
    if cuda and _CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError("The CUDA or cuDNN libraries could not be loaded")
    return session


def describe_error(error: Exception) -> str:
    """Return the message of the ONNX Runtime `error` as one line of limited length."""
    return textwrap.shorten(str(error), _MAX_ERROR_LENGTH).rstrip(".") + "."


def prepare_cuda() -> bool:
    """Load the CUDA libraries from their pip packages. Return False if the provider or the driver is missing."""
    if _CUDA_PROVIDER not in ort.get_available_providers() or not _has_driver():
        return False
    ort.preload_dlls()
    return True


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def _run_session(session: ort.InferenceSession, images: ImageBatch) -> NetworkOutputs:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"image": images}), strict=True))


def _concatenate_outputs(batches: Sequence[NetworkOutputs]) -> NetworkOutputs:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
