"""Refinement of the landmarks of a leg on high-resolution crops, with an uncertainty for each landmark."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, islice
from typing import NamedTuple

import numpy as np

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.detection import LegDetection
from kneemetry.analyses.long_leg.preprocessing import (
    ANKLE,
    HIP,
    KNEE,
    SHAFT,
    CropRegion,
    FloatImage,
    Floats,
    apply_affine,
    build_affine,
)
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.inference import Bundle
from kneemetry.measurements.geometry import DegenerateError

MIN_PROBABILITY = MIN_MASS = 0.5
_CROP_CENTRE = preprocessing.CROP_PIXELS / 2
_TTA_TRANSFORMS = [
    build_affine(np.add(shift, _CROP_CENTRE), degrees, scale) @ build_affine(-_CROP_CENTRE)
    for shift, degrees, scale in (((2, 1), 3, 1.05), ((-1, 2), -3, 0.95))
]
"""Test-time augmentation (TTA). The result is the median of three crops, and their variance adds to its error."""
_SHAFT_LANDMARKS = {"femur": "v2", "tibia": "v9"}
_SHAFT_LATERAL_MM = 20.0
_CENTRING_TOLERANCE_MM = 10.0


@dataclass(frozen=True)
class LandmarkEstimate:
    """The position and the uncertainty of one landmark."""

    point: Floats
    """The position in radiograph coordinates."""
    sd_mm: Floats
    """The standard deviations perpendicular and parallel to the leg."""
    mass: float
    """The probability mass of the heatmap near `point`."""


@dataclass(frozen=True)
class RegionPrediction:
    """The refiner's prediction for one region."""

    landmarks: dict[str, LandmarkEstimate]
    joint_probability: float
    """The probability that the crop shows the expected joint. It is 1 for a shaft, which is not classified."""
    implant_probabilities: dict[str, float]
    """The probability of each implant type of this joint."""

    @property
    def centre(self) -> Floats:
        return np.asarray(np.mean([estimate.point for estimate in self._centre_estimates], axis=0))

    @property
    def confidence(self) -> float:
        scores = (estimate.mass / float(np.linalg.norm(estimate.sd_mm)) for estimate in self._centre_estimates)
        return self.joint_probability * min(scores)

    @property
    def _centre_estimates(self) -> list[LandmarkEstimate]:
        return [estimate for name, estimate in self.landmarks.items() if name in preprocessing.CENTRE_LANDMARKS]


@dataclass(frozen=True)
class RefinedLeg:
    """A detected leg with the refiner's predictions."""

    detection: LegDetection
    regions: dict[str, RegionPrediction]
    """The predictions for the hip, knee, ankle, femur and tibia."""

    @cached_property
    def landmarks(self) -> dict[str, LandmarkEstimate]:
        return {
            name: estimate for prediction in self.regions.values() for name, estimate in prediction.landmarks.items()
        }

    @cached_property
    def points(self) -> dict[str, Floats]:
        """The landmark positions. Only landmarks with at least `MIN_MASS` are used to adjust the knee centres."""
        confident = {name: estimate.point for name, estimate in self.landmarks.items() if estimate.mass >= MIN_MASS}
        with suppress(DegenerateError):
            confident = preprocessing.adjust_knee_centres(confident)
        return {name: estimate.point for name, estimate in self.landmarks.items()} | confident

    @cached_property
    def implants(self) -> list[str]:
        """The most probable implant type of each joint that has an implant."""
        per_joint = (
            prediction.implant_probabilities
            for prediction in self.regions.values()
            if prediction.joint_probability >= MIN_PROBABILITY
        )
        return [
            max(probabilities, key=probabilities.__getitem__)
            for probabilities in per_joint
            if max(probabilities.values(), default=0) >= MIN_PROBABILITY
        ]


class CropSpec(NamedTuple):
    """The region, position and direction of one refiner crop."""

    region: CropRegion
    leg: LegDetection
    joint_point: Floats
    distal: Floats
    """The direction, in radiograph coordinates, that points down in the crop."""

    @property
    def transform(self) -> Floats:
        return self.region.compute_crop_transform(
            self.joint_point, self.distal, self.leg.units_per_mm, mirrored=self.leg.lateral_sign < 0
        )


class _CropPrediction(NamedTuple):
    """The refiner's outputs for one crop."""

    transform: Floats
    """The transform from radiograph coordinates to the crop."""
    outputs: Mapping[str, FloatImage]


