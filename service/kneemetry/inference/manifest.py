"""The manifest, which describes the ONNX files of a bundle."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, JsonValue, ValidationError

from kneemetry.errors import ModelError

MANIFEST_FILE = "manifest.json"


class GraphFile(BaseModel):
    """One ONNX graph. Its only input is `image`: float32, batch x channels x rows x columns."""

    file: str = Field(pattern=r"^[\w.-]+\.onnx$")
    sha256: str

    def read_graph(self, directory: Path) -> bytes:
        """Return the content of the ONNX file in `directory`. Raise `ModelError` if it is unreadable or corrupt."""
        try:
            graph = (directory / self.file).read_bytes()
        except OSError as error:
            raise ModelError(f"Model file {directory.name}/{self.file} cannot be read: {error.strerror}.") from error
        if hashlib.sha256(graph).hexdigest() != self.sha256:
            raise ModelError(f"Model file {directory.name}/{self.file} does not match its checksum. Reinstall it.")
        return graph


class Int8GraphFile(GraphFile):
    """A quantised copy of a network's graph, which is faster on a CPU."""

    source_sha256: str
    """The checksum of the graph that was quantised."""


class Network(GraphFile):
    """The floating-point graph of a network, and the specification of its input and outputs."""

    shape: tuple[int, int, int]
    """Channels, rows and columns of one input."""
    landmarks: list[str]
    contract: dict[str, JsonValue] = {}
    """Further properties of the input and the outputs that the caller depends on."""
    int8: Int8GraphFile | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def graph_files(self) -> list[GraphFile]:
        """This graph, followed by its `int8` copy unless that was made from another graph."""
        return [self, self.int8] if self.int8 and self.int8.source_sha256 == self.sha256 else [self]


class Manifest(BaseModel):
    """The content of a bundle's `manifest.json`."""

    format: Literal[1] = 1
    name: str
    version: str
    networks: dict[str, Network]
    training_data: list[str]
    patients: list[str] = []
    """The pseudonyms of the patients in the training and fine-tuning data. Evaluation excludes them."""
    accuracy: dict[str, JsonValue] = {}

    @classmethod
    def from_directory(cls, directory: Path) -> Manifest:
        """Read the manifest in `directory`. Raise `ModelError` if it is missing or invalid."""
        try:
            return cls.model_validate_json((directory / MANIFEST_FILE).read_bytes())
        except (OSError, ValidationError) as error:
            raise ModelError(f"Model bundle {directory.name} has no usable manifest: {error}") from error

    def write_file(self, directory: Path) -> None:
        (directory / MANIFEST_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
