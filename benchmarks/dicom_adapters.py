"""CPU time of the pydicom adapter, compared with its equivalents in the public API."""

import io
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from pydicom import DataElement, Dataset, FileDataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag

from benchmarks import inputs
from benchmarks.runner import BenchmarkRunner
from kneemetry.adapters import pydicom_internals
from kneemetry.analyses.run import route_series
from kneemetry.imaging.identity import PatientIdentity
from kneemetry.imaging.study_reader import read_series_from_prefix

_HEADER_ROUNDS = 400


def run_benchmark(runner: BenchmarkRunner) -> None:
    header_rounds = 2 if runner.quick else _HEADER_ROUNDS
    files = [_encode_file(image) for image in inputs.build_knee_series(size=64)]
    print(f"  parse and route {len(files)} MR headers, as the listener does", flush=True)
    for name, public_function in (("get_stored_element", _get_element_public), ("add_elements", _add_elements_public)):
        _compare_cpu_time(runner, partial(_route_files, files), pydicom_internals, name, public_function, header_rounds)


def _compare_cpu_time(
    runner: BenchmarkRunner,
    workload: Callable[[], None],
    adapter: ModuleType,
    name: str,
    public_function: Callable[..., object],
    round_count: int,
) -> None:
    """Time `workload` with the function `name` of `adapter` and with `public_function`, in alternating order.

    The differences are smaller than the variation between rounds, so the median of the per-round ratios is reported.
    """
    variants = {"adapter": getattr(adapter, name), "public": public_function}
    timings: dict[str, list[float]] = {variant: [] for variant in variants}
    workload()
    for round_index in range(round_count):
        for variant in list(variants)[:: -1 if round_index % 2 else 1]:
            with patch.object(adapter, name, variants[variant]):
                start_time = time.thread_time()
                workload()
                timings[variant].append(time.thread_time() - start_time)
    ratios = [public / private for private, public in zip(timings["adapter"], timings["public"], strict=True)]
    runner.print_metric(name, 1000 * statistics.median(timings["adapter"]), "ms of CPU time")
    runner.print_metric("  with the public API", 100 * (statistics.median(ratios) - 1), "% more")


def _get_element_public(dataset: Dataset, tag: BaseTag) -> DataElement | RawDataElement | None:
    return dataset.get_item(tag, keep_deferred=True)


def _add_elements_public(dataset: FileDataset, elements: Mapping[BaseTag, DataElement | RawDataElement]) -> FileDataset:
    """Construct a new dataset. This is the fastest public equivalent: `Dataset.update` parses private elements."""
    is_implicit_vr, is_little_endian = map(bool, dataset.original_encoding)
    all_elements = dict(dataset.items())
    all_elements.update(elements)
    merged = FileDataset(
        io.BytesIO(), all_elements, dataset.preamble, dataset.file_meta, is_implicit_vr, is_little_endian
    )
    merged.set_original_encoding(is_implicit_vr, is_little_endian, dataset.original_character_set)
    return merged


def _route_files(files: list[bytes]) -> None:
    for content in files:
        series = read_series_from_prefix(Path("unused"), content)
        if series is None:
            raise ValueError("read_series_from_prefix could not parse a benchmark image.")
        route_series(series)
        PatientIdentity.from_header(series.header)


def _encode_file(dataset: Dataset) -> bytes:
    dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()
