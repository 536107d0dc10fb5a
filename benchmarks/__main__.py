"""Entry point of `python -m benchmarks [PART...]`. Each part is a module with a function `run_benchmark(runner)`."""

import argparse
import os
import tempfile
import time
from importlib import import_module
from pathlib import Path

from benchmarks.runner import BenchmarkRunner

PARTS = (
    "turnaround",
    "inference",
    "gpu",
    "results",
    "pdf",
    "ingest",
    "scaling",
    "commands",
    "uploads",
    "backfill",
    "ledger",
    "pages",
    "single_sign_on",
    "dicom_adapters",
    "listener_adapter",
)
OPTIONAL_PARTS = ("backlog",)
_MODULE_NAMES = {"ledger": "rest_api"}
"""Modules whose name differs from the documented name of their part."""


def main() -> None:
    """Run the parts named on the command line, each in its own temporary directory."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Benchmark kneemetry and alternatives.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (all by default), or backlog")
    parser.add_argument("--quick", action="store_true", help="run one small round, as a smoke test")
    parser.add_argument("--study", type=Path, action="append", default=[], help="a directory with an additional study")
    parser.add_argument("--router", type=Path, metavar="VENV", help="a virtual environment with dicom-ai-router")
    options = parser.parse_args()
    if unknown_parts := set(options.parts) - {*PARTS, *OPTIONAL_PARTS}:
        parser.error(f"unknown PART {unknown_parts.pop()!r}")
    for name in [name for name in os.environ if name.upper().startswith("KNEEMETRY_")]:
        del os.environ[name]  # Inherited settings could refer to a production database or PACS.
    studies, router = [path.resolve() for path in options.study], options.router and options.router.resolve()
    for name in options.parts or PARTS:
        part, start_time = import_module(f"benchmarks.{_MODULE_NAMES.get(name, name)}"), time.monotonic()
        print(f"\n{name}: {(part.__doc__ or '').splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory(prefix="kneemetry-benchmark-") as directory:
            part.run_benchmark(BenchmarkRunner(Path(directory), options.quick, studies, router))
        print(f"  ({time.monotonic() - start_time:.0f} s, load {os.getloadavg()[0]:.1f})", flush=True)


if __name__ == "__main__":
    main()
