"""Network compression: low-rank factorisation of convolutions, followed by distillation from the original network."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kneemetry.errors import ModelError
from kneemetry_training.engine.heatmaps import HEAT_GAIN
from kneemetry_training.engine.low_rank import FactoredConv2d, FactorisationChoice, LayerStatistics, is_factorable
from kneemetry_training.engine.onnx_export import load_weights
from kneemetry_training.engine.sample_buffer import ExampleGenerator, SampleBuffer
from kneemetry_training.engine.trainer import (
    Losses,
    TrainingSchedule,
    fit_network,
    move_to_device,
    read_checkpoint_step,
    seed_torch,
)

NamedOutputs = dict[str, Tensor]
LabelledBatch = tuple[Tensor, Tensor]
"""Images and their true points. The point of a landmark that is not visible is NaN."""

_FACTORED_WEIGHTS_FILE = "factored.pt"
_BATCH_SIZE, _BUFFER_CAPACITY = 8, 4000
_RELATIVE_LEARNING_RATE = 3e-3
"""Learning rate relative to a parameter's RMS, for one layer.

It is divided by the square root of the layer count, because the gradient noise of the layers accumulates.
"""
_PATCHES_PER_IMAGE = 48
_INVISIBLE_MASS_WEIGHT = 0.15
_SURFACE_BAND_MM, _FAR_CELL_WEIGHT = 3.0, 0.01
"""A distance map is accurate only within the band, so the cells outside it have a low weight."""
_CELLS_PER_COORDINATE = 200
"""The number of cells within the band that together have the weight of one landmark coordinate."""
_HUBER_DELTA = 0.5
"""The difference of normalised outputs above which the loss is linear instead of quadratic."""
_LAYER_LOSS_WEIGHT = 20
"""Weight of the per-layer feature loss, whose gradient is much less noisy than that of the output losses."""


@dataclass(frozen=True)
class NetworkCompressor:
    """The configuration and procedure for compressing one network."""

    cost_fraction: float
    """The fraction of the cost of the 3 x 3 convolutions that may remain."""
    minutes: float
    """Time limit of the distillation."""
    calibration_image_count: int = 1000
    """Number of images from which the factorisation is computed."""
    seed: int = 0
    """Seeds synthesis, calibration and batch sampling."""

    def compress_network(
        self,
        teacher: TeacherNetwork,
        generate_examples: ExampleGenerator,
        prepare_batch: Callable[[list[Tensor]], LabelledBatch],
        run_directory: Path,
    ) -> None:
        """Factorise and distil `teacher` on the CPU, and write a standard checkpoint to `run_directory`.

        An existing run is resumed. `prepare_batch` converts the columns of buffered examples to images and points.
        """
        cpu, start_step = torch.device("cpu"), read_checkpoint_step(run_directory)
        seed_torch(self.seed, start_step)
        move_to_device(cpu, teacher.network).eval().requires_grad_(False)
        with closing(SampleBuffer(generate_examples, _BUFFER_CAPACITY, 0, cpu, self.seed, start_step)) as buffer:
            buffer.refill(self.calibration_image_count)
            layers = teacher.calibrate_layers(
                prepare_batch(buffer.sample_batch(_BATCH_SIZE))
                for _ in range(self.calibration_image_count // _BATCH_SIZE)
            )
            student, factored_path = copy.deepcopy(teacher.network), run_directory / _FACTORED_WEIGHTS_FILE
            if not factored_path.exists():
                run_directory.mkdir(parents=True, exist_ok=True)
                factored = _factor_network(copy.deepcopy(student), layers, self.cost_fraction)
                torch.save(factored.state_dict(), factored_path)
            load_weights(student, torch.load(factored_path))
            parameter_rms = {
                name: float(parameter.detach().square().mean().sqrt()) for name, parameter in student.named_parameters()
            }
            learning_rate = _RELATIVE_LEARNING_RATE / len(layers) ** 0.5
            fit_network(
                move_to_device(cpu, student).requires_grad_(),
                lambda: teacher.compute_losses(student, layers, *prepare_batch(buffer.sample_batch(_BATCH_SIZE))),
                TrainingSchedule(self.minutes, learning_rate, warmup_steps=10, weight_decay=0, freeze_batch_norm=True),
                run_directory,
                parameter_rms.__getitem__,
                before_step=buffer.refill,
            )


@dataclass(frozen=True)
class TeacherNetwork:
    """The uncompressed network, whose outputs are the targets of the distillation."""

    network: nn.Module
    output_names: Sequence[str]
    build_decoder: Callable[[Any], nn.Module] = lambda network: network
    """Wraps a network in the module that returns `output_names`. The default is the network itself."""

    def compute_outputs(self, network: nn.Module, images: Tensor) -> NamedOutputs:
        """Return the named outputs and the heat maps of `network`, which is the teacher or a student."""
        locator = getattr(network, "locator", None)
        with _capture_activations({"heat": locator.heat} if locator else {}) as activations:
            outputs = dict(zip(self.output_names, self.build_decoder(network)(images), strict=True))
        return outputs | {name: output for name, (_, output) in activations.items()}

    def compute_losses(
        self, student: nn.Module, layers: Mapping[str, LayerStatistics], images: Tensor, points: Tensor
    ) -> Losses:
        """Return the differences between `student` and the teacher, for the features of `layers` and for each
        output.
        """

        def run_network(network: nn.Module) -> tuple[NamedOutputs, dict[str, Tensor]]:
            with _capture_activations({name: network.get_submodule(name) for name in layers}) as activations:
                outputs = self.compute_outputs(network, images)
            return outputs, {name: output for name, (_, output) in activations.items()}

        teacher_outputs, teacher_features = run_network(self.network)
        student_outputs, student_features = run_network(student)
        errors = [
            layer.compute_output_error(student_features[name] - teacher_features[name])
            for name, layer in layers.items()
        ]
        output_losses = compute_output_losses(student_outputs, teacher_outputs, points)
        return {"layers": _LAYER_LOSS_WEIGHT * torch.stack(errors).mean(), **output_losses}

    def calibrate_layers(self, batches: Iterable[LabelledBatch]) -> dict[str, LayerStatistics]:
        """Return the statistics of each factorisable convolution, from gradients of random projections of the outputs.

        Raise `ModelError` if the network is already factorised.
        """
        convolutions = {name: module for name, module in self.network.named_modules() if is_factorable(module)}
        if any(isinstance(module, FactoredConv2d) for module in self.network.modules()):
            raise ModelError("The network has been slimmed already. Start from the uncompressed bundle.")
        image_count = 0
        input_moments, sensitivity = (defaultdict[str, Tensor](lambda: torch.zeros(())) for _ in range(2))
        for images, points in batches:
            image_count += len(images)
            with _capture_activations(convolutions) as activations:
                outputs = self.compute_outputs(self.network, images.requires_grad_())
            scores = _normalise_outputs(outputs, {name: value.detach() for name, value in outputs.items()}, points)
            total = torch.stack([(value * torch.randn_like(value)).sum() for value in scores.values()]).sum()
            gradients = torch.autograd.grad(total, [images, *(output for _, output in activations.values())])
            gradient_norms = gradients[0].flatten(1).norm(dim=1) + 1e-12
            # Clip each image's gradient to twice the median norm, so that no image dominates the statistics.
            damping = (2 * gradient_norms.median() / gradient_norms).clamp(max=1)[:, None, None]
            for (name, (layer_input, _)), gradient in zip(activations.items(), gradients[1:], strict=True):
                damped_gradient = gradient.flatten(2) * damping
                patches = _sample_patches(convolutions[name], layer_input.detach(), damped_gradient.square().sum(1))
                input_moments[name] = input_moments[name] + patches.T @ patches / len(patches)
                sensitivity[name] = sensitivity[name] + (damped_gradient @ damped_gradient.mT).sum(0)
        return {
            name: LayerStatistics(
                convolutions[name], output[0, 0].numel(), input_moments[name], sensitivity[name] / image_count
            )
            for name, (_, output) in activations.items()
        }


def compute_output_losses(outputs: NamedOutputs, teacher_outputs: NamedOutputs, points: Tensor) -> Losses:
    """Return the difference of each of `outputs` from the teacher's. `points` is NaN for an invisible landmark."""
    scores = _normalise_outputs(outputs, teacher_outputs, points)
    return {
        name: 2 * functional.huber_loss(scores[name], target, reduction="sum", delta=_HUBER_DELTA) / len(points)
        for name, target in _normalise_outputs(teacher_outputs, teacher_outputs, points).items()
    }


