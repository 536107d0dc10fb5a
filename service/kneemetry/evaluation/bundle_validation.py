"""Integrity and compatibility checks and a trial run for a model bundle."""

from importlib.resources import files
from pathlib import Path

import numpy as np

from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Analysis, Hints, NetworkSpec
from kneemetry.analyses.knee_mri.contract import SURFACE_OUTPUTS
from kneemetry.analyses.run import analyse_study
from kneemetry.choices import BUNDLE_NAMES
from kneemetry.errors import ModelError
from kneemetry.imaging import read_studies
from kneemetry.inference import Manifest, Models

_SAMPLE_DIRECTORY = Path(str(files("kneemetry"))) / "demo" / "samples"
_BATCH_SIZE = 2


def list_bundle_analyses(bundle_name: str) -> list[Analysis]:
    return [analysis for analysis in ANALYSES.values() if analysis.bundle_name == bundle_name]


def list_single_slice_networks(manifest: Manifest) -> list[str]:
    """Return the networks of the valid `manifest` that have the format of an earlier release.

    They take one slice without its neighbours, and have no `SURFACE_OUTPUTS`.
    """
    specs = _collect_network_specs(manifest.name)
    return [name for name, spec in specs.items() if manifest.networks[name].shape != spec.shape]


def _collect_network_specs(bundle_name: str) -> dict[str, NetworkSpec]:
    analyses = list_bundle_analyses(bundle_name)
    return {name: spec for analysis in analyses for name, spec in analysis.network_specs.items()}


def validate_bundle(directory: Path) -> Manifest:
    """Return the manifest in `directory`.

    Raise `ModelError` if a checksum differs or an analysis cannot use the bundle.
    """
    manifest = Manifest.from_directory(directory)
    if manifest.name not in BUNDLE_NAMES:
        raise ModelError(f"No analysis uses a model named {manifest.name!r}. Valid names: {', '.join(BUNDLE_NAMES)}.")
    for network in manifest.networks.values():
        for graph_file in network.graph_files:
            graph_file.read_graph(directory)
    for analysis in list_bundle_analyses(manifest.name):
        if incompatibility := analysis.check_manifest(manifest):
            raise ModelError(incompatibility)
    return manifest


def run_smoke_test(directory: Path) -> None:
    """Run the bundle in `directory` on the CPU.

    Raise `ModelError` unless its outputs are finite, have the shapes of the shipped model's outputs and yield a report
    for the sample study.
    """
    name = validate_bundle(directory).name
    models = Models("cpu", {name: directory}, threads=1)
    try:
        _compare_outputs(name, models, Models("cpu", threads=1))
        _measure_samples(name, models)
    except ModelError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        detail = str(error).strip()[:300] or type(error).__name__
        raise ModelError(f"The model fails its trial run: {detail}") from error


def _compare_outputs(name: str, models: Models, shipped_models: Models) -> None:
    bundle, shipped_bundle = models.get_bundle(name), shipped_models.get_bundle(name)
    for network, spec in _collect_network_specs(name).items():
        images = np.random.default_rng(0).random((_BATCH_SIZE, *spec.shape), np.float32)
        expected = shipped_bundle.run_network(network, images)
        if network in list_single_slice_networks(bundle.manifest):
            expected = {output: values for output, values in expected.items() if output not in SURFACE_OUTPUTS}
            images = images[:, :1]
        actual = bundle.run_network(network, images)
        for output, values in expected.items():
            if output not in actual or actual[output].shape != values.shape:
                raise ModelError(f"The {network} network returns no {output} of shape {values.shape[1:]}.")
            if not np.isfinite(actual[output]).all():
                raise ModelError(f"The {network} network returns {output} that are not numbers.")


def _measure_samples(name: str, models: Models) -> None:
    studies, _ = read_studies([_SAMPLE_DIRECTORY])
    for analysis in list_bundle_analyses(name):
        outcomes = [analyse_study(study.series, models, Hints(), {analysis.name: analysis}) for study in studies]
        if not any(outcome.reports for outcome in outcomes):
            raise ModelError(f"The model fails its trial run: {analysis.name} finds no anatomy in the sample study.")
