"""Runs the backup and restore commands of docs/administration.md unchanged."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from factories import build_radiograph

GUIDE = (Path(__file__).parents[2] / "docs/administration.md").read_text()


@pytest.mark.needs("rsync", "sqlite3")
def test_backup_of_running_service_can_be_restored(make_harness, database_url, tmp_path):
    def run_guide_section(heading: str) -> None:
        sqlite, postgresql = re.findall(r"```sh\n(.*?)```", GUIDE.partition(f"## {heading}\n")[2], re.DOTALL)[:2]
        variables = {"DATA": str(harness.settings.data_dir), "BACKUP": str(tmp_path / "a copy")}
        environment = os.environ | variables | {"KNEEMETRY_DATABASE_URL": database_url or ""}
        subprocess.run(["bash", "-ec", postgresql if database_url else sqlite], env=environment, check=True)

    harness = make_harness(database_url=database_url)
    harness.process_images([build_radiograph(AccessionNumber="DONE")])
    harness.receive_images([build_radiograph(AccessionNumber="WAITING")])
    before = harness.list_jobs()
    run_guide_section("Backup")
    harness.context.database.engine.dispose()
    shutil.rmtree(harness.settings.data_dir)
    if database_url:
        subprocess.run(
            ["psql", "-qc", "DROP SCHEMA public CASCADE; CREATE SCHEMA public", database_url],
            check=True,
            capture_output=True,
        )
    run_guide_section("Restore")

    restored = make_harness(database_url=database_url)
    assert restored.list_jobs() == before
    assert restored.http.get(f"/api/v1/results/{harness.pacs.stored[0].SOPInstanceUID}").is_success
    restored.process_images([])
    assert [report.AccessionNumber for report in restored.pacs.list_reports()] == ["WAITING"]
