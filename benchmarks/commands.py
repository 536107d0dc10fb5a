"""Run time of CLI commands, each in a new process."""

import subprocess
import sys
from functools import partial

import peers
from benchmarks import inputs
from benchmarks.runner import BenchmarkRunner
from factories import save_datasets


def run_benchmark(runner: BenchmarkRunner) -> None:
    def run_command(*arguments: object) -> None:
        subprocess.run(list(map(str, arguments)), cwd=runner.directory, check=True, capture_output=True)

    run_kneemetry = partial(run_command, peers.KNEEMETRY)
    run_empty_python = partial(run_command, sys.executable, "-c", "")
    runner.compare_timings(
        "--help", {"kneemetry": partial(run_kneemetry, "--help"), "Python startup only": run_empty_python}
    )
    studies = {"30 x 512 x 512": inputs.build_knee_series(), "3000 x 9000": inputs.build_radiograph()}
    for name, images in studies.items():
        save_datasets(images, runner.directory / name)
    for directory in [*(runner.directory / name for name in studies), *runner.studies]:
        run_measure = partial(run_kneemetry, "measure", directory)
        candidates = {"--json": partial(run_measure, "--json"), "--out": partial(run_measure, "--out", "results")}
        runner.compare_timings(f"measure (target 1,500 ms), {directory.name}", candidates, round_count=5)
