"""The commands of `python -m kneemetry_training.knee_mri`."""

import math
from pathlib import Path
from typing import Annotated, Literal

import cv2
import torch
import typer

from kneemetry.analyses.knee_mri.contract import BUNDLE_NAME, INPUT_SPECS
from kneemetry.cli.options import SeedOption
from kneemetry.imaging import Plane, Series, Stack, read_studies
from kneemetry.inference import Models
from kneemetry.inference.models import SHIPPED_DIRECTORY
from kneemetry.measurements import AnalysisResult
from kneemetry_training.engine.compression import NetworkCompressor
from kneemetry_training.engine.trainer import TrainingSchedule
from kneemetry_training.evaluation import report_metrics, track_progress
from kneemetry_training.knee_mri import bone_templates, focused_training, train
from kneemetry_training.knee_mri.evaluation import cohort, consistency, reslicing, slice_preview, synthetic
from kneemetry_training.knee_mri.evaluation.volume import ScanVolume, read_image_stack
from kneemetry_training.knee_mri.sampling import REFINER_SLICE_COUNTS
from kneemetry_training.knee_mri.synthesis.anatomy import KneeAnatomy
from kneemetry_training.knee_mri.synthesis.contrast import MrArtefact
from kneemetry_training.knee_mri.synthesis.phantom import save_images, write_demo, write_studies
from kneemetry_training.precision import summarise_differences

app = typer.Typer(help="Train, export and evaluate the knee MRI model.", no_args_is_help=True)
SourceArgument = Annotated[Path, typer.Argument(exists=True, help="The directory of source anatomy.")]
PathsArgument = Annotated[list[Path], typer.Argument(exists=True)]
RecordOption = Annotated[bool, typer.Option(help="Write the metrics to the manifest of the shipped bundle.")]
RunsOption = Annotated[Path, typer.Option("--runs", help="The directory of checkpoints.")]
RUNS_DIRECTORY = Path("runs") / BUNDLE_NAME
_SHIPPED_BUNDLE = SHIPPED_DIRECTORY / BUNDLE_NAME


def _load_anatomy(source: Path, held_out: bool = False) -> KneeAnatomy:
    return KneeAnatomy.load(source, RUNS_DIRECTORY.parent, held_out=held_out, threads=torch.get_num_threads())


def _load_models() -> Models:
    return Models(threads=torch.get_num_threads())


def _read_series(paths: list[Path]) -> list[Series]:
    return [series for study in read_studies(paths)[0] for series in study.series]


@app.callback()
def set_thread_count(threads: Annotated[int, typer.Option(min=1, help="Number of CPU cores to use.")] = 1) -> None:
    torch.set_num_threads(threads)
    cv2.setNumThreads(0)


@app.command("train")
def train_network(
    network: Literal["survey", "refiner"],
    source: SourceArgument,
    minutes: Annotated[float | None, typer.Option(help="Time limit. The default is 120, or none with --steps.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Step limit.")] = None,
    learning_rate: Annotated[float, typer.Option("--rate", help="Peak learning rate.")] = 2e-3,
    batch_size: Annotated[int, typer.Option("--batch", help="Slices per step.")] = 16,
    workers: Annotated[int, typer.Option(min=0, help="Synthesis processes. With 0, the trainer synthesises.")] = 0,
    runs_directory: RunsOption = RUNS_DIRECTORY,
    base_bundle: Annotated[
        Path | None, typer.Option("--start", help="A bundle to start from, instead of ImageNet weights.")
    ] = None,
    finetune: Annotated[
        bool,
        typer.Option(
            "--gentle/--no-gentle",
            help="Freeze batch normalisation, and lower the learning rate of all but the surface and neighbour layers.",
        ),
    ] = False,
    seed: SeedOption = 0,
) -> None:
    """Train one network on synthetic slices. Repeat the command to resume an interrupted run."""
    minutes = minutes or (math.inf if steps else 120)
    schedule = TrainingSchedule(
        minutes, learning_rate, steps or math.inf, ema_decay=0.995 if finetune else 0.997, freeze_batch_norm=finetune
    )
    anatomy = _load_anatomy(source)
    train.train_network(anatomy, INPUT_SPECS[network], runs_directory, schedule, batch_size, workers, base_bundle, seed)


