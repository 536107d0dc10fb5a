"""The API, the C-STORE responses and the rate-limited log all report a full disk."""

import errno
import logging
from types import SimpleNamespace

import psycopg
import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from factories import build_radiograph
from kneemetry.config import log_config
from kneemetry.db import file_store
from kneemetry.disk import is_disk_full


def fill_database(harness):
    """Make SQLite raise SQLITE_FULL for each insert or update. Return a function that undoes this."""
    is_full = [True]

    def exceed_page_limit(connection, _cursor, statement, *_):
        if is_full and statement.startswith(("INSERT", "UPDATE")):
            driver = connection.connection.driver_connection
            driver.execute("PRAGMA max_page_count = 1")
            connection.exec_driver_sql("CREATE TABLE filler AS SELECT zeroblob(10000000)")

    def free_space():
        is_full.clear()
        harness.context.database.engine.dispose()

    event.listen(harness.context.database.engine, "before_cursor_execute", exceed_page_limit)
    return free_space


def test_api_and_listener_report_full_disk_and_recover(make_harness):
    harness = make_harness()
    harness.start_listener()
    harness.process_images([build_radiograph()])
    free_space, association = fill_database(harness), harness.open_association()
    response = harness.http.get("/api/v1/reports", params={"accession": "A1"})
    assert (response.status_code, response.json()) == (507, {"detail": "The disk is full.", "code": "disk-full"})
    store_response = association.send_c_store(build_radiograph())
    assert store_response.Status == 0xA700
    assert store_response.ErrorComment == "The disk is nearly full. Send it again later."
    free_space()
    assert association.send_c_store(build_radiograph()).Status == 0
    assert harness.http.get("/api/v1/reports", params={"accession": "A1"}).status_code == 200


def test_health_check_reports_full_disk_without_heartbeats(make_harness, monkeypatch):
    harness = make_harness()
    monkeypatch.setattr(file_store.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert harness.http.get("/healthz").json()["detail"] == "The disk is nearly full, so images are refused."


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (psycopg.errors.DiskFull(), True),
        (psycopg.errors.AdminShutdown(), False),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), True),
        (OSError(errno.EIO, "Input/output error"), False),
    ],
)
def test_is_disk_full_distinguishes_other_errors(cause, expected):
    error = OperationalError("statement", None, cause)
    error.__cause__ = cause
    assert is_disk_full(error) is expected


def filter_records(records):
    """Return the lines that are logged for `records`, which are (seconds, message, error) tuples."""
    repeat_filter, lines = log_config.RepeatFilter(), []
    for seconds, message, error in records:
        fields = {"levelno": logging.ERROR, "msg": message, "exc_info": error and (type(error), error, None)}
        if record := repeat_filter.filter(logging.makeLogRecord(fields | {"created": seconds})):
            lines.append(logging.Formatter().format(record))
    return lines


def test_full_disk_is_logged_once_per_minute():
    error = OSError(errno.ENOSPC, "No space left on device")
    line = "The disk is full. Work resumes when there is free space."
    records = [(index / 10, f"Job {index}: the attempt failed.", error) for index in range(1000)]
    assert filter_records(records) == [line, f"{line} (Repeats not logged: 599.)"]


def test_distinct_errors_are_all_logged():
    records = [(0, "Job 1 failed.", None), (1, "Job 2 failed.", None), (2, "Job 1 failed.", None)]
    assert filter_records(records) == ["Job 1 failed.", "Job 2 failed."]
