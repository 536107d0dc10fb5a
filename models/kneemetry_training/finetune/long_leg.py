"""Training examples from a site's long-leg cases, extracted with the service's preprocessing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from kneemetry.analyses.long_leg import baseline, preprocessing
from kneemetry.analyses.long_leg.laterality import sign_to_side
from kneemetry.analyses.long_leg.orientation_search import LegSearchResult, search_orientations
from kneemetry.analyses.long_leg.preprocessing import ANKLE, HIP, KNEE, SHAFT, CropRegion, apply_affine, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.refinement import RefinedLeg
from kneemetry.datasets import DataSetCase
from kneemetry.datasets.reader import check_landmark
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Series
from kneemetry.inference import Bundle
from kneemetry_training.engine.baseline import BaselineRecipe
from kneemetry_training.engine.sample_buffer import Example
from kneemetry_training.engine.trainer import Losses
from kneemetry_training.finetune.model_spec import Floats, ModelSpec, Rng, build_example
from kneemetry_training.long_leg.baseline import RECIPES
from kneemetry_training.long_leg.networks import RefinerNetwork, build_mixing_matrix

_SHAFTS = ("v2", "v9")
_PIXEL_MM = {
    name: region.pitch_mm
    for region in preprocessing.REGIONS
    for name in (_SHAFTS if region is SHAFT else region.landmarks)
}
_CHANNELS = {name: preprocessing.LANDMARKS.index("shaft" if name in _SHAFTS else name) for name in _PIXEL_MM}
_OFFSET_SDS_MM, _OFFSET_PROBABILITIES = (3.0, 12.0), (0.8, 0.2)
"""The larger offset simulates the first crop of a joint, which only the finder positions."""
_ROTATION_SD_DEGREES, _LOG_ZOOM_SD = 3.0, 0.05


@dataclass(frozen=True)
class PreparedLegCase:
    """The `PreparedCase` of one leg on a radiograph."""

    search_result: LegSearchResult
    leg: RefinedLeg
    labels: Mapping[str, Floats]
    """The labelled points, in the coordinates of `search_result.radiograph`."""

    @classmethod
    def from_case(cls, case: DataSetCase, series: Series, bundle: Bundle) -> PreparedLegCase:
        """Find the leg on the side that `case` states. Raise `UnsuitableError` if there is none."""
        frame, *other_frames = {check_landmark(series, name, landmark) for name, landmark in case.landmarks.items()}
        if other_frames:
            raise UnsuitableError("The landmarks of the case lie on more than one radiograph.")
        search_result = search_orientations(frame, Radiograph.from_frame(frame), bundle)
        labels = {
            name: search_result.radiograph.from_stored_point(np.array([point.x, point.y]))
            for name, point in case.landmarks.items()
        }
        legs = [leg for leg in search_result.legs if sign_to_side(leg.detection.lateral_sign) is case.side]
        if case.side is None:
            raise UnsuitableError("The case does not state its side.")
        if not legs:
            raise UnsuitableError(f"No {case.side} leg was found on the radiograph.")
        return cls(search_result, legs[0], {name: point for name, point in labels.items() if name in _CHANNELS})

    @property
    def label_distances_mm(self) -> dict[str, float]:
        """The distance of each label from the model's point. A shaft label may lie at any level, so only x counts."""
        offsets = {
            name: (point - self.leg.points[name]) * (1, name not in _SHAFTS) for name, point in self.labels.items()
        }
        return {name: math.hypot(*offset) / self.leg.detection.units_per_mm for name, offset in offsets.items()}

    @property
    def implants(self) -> Sequence[str]:
        return self.leg.implants

    def sample_crops(self, rng: Rng) -> Iterator[Example]:
        points = baseline.undo_knee_centring({**self.leg.points, **self.labels})
        hip, knee, ankle = points["v1"], (points["v4"] + points["v7"]) / 2, points["v10"]
        crop_specs = [
            (HIP, HIP.landmarks, hip, knee - hip),
            (KNEE, KNEE.landmarks, knee, ankle - hip),
            (ANKLE, ANKLE.landmarks, ankle, ankle - knee),
            (SHAFT, ("v2",), points["v2"], knee - hip),
            (SHAFT, ("v9",), points["v9"], ankle - knee),
        ]
        for region, names, centre, distal in crop_specs:
            if labelled := [name for name in names if name in self.labels]:
                view = self._sample_view(region, centre, distal, rng)
                crop = preprocessing.prepare_refiner_input(
                    self.search_result.radiograph.resample_view(view, (preprocessing.CROP_PIXELS,) * 2)
                )
                targets = {_CHANNELS[name]: apply_affine(view, points[name]) for name in labelled}
                yield build_example(
                    crop * np.float32(self.search_result.finder_result.polarity), targets, len(preprocessing.LANDMARKS)
                )

    def build_baseline_examples(self, recipe: BaselineRecipe, shape: tuple[int, int]) -> Iterator[Example]:
        image, to_view = baseline.prepare_baseline_input(
            self.search_result.radiograph, self.search_result.finder_result.polarity, self.leg.detection, shape
        )
        labelled = [(channel, name) for channel, name in enumerate(recipe.landmarks) if name in self.labels]
        if labelled:
            points = {channel: apply_affine(to_view, self.labels[name]) for channel, name in labelled}
            yield build_example(image, points, len(recipe.landmarks))

    def _sample_view(self, region: CropRegion, centre: Floats, distal: Floats, rng: Rng) -> Floats:
        """Return a crop transform around `centre` with a random offset, rotation and scale.

        A shaft landmark is defined on the centre row of its crop, so a shaft crop has only a horizontal offset.
        """
        detection = self.leg.detection
        rotated = apply_affine(build_affine(degrees=rng.normal(0, _ROTATION_SD_DEGREES)), distal)
        view = region.compute_crop_transform(
            centre,
            rotated,
            detection.units_per_mm * np.exp(rng.normal(0, _LOG_ZOOM_SD)),
            mirrored=detection.lateral_sign < 0,
        )
        offset = rng.normal(0, rng.choice(_OFFSET_SDS_MM, p=_OFFSET_PROBABILITIES), 2) * (1, region is not SHAFT)
        return np.asarray(build_affine(offset / region.pitch_mm) @ view)


def _compute_losses(refiner: nn.Module, images: Tensor, points: Tensor) -> Losses:
    assert isinstance(refiner, RefinerNetwork)
    return refiner.compute_landmark_losses(refiner.extract_features(images)[0], points)


LONG_LEG_SPEC = ModelSpec(
    PreparedLegCase.from_case,
    RefinerNetwork,
    RefinerNetwork.outputs,
    _compute_losses,
    _CHANNELS,
    _PIXEL_MM,
    RECIPES,
    implants=list(preprocessing.IMPLANTS),
    mixing=build_mixing_matrix(),
)