@app.command("focus")
def train_group(
    landmark: Annotated[str, typer.Argument(help="A landmark of the group, such as TT.")],
    source: SourceArgument,
    base_bundle: Path,
    steps: Annotated[int, typer.Option(min=1, help="Step limit.")] = 1500,
    runs_directory: RunsOption = RUNS_DIRECTORY / "focus",
    seed: SeedOption = 0,
) -> None:
    """Train the refiner of BASE_BUNDLE on the group of LANDMARK, and preserve its outputs for the other groups."""
    groups = {name: group for group in REFINER_SLICE_COUNTS for name in group.landmarks}
    if landmark not in groups:
        raise typer.BadParameter(f"LANDMARK is {landmark!r}; expected one of {', '.join(groups)}.")
    focused_training.train_group(_load_anatomy(source), groups[landmark], base_bundle, runs_directory, steps, seed)


@app.command("slim")
def compress_network(
    network: Literal["survey", "refiner"],
    source: SourceArgument,
    base_bundle: Path,
    cost_fraction: float,
    minutes: float,
    runs_directory: RunsOption = RUNS_DIRECTORY / "slim",
    seed: SeedOption = 0,
) -> None:
    """Compress one network of BASE_BUNDLE to COST_FRACTION of its convolution cost, and distil it for MINUTES."""
    compressor = NetworkCompressor(cost_fraction, minutes, seed=seed)
    train.compress_network(_load_anatomy(source), INPUT_SPECS[network], runs_directory, compressor, base_bundle)


@app.command("export")
def export_bundle(
    source: SourceArgument,
    version: str,
    runs_directory: RunsOption = RUNS_DIRECTORY,
    bundles: Path = SHIPPED_DIRECTORY,
    base_bundle: Annotated[
        Path | None, typer.Option("--start", help="A bundle from which to copy any network that has no checkpoint.")
    ] = None,
) -> None:
    """Export the checkpoints of both networks as a bundle."""
    train.export_bundle(_load_anatomy(source), runs_directory, bundles / BUNDLE_NAME, version, base_bundle)


@app.command("quantize")
def quantize_refiner(source: SourceArgument, bundle: Path = _SHIPPED_BUNDLE, seed: SeedOption = 0) -> None:
    """Add the int8 graph of the refiner, which the CPU runs, to a bundle."""
    train.quantize_refiner(_load_anatomy(source), bundle, seed)


@app.command("bone-templates")
def write_bone_templates(source: SourceArgument, path: Path) -> None:
    """Write the mean bones from which the service derives the anatomical frame to PATH."""
    bone_templates.write_templates(source, path)


@app.command("phantoms")
def write_phantoms(
    source: SourceArgument,
    directory: Path,
    knee_count: Annotated[int, typer.Option("--knees", help="Number of knees.")] = 150,
    first_index: Annotated[int, typer.Option("--first", help="Index of the first knee. Each index is a seed.")] = 0,
    held_out: Annotated[bool, typer.Option(help="Use the bones that are excluded from training.")] = True,
    artefact: Annotated[Literal["none", "metal", "motion"], typer.Option("--flaw", help="Artefact to add.")] = "none",
) -> None:
    """Write synthetic studies to DIRECTORY/images, and their true landmarks and values to DIRECTORY/truth."""
    anatomy, knee_indices = _load_anatomy(source, held_out), range(first_index, first_index + knee_count)
    write_studies(
        anatomy.split_subjects() if held_out else [anatomy], directory, knee_indices, MrArtefact[artefact.upper()]
    )


@app.command("score")
def score_results(directory: Path, results: Path, name: str = "synthetic", record: RecordOption = False) -> None:
    """Compare RESULTS, the output of `kneemetry measure DIRECTORY/images --json`, with the ground truth."""
    metrics = synthetic.score_results(directory, AnalysisResult.model_validate_json(results.read_bytes()))
    report_metrics(name, metrics, _SHIPPED_BUNDLE, record)


