"""Error handling, database access and table output that several commands share."""

import getpass
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING

import typer

from kneemetry.errors import KneemetryError

if TYPE_CHECKING:
    from kneemetry.accounts.audit import Actor
    from kneemetry.context import AppContext


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print the message of a `KneemetryError` to standard error, and exit with status 1."""
    try:
        yield
    except KneemetryError as error:
        typer.secho(str(error), fg="red", err=True)
        raise typer.Exit(1) from None


@contextmanager
def open_context() -> Iterator[tuple[AppContext, Actor]]:
    """Yield the application context, and the audit actor for the operating-system user who runs the command.

    A `KneemetryError` or `ValidationError` in the block is printed as one line, and the command exits with status 1.
    """
    from pydantic import ValidationError

    from kneemetry.accounts.audit import Actor
    from kneemetry.config.settings import format_validation_errors, load_settings
    from kneemetry.context import AppContext
    from kneemetry.db.migration import ensure_schema

    with exit_on_error():
        context = AppContext(load_settings())
        ensure_schema(context.database)
        try:
            yield context, Actor(f"shell:{_get_account_name()}", socket.gethostname())
        except ValidationError as error:
            raise KneemetryError(f"{format_validation_errors(error)}.") from None
        finally:
            context.database.engine.dispose()


def _get_account_name() -> str:
    with suppress(KeyError, OSError):  # In a container, the user ID may have no name.
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return str(os.getuid())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each of `rows` on one line, without wrapping, so that `grep` returns complete rows."""
    lines = [list(headings), *([_format_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())


def _format_cell(value: object) -> str:
    from kneemetry.cli.console_tables import sanitize_text

    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%dT%H:%M:%SZ")
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else "yes" if value is True else value
    return sanitize_text(str(text or "-")).plain