def _factor_network(network: nn.Module, layers: Mapping[str, LayerStatistics], cost_fraction: float) -> nn.Module:
    """Replace the convolutions of `network` in place with the best factorisations within `cost_fraction`."""
    choices = {name: list(layer.iter_choices()) for name, layer in layers.items()}
    for name, choice in _select_factorisations(choices, cost_fraction).items():
        if choice.first_kernel:
            network.set_submodule(name, layers[name].build_factored(choice.first_kernel, choice.rank))
    return network


def _normalise_outputs(outputs: NamedOutputs, teacher_outputs: NamedOutputs, points: Tensor) -> NamedOutputs:
    """Rescale `outputs` so that a difference of 1 corresponds to the teacher's uncertainty."""
    scores, weights = {}, points[..., 0].isfinite().float()
    for name, values in outputs.items():
        if name in ("points", "spreads"):
            scaled = values / teacher_outputs["spreads"] if name == "points" else values.log()
            scores[name] = scaled * (weights * teacher_outputs["masses"] ** 2)[..., None]
        elif name in ("distances", "distance_sds"):
            scaled = values / teacher_outputs["distance_sds"] if name == "distances" else values.log()
            cell_weights = (teacher_outputs["distances"].abs() < _SURFACE_BAND_MM).float().clamp(min=_FAR_CELL_WEIGHT)
            scores[name] = scaled * (cell_weights / _CELLS_PER_COORDINATE).sqrt()
        elif name == "heat":
            scores[name] = ((HEAT_GAIN * values.flatten(2)).log_softmax(2) / 2).exp() * weights[..., None]
        else:
            probabilities = values.sigmoid() if name == "signs" else values
            scores[name] = 2 * (probabilities * (1 - 2e-5) + 1e-5).sqrt().asin()
    if "masses" in scores:
        scores["masses"] = scores["masses"] * weights.clamp(min=_INVISIBLE_MASS_WEIGHT)
    return scores