@app.command("precision")
def compare_precisions(paths: PathsArgument, record: RecordOption = False) -> None:
    """Measure each real series on the CPU with the int8 graph and in float32, and compare the values."""
    int8_models, float_models = (Models("cpu", threads=1, use_int8=use_int8) for use_int8 in (True, False))
    pairs = [
        (consistency.measure_series(series, int8_models), consistency.measure_series(series, float_models))
        for series in track_progress(_read_series(paths))
    ]
    metrics = summarise_differences((report, reference) for report, reference in pairs if report and reference)
    report_metrics("int8", metrics, _SHIPPED_BUNDLE, record)


@app.command("summarise-cohort")
def summarise_cohort(results: Path, name: str = "clinical", record: RecordOption = False) -> None:
    """Summarise RESULTS, the output of `kneemetry measure --json` for real series with one series per study."""
    metrics = cohort.summarise_cohort(AnalysisResult.model_validate_json(results.read_bytes()))
    report_metrics(name, metrics, _SHIPPED_BUNDLE, record)


@app.command("wrap")
def convert_to_dicom(
    images: Path, directory: Path, plane: Literal["axial", "sagittal"], pixel_mm: float, step_mm: float = 4
) -> None:
    """Convert IMAGES, an image directory or a .npy or .npz file, to a DICOM series with an assumed geometry."""
    scan = ScanVolume.from_pixels(read_image_stack(images), Plane(plane), pixel_mm, step_mm)
    save_images(scan.to_datasets(directory.name), directory)


@app.command("real")
def check_consistency(paths: PathsArgument, record: RecordOption = False) -> None:
    """Measure each real series unmodified, mirrored, warped by known amounts and truncated."""
    models = _load_models()
    cases = consistency.measure_cases(_read_series(paths), models)
    metrics = consistency.check_repeatability(cases) | {
        "mirrored": consistency.check_mirroring(cases, models),
        "warped": consistency.check_warping(cases, models),
        "cut_short": consistency.check_truncation(cases, models),
    }
    report_metrics("real", metrics, _SHIPPED_BUNDLE, record)


@app.command("reslice")
def check_reslicing(paths: PathsArgument, record: RecordOption = False) -> None:
    """Measure each real series before and after reslicing it by 10 degrees about each axis."""
    scans = [ScanVolume.from_stack(Stack.from_series(series)) for series in _read_series(paths)]
    report_metrics("resliced", reslicing.check_reslicing(scans, _load_models()), _SHIPPED_BUNDLE, record)


@app.command("outlines")
def compare_outlines(image: Path, outlines: Path, record: RecordOption = False) -> None:
    """Reslice IMAGE, a 3D NRRD volume of a right knee, and compare the landmarks with the bones in OUTLINES."""
    metrics = reslicing.check_volume(reslicing.read_nrrd(image), reslicing.read_nrrd(outlines), _load_models())
    report_metrics("outlines", metrics, _SHIPPED_BUNDLE, record)


@app.command("negatives")
def check_negatives(paths: PathsArgument, record: RecordOption = False) -> None:
    """Count the false reports for noise and for series that contain no axial or sagittal knee."""
    metrics = consistency.check_negatives(_read_series(paths), _load_models())
    report_metrics("negatives", metrics, _SHIPPED_BUNDLE, record)


@app.command("slices")
def preview_slices(
    output_directory: Path, images: PathsArgument, width_mm: float = 150, record: RecordOption = False
) -> None:
    """Draw the landmarks on single sagittal IMAGES, and write contact sheets to OUTPUT_DIRECTORY."""
    bundle = _load_models().get_bundle(BUNDLE_NAME)
    metrics = slice_preview.write_contact_sheets(images, width_mm, bundle, output_directory)
    report_metrics("single_slices", metrics, _SHIPPED_BUNDLE, record)


@app.command("demo-study")
def write_demo_study(source: SourceArgument, directory: Path) -> None:
    """Write the demo knee study to DIRECTORY, and its true values to DIRECTORY.truth.json."""
    write_demo(_load_anatomy(source), directory)


if __name__ == "__main__":
    app()
