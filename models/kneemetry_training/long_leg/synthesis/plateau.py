"""The tibial plateau: its surface detail, which the smooth source meshes lack, and its landmarks."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from kneemetry.analyses.long_leg.preprocessing import Floats
from kneemetry_training.long_leg.synthesis.projection import ClosedMesh
from kneemetry_training.long_leg.synthesis.warps import displace_locally
from kneemetry_training.smoothstep import smoothstep

_LANDMARK_FRACTIONS = {"v8": 0.21, "v6": 0.79}
"""The landmark positions as fractions of the plateau width, measured from the medial edge."""
_INVISIBLE_RIM_MM = 0.8
"""The width of the outer rim that is too thin to be visible in a radiograph."""


def compute_top_mask(tibia: ClosedMesh) -> NDArray[np.bool_]:
    """Return the mask of the vertices that lie on the proximal surface of the unposed `tibia`."""
    return np.asarray((tibia.compute_vertex_normals()[:, 1] < -0.5) & (tibia.vertices[:, 1] < 10))


def deform_plateau(tibia: ClosedMesh, top_mask: NDArray[np.bool_], rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return the vertices of `tibia` with a random plateau at the origin, and the groove point between its spines."""
    points, surface = tibia.vertices.copy(), tibia.vertices[top_mask]
    outer = surface[np.abs(surface[:, 0]) > 13]
    level, posterior_slope = np.linalg.lstsq(np.c_[np.ones(len(outer)), outer[:, 2]], outer[:, 1], rcond=None)[0]
    groove = np.array([rng.normal(0, 1.3), 0, outer[:, 2].mean() + rng.normal(2, 2)])
    x, _, z = (np.vstack([surface, groove]) - groove).T
    heights = level + posterior_slope * (z + groove[2]) + _sample_height_field(x, z, rng)
    shifts = rng.uniform(0.8, 1) * 10 * np.tanh((heights[:-1] - surface[:, 1]) / 10)
    proximal_mask = points[:, 1] < 40
    distances, nearest = KDTree(surface).query(points[proximal_mask], 6)
    weights = 1 / (distances + 0.05) ** 2
    points[proximal_mask, 1] += (shifts[nearest] * weights).sum(1) / weights.sum(1) * smoothstep(distances[:, 0], 22, 0)
    groove_indices = np.hypot(*(surface - groove)[:, ::2].T).argsort()[:4]
    groove[1] = points[top_mask][groove_indices, 1].mean()
    if rng.random() < 0.45:
        for side in (-1, 1):
            osteophyte_mm, edge = rng.uniform(0, 5), surface[(side * surface[:, 0]).argmax()] + (2 * side, 1, 0)
            points = displace_locally(
                points, edge, (4, 3, 14), (side * osteophyte_mm, rng.uniform(-0.5, 0.2) * osteophyte_mm, 0)
            )
    return points, groove


def _sample_height_field(x: Floats, z: Floats, rng: np.random.Generator) -> Floats:
    """Return the distal offsets of the plateau from a plane at (`x`, `z`).

    The medial plateau is concave, the lateral plateau is flat or convex, and the eminence lies between them.
    """
    spine_offset, height = rng.uniform(4, 7), rng.uniform(5, 11.5)
    sides = []
    for side, concavity in ((-1, rng.uniform(0.8, 3.2)), (1, rng.uniform(-2.6, 0.8))):
        outward = side * x
        base_height = rng.normal(-0.4 * side, 0.7) + rng.normal(0, 0.03) * z - concavity * np.tanh((z / 20) ** 2) * 1.3
        base_height -= rng.uniform(-0.8, 3.2) * ((outward - rng.uniform(18, 25)).clip(0) / 14) ** 2
        flank = np.exp(-(np.hypot((outward - spine_offset).clip(0), 1.2) - 1.2) / rng.uniform(3.5, 8))
        spine = (height + rng.normal(-0.3 * side, 1)) * np.exp(-0.5 * ((z - 2 * side) / rng.uniform(7, 12)) ** 2)
        sides.append(base_height - spine * flank)
    lateral = smoothstep(x, -spine_offset, spine_offset)
    groove = (
        rng.uniform(0.5, 5)
        * smoothstep(np.abs(x), spine_offset, rng.uniform(0, 0.5) * spine_offset)
        * np.exp(-0.5 * (z / 12) ** 2)
    )
    end_slopes = smoothstep(np.abs(x), 16, 4) * (3 * smoothstep(z, -10, -28) + 6 * smoothstep(z, 9, 24))
    return np.asarray(sides[0] * (1 - lateral) + sides[1] * lateral + groove + end_slopes)


def find_plateau_landmarks(
    tibia: ClosedMesh, top_mask: NDArray[np.bool_], initial_landmarks: Mapping[str, Floats]
) -> dict[str, Floats]:
    """Return the joint-line points (v8, v6) of the posed `tibia`, and its projected edges on that line (EM, EL)."""
    faces = top_mask[tibia.faces].all(axis=1)
    centres, areas = tibia.vertices[tibia.faces[faces]].mean(axis=1), np.abs(tibia.compute_face_normals()[faces, 1])
    joint_line = {name: initial_landmarks[name][:2] for name in _LANDMARK_FRACTIONS}
    for _ in range(3):  # The joint line and the edges depend on each other, so iterate.
        medial, lateral = _find_plateau_edges(tibia, joint_line["v8"], joint_line["v6"])
        xs = {name: medial[0] + fraction * (lateral[0] - medial[0]) for name, fraction in _LANDMARK_FRACTIONS.items()}
        joint_line = {name: _find_dense_line_point(centres, areas, x) for name, x in xs.items()}
    medial, lateral = _find_plateau_edges(tibia, joint_line["v8"], joint_line["v6"])
    return joint_line | {"EM": medial, "EL": lateral}


def _find_plateau_edges(tibia: ClosedMesh, medial: Floats, lateral: Floats) -> tuple[Floats, Floats]:
    direction = (lateral - medial) / np.linalg.norm(lateral - medial)
    offsets = tibia.vertices[:, :2] - medial
    positions = (offsets @ direction)[offsets @ (-direction[1], direction[0]) < 4]
    start, end = positions.min() + _INVISIBLE_RIM_MM, positions.max() - _INVISIBLE_RIM_MM
    return medial + direction * start, medial + direction * end


def _find_dense_line_point(centres: Floats, areas: Floats, x: float) -> Floats:
    """Return the point at `x` where the beam path along the surface is longest. Readers mark this dense line."""
    dx, levels, depths = (centres - (x, 0, 0)).T
    weights = areas * np.exp(-0.5 * (dx / 3) ** 2) + 1e-12
    weights *= np.exp(-0.5 * ((depths - np.average(depths, weights=weights)) / 13) ** 2)
    terms = np.c_[dx, np.ones(len(dx)), depths, depths**2]
    slope = np.linalg.lstsq(terms * np.sqrt(weights)[:, None], levels * np.sqrt(weights), rcond=None)[0][0]
    levels = levels - slope * dx
    ys = np.average(levels, weights=weights) + np.arange(-6, 6.01, 0.1)
    density = np.exp(-0.5 * ((ys[:, None] - levels) / 0.6) ** 2) @ weights
    return np.array([x, np.average(ys, weights=(density / density.max()) ** 3)])