@contextmanager
def _capture_activations(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Yield a dictionary that receives the input and output of each of `modules` when it runs."""
    activations: dict[str, tuple[Tensor, Tensor]] = {}

    def build_hook(name: str) -> Callable[[nn.Module, tuple[Tensor, ...], Tensor], None]:
        return lambda _, inputs, output: activations.update({name: (inputs[0], output)})

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(build_hook(name)))
        yield activations


def _sample_patches(convolution: nn.Conv2d, inputs: Tensor, importance: Tensor) -> Tensor:
    """Sample `_PATCHES_PER_IMAGE` input patches from each image, with probabilities proportional to `importance`."""
    indices = (importance + 1e-20).multinomial(_PATCHES_PER_IMAGE, replacement=True)
    all_patches = functional.unfold(inputs, 3, padding=1, stride=convolution.stride)
    return all_patches.take_along_dim(indices[:, None], 2).mT.flatten(0, 1)


def _select_factorisations(
    choices: Mapping[str, Sequence[FactorisationChoice]], cost_fraction: float
) -> dict[str, FactorisationChoice]:
    """Select one choice per layer to minimise the total error within `cost_fraction` of the original cost.

    The Lagrange multiplier of the cost is increased until the selection fits the budget.
    """
    budget = cost_fraction * sum(max(choice.cost for choice in layer_choices) for layer_choices in choices.values())
    for cost_weight in torch.logspace(-15, 5, 2000, dtype=torch.float64).tolist():
        selected = {
            name: min(layer_choices, key=lambda candidate: candidate.error + cost_weight * candidate.cost)
            for name, layer_choices in choices.items()
        }
        if sum(choice.cost for choice in selected.values()) <= budget:
            break
    return selected
