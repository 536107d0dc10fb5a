"""The kombu internals that the adapter relies on. Tests also assert the fault that occurs without the adapter."""

import json
from contextlib import ExitStack
from pathlib import Path
from queue import Empty

import pytest
from kombu import Connection, Queue
from kombu.transport import filesystem

from kneemetry.adapters.kombu_internals import AtomicFileTransport


@pytest.fixture
def open_queue(tmp_path):
    """A function that opens the queue `jobs` in `tmp_path` with a transport class."""
    options = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(tmp_path))
    with ExitStack() as stack:

        def open_with_transport(transport):
            connection = stack.enter_context(Connection(transport=transport, transport_options=options))
            # The default exchange needs no binding, which kombu would cache across tests.
            return stack.enter_context(connection.SimpleQueue(Queue("jobs", routing_key="jobs")))

        yield open_with_transport


def test_messages_are_received_in_order(open_queue):
    queue = open_queue(AtomicFileTransport)
    for job_id in range(5):
        queue.put({"job": job_id})
    assert [queue.get_nowait().payload for _ in range(5)] == [{"job": job_id} for job_id in range(5)]


def test_kombu_exposes_message_file_before_writing_it(open_queue, tmp_path, monkeypatch):
    queue, sizes = open_queue(filesystem.Transport), []

    def record_sizes(payload):
        sizes.extend(path.stat().st_size for path in tmp_path.glob("*.msg"))
        return json.dumps(payload)

    monkeypatch.setattr(filesystem, "dumps", record_sizes)
    queue.put({"job": 1})
    assert sizes == [0]


def test_adapter_exposes_message_file_only_after_writing_it(open_queue, tmp_path, monkeypatch):
    queue, write_text, visible_files = open_queue(AtomicFileTransport), Path.write_text, []

    def write_and_list(path, *arguments, **options):
        write_text(path, *arguments, **options)
        visible_files.append(list(tmp_path.glob("*.msg")))

    monkeypatch.setattr(Path, "write_text", write_and_list)
    queue.put({"job": 1})
    assert visible_files == [[]]
    assert queue.get_nowait().payload == {"job": 1}


def test_kombu_raises_decoding_error_for_empty_message_file(open_queue, tmp_path):
    (tmp_path / "0_truncated.jobs.msg").touch()
    with pytest.raises(json.JSONDecodeError):
        open_queue(filesystem.Transport).get_nowait()


def test_adapter_logs_and_removes_empty_message_file(open_queue, tmp_path, caplog):
    (tmp_path / "0_truncated.jobs.msg").touch()
    queue = open_queue(AtomicFileTransport)
    queue.put({"job": 1})
    with pytest.raises(Empty):
        queue.get_nowait()
    assert "not valid JSON" in caplog.text
    assert queue.get_nowait().payload == {"job": 1}
