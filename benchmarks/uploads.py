"""Photos, studies of several radiographs and 3D acquisitions, through the command line, uploads and STOW-RS."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydicom import Dataset

import peers
from benchmarks import inputs
from benchmarks.harness import BenchmarkHarness, require_measurements, run_service
from benchmarks.runner import BenchmarkRunner
from factories import save_datasets
from kneemetry_training.long_leg.synthesis.photos import simulate_photo

type InputWriter = Callable[[Path], Sequence[Path]]
"""Writes a study that the service has not seen to a new directory, and returns its files."""


def run_benchmark(runner: BenchmarkRunner) -> None:
    film = inputs.build_radiograph(3000, 1000)[0].pixel_array.astype(np.float32)
    photo = simulate_photo(film / film.max(), (2000, 1500), np.random.default_rng(1)).image
    writers: dict[str, InputWriter] = {
        "photo of 3 megapixels": partial(_write_photo, photo, 1),
        "photo of 48 megapixels": partial(_write_photo, photo, 4),
        "one radiograph of 1000 x 3000": partial(_write_study, _build_radiographs(1)),
        "four such radiographs in one study": partial(_write_study, _build_radiographs(4)),
        "3D acquisition, 100 x 256 x 256": partial(_write_study, inputs.build_knee_series(100, 256)),
        "3D acquisition, 300 x 512 x 512": partial(_write_study, inputs.build_knee_series(300, 512)),
    }
    directories = (runner.directory / f"input-{index}" for index in count())
    with run_service(runner.directory) as harness:
        for title, write_input in writers.items():
            interfaces = {"upload to finished jobs": _time_upload, "measure --json": _time_command}
            if not title.startswith("photo"):
                interfaces["STOW-RS to finished jobs"] = _time_stow
            candidates = {
                name: lambda time_files=time_files, write=write_input: time_files(harness, write(next(directories)))
                for name, time_files in interfaces.items()
            }
            runner.compare_timings(title, candidates, round_count=3)


def _build_radiographs(image_count: int) -> list[Dataset]:
    return [image for index in range(image_count) for image in inputs.build_radiograph(3000 - 10 * index, 1000)]


def _write_study(images: Sequence[Dataset], directory: Path) -> list[Path]:
    return save_datasets(inputs.regenerate_uids(images), directory)


def _write_photo(pixels: np.ndarray, zoom: int, directory: Path) -> list[Path]:
    directory.mkdir()
    image = Image.fromarray((pixels[..., None] * (255, 235, 215)).astype(np.uint8))
    image.resize((zoom * image.width, zoom * image.height)).save(
        path := directory / "photo.jpg", comment=directory.name
    )
    return [path]


def _time_upload(harness: BenchmarkHarness, files: Sequence[Path]) -> float:
    parts = [("file", (file.name, file.read_bytes())) for file in files]
    return _time_request(harness, "/api/v1/uploads", files=parts)


def _time_stow(harness: BenchmarkHarness, files: Sequence[Path]) -> float:
    body, headers = peers.encode_stow_request(file.read_bytes() for file in files)
    return _time_request(harness, "/api/v1/dicomweb/studies", content=body, headers=headers)


def _time_request(harness: BenchmarkHarness, path: str, **options: Any) -> float:
    """Return the seconds from the start of a POST to `path` until no job is unfinished."""
    start_time = time.perf_counter()
    harness.service.http.post(path, **options).raise_for_status()
    harness.wait_until_done()
    seconds = time.perf_counter() - start_time
    require_measurements(harness.service.list_jobs(limit="2"))  # A 3D acquisition has two jobs.
    return seconds


def _time_command(harness: BenchmarkHarness, files: Sequence[Path]) -> float:
    start_time = time.perf_counter()
    harness.service.run_command("measure", "--json", str(files[0].parent)).check_returncode()
    return time.perf_counter() - start_time
