"""Tests of the baseline method of Barbosa et al. 2024."""

import math

import pytest
import torch

from kneemetry_training.engine.baseline import find_peaks
from kneemetry_training.engine.heatmaps import render_gaussians
from kneemetry_training.engine.trainer import fit_network
from kneemetry_training.knee_mri import baseline


def generate_gaussians(count, size=32):
    points = torch.rand(count, 1, 2) * 16 + 8
    return render_gaussians(points, torch.empty(size, size), 2.3), points


def test_networks_have_published_parameter_and_channel_counts():
    networks = [recipe.build_network(1) for recipe in baseline.RECIPES]
    assert [unet.head.out_channels for unet in networks] == [6, 3, 7]
    assert sum(parameter.numel() for parameter in networks[0].parameters()) == pytest.approx(7.76e6, rel=0.001)


def test_heatmaps_peak_at_one_and_sum_to_one_with_background():
    points = torch.tensor([[[10.5, 20.5], [50.5, 40.5], [52.5, 40.5]]])
    heatmaps = baseline.build_target_heatmaps(points, torch.empty(64, 64), 4)
    assert heatmaps[0, 0, 20, 10] == pytest.approx(1)
    assert torch.allclose(heatmaps.sum(1), torch.tensor(1.0))
    assert torch.equal(find_peaks(heatmaps, 1, 1)[0, 0], points[0, 0])


def test_loss_ignores_unlabelled_landmarks():
    points = torch.tensor([[[10.5, 20.5], [50.5, 40.5]]])
    logits = (baseline.build_target_heatmaps(points, torch.empty(64, 64), 4) + 1e-9).log()
    partial_labels = points.clone()
    partial_labels[0, 1] = math.nan
    single_landmark_logits = (baseline.build_target_heatmaps(points[:, :1], logits, 4) + 1e-9).log()
    assert torch.isclose(
        baseline.compute_cross_entropy(logits, partial_labels, 4),
        baseline.compute_cross_entropy(single_landmark_logits, points[:, :1], 4),
        rtol=1e-3,
    )
    swapped_loss = baseline.compute_cross_entropy(logits, points.flip(1), 4)
    assert swapped_loss > 10 * baseline.compute_cross_entropy(logits, points, 4)


@pytest.mark.slow
def test_training_reduces_loss_and_landmark_error(tmp_path):
    torch.manual_seed(0)
    unet, (images, points) = baseline.BaselineUNet(1, downscale=4), generate_gaussians(32)
    history = fit_network(
        unet,
        lambda: unet.compute_losses(*generate_gaussians(4)),
        baseline.RECIPES[0].build_schedule(math.inf, 200),
        tmp_path,
    )
    assert (unet.eval()(images)[0] - points).norm(dim=2).mean() < 2
    assert history[-1]["entropy"] < history[0]["entropy"] / 2