@dataclass(frozen=True)
class LandmarkRefiner:
    """Runs the refiner network of `bundle` on crops of `radiograph`."""

    radiograph: Radiograph
    polarity: int
    bundle: Bundle

    def refine_leg(self, detection: LegDetection) -> RefinedLeg:
        """Centre a crop on each joint of `detection`, add two TTA crops, then locate the shafts."""
        candidate_groups = [[spec, *_build_alternative_specs(spec)] for spec in _build_joint_specs(detection)]
        centred = iter(self._centre_crops([spec for specs in candidate_groups for spec in specs]))
        best = [max(islice(centred, len(specs)), key=lambda pair: pair[0].confidence) for specs in candidate_groups]
        detection = _update_joint_centres(detection, [prediction for prediction, _ in best])

        specs = _build_joint_specs(detection)
        transforms = [tta_transform @ spec.transform for spec in specs for tta_transform in _TTA_TRANSFORMS]
        tta_crops = batched(self._predict_crops(transforms), len(_TTA_TRANSFORMS), strict=True)
        joints = {
            spec.region.name: _combine_crops(spec.region, spec.transform, [first_crop, *crops])
            for spec, (_, first_crop), crops in zip(specs, best, tta_crops, strict=True)
        }
        detection = _update_joint_centres(detection, joints.values())

        shafts = zip(_SHAFT_LANDMARKS.items(), self._centre_crops(_build_shaft_specs(detection)), strict=True)
        bones = {
            bone: replace(prediction, landmarks={name: prediction.landmarks["shaft"]})
            for (bone, name), (prediction, _) in shafts
        }
        return RefinedLeg(detection, joints | bones)

    def predict_region(self, region: CropRegion, transform: Floats, *, use_tta: bool) -> RegionPrediction:
        """Return the prediction for the crop of `region` that `transform` defines."""
        transforms = [transform, *(tta_transform @ transform for tta_transform in _TTA_TRANSFORMS if use_tta)]
        return _combine_crops(region, transform, self._predict_crops(transforms))

    def _centre_crops(self, specs: Sequence[CropSpec]) -> list[tuple[RegionPrediction, _CropPrediction]]:
        """Move each crop to its predicted centre until it is within `_CENTRING_TOLERANCE_MM`, at most three times."""
        latest, pending = dict[int, tuple[RegionPrediction, _CropPrediction]](), dict(enumerate(specs))
        for _ in range(3):
            crops = self._predict_crops([spec.transform for spec in pending.values()])
            for (index, spec), crop in zip(list(pending.items()), crops, strict=True):
                prediction = _combine_crops(spec.region, crop.transform, [crop])
                latest[index], pending[index] = (prediction, crop), spec._replace(joint_point=prediction.centre)
                if np.abs(prediction.centre - spec.joint_point).max() < _CENTRING_TOLERANCE_MM * spec.leg.units_per_mm:
                    del pending[index]
        return list(latest.values())

    def _predict_crops(self, transforms: Sequence[Floats]) -> list[_CropPrediction]:
        if not transforms:
            return []
        outputs = self.bundle.run_network("refiner", np.stack(self.bundle.map_parallel(self._extract_crop, transforms)))
        return [
            _CropPrediction(transform, {name: rows[index] for name, rows in outputs.items()})
            for index, transform in enumerate(transforms)
        ]

    def _extract_crop(self, transform: Floats) -> FloatImage:
        crop = self.radiograph.resample_view(transform, (preprocessing.CROP_PIXELS,) * 2)
        return preprocessing.prepare_refiner_input(crop) * np.float32(self.polarity)


def _combine_crops(region: CropRegion, transform: Floats, crops: Sequence[_CropPrediction]) -> RegionPrediction:
    """Merge the predictions of `crops`. The median and the variance are computed in the frame of `transform`."""
    outputs = {name: np.array([crop.outputs[name] for crop in crops]) for name in crops[0].outputs}
    points = np.array(
        [
            apply_affine(transform @ preprocessing.invert_matrix(crop.transform), crop.outputs["points"])
            for crop in crops
        ]
    )
    sds = np.sqrt(np.mean(outputs["spreads"] ** 2, axis=0) + points.var(axis=0)) * region.pitch_mm
    radiograph_points = apply_affine(preprocessing.invert_matrix(transform), np.median(points, axis=0))
    masses = outputs["masses"].mean(axis=0)
    rows = {name: preprocessing.LANDMARKS.index(name) for name in region.landmarks}
    findings = dict(zip(preprocessing.FINDINGS, outputs["findings"].mean(axis=0).tolist(), strict=True))
    landmarks = {
        name: LandmarkEstimate(radiograph_points[row], sds[row], float(masses[row])) for name, row in rows.items()
    }
    implants = {name: findings[name] for name, joint in preprocessing.IMPLANTS.items() if joint is region}
    return RegionPrediction(landmarks, findings.get(region.name, 1.0), implants)


def _build_joint_specs(leg: LegDetection) -> list[CropSpec]:
    hip, knee, ankle = leg.joints
    return [
        CropSpec(HIP, leg, hip, knee - hip),
        CropSpec(KNEE, leg, knee, ankle - hip),
        CropSpec(ANKLE, leg, ankle, ankle - knee),
    ]


def _build_alternative_specs(spec: CropSpec) -> list[CropSpec]:
    return [spec._replace(joint_point=point) for point in spec.leg.alternatives.get(spec.region.name, ())]


def _build_shaft_specs(leg: LegDetection) -> list[CropSpec]:
    (hip, knee, ankle) = leg.joints
    lateral_offset = np.array([leg.lateral_sign * _SHAFT_LATERAL_MM * leg.units_per_mm, 0])
    return [
        CropSpec(SHAFT, leg, (hip + knee) / 2 + lateral_offset, knee - hip),
        CropSpec(SHAFT, leg, (knee + ankle) / 2, ankle - knee),
    ]


def _update_joint_centres(leg: LegDetection, joints: Iterable[RegionPrediction]) -> LegDetection:
    return replace(leg, joints=np.array([prediction.centre for prediction in joints]))
