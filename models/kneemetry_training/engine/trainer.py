"""A resumable training loop for CPUs and GPUs, limited by time or by step count."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kneemetry_training.engine.low_rank import match_factorisation

CHECKPOINT = "checkpoint.pt"
_REPORT_SECONDS, _REPORT_FRACTION, _MIN_REPORT_STEPS = 60, 0.1, 10
_STEPS_BEFORE_CAPTURE = 3

Losses = Mapping[str, Tensor]
History = list[dict[str, float]]


def compute_linear_decay(progress: float) -> float:
    """Return a learning rate factor that is 1 until `progress` is 0.4, and then falls linearly to 0 at 1."""
    return min(1.0, (1 - progress) / 0.6)


@dataclass(frozen=True)
class TrainingSchedule:
    """The length and the optimiser parameters of a run.

    A run ends after `minutes` or `steps`, whichever comes first. `lr_curve` maps the completed fraction of the run to a
    factor for `learning_rate`.
    """

    minutes: float
    learning_rate: float = 2e-3
    steps: float = math.inf
    lr_curve: Callable[[float], float] = compute_linear_decay
    warmup_steps: int = 40
    weight_decay: float = 0.02
    betas: tuple[float, float] = (0.9, 0.99)
    ema_decay: float = 0.99
    freeze_batch_norm: bool = False
    """Keep the batch normalisation statistics fixed, because small batches from few cases would bias them."""

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of the run after `step` steps and `seconds` of training."""
        return max(step / self.steps, seconds / (60 * self.minutes))

    def compute_learning_rate(self, step: int, seconds: float) -> float:
        """Return the learning rate at `step` and `seconds`, including the linear warm-up."""
        warmup_factor = min(1.0, (step + 1) / self.warmup_steps)
        return self.learning_rate * warmup_factor * self.lr_curve(self.compute_progress(step, seconds))


def seed_torch(seed: int, start_step: int = 0) -> None:
    """Seed PyTorch's CPU and GPU generators from the non-negative `seed`.

    `start_step` is the step at which a run resumes, so that a resumed run does not repeat its random numbers.
    """
    torch.manual_seed(int(np.random.SeedSequence([seed, start_step]).generate_state(1)[0]))


def read_checkpoint_step(run_directory: Path) -> int:
    """Return the number of completed steps of the run in `run_directory`, or 0 if it has no checkpoint."""
    path = run_directory / CHECKPOINT
    return int(torch.load(path, map_location="cpu")["step"]) if path.exists() else 0


