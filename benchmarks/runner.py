"""Timing and output helpers that are shared by all benchmark parts."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

TimedCallable = Callable[[], object]
"""A callable to time. If it returns a float, that value is used as its duration in seconds."""


@dataclass(frozen=True)
class BenchmarkRunner:
    """The command-line options and the timing methods that each part receives."""

    directory: Path
    """An empty temporary directory, which is removed after the part has run."""
    quick: bool = False
    studies: Sequence[Path] = ()
    router: Path | None = None

    def compare_timings(
        self,
        title: str,
        candidates: Mapping[str, TimedCallable],
        round_count: int = 7,
        target_speedup: float | None = None,
    ) -> dict[str, float]:
        """Run `candidates` alternately after one warm-up round, print their timings, and return their median seconds.

        The first candidate is the reference. `target_speedup` is its required speed relative to the other programs.
        """
        timings: dict[str, list[float]] = {name: [] for name in candidates}
        for round_index in range(1 + (1 if self.quick else round_count)):
            for name in list(candidates)[:: -1 if round_index % 2 else 1]:
                timings[name].append(_time_call(candidates[name]))
        medians = {name: statistics.median(durations[1:]) for name, durations in timings.items()}
        reference_name, *other_names = medians
        print(f"  {title}")
        for name, (_, *durations) in timings.items():
            median, minimum, maximum = map(_format_milliseconds, (medians[name], min(durations), max(durations)))
            line = f"    {name:34}{median:>9} ms  ({minimum} to {maximum})"
            if name in other_names:
                ratio = medians[name] / medians[reference_name]
                line += f"  {ratio:.2f} times as long"
                if target_speedup and not name.startswith("kneemetry"):
                    line += f"; target {target_speedup:g} {'met' if ratio >= target_speedup else 'MISSED'}"
            print(line, flush=True)
        return medians

    def print_metric(self, title: str, value: float, unit: str) -> None:
        print(f"  {title:36}{value:>9,.{0 if abs(value) >= 100 else 2}f} {unit}", flush=True)

    def print_skipped(self, title: str, reason: str) -> None:
        print(f"  {title}: not measured; {reason}", flush=True)


def _time_call(candidate: TimedCallable) -> float:
    start_time = time.perf_counter()
    result = candidate()
    return result if isinstance(result, float) else time.perf_counter() - start_time


def _format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1}f}"
