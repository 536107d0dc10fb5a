"""Runs dicom-ai-router with its mock model on loopback, configured to connect only to the benchmark's servers."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from pydicom import Dataset, uid

import peers
from factories import set_attributes
from kneemetry.demo.scenario import find_free_ports

AE_TITLE = "AIROUTER"
QUIET_SECONDS = 3  # The default of dicom-ai-router.


def convert_to_ct(images: Sequence[Dataset]) -> list[Dataset]:
    """Return copies of `images` labelled as CT, the only modality that dicom-ai-router accepts."""
    ct_images = [set_attributes(deepcopy(image), SOPClassUID=uid.CTImageStorage, Modality="CT") for image in images]
    for ct_image in ct_images:
        ct_image.file_meta.MediaStorageSOPClassUID = uid.CTImageStorage
    return ct_images


@contextmanager
def run_router(virtualenv: Path, directory: Path, pacs_port: int) -> Iterator[int]:
    """Start dicom-ai-router and its model from `virtualenv`, and yield the router's DICOM port."""
    port, model_port = find_free_ports(2)
    settings = {
        "router": {
            "ae_title": AE_TITLE,
            "port": port,
            "bind_address": "127.0.0.1",
            "study_quiet_seconds": QUIET_SECONDS,
        },
        "pacs": {"ae_title": "PACS", "host": "127.0.0.1", "port": pacs_port},
        "ai_endpoints": {"lung-nodule": {"url": f"http://127.0.0.1:{model_port}/infer/lung-nodule"}},
        "rules": [{"name": "all", "match": {"Modality": "^CT$"}, "model": "lung-nodule"}],
        "deid": {"salt": secrets.token_hex(32)},
    }
    (directory / "router.yaml").write_text(json.dumps(settings))
    python, log = virtualenv / "bin/python", directory / "router.log"
    bind_options = ["--host", "127.0.0.1", "--port", str(model_port)]
    model_command = [python, "-m", "uvicorn", "airouter.mock_ai.app:app", *bind_options]
    router_command = [python, "-m", "airouter", "serve", "--config", "router.yaml"]
    process_options = {"cwd": directory, "env": {}}  # An empty environment disables any HTTP proxy.
    with (
        peers.run_process(model_command, log, lambda: peers.is_port_open(model_port), **process_options),
        peers.run_process(router_command, log, lambda: peers.is_port_open(port), **process_options),
    ):
        yield port
