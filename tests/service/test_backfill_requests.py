"""The validation of back-fill requests, and the command line."""

import json

import pytest
from typer.testing import CliRunner

from kneemetry.cli import app

SOURCE = "PACS@127.0.0.1:104"  # These tests run no step, so it is never contacted.


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"end_date": "2024-02-29"}, "must not be before start_date"),
        ({"start_date": "1990-01-01"}, "20 years"),
        ({"modalities": ["US"]}, "must be one of CR, DX"),
        ({"modalities": []}, "at least one"),
        ({"end_date": "2025-02-01", "send_results": True}, "after today"),
        ({"end_date": "2024-12-31"}, "Unless the results are sent"),
    ],
)
def test_invalid_request_is_refused(make_harness, fields, message):
    admin = make_harness(destination=None, fetch_from=SOURCE, catch_up_minutes=30).create_client("admin")
    response = admin.post("/api/v1/backfills", json={"start_date": "2024-03-01", "end_date": "2024-03-02"} | fields)
    assert (response.status_code, message in response.text) == (422, True)
    assert admin.get("/api/v1/backfills").json()["backfills"] == []


def test_command_line_controls_backfill(make_harness, monkeypatch):
    def run_command(*arguments):
        return CliRunner().invoke(app, ["backfill", *arguments])

    monkeypatch.setenv("KNEEMETRY_DATA_DIR", str(make_harness(destination=None).settings.data_dir))
    assert "KNEEMETRY_FETCH_FROM" in run_command("start", "2024-01-01", "2024-12-31").stderr
    monkeypatch.setenv("KNEEMETRY_FETCH_FROM", SOURCE)
    assert "end_date" in run_command("start", "2024-01-01", "31.12.2024").stderr
    started = run_command("start", "2024-01-01", "2024-12-31", "--modality", "dx", "--description", "leg")
    assert (started.stdout, "No sweeper" in started.stderr) == ("1\n", True)
    for action, state in (("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")):
        assert run_command(action, "1").exit_code == 0
        row = run_command("list").stdout.splitlines()[1].split()
        assert row[:7] == ["1", state, "2024-01-01", "2024-12-31", "DX", "-", "0/366"]
    assert json.loads(run_command("show", "1").stdout)["descriptions"] == ["leg"]
    assert "does not exist" in run_command("pause", "2").stderr
