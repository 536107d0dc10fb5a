"""Copying of a bundle from a directory or a ZIP file."""

import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

from kneemetry.errors import ModelError
from kneemetry.inference.manifest import MANIFEST_FILE, Manifest

MAX_BUNDLE_BYTES = 250_000_000


def copy_bundle(source: Path | IO[bytes], target_directory: Path) -> Manifest:
    """Copy the manifest in `source`, and only the files that it lists, to `target_directory`.

    Raise `ModelError` if `source` is unreadable or if the files exceed `MAX_BUNDLE_BYTES`.
    """
    if isinstance(source, Path) and source.is_dir():
        return _copy_files(lambda name: (source / name).open("rb"), target_directory)
    try:
        with zipfile.ZipFile(source) as archive:
            directory = _find_bundle_directory(archive)
            return _copy_files(lambda name: archive.open(str(directory / name)), target_directory)
    except zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError:
        raise ModelError("A bundle must be a directory, or a valid ZIP file without a password.") from None


def _find_bundle_directory(archive: zipfile.ZipFile) -> PurePosixPath:
    directories = [path.parent for path in map(PurePosixPath, archive.namelist()) if path.name == MANIFEST_FILE]
    if len(directories) != 1:
        raise ModelError(f"The ZIP file contains {len(directories)} files named {MANIFEST_FILE}; expected 1.")
    return directories[0]


def _copy_files(opener: Callable[[str], IO[bytes]], target_directory: Path) -> Manifest:
    remaining_bytes = MAX_BUNDLE_BYTES - _copy_file(opener, MANIFEST_FILE, target_directory, MAX_BUNDLE_BYTES)
    manifest = Manifest.from_directory(target_directory)
    for file in {graph.file for network in manifest.networks.values() for graph in network.graph_files}:
        remaining_bytes -= _copy_file(opener, file, target_directory, remaining_bytes)
    return manifest


def _copy_file(opener: Callable[[str], IO[bytes]], name: str, target_directory: Path, max_bytes: int) -> int:
    try:
        with opener(name) as stream:
            content = stream.read(max_bytes + 1)
    except KeyError, OSError:
        raise ModelError(f"The bundle has no readable {name}.") from None
    if len(content) > max_bytes:
        raise ModelError(f"The bundle is larger than the limit of {MAX_BUNDLE_BYTES // 1_000_000} MB.")
    with (target_directory / name).open("wb") as output:
        output.write(content)
        output.flush()
        os.fsync(output.fileno())
    return len(content)
