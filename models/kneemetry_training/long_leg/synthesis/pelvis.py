"""Synthesis of the bones that have no measurement landmarks: the left half of the pelvis, and the patella."""

import numpy as np

from kneemetry_training.long_leg.synthesis.anatomy import LegAnatomy
from kneemetry_training.long_leg.synthesis.attenuation import AttenuationMap
from kneemetry_training.long_leg.synthesis.projection import ProjectionGrid
from kneemetry_training.long_leg.synthesis.sprite import PITCH_MM, BoneSprite
from kneemetry_training.long_leg.synthesis.warps import (
    blend_points,
    displace_locally,
    perturb_points,
    rotate_externally,
    rotate_points,
)
from kneemetry_training.smoothstep import smoothstep

SOCKET_RADIUS_MM = 27.0


def sample_pelvis_sprite(anatomy: LegAnatomy, rng: np.random.Generator) -> BoneSprite:
    """Sample a left hemipelvis with a spherical socket of `SOCKET_RADIUS_MM` around landmark `hip`.

    The midline is x = 0.
    """
    template = anatomy.pelvis
    points = perturb_points(perturb_points(template.sample_shape(rng), rng, 120, 1.8), rng, 35, 0.5)
    hip = template.get_landmark("hip", points)
    points = displace_locally(points, hip + np.array([20, -24, 0]), (9, 9, 20), (rng.uniform(-2, 6), 0, 0))
    offsets = points - hip
    distance = np.linalg.norm(offsets, axis=1) + 1e-6
    points = blend_points(points, hip + offsets * (SOCKET_RADIUS_MM / distance)[:, None], smoothstep(distance, 34, 28))
    roof = (smoothstep(distance, 34, 29) * smoothstep(-offsets[:, 1] / distance, 0.1, 0.8))[template.bones["pelvis"][0]]
    points = rotate_externally(rotate_points(np.vstack([points, hip]), "x", rng.normal(-6, 9)), rng.normal(0, 4))
    grid = ProjectionGrid.from_points(points, 1.5 * PITCH_MM)
    attenuation_map = AttenuationMap(grid, rng)
    cortex = rng.uniform(0.4, 1.3) + roof * rng.uniform(0.2, 1.5)
    attenuation_map.add_bone(
        template.get_mesh("pelvis", points), cortex, rng.uniform(0.6, 1.2), roof * rng.uniform(1, 5)
    )
    return BoneSprite.from_attenuation(
        (attenuation_map.attenuation * smoothstep(attenuation_map.x, -3, 3)).astype(np.float32),
        grid,
        {"hip": points[-1]},
    )


def sample_patella_sprite(anatomy: LegAnatomy, rng: np.random.Generator) -> BoneSprite:
    """Sample a patella that is centred on the origin, and project it."""
    points = perturb_points(anatomy.patella.sample_shape(rng), rng, 50, 1.0)
    attenuation_map = AttenuationMap(ProjectionGrid.from_points(points, PITCH_MM), rng)
    attenuation_map.add_bone(anatomy.patella.get_mesh("patella", points), rng.uniform(0.2, 1.0), rng.uniform(0.8, 1.8))
    return BoneSprite.from_attenuation(attenuation_map.attenuation, attenuation_map.grid, {})
