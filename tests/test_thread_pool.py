"""Tests of the inference thread pool, and of the independence of the results from its size."""

import threading

import pytest

from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.imaging import read_studies
from kneemetry.inference import Models
from kneemetry.inference.thread_pool import InferenceThreadPool

TIMEOUT_SECONDS = 30


@pytest.mark.parametrize("thread_count", [1, 2, 3])
def test_nested_calls_keep_the_order_and_the_thread_limit(thread_count):
    pool, thread_ids = InferenceThreadPool(thread_count), set()

    def compute_row(row):
        def compute_cell(column):
            thread_ids.add(threading.get_ident())
            return 10 * row + column

        return pool.map_parallel(compute_cell, range(3))

    assert pool.map_parallel(compute_row, range(5)) == [[10 * row, 10 * row + 1, 10 * row + 2] for row in range(5)]
    assert len(thread_ids) <= thread_count


def test_idle_thread_runs_the_nested_items_of_a_busy_thread():
    pool, barrier = InferenceThreadPool(2), threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    arrival_indices, text = pool.run_pair(lambda: pool.map_parallel(lambda _: barrier.wait(), range(2)), lambda: "idle")
    assert (sorted(arrival_indices), text) == ([0, 1], "idle")


def test_first_failing_item_determines_the_exception_even_if_it_fails_last():
    pool, second_failure = InferenceThreadPool(2), threading.Event()

    def raise_error(index):
        if index == 0:
            assert second_failure.wait(TIMEOUT_SECONDS)
        second_failure.set()
        raise ValueError(f"item {index}")

    with pytest.raises(ValueError, match="item 0"):
        pool.run_pair(lambda: pool.map_parallel(raise_error, range(2)), lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["knee", "long-leg.dcm"])
def test_reports_do_not_depend_on_the_thread_count(name):
    sequential, concurrent = (
        analyse_study(read_studies([SAMPLES_DIRECTORY / name])[0][0].series, Models("cpu", threads=threads), Hints())
        for threads in (1, 3)
    )
    assert [bool(report.measurements) for report in sequential.reports] == [True, True]
    assert concurrent == sequential
