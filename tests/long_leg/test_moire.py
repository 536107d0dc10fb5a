"""Tests of the suppression of moire in photos."""

import numpy as np
import pytest

from demo_films import load_demo_pixels
from kneemetry.analyses.long_leg.moire import suppress_moire

FILM = load_demo_pixels().astype(np.float32)
FILM += np.random.default_rng(0).normal(0, 1, FILM.shape).astype(np.float32)


@pytest.mark.parametrize("frequencies", [(0.6, 0.5), (-0.3, 0.9), (1.4, -0.4)])
def test_moire_is_removed_and_the_anatomy_is_kept(frequencies):
    rows, columns = np.indices(FILM.shape)
    phases = frequencies[0] * columns + frequencies[1] * rows + 2 * np.sin(rows / 90) * np.cos(columns / 70)
    moire = (4 * np.sin(phases)).astype(np.float32)
    assert (suppress_moire(FILM + moire) - FILM).std() < 0.3 * moire.std()


@pytest.mark.parametrize("pixels", [FILM, FILM[:100], np.zeros((200, 200), np.float32)], ids=["film", "small", "blank"])
def test_image_without_moire_is_unchanged(pixels):
    assert np.array_equal(suppress_moire(pixels), pixels)
