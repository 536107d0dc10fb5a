"""`kneemetry backfill`."""

from typing import Annotated

import typer

from kneemetry.cli.common import open_context, print_table

backfill_app = typer.Typer(no_args_is_help=True, help="Fetch and measure the studies of a range of dates.")

DateArgument = Annotated[str, typer.Argument(help="A Study Date as YYYY-MM-DD. Both dates are included.")]
IdArgument = Annotated[int, typer.Argument(metavar="ID", min=1, max=2**63 - 1)]


@backfill_app.command("start")
def start_backfill(
    start_date: DateArgument,
    end_date: DateArgument,
    modality: Annotated[
        list[str] | None, typer.Option(help="Repeat for several values. The default is MR and radiographs.")
    ] = None,
    description: Annotated[
        list[str] | None, typer.Option(help="A text that the Study Description must contain. Repeat for alternatives.")
    ] = None,
    send_results: Annotated[bool, typer.Option("--send-results", help="Send the results to the destinations.")] = False,
) -> None:
    """Start a back-fill and print its ID. It runs in the service's sweeper."""
    from kneemetry.repositories import backfills, heartbeats
    from kneemetry.services.retrieval import require_source

    fields: dict[str, object] = {"start_date": start_date, "end_date": end_date, "send_results": send_results}
    fields |= {name: values for name, values in (("modalities", modality), ("descriptions", description)) if values}
    with open_context() as (context, actor):
        request = backfills.BackfillRequest.model_validate(fields)
        require_source(context)
        typer.echo(backfills.create_backfill(context.database, context.settings, actor, request))
        if reason := heartbeats.get_unready_reason(context.database, context.file_store, ["sweeper"]):
            typer.echo(f"{reason} The back-fill begins when you start `kneemetry serve`.", err=True)


@backfill_app.command("list")
def list_backfills() -> None:
    """List the back-fills and scheduled catch-ups with their progress."""
    from kneemetry.db.backfill_tables import ItemState
    from kneemetry.services.backfill_progress import list_summaries

    headings = ("ID", "STATE", "START", "END", "MODALITIES", "SENDS", "DATES", "STUDIES", "FETCHED", "FAILED", "REASON")
    with open_context() as (context, _):
        rows = [
            (
                *(summary.id, summary.state, summary.start_date, summary.end_date),
                *(summary.modalities, summary.send_results, f"{summary.listed_day_count}/{summary.day_count}"),
                f"{summary.finished_count}/{summary.study_count}",
                *(str(summary.study_counts[state]) for state in (ItemState.FETCHED, ItemState.FAILED)),
                summary.reason or ("Some dates are incomplete." if summary.incomplete_dates else None),
            )
            for summary in list_summaries(context.database)
        ]
        print_table(headings, rows)


@backfill_app.command("show")
def show_backfill(backfill_id: IdArgument) -> None:
    """Print a back-fill with its failed studies, as JSON."""
    from kneemetry.accounts.audit import AuditLogger
    from kneemetry.services.backfill_progress import read_detail

    with open_context() as (context, actor):
        typer.echo(
            read_detail(context.database, AuditLogger(context.database), actor, backfill_id).model_dump_json(indent=2)
        )


def _change_state(backfill_id: int, action: str) -> None:
    from kneemetry.repositories import backfills

    with open_context() as (context, actor):
        backfills.change_state(context.database, actor, backfill_id, action)


@backfill_app.command("pause")
def pause_backfill(backfill_id: IdArgument) -> None:
    """Pause after the current study."""
    _change_state(backfill_id, "pause")


@backfill_app.command("resume")
def resume_backfill(backfill_id: IdArgument) -> None:
    """Continue without delay, and try the failed studies again."""
    _change_state(backfill_id, "resume")


@backfill_app.command("cancel")
def cancel_backfill(backfill_id: IdArgument) -> None:
    """Stop after the current study. The fetched studies are kept."""
    _change_state(backfill_id, "cancel")
