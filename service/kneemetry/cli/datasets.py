"""`kneemetry data-set`."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kneemetry.choices import AnalysisName
from kneemetry.cli.common import exit_on_error, open_context, print_table
from kneemetry.cli.options import print_note, suppress_library_warnings, validate_positive

if TYPE_CHECKING:
    from kneemetry.datasets.validation import CaseValidator

data_set_app = typer.Typer(no_args_is_help=True, help="Manage data sets of images with reference landmarks.")

OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", file_okay=False, help="A new directory, or a data set to extend.")
]


@data_set_app.command("export")
def export_data_set(
    output_directory: OutputDirectoryOption,
    analysis: AnalysisName | None = None,
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], help="Export only reviews from this date or later.")
    ] = None,
    blind: Annotated[bool, typer.Option("--blind", help="Export only blind reviews.")] = False,
    cleared: Annotated[
        list[int] | None, typer.Option(metavar="JOB", help="Export a job that was set aside but shows no identifier.")
    ] = None,
) -> None:
    """Write the site's approved reviews as a de-identified data set."""
    from kneemetry.services.dataset_export import DataSetExporter, ExportSelection

    with open_context() as (context, actor):
        selection = ExportSelection(analysis=analysis, since=since and since.date(), blind=blind, cleared=cleared or [])
        validator, removed_count = DataSetExporter(context, actor, selection).write_directory(output_directory)
    if removed_count:
        print_note(f"Removed {removed_count} cases whose review is no longer current, or whose study was erased.")
    _print_write_summary(validator, output_directory, "--cleared JOB")


@data_set_app.command("import")
def import_landmarks(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE...", exists=True, help="CSV files, 3D Slicer markups, or markup directories."),
    ],
    output_directory: OutputDirectoryOption,
    images: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="The image directory of a CSV file.",
            show_default="the directory of the CSV file",
        ),
    ] = None,
    first_pixel: Annotated[
        float,
        typer.Option(min=0, max=1, help="The CSV coordinate of the first pixel centre: 0 for Python, 1 for MATLAB."),
    ] = 0.5,
    slicer_spacing: Annotated[
        float | None,
        typer.Option(metavar="MM", callback=validate_positive, help="The pixel spacing of the radiographs in Slicer."),
    ] = None,
    split: Annotated[
        Literal["train", "validation", "test"] | None, typer.Option(help="The split for cases that do not state one.")
    ] = None,
    cleared: Annotated[
        bool, typer.Option("--cleared", help="Confirm that no image shows a patient identifier.")
    ] = False,
) -> None:
    """Import landmarks from CSV files or 3D Slicer, and de-identify their images."""
    from kneemetry.config.settings import load_settings
    from kneemetry.datasets import Pseudonymizer, Split, Writer
    from kneemetry.datasets.importers import read_case_candidates
    from kneemetry.datasets.validation import CaseValidator

    with exit_on_error(), suppress_library_warnings():
        candidates = [
            candidate
            for source in sources
            for candidate in read_case_candidates(source, images, first_pixel, slicer_spacing)
        ]
        with Writer(output_directory, Pseudonymizer.from_data_directory(load_settings().data_dir)) as writer:
            validator = CaseValidator(writer, cleared, Split(split) if split else None)
            for candidate in candidates:
                validator.process_candidate(candidate)
    _print_write_summary(validator, output_directory, "--cleared")


@data_set_app.command("show")
def show_data_set(directory: Annotated[Path, typer.Argument(metavar="DATA_SET")]) -> None:
    """Show the number of cases and patients in a data set."""
    from kneemetry.datasets import DataSet, Split
    from kneemetry.measurements import MEASUREMENT_SETS

    with exit_on_error():
        data_set = DataSet.read(directory)
    rows = []
    for analysis, split in ((analysis, split) for analysis in MEASUREMENT_SETS for split in Split):
        if cases := data_set.list_cases(split, analyses=[analysis]):
            origins = ", ".join(
                f"{count} {origin}" for origin, count in sorted(Counter(case.origin for case in cases).items())
            )
            rows.append((analysis, split, len(cases), len({case.patient for case in cases}), origins))
    print_table(("ANALYSIS", "SPLIT", "CASES", "PATIENTS", "LANDMARKS"), rows)


def _print_write_summary(validator: CaseValidator, output_directory: Path, cleared_option: str) -> None:
    for heading, items in (("Set aside", validator.flagged), ("Refused", validator.rejected)):
        for item in items:
            print_note(f"{heading}: {item.source}: {item.reason}")
    if validator.flagged:
        print_note(
            "Inspect the images that were set aside. "
            f"If they show no patient identifier, run the command again with {cleared_option}."
        )
    typer.echo(f"Cases written to {output_directory}: {len(validator.cases)}.")
    if validator.cases:
        show_data_set(output_directory)
    if validator.rejected or not validator.cases:
        raise typer.Exit(1)
