"""The `kneemetry` command. Each subcommand imports its dependencies lazily, so that `--help` is fast."""

import os
from typing import Annotated

import typer

from kneemetry import __version__
from kneemetry.cli import accounts, endpoints
from kneemetry.cli.backfills import backfill_app
from kneemetry.cli.datasets import data_set_app
from kneemetry.cli.evaluate import evaluate_model
from kneemetry.cli.measure import measure_studies
from kneemetry.cli.models import models_app
from kneemetry.cli.service import check_installation, check_readiness, run_service, start_demo
from kneemetry.cli.train import train_model

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(start_demo)
app.command("serve")(run_service)
app.command("measure")(measure_studies)
app.command("evaluate")(evaluate_model)
app.command("train")(train_model)
app.command("doctor")(check_installation)
app.command("ready")(check_readiness)
app.command("audit")(accounts.show_audit_trail)
app.add_typer(data_set_app, name="data-set")
app.add_typer(backfill_app, name="backfill")
app.add_typer(models_app, name="models")
app.add_typer(accounts.users_app, name="users")
app.add_typer(accounts.tokens_app, name="tokens")
app.add_typer(endpoints.destinations_app, name="destinations")
app.add_typer(endpoints.senders_app, name="senders")


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"kneemetry {__version__}")
        raise typer.Exit


@app.callback()
def main(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Measure knee MRI and long-leg radiographs."""
    os.umask(0o077)  # Any file that a command writes may contain patient data.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The matrices are small, and idle OpenBLAS threads spin.
