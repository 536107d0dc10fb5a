"""Helpers that create modified copies of the shipped bundles."""

import hashlib
import shutil
from pathlib import Path

from kneemetry.inference import Manifest
from kneemetry.inference.models import SHIPPED_DIRECTORY


def copy_shipped_bundle(name: str, directory: Path, version: str = "site.1", **fields) -> Path:
    shutil.copytree(SHIPPED_DIRECTORY / name, directory)
    Manifest.from_directory(directory).model_copy(update={"version": version} | fields).write_file(directory)
    return directory


def replace_network(directory: Path, network: str, graph: bytes | None = None, **fields) -> Path:
    """Update the manifest entry of `network` with `fields`. If `graph` is given, replace its file and its checksum."""
    manifest = Manifest.from_directory(directory)
    if graph is not None:
        (directory / manifest.networks[network].file).write_bytes(graph)
        fields["sha256"] = hashlib.sha256(graph).hexdigest()
    manifest.networks[network] = manifest.networks[network].model_copy(update=fields)
    manifest.write_file(directory)
    return directory


def zip_bundle(directory: Path) -> bytes:
    return Path(shutil.make_archive(str(directory), "zip", directory.parent, directory.name)).read_bytes()
