"""`kneemetry serve`, `demo`, `doctor` and `ready`."""

import logging
import signal
import socket
from typing import Annotated

import typer

from kneemetry.cli.common import exit_on_error, open_context
from kneemetry.config.roles import Role, get_default_roles
from kneemetry.errors import KneemetryError

log = logging.getLogger(__name__)

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def run_service(
    roles: Annotated[
        list[Role] | None,
        typer.Argument(metavar="[ROLE]...", help=f"Any of {', '.join(Role)}. Repeat a role to run more processes."),
    ] = None,
) -> None:
    """Run the service, with all roles or only the given roles."""
    from kneemetry.config.log_config import configure_logging
    from kneemetry.config.settings import load_settings
    from kneemetry.runtime.entry_points import create_signal_event
    from kneemetry.runtime.supervisor import run_roles

    stop_event = create_signal_event(signal.SIGINT, signal.SIGTERM)
    with exit_on_error():
        settings, requested_roles = load_settings(), roles or get_default_roles()
        configure_logging("supervisor", logging.INFO, as_json=settings.log_format == "json")
        log.info("Starting %s, with data in %s.", ", ".join(requested_roles), settings.data_dir)
        with run_roles(settings, requested_roles, stop_event, logging.INFO):
            log.info("Ready.")
            stop_event.wait()
            log.info("Stopping.")


def start_demo(once: Annotated[bool, typer.Option("--once", help="Exit after showing the results.")] = False) -> None:
    """Start the service and a mock PACS, send sample studies, and show the results."""
    from kneemetry.cli.demo import run_demo

    with exit_on_error():
        run_demo(once=once)


def check_installation() -> None:
    """Check the settings, database, broker, device, models and destinations, and explain how to fix each problem."""
    from kneemetry.runtime.diagnostics import run_diagnostics

    levels = set()
    for finding in run_diagnostics():
        levels.add(finding.level)
        level = typer.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
        typer.echo(f"{level} {finding.subject:12} {' '.join(finding.message.split())}")
    raise typer.Exit(1 if "problem" in levels else 0)


def check_readiness(roles: Annotated[list[Role] | None, typer.Argument(metavar="[ROLE]...")] = None) -> None:
    """Exit with status 0 if the database is reachable and all roles, or the given roles, are running on this host."""
    from kneemetry.repositories.heartbeats import get_unready_reason

    with open_context() as (context, _):
        hostname = socket.gethostname()
        if reason := get_unready_reason(context.database, context.file_store, roles or list(Role), hostname):
            raise KneemetryError(reason)
