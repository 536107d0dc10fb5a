"""`kneemetry measure`, which runs the analyses on files without the service."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kneemetry.cli.options import BundleOption, resolve_bundles, validate_positive
from kneemetry.runtime.memory import DOWNLOAD_IMPORTS, block_imports


def measure_studies(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            exists=True,
            help="Files, directories or ZIP archives: DICOM, or a JPEG or PNG of a long-leg radiograph.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV with one row per report.")] = False,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", file_okay=False, help="Write the DICOM results and key images here."),
    ] = None,
    side: Annotated[Literal["left", "right"] | None, typer.Option(help="The side, if the images state none.")] = None,
    spacing: Annotated[
        float | None,
        typer.Option(metavar="MM", callback=validate_positive, help="The pixel spacing, if a radiograph states none."),
    ] = None,
    bundles: BundleOption = None,
) -> None:
    """Measure knee MRI and long-leg radiographs in files."""
    with block_imports(DOWNLOAD_IMPORTS):
        from rich.console import Console

        from kneemetry.analyses.base import Hints
        from kneemetry.cli.console_tables import print_analysis_result, sanitize_text
        from kneemetry.cli.measure_files import measure_files
        from kneemetry.errors import KneemetryError
        from kneemetry.measurements import Side

    if as_json and as_csv:
        raise typer.BadParameter("--json cannot be used with --csv.")
    stderr = Console(stderr=True)
    try:
        hints = Hints(Side(side) if side else None, spacing)
        output, read_any = measure_files(paths, hints, resolve_bundles(bundles), output_directory, stderr)
    except (KneemetryError, OSError) as error:
        stderr.print(sanitize_text(str(error), "red"), soft_wrap=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(output.format_json())
    elif as_csv:
        typer.echo(output.format_csv().encode(), nl=False)
        for message in output.list_skipped_messages():
            stderr.print(sanitize_text(message), soft_wrap=True)
    else:
        print_analysis_result(Console(), output.to_analysis_result())
    if not read_any:
        stderr.print("No DICOM, JPEG or PNG file could be read.", style="red")
        raise typer.Exit(1)
