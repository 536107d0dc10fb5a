"""A pixel grid positioned in world coordinates."""

import numpy as np

from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, apply_affine, get_corners, invert_matrix
from kneemetry_training.long_leg.synthesis.sprite import sample_smooth_noise


class WorldCanvas:
    """An image grid whose arrays `x` and `y` give the world position of each pixel centre in millimetres."""

    def __init__(self, to_pixels: Floats, shape: tuple[int, int]) -> None:
        self.to_pixels, self.shape = to_pixels, shape
        self.pitch = float(abs(np.linalg.det(to_pixels)) ** -0.5)
        to_world = invert_matrix(to_pixels)
        rows, columns = (np.arange(count, dtype=np.float32) + 0.5 for count in shape)
        self.x, self.y = (a * columns + b * rows[:, None] + c for a, b, c in to_world[:2].astype(np.float32))
        world_corners = apply_affine(to_world, get_corners(shape))
        self.left, self.top = world_corners.min(axis=0).tolist()
        self.right, self.bottom = world_corners.max(axis=0).tolist()

    def create_zeros(self) -> FloatImage:
        return np.zeros(self.shape, np.float32)

    def sample_noise(self, rng: np.random.Generator, height_mm: float, width_mm: float) -> FloatImage:
        """Return smooth noise whose feature size is `height_mm` by `width_mm`, and at least one pixel."""
        return sample_smooth_noise(rng, self.shape, max(1.0, height_mm / self.pitch), max(1.0, width_mm / self.pitch))

    def render_line(self, distance: FloatImage, width_mm: float) -> FloatImage:
        """Return the fraction of each pixel that a band of `width_mm`, centred on `distance` = 0, covers."""
        half_extent = (width_mm + self.pitch) / 2
        return np.asarray(((half_extent - np.abs(distance)) / self.pitch).clip(0, min(1.0, width_mm / self.pitch)))
