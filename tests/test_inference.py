"""Tests of bundle loading, device selection, the runners and ONNX export."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from kneemetry.config.settings import Settings
from kneemetry.errors import DeviceError, ModelError
from kneemetry.inference import Manifest, Models
from kneemetry.inference.models import SHIPPED_DIRECTORY
from kneemetry.inference.runners import CudaGraphSession, CudaRunner
from kneemetry.runtime import diagnostics
from kneemetry_training.engine.onnx_export import export_network, load_weights, read_exported_weights
from kneemetry_training.engine.trainer import TrainingSchedule, fit_network, load_ema_weights

REAL_SESSION = onnxruntime.InferenceSession


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(SHIPPED_DIRECTORY / "knee-mri", tmp_path / "knee-mri")


def test_shipped_bundles_load_and_are_within_size_limit():
    models = Models("cpu")
    assert models.bundle_names == ["knee-mri", "long-leg"]
    assert models.device == "cpu"
    assert sum(path.stat().st_size for path in SHIPPED_DIRECTORY.glob("*/*.onnx")) < 25e6


def test_requesting_cuda_uses_cuda_or_raises():
    if Models("auto").device == "cuda":
        assert Models("cuda").device == "cuda"
    else:
        with pytest.raises(ModelError, match="could not use a GPU"):
            Models("cuda").get_bundle("knee-mri")


class FakeCudaSession:
    """A session that reports the CUDA provider but runs on the CPU. It raises `error` if that is set."""

    error = None

    def __init__(self, graph, options, providers, enable_fallback):
        assert not enable_fallback
        self._session = REAL_SESSION(graph, options, providers=["CPUExecutionProvider"])
        self._providers = [provider if isinstance(provider, str) else provider[0] for provider in providers]
        self.get_outputs = self._session.get_outputs

    def get_providers(self):
        return self._providers

    def run(self, *arguments):
        if self.error and "CUDAExecutionProvider" in self._providers:
            raise RuntimeError(self.error)
        return self._session.run(*arguments)


@pytest.fixture
def cuda_session(monkeypatch):
    monkeypatch.setattr("kneemetry.inference.models.prepare_cuda", lambda: True)
    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeCudaSession)
    monkeypatch.setattr(FakeCudaSession, "error", None)
    return FakeCudaSession


def test_a_gpu_that_opens_a_session_but_cannot_run_it_is_not_reported_as_cuda(cuda_session, caplog, tmp_path):
    assert Models("auto").device == "cuda"
    cuda_session.error = "libcudnn.so.9: cannot open shared object file"
    assert Models("auto").device == "cpu"
    assert "they run on the CPU. libcudnn.so.9" in caplog.text
    level, message = diagnostics._check_device(Settings(data_dir=tmp_path))
    assert (level, "cpu, because the GPU failed: libcudnn.so.9" in message) == ("warning", True)
    with pytest.raises(ModelError, match=r"could not use a GPU\. libcudnn\.so\.9.*driver 580"):
        Models("cuda").get_bundle("knee-mri")


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_gpu_failure_during_inference_raises_device_error(cuda_session, device):
    bundle = Models(device).get_bundle("knee-mri")
    cuda_session.error = "CUDA failure 700"
    with pytest.raises(DeviceError, match="The GPU failed: CUDA failure 700"):
        bundle.run_network("survey", generate_batch(2))


def test_network_that_cannot_run_is_rejected_on_load(bundle_directory):
    manifest = Manifest.from_directory(bundle_directory)
    manifest.networks["survey"].shape = (2, 128, 128)
    manifest.write_file(bundle_directory)
    with pytest.raises(ModelError, match=r"survey\.onnx fails its trial run"):
        Models("cpu", directory=bundle_directory.parent).get_bundle("knee-mri")


def test_checksum_mismatch_is_rejected(bundle_directory):
    graph = bytearray((bundle_directory / "survey.onnx").read_bytes())
    graph[len(graph) // 2] ^= 1
    (bundle_directory / "survey.onnx").write_bytes(graph)
    with pytest.raises(ModelError, match="checksum"):
        Models(directory=bundle_directory.parent).get_bundle("knee-mri")


def test_newer_manifest_format_is_rejected(bundle_directory):
    manifest = bundle_directory / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ModelError, match="no usable manifest"):
        Manifest.from_directory(bundle_directory)


class TinyNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))

    def forward(self, images):
        return (super().forward(images),)


def test_training_resumes_and_exported_weights_reload(tmp_path):
    torch.manual_seed(0)
    first, resumed, restored, images = TinyNetwork(), TinyNetwork(), TinyNetwork(), torch.randn(4, 1, 8, 8)
    fit_network(first, lambda: {"size": first(images)[0].square().mean()}, TrainingSchedule(minutes=0.003), tmp_path)
    fit_network(resumed, lambda: pytest.fail("the run was already complete"), TrainingSchedule(minutes=0.003), tmp_path)
    assert torch.equal(resumed[0].weight, first[0].weight)
    load_ema_weights(resumed, tmp_path)
    network = export_network(resumed, images, ["maps"], tmp_path / "small.onnx", [], {})
    Manifest(name="small", version="1", networks={"small": network}, training_data=[]).write_file(tmp_path)
    load_weights(restored, read_exported_weights(tmp_path, "small"))
    assert torch.allclose(restored.eval()(images)[0], resumed.eval()(images)[0], atol=0.01)


@pytest.fixture
def cuda_runner():
    """A `CudaRunner` on the CPU. It uses the same batching, I/O binding and verification, but no CUDA graph."""
    network = Manifest.from_directory(SHIPPED_DIRECTORY / "knee-mri").networks["survey"]
    return CudaRunner(network.read_graph(SHIPPED_DIRECTORY / "knee-mri"), network.shape, cuda=False)


def generate_batch(count):
    return np.random.default_rng(count).random((count, 3, 128, 128), np.float32)


def are_outputs_close(actual, expected):
    return actual.keys() == expected.keys() and all(
        np.allclose(actual[name], expected[name], atol=1e-3) for name in actual
    )


@pytest.mark.slow
def test_threaded_and_padded_batches_match_single_threaded_outputs(cuda_runner):
    single_threaded, threaded = (Models("cpu", threads=threads).get_bundle("knee-mri") for threads in (1, 3))
    batches = [generate_batch(count) for count in (3, 5, 35)]
    outputs = [cuda_runner(images) for images in batches]
    assert all(cuda_runner.graph_sessions[size] for size in (8, 32))
    for images, actual in zip(batches, outputs, strict=True):
        expected = single_threaded.run_network("survey", images)
        assert are_outputs_close(actual, expected)
        assert are_outputs_close(threaded.run_network("survey", images), expected)


def test_concurrent_callers_use_the_cuda_graph_from_one_thread(cuda_runner):
    thread_ids = set()

    def return_input(images):
        thread_ids.add(threading.get_ident())
        return {"image": images}

    cuda_runner.graph_sessions[8] = return_input
    batches, barrier = [generate_batch(count) for count in (1, 2, 3)], threading.Barrier(3, timeout=30)
    with ThreadPoolExecutor(3, initializer=barrier.wait) as executor:
        outputs = list(executor.map(cuda_runner, batches))
    assert all(np.array_equal(actual["image"], images) for actual, images in zip(outputs, batches, strict=True))
    assert len(thread_ids) == 1


@pytest.mark.parametrize("fault", ["stale", "raises"])
def test_a_cuda_graph_that_fails_or_keeps_its_first_input_is_not_used(cuda_runner, monkeypatch, caplog, fault):
    original_call, inputs = CudaGraphSession.__call__, []

    def call_with_fault(session, images):
        inputs.append(images if fault == "stale" else None)
        return original_call(session, inputs[0])

    monkeypatch.setattr(CudaGraphSession, "__call__", call_with_fault)
    images = generate_batch(2)
    assert are_outputs_close(cuda_runner(images), Models("cpu").get_bundle("knee-mri").run_network("survey", images))
    assert cuda_runner.graph_sessions == {8: None}
    assert "runs without a CUDA graph" in caplog.text
