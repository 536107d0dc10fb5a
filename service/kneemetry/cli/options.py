"""Options and helpers for the commands that run a model on files."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from kneemetry.cli.common import open_context
from kneemetry.errors import ModelError

BundleOption = Annotated[
    list[str] | None,
    typer.Option(
        "--bundle",
        metavar="DIR|NAME:VERSION",
        help="A bundle directory, or an installed bundle such as long-leg:active.",
        show_default="the shipped bundles",
    ),
]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of all random numbers of the run.")]


def validate_positive(value: float | None) -> float | None:
    """Return `value`. Raise `typer.BadParameter` unless it is None, or finite and greater than 0."""
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a finite positive number.")
    return value


def resolve_bundles(bundles: Sequence[str] | None) -> dict[str, Path]:
    """Return the directory of each of `bundles` (DIR or NAME:VERSION), keyed by model name.

    Raise `ModelError` if a bundle is corrupt or incompatible, or if two are for the same model.
    """
    directories: dict[str, Path] = {}
    for directory in map(_resolve_bundle, bundles or ()):
        from kneemetry.evaluation.bundle_validation import validate_bundle

        if directories.setdefault(name := validate_bundle(directory).name, directory) != directory:
            raise ModelError(f"--bundle names two different {name} bundles. Give only one.")
    return directories


def _resolve_bundle(bundle: str) -> Path:
    name, _, version = bundle.partition(":")
    if Path(bundle).is_dir():
        return Path(bundle)
    if not version:
        raise ModelError(f"{bundle} is neither a bundle directory nor NAME:VERSION.")
    from kneemetry.repositories import bundles

    with open_context() as (context, _):
        return bundles.get_bundle(context.database, context.file_store, name, version).directory


def print_note(text: str) -> None:
    """Print `text` to standard error, without control characters."""
    from kneemetry.cli.console_tables import sanitize_text

    typer.echo(sanitize_text(text).plain, err=True)


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Suppress the warnings of pydicom, highdicom and Pillow, which common vendor deviations trigger."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom|highdicom|PIL")
        yield
