"""The working directory of a training run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kneemetry.config.training import TrainingConfig
from kneemetry.datasets import DataSetCase
from kneemetry.errors import ConflictError
from kneemetry.inference import Manifest
from kneemetry.inference.manifest import MANIFEST_FILE
from kneemetry_training.engine.onnx_export import copy_network


@dataclass(frozen=True)
class TrainingRun:
    """The `run` subdirectory of the output directory, which contains the checkpoints and the draft bundle."""

    directory: Path
    start_bundle: Path
    """The directory of the bundle that provides the initial weights."""

    @classmethod
    def open_directory(cls, config: TrainingConfig, start_bundle: Path, cases: Sequence[DataSetCase]) -> Self:
        """Create the run directory, or open it to resume. The duration, learning rate and batch size may change.

        Raise `ConflictError` if the output directory contains a different run or unrelated files.
        """
        output_directory = config.output_directory
        run, digest = cls(output_directory / "run", start_bundle), _compute_run_digest(config, start_bundle, cases)
        identity_path = run.directory / "identity"
        if identity_path.exists() and identity_path.read_text("ascii") != digest and any(run.directory.glob("*/*.pt")):
            raise ConflictError(
                f"{output_directory} contains a run with other cases, model, recipe or seed. "
                "Give a new directory with --out."
            )
        if not identity_path.exists() and output_directory.exists() and any(output_directory.iterdir()):
            raise ConflictError(
                f"{output_directory} is neither empty nor a previous run. Give a new directory with --out."
            )
        run.directory.mkdir(parents=True, exist_ok=True)
        identity_path.write_text(digest, "ascii")
        return run

    @property
    def draft_directory(self) -> Path:
        return self.directory / "draft"


def _compute_run_digest(config: TrainingConfig, start_bundle: Path, cases: Sequence[DataSetCase]) -> str:
    """Return the SHA-256 of the inputs that must not change when a run is resumed."""
    networks = Manifest.from_directory(start_bundle).networks
    parts = [config.recipe, str(config.shrink_factor), *(network.sha256 for network in networks.values())]
    parts += sorted(case.model_dump_json(include={"patient", "split", "side", "landmarks"}) for case in cases)
    if config.seed:  # Seed 0 is omitted so that the runs of releases without --seed can be resumed.
        parts.append(f"seed {config.seed}")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def copy_bundle(source: Path, directory: Path) -> None:
    """Copy the bundle in `source` to `directory`. The manifest is written last, so it marks a complete copy."""
    manifest = Manifest.from_directory(source)
    (directory / MANIFEST_FILE).unlink(missing_ok=True)
    for name in manifest.networks:
        copy_network(source, name, directory)
    manifest.write_file(directory)
