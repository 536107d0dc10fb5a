"""The implementation of `kneemetry measure`, which is imported only when the command runs."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kneemetry.analyses.base import Hints
from kneemetry.analyses.follow_up import ResultHistory, sort_studies_by_date
from kneemetry.analyses.run import analyse_study
from kneemetry.cli.console_tables import sanitize_text
from kneemetry.cli.measure_output import MeasureOutput
from kneemetry.cli.options import suppress_library_warnings
from kneemetry.config.settings import load_settings
from kneemetry.imaging import Series, read_studies
from kneemetry.inference import Models
from kneemetry.measurements import Report


def measure_files(
    paths: Sequence[Path], hints: Hints, bundles: Mapping[str, Path], output_directory: Path | None, stderr: Console
) -> tuple[MeasureOutput, bool]:
    """Measure the studies in `paths`. Return the result, and whether at least one study was readable.

    Write the DICOM results to `output_directory` if it is given, and the progress to `stderr`.
    """
    settings = load_settings()
    models, hints = Models(settings.device, bundles), replace(hints, conventions=settings)
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    written: set[Path] = set()
    with _create_progress(stderr) as progress, suppress_library_warnings(), ThreadPoolExecutor(1) as pool:
        task = progress.add_task("Reading", total=None)
        studies, skipped = read_studies(paths)
        # Loading and running the models releases the GIL, so the encoders are imported on another core meanwhile.
        writer = pool.submit(_load_result_writer, output_directory) if output_directory else None
        output = MeasureOutput(skipped=[(None, item) for item in skipped])
        studies, history, total = sort_studies_by_date(studies), ResultHistory(), len(studies)

        def report_step(number: int, step: str) -> None:
            progress.update(task, description=f"Study {number} of {total}: {step}", completed=number - 1, total=total)
            if not stderr.is_terminal:
                stderr.print(progress.tasks[0].description, markup=False)

        for number in range(1, total + 1):
            study = studies.pop(0)  # Release the pixel data of each study before reading the next one.
            result = analyse_study(study.series, models, hints, on_start=partial(report_step, number))
            result = history.add_result(study, result)
            output.add_study(study, result)
            if writer and result.reports:
                report_step(number, "writing results")
                written.update(writer.result()(result.reports, study.series))
    if output_directory:
        stderr.print(sanitize_text(f"Wrote {len(written)} files to {output_directory}"), soft_wrap=True)
    return output, total > 0


def _load_result_writer(output_directory: Path) -> Callable[[Sequence[Report], Sequence[Series]], list[Path]]:
    from kneemetry.reports import write_results
    from kneemetry.reports.pdf.fonts import load_font

    for is_bold in (False, True):
        load_font(is_bold)
    return partial(write_results, output_directory=output_directory)


def _create_progress(console: Console) -> Progress:
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
