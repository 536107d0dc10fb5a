"""`kneemetry models`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kneemetry.cli.common import open_context, print_table
from kneemetry.cli.options import print_note, suppress_library_warnings

if TYPE_CHECKING:
    from kneemetry.repositories.bundles import BundleInfo
    from kneemetry.services.model_comparison import ModelComparison

models_app = typer.Typer(no_args_is_help=True, help="Manage model bundles. Changes need no restart.")

ModelNameArgument = Annotated[str, typer.Argument(help="knee-mri or long-leg.")]
VersionArgument = Annotated[str, typer.Argument(help="A version from `models list`, or `shipped`.")]


@models_app.command("list")
def list_models() -> None:
    """List every version of each model."""
    from kneemetry.repositories import bundles

    with open_context() as (context, _):
        entries = bundles.list_bundles(context.database, context.file_store)
    rows = [
        (entry.manifest.name, entry.version, _list_states(entry), entry.installed_at or bundles.SHIPPED)
        for entry in entries
    ]
    print_table(("NAME", "VERSION", "STATE", "INSTALLED"), rows)


def _list_states(entry: BundleInfo) -> list[str]:
    states = {"active": entry.active, "previous": entry.previous, "shadow": entry.shadow_since}
    return [state for state, applies in states.items() if applies]


@models_app.command("install")
def install_model(
    bundle: Annotated[Path, typer.Argument(exists=True, help="A bundle directory, or a ZIP archive of one.")],
) -> None:
    """Validate a bundle, test it on a sample study, and copy it into the data directory. It is not activated."""
    from kneemetry.services import bundle_install

    with open_context() as (context, actor):
        typer.echo(f"Installed {bundle_install.install_bundle(context, actor, bundle).label}.")


@models_app.command("activate")
def activate_model(name: ModelNameArgument, version: VersionArgument) -> None:
    """Activate a version. Every worker uses it from its next job."""
    from kneemetry.repositories import bundles

    with open_context() as (context, actor):
        bundle = bundles.activate_bundle(context.database, context.file_store, actor, name, version)
        typer.echo(f"{bundle.label} is active.")


@models_app.command("roll-back")
def roll_back_model(name: ModelNameArgument) -> None:
    """Undo the last activation."""
    from kneemetry.repositories import bundles

    with open_context() as (context, actor):
        bundle = bundles.roll_back_activation(context.database, context.file_store, actor, name)
        typer.echo(f"{bundle.label} is active again.")


@models_app.command("shadow")
def start_shadow(
    name: ModelNameArgument,
    version: VersionArgument,
    days: Annotated[int, typer.Option(min=0, max=36_500, help="Also run on jobs up to this many days old.")] = 0,
) -> None:
    """Run a version in shadow mode on new studies. Its results are not sent."""
    from kneemetry.repositories import bundles

    with open_context() as (context, actor):
        bundle = bundles.start_shadow(context.database, context.file_store, actor, name, version, days)
        typer.echo(f"{bundle.label} runs in shadow mode.")


@models_app.command("stop-shadow")
def stop_shadow(name: ModelNameArgument) -> None:
    """Stop the shadow runs. Their results are kept."""
    from kneemetry.repositories import bundles

    with open_context() as (context, actor):
        bundles.stop_shadow(context.database, actor, name)


@models_app.command("compare")
def compare_models(
    name: ModelNameArgument,
    version: Annotated[
        str | None, typer.Option(help="The candidate version.", show_default="the shadow version")
    ] = None,
    days: Annotated[int, typer.Option(help="Include jobs up to this many days old.")] = 182,
    blind: Annotated[bool, typer.Option("--blind", help="Use only blind reviews as references.")] = False,
    output_file: Annotated[
        typer.FileTextWrite | None,
        typer.Option(
            "--out", metavar="HTML", encoding="utf-8", lazy=True, help="Write the full report against the reviewers."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all metrics, also by week, as JSON.")] = False,
) -> None:
    """Compare the candidate with the active model, and both with the reviewers."""
    from kneemetry.accounts.audit import AuditLogger
    from kneemetry.services import model_comparison

    with open_context() as (context, actor), suppress_library_warnings():
        comparison = model_comparison.compare_models(
            context, name, model_comparison.ComparisonScope(version=version, days=days, blind=blind)
        )
        if as_json:
            typer.echo(comparison.model_dump_json(indent=2))
        else:
            _print_comparison(comparison)
        if output_file:
            scope = model_comparison.ComparisonScope(version=comparison.candidate, days=days, blind=blind)
            output_file.write(
                model_comparison.render_review_report(context, AuditLogger(context.database), actor, name, scope)
            )


def _print_comparison(comparison: ModelComparison) -> None:
    if comparison.candidate:
        typer.echo(
            f"{comparison.name} {comparison.candidate} has run in shadow mode on {comparison.runs} jobs; "
            f"{comparison.waiting} are queued."
        )
    for reason, count in comparison.failures.items():
        print_note(f"The candidate failed on {count} jobs: {reason}")
    for analysis, result in comparison.analyses.items():
        columns = {
            "ACTIVE-REVIEWERS": result.active_on_same_cases if comparison.candidate else result.active_vs_reviewers
        }
        if comparison.candidate:
            columns |= {
                "CANDIDATE-REVIEWERS": result.candidate_vs_reviewers,
                "CANDIDATE-ACTIVE": result.candidate_vs_active,
            }
        keys = dict.fromkeys(key for summary in columns.values() for key in summary.mae)
        rows = [("cases", *(str(summary.cases) for summary in columns.values()))]
        rows += [("withheld", *(f"{summary.withheld}/{summary.values}" for summary in columns.values()))]
        rows += [("wrong side", *(str(summary.wrong_side) for summary in columns.values()))]
        rows += [
            (f"MAE {key}", *(f"{summary.mae[key]:.3f}" if key in summary.mae else "" for summary in columns.values()))
            for key in keys
        ]
        print_table((analysis.upper(), *columns), rows)
    if not comparison.analyses:
        typer.echo("No job in this period has a review or a shadow run.")
