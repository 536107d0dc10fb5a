"""Training examples for the pose network: joints in stretched images, and rotated and flexed knees."""

from collections.abc import Sequence

import numpy as np

from kneemetry.analyses.long_leg import pose, preprocessing
from kneemetry.analyses.long_leg.preprocessing import CropRegion, FloatImage, Floats, build_affine, resample_image
from kneemetry_training.long_leg.checks.scenes import Scene
from kneemetry_training.long_leg.pseudo_labels import RealJoint
from kneemetry_training.long_leg.synthesis.body import SyntheticBody
from kneemetry_training.long_leg.synthesis.detector import simulate_storage
from kneemetry_training.long_leg.synthesis.knee_types import KneePose
from kneemetry_training.long_leg.synthesis.photos import simulate_photo_patch
from kneemetry_training.long_leg.synthesis.sprite_cache import SpriteCache

_REAL_FRACTION, _PHOTO_FRACTION = 0.35, 0.3
_CROPS_PER_SCENE = 3
_STRETCH_SD = 0.17


def sample_pose_examples(
    sprite_cache: SpriteCache, real_joints: Sequence[RealJoint], rng: np.random.Generator
) -> list[tuple[FloatImage, Floats]]:
    """Return crops of one joint with their `pose.PARAMETERS`. Only a synthetic knee has a rotation and a flexion."""
    angles = KneePose(np.nan, np.nan)
    real_joints = [joint for joint in real_joints if joint.region in pose.PITCHES_MM]
    if real_joints and rng.random() < _REAL_FRACTION:
        joint = real_joints[int(rng.integers(len(real_joints)))]
        region, scene = joint.region, Scene(joint, joint.joints[preprocessing.JOINTS.index(joint.region.name)])
    else:
        region = preprocessing.REGIONS[index := int(rng.integers(len(pose.PITCHES_MM)))]
        knee_type, knee_pose, posed_cache = sprite_cache.sample_posed(rng)
        body = SyntheticBody.sample_random(posed_cache, rng, {1: knee_type}, knee_pose)
        scene, angles = Scene(body, body.joints[index]), knee_pose if region is preprocessing.KNEE else angles
    pitch_mm = rng.uniform(0.9, 1.8)
    size = round(1.4 * pose.CROP_PIXELS * pose.PITCHES_MM[region] / pitch_mm)
    image = scene.render_view((size, size), pitch_mm, rng)
    image = simulate_storage(
        simulate_photo_patch(image, pitch_mm, rng) if rng.random() < _PHOTO_FRACTION else image, rng
    )
    return [_sample_crop(image, pitch_mm, region, angles, rng) for _ in range(_CROPS_PER_SCENE)]


def _sample_crop(
    image: FloatImage, pitch_mm: float, region: CropRegion, angles: KneePose, rng: np.random.Generator
) -> tuple[FloatImage, Floats]:
    stretch = float(np.clip(rng.normal(0, _STRETCH_SD), -0.45, 0.45))
    if rng.random() < 0.25:
        image = image[:, : round(len(image) / 2 + rng.uniform(35, 70) / pitch_mm)]
    to_stretched = build_affine(scale=(np.exp(stretch), 1)) @ build_affine(degrees=rng.normal(0, 3))
    units_per_mm = np.exp(rng.normal(0, 0.085)) / pitch_mm
    to_crop = pose.compute_pose_transform(region, rng.normal(0, 1.5, 2), units_per_mm, 1)
    crop = resample_image(image, to_crop @ to_stretched @ build_affine(-len(image) / 2), (pose.CROP_PIXELS,) * 2)
    return pose.prepare_pose_input(crop), np.array([stretch, *angles])