def select_training_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def move_to_device(device: torch.device, network: nn.Module) -> nn.Module:
    """Move `network` to `device` in the channels-last memory format, and return it."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def load_ema_weights(network: nn.Module, run_directory: Path) -> None:
    """Load the exponential moving average (EMA) weights, which are the exported ones, from `run_directory`."""
    ema_state = torch.load(run_directory / CHECKPOINT, map_location="cpu")["average"]
    match_factorisation(network, ema_state)
    network.load_state_dict(ema_state)


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Flush denormal floats to zero within the context, because they make gradients very slow on a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_flush_denormals()
def fit_network(
    network: nn.Module,
    compute_losses: Callable[[], Losses],
    schedule: TrainingSchedule,
    run_directory: Path,
    lr_multiplier: Callable[[str], float] = lambda _name: 1.0,
    *,
    use_cuda_graph: bool = False,
    before_step: Callable[[], object] = lambda: None,
    validate: Callable[[nn.Module], Mapping[str, float]] = lambda _ema_network: {},
) -> History:
    """Minimise the sum of `compute_losses()`, which runs `network` on a new batch, and return the metric history.

    A checkpoint in `run_directory` is resumed; `schedule` and the history include its steps. `lr_multiplier` maps a
    parameter name to a learning rate factor. The caller seeds the random generators.

    On a GPU, `compute_losses` runs in bfloat16. With `use_cuda_graph` it is captured once as a CUDA graph, which makes
    a small network several times faster. It must then use only fixed-shape tensors that are already on the device, and
    must not read their values in Python. `before_step` runs before each step and is not captured.

    After each minute and each tenth of the steps, a checkpoint is saved, and the mean losses are printed with the
    metrics that `validate` returns for the EMA network. Raise `FloatingPointError` if a loss is not finite.
    """
    trainer = _TrainingState(network, compute_losses, schedule, lr_multiplier)
    step, seconds, history = trainer.load_checkpoint(run_directory)
    use_cuda_graph = use_cuda_graph and trainer.device.type == "cuda"
    train_step = _capture_cuda_graph(trainer.run_step) if use_cuda_graph else trainer.run_step
    while schedule.compute_progress(step, seconds) < 1:
        start_time, recent_losses = time.monotonic() - seconds, []
        report_seconds = seconds + _REPORT_SECONDS
        report_step = step + max(_REPORT_FRACTION * schedule.steps, _MIN_REPORT_STEPS)
        while seconds < report_seconds and step < report_step and schedule.compute_progress(step, seconds) < 1:
            before_step()
            trainer.set_learning_rate(schedule.compute_learning_rate(step, seconds))
            values = train_step()
            recent_losses.append(torch.stack(list(values.values())).tolist())
            if not np.isfinite(recent_losses[-1]).all():
                raise FloatingPointError(f"The loss is not finite at step {step}. Resume with a lower learning rate.")
            step, seconds = step + 1, time.monotonic() - start_time
        metrics = dict(zip(values, np.mean(recent_losses, axis=0).tolist(), strict=True))
        metrics.update(validate(trainer.ema_network))
        history.append({"step": step, **metrics})
        trainer.save_checkpoint(run_directory, step, seconds, history)
        _print_progress(min(schedule.compute_progress(step, seconds), 1), seconds / 60, history[-1])
    return history


def _print_progress(progress: float, minutes: float, metrics: Mapping[str, float]) -> None:
    text = "  ".join(f"{name} {value:{'d' if name == 'step' else '.4g'}}" for name, value in metrics.items())
    print(f"{progress:4.0%}  {minutes:.1f} min, {minutes / progress - minutes:.0f} left  {text}", flush=True)


class _TrainingState:
    """The network, its EMA copy and the optimiser of one run."""

    def __init__(
        self,
        network: nn.Module,
        compute_losses: Callable[[], Losses],
        schedule: TrainingSchedule,
        lr_multiplier: Callable[[str], float],
    ) -> None:
        self.device = next(network.parameters()).device
        self._network, self._compute_losses = network.train(not schedule.freeze_batch_norm), compute_losses
        self.ema_network = copy.deepcopy(network).eval()
        self._update_ema = get_ema_multi_avg_fn(schedule.ema_decay)  # type: ignore[no-untyped-call]
        self._states = [
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.ema_network, network)
        ]
        parameters_by_group = defaultdict(list)
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                parameters_by_group[lr_multiplier(name), schedule.weight_decay * (parameter.ndim > 1)].append(parameter)
        groups = [
            {"params": parameters, "factor": factor, "weight_decay": decay}
            for (factor, decay), parameters in parameters_by_group.items()
        ]
        self._optimiser = torch.optim.AdamW(groups, betas=schedule.betas, fused=True)
        torch.backends.cudnn.benchmark = True

    def load_checkpoint(self, run_directory: Path) -> tuple[int, float, History]:
        """Restore the checkpoint in `run_directory`, if any, and return its step, elapsed seconds and history."""
        state: dict[str, Any] = {"step": 0, "seconds": 0.0}
        if (run_directory / CHECKPOINT).exists():
            state = torch.load(run_directory / CHECKPOINT, map_location="cpu")
            for name, component in self._components.items():
                component.load_state_dict(state[name])
        for group in self._optimiser.param_groups:  # A CUDA graph needs the learning rate in a device tensor.
            group.update(lr=torch.zeros((), device=self.device), capturable=self.device.type == "cuda")
        return state["step"], state["seconds"], state.get("history", [])

    def save_checkpoint(self, run_directory: Path, step: int, seconds: float, history: History) -> None:
        run_directory.mkdir(parents=True, exist_ok=True)
        temporary_path = run_directory / f"{CHECKPOINT}.partial"
        states = {name: component.state_dict() for name, component in self._components.items()}
        torch.save({**states, "step": step, "seconds": seconds, "history": history}, temporary_path)
        temporary_path.replace(run_directory / CHECKPOINT)

    @property
    def _components(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {"network": self._network, "average": self.ema_network, "optimiser": self._optimiser}

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self._optimiser.param_groups:
            group["lr"].fill_(learning_rate * group["factor"])

    def run_step(self) -> Losses:
        self._optimiser.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, self.device.type == "cuda", cache_enabled=False):
            losses = {name: loss.float() for name, loss in self._compute_losses().items()}
        torch.autograd.backward(torch.stack(list(losses.values())).sum())
        gradient_norm = nn.utils.clip_grad_norm_(self._network.parameters(), 5.0)
        self._optimiser.step()
        self._update_ema(*self._states, None)
        return {name: loss.detach() for name, loss in losses.items()} | {"gradient": gradient_norm}


def _capture_cuda_graph(train_step: Callable[[], Losses]) -> Callable[[], Losses]:
    """Return a function that replays `train_step` as a CUDA graph.

    The first `_STEPS_BEFORE_CAPTURE` steps run eagerly, so that cuDNN selects its kernels and the optimiser allocates
    its state.
    """

    def iter_steps() -> Iterator[Losses]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
        for _ in range(_STEPS_BEFORE_CAPTURE):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                values = train_step()
            torch.cuda.synchronize()
            yield values
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            values = train_step()
        while True:
            graph.replay()
            yield values

    return iter_steps().__next__
