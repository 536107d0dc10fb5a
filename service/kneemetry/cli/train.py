"""`kneemetry train`. It replaces its process with the training package, so that the service never imports PyTorch."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from kneemetry.choices import BundleName
from kneemetry.cli.common import exit_on_error
from kneemetry.cli.options import SeedOption, resolve_bundles, validate_positive


def train_model(
    data_set_directory: Annotated[Path, typer.Argument(metavar="DATA_SET", exists=True, file_okay=False)],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", file_okay=False, help="The directory of the new bundle.")
    ],
    model_name: Annotated[
        BundleName | None, typer.Option("--model", help="Required if the data set has cases for several models.")
    ] = None,
    start_bundle: Annotated[
        str | None,
        typer.Option("--from", metavar="DIR|NAME:VERSION", help="The model to start from.", show_default="shipped"),
    ] = None,
    recipe: Annotated[
        Literal["fine-tune", "paper"], typer.Option(help="`paper` trains new copies of the published networks.")
    ] = "fine-tune",
    version: Annotated[
        str | None, typer.Option(help="The version of the new bundle.", show_default="from its checksums")
    ] = None,
    step_count: Annotated[
        int | None, typer.Option("--steps", min=1, help="Steps for each network.", show_default="from the case count")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(callback=validate_positive, help="Shorten the schedule to this total training time.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option("--batch", min=1, help="The batch size.", show_default="from the recipe")
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option("--rate", callback=validate_positive, help="The learning rate.", show_default="from the recipe"),
    ] = None,
    shrink_factor: Annotated[
        int, typer.Option("--shrink", min=1, max=4, help="Divide the input size of a published network, for a CPU.")
    ] = 1,
    imagenet_path: Annotated[
        Path | None,
        typer.Option("--imagenet", exists=True, dir_okay=False, help="HRNet-W18 weights, instead of a download."),
    ] = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    thread_count: Annotated[
        int | None, typer.Option("--threads", min=1, help="The number of CPU threads.", show_default="all cores")
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Fine-tune a model on a data set, or train a published method on it. Run the same command again to resume."""
    from kneemetry.config.training import TrainingConfig

    if not all(map(find_spec, ("torch", "onnx"))):
        typer.echo("Training needs PyTorch. Install kneemetry with its train extra.", err=True)
        raise typer.Exit(1)
    with exit_on_error():
        bundle_directories = resolve_bundles([start_bundle] if start_bundle else [])
    config = TrainingConfig(
        data_set_directory=data_set_directory,
        output_directory=output_directory,
        model_name=model_name,
        start_bundle=next(iter(bundle_directories.values()), None),
        recipe=recipe,
        version=version,
        step_count=step_count,
        minutes=minutes,
        batch_size=batch_size,
        learning_rate=learning_rate,
        shrink_factor=shrink_factor,
        imagenet_path=imagenet_path,
        device=device,
        thread_count=thread_count,
        seed=seed,
    )
    os.execv(sys.executable, [sys.executable, "-P", "-m", "kneemetry_training.finetune", config.model_dump_json()])
