"""Loading of model bundles, on the GPU if it is usable and otherwise on the CPU."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Literal

import numpy as np

from kneemetry.errors import ModelError
from kneemetry.inference.manifest import MANIFEST_FILE, Manifest, Network
from kneemetry.inference.runners import (
    CpuRunner,
    CudaRunner,
    ImageBatch,
    NetworkOutputs,
    describe_error,
    prepare_cuda,
)
from kneemetry.inference.thread_pool import InferenceThreadPool

log = logging.getLogger(__name__)

Device = Literal["auto", "cpu", "cuda"]
SHIPPED_DIRECTORY = Path(str(files("kneemetry_bundles")))
_MAX_THREAD_COUNT = 8
_NO_DRIVER_MESSAGE = "No NVIDIA driver with a GPU was found."
CUDA_REQUIREMENTS = "A GPU needs the gpu extra, NVIDIA driver 580 or later, and compute capability 7.5 to 9.0 or 12.0."


class Bundle:
    """A bundle's networks, checked against their checksums and ready to run."""

    def __init__(
        self,
        manifest: Manifest,
        runners: Mapping[str, CpuRunner | CudaRunner],
        thread_pool: InferenceThreadPool,
        load_shipped: Callable[[], Bundle],
    ) -> None:
        self.load_shipped = load_shipped
        """Returns the shipped bundle of the same name, for the outputs that a bundle of an earlier release lacks."""
        self.manifest, self.runners = manifest, runners
        self.map_parallel = thread_pool.map_parallel
        """Maps a function, such as image preprocessing, over items on the inference threads."""
        self.run_pair = thread_pool.run_pair

    @property
    def label(self) -> str:
        return f"{self.manifest.name} {self.manifest.version}"

    @property
    def on_cuda(self) -> bool:
        return all(runner.on_cuda for runner in self.runners.values())

    def run_network(self, network: str, images: ImageBatch) -> NetworkOutputs:
        """Return the outputs of `network`, by name, for the batch `images`. Larger batches are more efficient."""
        return self.runners[network](np.ascontiguousarray(images, np.float32))

    def get_provider(self, network: str) -> Bundle:
        """Return this bundle if it has `network`, and otherwise the shipped bundle."""
        return self if network in self.runners else self.load_shipped()


class Models:
    """The bundles in `directory`. Each bundle is loaded on first use.

    `overrides` maps bundle names to other directories. `threads=0` uses one thread for each CPU core, up to eight.
    With `use_int8`, the CPU runs the int8 graph of each network that has one.
    """

    def __init__(
        self,
        device: Device = "auto",
        overrides: Mapping[str, Path] = {},
        *,
        directory: Path = SHIPPED_DIRECTORY,
        threads: int = 0,
        use_int8: bool = True,
    ) -> None:
        self._use_int8 = use_int8
        self._requested_device, self._overrides, self._directory = device, dict(overrides), directory
        self._thread_pool = InferenceThreadPool(threads or min(os.cpu_count() or 1, _MAX_THREAD_COUNT))
        self.map_parallel = self._thread_pool.map_parallel
        self._bundles: dict[str, Bundle] = {}
        self._load_lock = threading.Lock()
        self.cuda_error: str | None = None
        """The most recent error that prevented a network from running on the GPU."""

    def set_overrides(self, overrides: Mapping[str, Path]) -> None:
        """Replace the directories that override bundles, by name.

        A bundle is reloaded only if its directory changes.
        """
        self._bundles = {
            name: bundle for name, bundle in self._bundles.items() if overrides.get(name) == self._overrides.get(name)
        }
        self._overrides = dict(overrides)

    @property
    def bundle_names(self) -> list[str]:
        return sorted(manifest.parent.name for manifest in self._directory.glob(f"*/{MANIFEST_FILE}"))

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        """The device on which the networks run. Reading this property loads every bundle."""
        on_cuda = [self.get_bundle(name).on_cuda for name in self.bundle_names]
        return "cuda" if on_cuda and all(on_cuda) else "cpu"

    def get_bundle(self, name: str) -> Bundle:
        """Return the bundle `name`, loading it if necessary. Raise `ModelError` if it cannot be loaded."""
        with self._load_lock:
            if name not in self._bundles:
                self._bundles[name] = self._load_bundle(self._overrides.get(name, self._directory / name))
            return self._bundles[name]

    def _load_bundle(self, directory: Path) -> Bundle:
        manifest = Manifest.from_directory(directory)
        runners = {name: self._create_runner(network, directory) for name, network in manifest.networks.items()}
        load_shipped = cache(partial(self._load_bundle, SHIPPED_DIRECTORY / manifest.name))
        return Bundle(manifest, runners, self._thread_pool, load_shipped)

    def _create_runner(self, network: Network, directory: Path) -> CpuRunner | CudaRunner:
        """Create a runner for `network` and run it once. Opening a session does not verify that the device works."""
        images = np.zeros((1, *network.shape), np.float32)
        if cuda_runner := self._create_cuda_runner(network, directory, images):
            return cuda_runner
        if self._requested_device == "cuda":
            cause = self.cuda_error or _NO_DRIVER_MESSAGE
            raise ModelError(
                f"The device is set to cuda, but ONNX Runtime could not use a GPU. {cause} {CUDA_REQUIREMENTS} "
                "To allow the CPU, set the device to auto."
            )
        graph_file = network.graph_files[-1] if self._use_int8 else network
        graph = graph_file.read_graph(directory)
        try:
            runner = CpuRunner(graph, self._thread_pool)
            runner(images)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            name = f"{directory.name}/{graph_file.file}"
            raise ModelError(f"Model file {name} fails its trial run: {describe_error(error)}") from error
        return runner

    def _create_cuda_runner(self, network: Network, directory: Path, images: ImageBatch) -> CudaRunner | None:
        if self._requested_device == "cpu" or not prepare_cuda():
            return None
        graph = network.read_graph(directory)
        try:
            runner = CudaRunner(graph, images.shape[1:])
            runner.verify_device(images)
        except Exception as error:  # noqa: BLE001
            if self._requested_device == "auto" and not self.cuda_error:
                log.warning("The GPU cannot run the models, so they run on the CPU. %s", describe_error(error))
            self.cuda_error = describe_error(error)
            return None
        return runner
