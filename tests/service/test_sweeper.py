"""The sweeper and the task queue."""

import os
import time

import pytest

from factories import build_radiograph
from kneemetry.concurrency.task_queue import TaskQueue
from kneemetry.config.settings import Settings, SettingsError
from kneemetry.demo.scenario import find_free_ports
from kneemetry.repositories import heartbeats
from kneemetry.workers.sweeper import Sweeper


def list_messages(harness, task):
    return list(harness.settings.data_dir.glob(f"broker/*.kneemetry-{task}.msg"))


def test_sweeper_enqueues_once_per_lease_and_only_with_live_worker(harness):
    sweeper = Sweeper(harness.context, TaskQueue(harness.settings))
    harness.receive_images([build_radiograph()])
    sweeper.run_sweep()
    assert list_messages(harness, "measure") == []
    counts = []
    for _ in range(3):
        heartbeats.send_heartbeat(harness.context.database, harness.context.metrics, "worker", 1)
        sweeper.run_sweep()
        counts.append(len(list_messages(harness, "measure")))
        harness.advance_clock(20)
    assert counts == [1, 1, 2]


def test_sweeper_enqueues_unsent_results(make_harness):
    harness = make_harness()
    harness.receive_images([build_radiograph()])
    harness.measure_due_jobs()
    heartbeats.send_heartbeat(harness.context.database, harness.context.metrics, "sender", 1)
    Sweeper(harness.context, TaskQueue(harness.settings)).run_sweep()
    assert len(list_messages(harness, "send")) == 1


def test_sweeper_removes_only_abandoned_partial_files(make_harness):
    harness = make_harness(destination=None)
    old, growing = (harness.context.file_store.incoming_directory / name for name in ("old", "growing"))
    old.touch()
    growing.touch()
    os.utime(old, (0, 0))
    os.utime(growing, (time.time() - harness.settings.association_timeout_seconds,) * 2)  # Its sender has paused.
    Sweeper(harness.context, TaskQueue(harness.settings)).run_sweep()
    assert list(harness.context.file_store.incoming_directory.iterdir()) == [growing]


def test_unreachable_broker_fails_check_but_enqueue_does_not_raise():
    task_queue = TaskQueue(Settings(broker_url=f"redis://:hunter2@127.0.0.1:{find_free_ports(1)[0]}"))
    assert task_queue.enqueue_task("measure", 1) is False
    with pytest.raises(SettingsError, match="KNEEMETRY_BROKER_URL") as raised:
        task_queue.check_connection()
    assert "hunter2" not in str(raised.value)
