"""Writes the archives of the current release from synthetic studies. Run it at each release:

    ARCHIVES=$PWD/tests/service/released pytest tests/service/released/write.py

The archives here were written by 0.1.0 (commit 11c932f), 0.2.0 (0e12558), 0.4.0 (e526c4c), 0.5.0 (1d3742e)
and 0.7.0 (083ab56).
Stored destinations exist from 0.2.0, reviews from 0.4.0, and moved images and unanswered attempts from 0.5.0.
"""

import json
import os
import subprocess
import tarfile
from pathlib import Path

import numpy as np

from factories import build_mr_series, build_radiograph, set_attributes
from kneemetry import __version__
from kneemetry.config.settings import Settings
from kneemetry.repositories import outbox
from kneemetry.web.dependencies import get_api_token


def create_radiograph(accession, **attributes):
    return build_radiograph(np.full((90, 30), 500, np.uint16), AccessionNumber=accession, **attributes)


def create_knee_series(accession, **attributes):
    pixels = np.full((12, 32, 32), 500, np.uint16)
    return build_mr_series(pixels, spacing=(4, 4), AccessionNumber=accession, **attributes)


def test_write_archive(harness, tmp_path, monkeypatch):
    harness.process_images(create_knee_series("DONE", SpecificCharacterSet="ISO_IR 192", PatientName="山田^太郎"))
    harness.receive_images(harness.pacs.stored)
    harness.process_images([corrected := create_radiograph("CORRECTED")])
    harness.process_images([set_attributes(corrected, PatientID="P2")])
    harness.process_images(create_knee_series("SKIPPED", SeriesDescription="Localizer", SliceThickness=8)[:3])
    harness.receive_images([create_radiograph("BROKEN")], truncate_to=400)
    harness.process_images([moved := create_radiograph("MOVED")])
    harness.process_images([set_attributes(moved, PatientID="P3", StudyInstanceUID="1.2.9")])
    with monkeypatch.context() as patch:
        patch.setattr(outbox, "MAX_REFUSALS", 1)
        harness.pacs.script = [0xA900]
        harness.process_images([create_radiograph("PARKED")])
    harness.pacs.script = [None]
    harness.process_images([create_radiograph("UNSENT")])
    harness.receive_images([create_radiograph("QUEUED")])
    harness.ingest_images(create_knee_series("RECEIVING"))
    definition = {"address": "PLAN@127.0.0.1:1", "calling_aes": ["CLINIC"], "outputs": ["sr"], "commitment": True}
    harness.create_client("admin", "old").put("/api/v1/destinations/plan", json=definition).raise_for_status()
    reviewer = harness.create_client("reviewer")
    for action, body in (("approve", {}), ("reject", {"reason": "The hip is misplaced."})):
        harness.pacs.script = []
        harness.receive_images([create_radiograph(action.upper())])
        harness.measurement_worker.measure_job((job := harness.get_job(accession=action.upper()))["id"])
        revision_id = harness.get_job(accession=action.upper())["revisions"][0]["id"]
        reviewer.post(f"/api/v1/revisions/{revision_id}/{action}", json=body).raise_for_status()
        harness.delivery_worker.send_results(job["id"])

    data_dir, dialect = harness.settings.data_dir, harness.context.database.engine.dialect.name
    get_api_token(Settings(data_dir=data_dir))
    responses = {"jobs": harness.list_jobs(), "discards": harness.http.get("/api/v1/discards").json()["discards"]}
    (tmp_path / "answers.json").write_text(json.dumps(responses))
    harness.context.database.engine.dispose()
    if dialect == "postgresql":
        dump = subprocess.check_output(["pg_dump", "--no-owner", harness.settings.database_url.get_secret_value()])
        lines = [line for line in dump.splitlines(keepends=True) if b"restrict " not in line]
        (tmp_path / "ledger.sql").write_bytes(b"".join(lines))
    with tarfile.open(Path(os.environ["ARCHIVES"], f"{__version__}-{dialect}.tar.xz"), "w:xz") as archive:
        for path in sorted(tmp_path.iterdir()):
            archive.add(path, path.name)
