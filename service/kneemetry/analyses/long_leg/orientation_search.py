"""Search for the legs in a radiograph or a photo of unknown orientation."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kneemetry.analyses.long_leg import baseline, preprocessing, uncertainty
from kneemetry.analyses.long_leg.detection import FinderResult, LegDetection, detect_legs
from kneemetry.analyses.long_leg.joint_lines import refine_knee
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.rectification import generate_rectifications, may_be_photo
from kneemetry.analyses.long_leg.refinement import LandmarkRefiner, RefinedLeg
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Frame
from kneemetry.inference import Bundle

_PHOTO_ZOOM = 1.6
_PHOTO_RATIO_TOLERANCE = 1.3


class LegSearchResult(NamedTuple):
    """The legs that were detected and refined, and the image that their coordinates refer to."""

    radiograph: Radiograph
    """The image after rotation to head-up orientation and, for a photo, after rectification."""
    finder_result: FinderResult
    legs: list[RefinedLeg]


def search_orientations(frame: Frame, radiograph: Radiograph, bundle: Bundle) -> LegSearchResult:
    """Detect and refine the legs in the first orientation of `radiograph` that contains a confirmed leg.

    The stated orientation is tried first, then the rotations that make the long axis vertical. All four rotations are
    tried for a photo. Raise `UnsuitableError` if no orientation contains a leg.
    """
    is_photo = may_be_photo(frame)
    rotations = (0, 90, 270, 180) if is_photo else (0, 90, 270) if radiograph.size[0] > radiograph.size[1] else (0, 180)
    attempts = [(degrees, 1.0) for degrees in rotations]
    attempts[1:1] = [(0, _PHOTO_ZOOM)] if is_photo else []
    finder_results = []
    for degrees, zoom in attempts:
        rotated = radiograph.with_rotation(degrees)
        finder_result = detect_legs(rotated, bundle, zoom, _PHOTO_RATIO_TOLERANCE if is_photo else 1)
        finder_results.append(finder_result)
        for candidate, detections in _generate_candidates(frame, rotated, finder_result, bundle):
            refiner = LandmarkRefiner(candidate, detections.polarity, bundle)
            legs = bundle.map_parallel(partial(_locate_landmarks, refiner), detections.legs)
            if any(uncertainty.is_confirmed_leg(leg) for leg in legs):
                legs = [baseline.apply_baseline(leg, candidate, detections.polarity, bundle) for leg in legs]
                return LegSearchResult(candidate, detections, legs)
    visible_joints = [joint for side_joints in finder_results[0].visible_joints.values() for joint in side_joints]
    raise UnsuitableError(describe_missing_joints(visible_joints))


def _locate_landmarks(refiner: LandmarkRefiner, detection: LegDetection) -> RefinedLeg:
    leg = refiner.refine_leg(detection)
    knee = refine_knee(leg.regions["knee"], leg.detection.units_per_mm, refiner)
    return replace(leg, regions=leg.regions | {"knee": knee})


def _generate_candidates(
    frame: Frame, radiograph: Radiograph, finder_result: FinderResult, bundle: Bundle
) -> Iterator[tuple[Radiograph, FinderResult]]:
    """Yield each rectification of a photo with its detections. For any other image, yield the inputs unchanged."""
    rectified = None
    if finder_result.legs and may_be_photo(frame):
        for rectified in generate_rectifications(frame, radiograph, finder_result.legs):
            if (detections := detect_legs(rectified, bundle)).legs:
                film = rectified.remove_surroundings(detections.legs)
                yield film, detections if film is rectified else detect_legs(film, bundle)
    if rectified is None:
        yield radiograph, finder_result


def describe_missing_joints(joints: Collection[str]) -> str:
    """Return the rejection reason for an image in which only `joints` were detected."""
    missing = [joint for joint in preprocessing.JOINTS if joint not in joints]
    if not missing or not joints:
        return "No leg is shown from hip to ankle."
    return f"The leg is not shown from hip to ankle: no {' or '.join(missing)} was found."
