"""Smooth deformations of point arrays. Landmarks in the same array as a bone's vertices move with the bone."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from kneemetry.analyses.long_leg.preprocessing import Floats
from kneemetry_training.smoothstep import smoothstep


def rotate_points(points: Floats, axis: str, degrees: float, pivot: ArrayLike = 0.0) -> Floats:
    """Rotate `points` by `degrees` about the coordinate axis `axis` through `pivot`."""
    centre = np.asarray(pivot, float)
    return np.asarray((points - centre) @ Rotation.from_euler(axis, degrees, degrees=True).as_matrix().T + centre)


def rotate_externally(points: Floats, degrees: Floats | float) -> Floats:
    """Rotate `points` about the y axis, moving the lateral side posteriorly. One angle per point gives a torsion."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    x, y, z = points.T
    return np.stack([x * cos - z * sin, y, x * sin + z * cos], axis=1)


def displace_locally(points: Floats, centre: ArrayLike, widths: ArrayLike, shift: ArrayLike) -> Floats:
    """Move `points` by `shift`, weighted by a Gaussian at `centre` with the standard deviations `widths`."""
    offsets = (points - np.asarray(centre)) / np.asarray(widths)
    weights = np.exp(-0.5 * np.einsum("ij,ij->i", offsets, offsets).clip(max=60))
    return np.asarray(points + weights[:, None] * np.asarray(shift))


def blend_points(points: Floats, moved: Floats, weights: Floats) -> Floats:
    """Interpolate linearly from `points` (weight 0) to `moved` (weight 1)."""
    return points + (moved - points) * weights[:, None]


def bend_shaft(points: Floats, degrees: float, start: float, end: float) -> Floats:
    """Rotate the points beyond y = `end` by `degrees` in the frontal plane. Points before y = `start` do not move."""
    return blend_points(
        points, rotate_points(points, "z", degrees, (0, (start + end) / 2, 0)), smoothstep(points[:, 1], start, end)
    )


def perturb_points(points: Floats, rng: np.random.Generator, wavelength: float, amplitude: float) -> Floats:
    """Add a random sum of sinusoidal displacements, with the approximate `wavelength` and `amplitude` in
    millimetres.
    """
    waves = np.sin((points @ rng.normal(0, 3.6 / wavelength, (3, 6)) + rng.uniform(0, 7, 6)).astype(np.float32))
    return np.asarray(points + waves @ rng.normal(0, amplitude / 1.7, (6, 3)))


def tilt_beam(points: Floats, slope: Floats | float) -> Floats:
    """Shear `points` to simulate an inclined beam. A positive `slope` projects posterior points more distally."""
    return np.stack([points[:, 0], points[:, 1] + slope * points[:, 2], points[:, 2]], axis=1)


def transform_to_frame(points: Floats, origin: Floats, distal: Floats, lateral: Floats) -> Floats:
    """Return `points` in the orthonormal frame at `origin` whose y axis is `distal` and whose x axis is near
    `lateral`.
    """
    y = distal / np.linalg.norm(distal)
    x = lateral - y * (lateral @ y)
    x /= np.linalg.norm(x)
    return np.asarray((points - origin) @ np.stack([x, y, np.cross(x, y)]).T)


def fit_sphere(points: Floats) -> tuple[Floats, float]:
    """Return the centre and radius of the least-squares sphere through `points`."""
    solution = np.linalg.lstsq(np.c_[2 * points, np.ones(len(points))], (points**2).sum(axis=1), rcond=None)[0]
    return solution[:3], float(np.sqrt(solution[3] + solution[:3] @ solution[:3]))
