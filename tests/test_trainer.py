"""Tests of the training loop, the sample buffer and the heat-map head, on a toy task."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the train extra")

from kneemetry_training.engine.augmentation import apply_baseline_augmentation, apply_jitter  # noqa: E402
from kneemetry_training.engine.baseline import find_peaks  # noqa: E402
from kneemetry_training.engine.heatmaps import HeatmapHead, render_gaussians  # noqa: E402
from kneemetry_training.engine.sample_buffer import SampleBuffer, collate_examples  # noqa: E402
from kneemetry_training.engine.synthetic_trainer import SyntheticTrainer  # noqa: E402
from kneemetry_training.engine.trainer import CHECKPOINT, TrainingSchedule, fit_network, load_ema_weights  # noqa: E402

CPU = torch.device("cpu")
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="GPU kernels are not deterministic")


def generate_spot_examples(rng, count=16):
    """Return images of a Gaussian spot, with labels that have noise of SD 1 pixel in x and no noise in y."""
    points = rng.uniform(8, 24, (count, 1, 2))
    ys, xs = np.mgrid[:32, :32] + 0.5
    images = np.exp(-((xs - points[..., :1]) ** 2 + (ys - points[..., 1:]) ** 2) / 8)[:, None]
    labels = points + rng.normal(0, (1, 0), points.shape)
    return list(zip(images.astype(np.float32), labels.astype(np.float32), strict=True))


def build_network():
    torch.manual_seed(0)
    trunk = torch.nn.Sequential(torch.nn.Conv2d(1, 16, 8, 4, 2), torch.nn.BatchNorm2d(16), torch.nn.ReLU())
    return torch.nn.Sequential(trunk, HeatmapHead(16, 1, 4))


def train_model(model, run_directory, steps, freeze_batch_norm=False):
    rng = np.random.default_rng(0)

    def compute_losses():
        images, points = collate_examples(generate_spot_examples(rng))
        return model[1].compute_losses(model[0](images), points, torch.ones(len(images), 1))[0]

    schedule = TrainingSchedule(
        minutes=np.inf, steps=steps, learning_rate=0.02, ema_decay=0.9, freeze_batch_norm=freeze_batch_norm
    )
    return fit_network(model, compute_losses, schedule, run_directory)


@pytest.mark.slow
def test_heatmap_head_learns_subcell_positions_and_error_sd(tmp_path):
    train_model(build_network(), tmp_path, 500)
    load_ema_weights(model := build_network().eval(), tmp_path)
    images, points = collate_examples(generate_spot_examples(np.random.default_rng(1), 200))
    predictions = model(images)
    assert (predictions.points - points)[..., 1].std() < 0.25
    sd_x, sd_y = predictions.spreads.mean((0, 1)).tolist()
    assert 0.8 < sd_x < 1.3
    assert sd_y < 0.35


def test_heatmap_head_decodes_same_points_in_training_and_inference():
    head, features = HeatmapHead(16, 2, 4), torch.randn(3, 16, 12, 12)
    predictions = head.compute_losses(features, 48 * torch.rand(3, 2, 2), torch.ones(3, 2))[1]
    assert torch.equal(predictions, head(features).points)


def test_heatmap_head_converges_when_one_landmark_is_invisible():
    torch.manual_seed(0)
    points = torch.tensor([[[20.3, 7.9], [41.0, 22.6], [np.nan, np.nan]]])
    head, features = HeatmapHead(16, 3, 4), torch.zeros(1, 16, 12, 16, requires_grad=True)
    optimiser = torch.optim.Adam([features], 0.1)
    for step in range(300):
        optimiser.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
        optimiser.zero_grad()
        sum(head.compute_losses(features, points, torch.tensor([[1.0, 1.0, 0.0]]))[0].values()).backward()
        optimiser.step()
    predictions = head(features)
    assert (predictions.points - points)[0, :2].abs().max() < 0.1
    assert predictions.masses[0, :2].min() > 0.95


def test_training_resumes_from_checkpoint(tmp_path):
    train_model(build_network(), tmp_path, 3)
    assert [entry["step"] for entry in train_model(build_network(), tmp_path, 5)] == [3, 5]
    state = torch.load(tmp_path / CHECKPOINT)
    assert state["step"] == state["optimiser"]["state"][0]["step"] == 5


def test_freeze_batch_norm_preserves_running_statistics(tmp_path):
    for freeze_batch_norm in (False, True):
        train_model(model := build_network(), tmp_path / str(freeze_batch_norm), 2, freeze_batch_norm)
        assert bool(model[0][1].running_mean.any()) is not freeze_batch_norm


@pytest.mark.parametrize("augment", [apply_jitter, apply_baseline_augmentation])
def test_augmentation_moves_points_with_image(augment):
    torch.manual_seed(0)
    points = torch.tensor([[[45.3, 30.6]]]).expand(24, 1, 2)
    images = 30 * render_gaussians(points, torch.empty(96, 64), 3)
    augmented = augment(images, points)
    assert (find_peaks(torch.nn.functional.avg_pool2d(augmented[0], 2), 2, 8) - augmented[1]).abs().max() < 0.6
    assert augmented[1][..., 1].std() > 1


def test_diverging_run_raises_and_saves_no_checkpoint(tmp_path):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(FloatingPointError):
        fit_network(model, lambda: {"loss": model.weight.sum() * np.nan}, TrainingSchedule(minutes=1), tmp_path)
    assert not (tmp_path / CHECKPOINT).exists()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("worker_count", [0, 1])
def test_sample_buffer_returns_only_complete_generated_examples(worker_count):
    buffer = SampleBuffer(lambda rng: [(value, -value) for value in rng.uniform(1, 2, (3, 1))], 10, worker_count, CPU)
    for min_count in (3, 30):
        buffer.refill(min_count)
        if min_count == 30:
            buffer.close()
            assert (sum(buffer.sample_batch(200)) == 0).all()
        assert buffer.sample_batch(200)[0].min() >= 1


def test_sample_buffer_raises_after_repeated_generator_failures():
    with pytest.raises(ZeroDivisionError):
        SampleBuffer(lambda rng: 1 / 0, 10, 0, CPU)


def train_on_synthesis(run_directory, seed, steps=4):
    """Train with `SyntheticTrainer`, and return the flattened weights and the x coordinates that were synthesised."""
    model, coordinates = build_network(), set()
    torch.seed()  # The result must not depend on the previous state of the generator.

    def generate_examples(rng):
        examples = generate_spot_examples(rng)
        coordinates.update(float(points[0, 0]) for _, points in examples)
        return examples

    def compute_losses(batch):
        images, points = apply_jitter(*batch)
        return model[1].compute_losses(model[0](images), points, torch.ones(len(images), 1))[0]

    trainer = SyntheticTrainer(generate_examples, compute_losses, batch_size=8, capacity=64, min_examples=16, seed=seed)
    trainer.train_network(model, TrainingSchedule(np.inf, steps=steps), run_directory, worker_count=0)
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]), coordinates


@cpu_only
def test_step_bounded_training_weights_depend_only_on_seed(tmp_path):
    weights, coordinates = train_on_synthesis(tmp_path / "first", seed=3)
    assert torch.equal(weights, train_on_synthesis(tmp_path / "same", seed=3)[0])
    other_weights, other_coordinates = train_on_synthesis(tmp_path / "other", seed=4)
    assert not torch.equal(weights, other_weights)
    assert coordinates.isdisjoint(other_coordinates)


@cpu_only
def test_resumed_training_synthesises_new_examples(tmp_path):
    _, first_coordinates = train_on_synthesis(tmp_path, seed=0, steps=2)
    _, resumed_coordinates = train_on_synthesis(tmp_path, seed=0, steps=4)
    assert first_coordinates.isdisjoint(resumed_coordinates)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_synthesis_workers_have_distinct_streams_derived_from_seed():
    def collect_first_values(seed):
        counter = itertools.count()  # Each worker has its own copy.
        buffer = SampleBuffer(lambda rng: [(np.array([next(counter), rng.random()]),)], 10_000, 2, CPU, seed)
        buffer.refill(2)
        buffer.close()
        (examples,) = buffer.sample_batch(500_000)
        return set(examples[examples[:, 0] == 0, 1].tolist())

    values = collect_first_values(seed=0)
    assert len(values) == 2
    assert values == collect_first_values(seed=0)
    assert values.isdisjoint(collect_first_values(seed=1))
