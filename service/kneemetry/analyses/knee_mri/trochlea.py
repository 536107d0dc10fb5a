"""Trochlear shape and patellar alignment on axial MRI."""

import numpy as np

from kneemetry.analyses.knee_mri import surface_landmarks
from kneemetry.analyses.knee_mri.analysis import KneeAnalysis
from kneemetry.analyses.knee_mri.bone_registration import BonePose
from kneemetry.analyses.knee_mri.contract import (
    CONDYLES,
    COVERED_TROCHLEA,
    PROXIMAL_TROCHLEA,
    SULCUS,
    TUBEROSITY,
    TUBEROSITY_DEPTH_MM,
    WIDEST_PATELLA,
    LandmarkGroup,
    SliceClass,
    SliceFlag,
    Surface,
)
from kneemetry.analyses.knee_mri.groove_profile import GROOVE_SD_FACTOR, measure_groove_profile
from kneemetry.analyses.knee_mri.landmarks import LandmarkLocator
from kneemetry.analyses.knee_mri.laterality import UNKNOWN_SIDE_REASON
from kneemetry.analyses.knee_mri.levels import (
    VOTED_LEVEL_SD_MM,
    RefinementRegion,
    move_to_level,
    refine_regions,
    vote_for_level,
)
from kneemetry.analyses.knee_mri.slice_sampler import Floats
from kneemetry.analyses.knee_mri.surface_landmarks import (
    CONDYLE_HEIGHT_MM,
    CORTEX_HEIGHTS_MM,
    SurfacePoint,
    limit_sulcus_height,
)
from kneemetry.analyses.knee_mri.surfaces import SegmentedSlices
from kneemetry.imaging import Lps, Plane, Series
from kneemetry.measurements import Side
from kneemetry.measurements.report import GrooveSection

_LATERAL, _ANTERIOR = np.array([1.0, 0.0]), np.array([0.0, -1.0])
_BONE_GROOVE, _BUMP, _CRUCIATE = ("T3b", "T4b", "T5b"), ("B1", "B2", "B3"), ("PCL", "C1", "C2")
_CORTEX_Y_MM = -26
"""The approximate template y of the anterior cortex above the groove."""
_MIN_CORTEX_LENGTH_MM = 13
_CONDYLE_SHIFT_STEPS = 0.2
"""Shifts the slices of the condyles inferiorly, because the condyles become indistinct just above their level."""
_METAL_RANGE_MM, _METAL_LOG_ODDS = 8.0, 4.6
"""The log odds are those of 99%, because the coarse network also gives positive ones for some tibiae without metal."""
_FRAME_LEVEL_SD_MM, _INDISTINCT_SD_MM = 0.9, 1.8
_RIDGE_SD_MM, _EDGE_SD_MM = 0.8, 0.5
"""Additional errors of the medial ridge and the patellar edges. On new anatomy, the network underestimates them."""
_BUMP_SD_FACTOR, _CRUCIATE_SD_FACTOR, _CRUCIATE_SD_MM = 0.6, 0.9, 0.5
"""Calibrated on synthetic stacks."""


class TrochleaAnalysis(KneeAnalysis):
    name = "trochlea"
    plane = Plane.AXIAL
    slice_class = SliceClass.AXIAL
    slice_groups = (
        SULCUS.landmarks + _BONE_GROOVE,
        COVERED_TROCHLEA.landmarks,
        PROXIMAL_TROCHLEA.landmarks,
        CONDYLES.landmarks,
        WIDEST_PATELLA.landmarks,
        _CRUCIATE,
    )

    def accepts_companion(self, series: Series) -> bool:
        return series.modality == "MR" and series.plane in (Plane.SAGITTAL, Plane.CORONAL)

    def locate_landmarks(self, locator: LandmarkLocator, side: Side | None) -> list[GrooveSection]:
        if side is None:
            locator.reject_landmarks(locator.measurement_set.landmarks, UNKNOWN_SIDE_REASON)
            return []
        localization = locator.localization
        trochlea, condyles, patella, tuberosity = refine_regions(localization, locator.axes[0], _plan_regions(locator))
        proximal_height = _estimate_proximal_height(locator, trochlea)
        sulcus_height = limit_sulcus_height(proximal_height)
        locator.locate_group(CONDYLES, condyles, _get_level(locator, CONDYLE_HEIGHT_MM), _FRAME_LEVEL_SD_MM)
        locator.locate_group(SULCUS, trochlea, _get_level(locator, sulcus_height), _FRAME_LEVEL_SD_MM)
        _refine_sulcus(locator, trochlea, sulcus_height)
        locator.locate_group(PROXIMAL_TROCHLEA, trochlea, _get_level(locator, proximal_height), VOTED_LEVEL_SD_MM)
        patella_level = vote_for_level(localization, WIDEST_PATELLA, patella)
        locator.locate_group(WIDEST_PATELLA, patella, patella_level, VOTED_LEVEL_SD_MM)
        locator.locate_group(TUBEROSITY, tuberosity, _estimate_tuberosity_level(locator, tuberosity), VOTED_LEVEL_SD_MM)
        _refine_tuberosity(locator, tuberosity)
        _check_tuberosity_metal(locator)
        _check_geometry(locator)
        if tibia := locator.require_tibia(_CRUCIATE):
            _locate_cruciate(locator, tibia)
        profile = []
        if locator.require_landmarks(SULCUS.landmarks, _BONE_GROOVE + COVERED_TROCHLEA.landmarks + _BUMP):
            covered_height = _locate_groove(locator, trochlea, (sulcus_height, proximal_height))
            _locate_bump(locator, trochlea, (sulcus_height, proximal_height))
            profile = measure_groove_profile(locator, trochlea, sulcus_height, covered_height)
        _add_margins(locator)
        return profile


def _get_level(locator: LandmarkLocator, height: float) -> Lps:
    return locator.frame.pose.to_patient((0, 0, height))


def _plan_regions(locator: LandmarkLocator) -> list[RefinementRegion]:
    """Return the regions of the trochlea, the condyles, the patella and the tuberosity."""
    localization, pose = locator.localization, locator.frame.pose

    def estimate_points(group: LandmarkGroup, level: Lps) -> Floats:
        return move_to_level(localization.estimate_landmarks(group), level, locator.normal)

    proximal_level = vote_for_level(localization, PROXIMAL_TROCHLEA)
    sulcus_level = _get_level(locator, limit_sulcus_height(pose.to_template(proximal_level)[2]))
    condyle_level = _get_level(locator, CONDYLE_HEIGHT_MM) - _CONDYLE_SHIFT_STEPS * locator.stack.step * locator.normal
    return [
        RefinementRegion(np.vstack([estimate_points(SULCUS, level) for level in (sulcus_level, proximal_level)])),
        RefinementRegion(estimate_points(CONDYLES, condyle_level), 1.0),
        *(
            RefinementRegion(estimate_points(group, vote_for_level(localization, group)))
            for group in (WIDEST_PATELLA, TUBEROSITY)
        ),
    ]


def _estimate_proximal_height(locator: LandmarkLocator, trochlea: SegmentedSlices) -> float:
    """Return the height of the most proximal level with cartilage on the lateral facet.

    Joint fluid just above the trochlea can resemble cartilage, so the level is lowered until cartilage is seen.
    """
    level = vote_for_level(locator.localization, PROXIMAL_TROCHLEA, trochlea)
    offsets, log_odds = (
        trochlea.predictions.offsets,
        trochlea.predictions.flag_log_odds[:, SliceFlag.TROCHLEAR_CARTILAGE],
    )
    shifts = np.arange(0, 4, 0.25)
    has_cartilage = np.interp(level @ locator.stack.normal - shifts, offsets, log_odds) > 0
    return float(locator.frame.pose.to_template(level - shifts[has_cartilage.argmax()] * locator.stack.normal)[2])


def _refine_sulcus(locator: LandmarkLocator, trochlea: SegmentedSlices, height: float) -> None:
    """Average the sulcus landmarks with the extrema of the cartilage surface, which also replace indistinct ones."""
    pose, coarse_points = locator.frame.pose, locator.localization.estimate_landmarks(SULCUS)
    starts = np.array(
        [locator.points.get(name, point) for name, point in zip(SULCUS.landmarks, coarse_points, strict=True)]
    )
    groove = surface_landmarks.find_groove(
        trochlea, Surface.FEMORAL_CARTILAGE, pose, pose.to_template(starts)[:, 0], height
    )
    for name, (point, error) in zip(SULCUS.landmarks, groove, strict=True):
        if name in locator.indistinct:
            surface_point = SurfacePoint(point, error + _INDISTINCT_SD_MM * pose.axes[0])
            locator.add_surface_points({name: surface_point}, trochlea, 1)
        elif name in locator.points and locator.follows_surfaces and np.isfinite(point).all():
            locator.points[name] = (locator.points[name] + point) / 2


def _estimate_tuberosity_level(locator: LandmarkLocator, tuberosity: SegmentedSlices) -> Lps:
    """Return the level of the tuberosity, or the last slice if that can still be within the tendon's attachment."""
    level, normal = vote_for_level(locator.localization, TUBEROSITY, tuberosity), locator.stack.normal
    shortfall_mm = locator.stack.offsets[0] - level @ normal
    return level + normal * shortfall_mm if 0 < shortfall_mm <= TUBEROSITY_DEPTH_MM else level


def _refine_tuberosity(locator: LandmarkLocator, tuberosity: SegmentedSlices) -> None:
    """Average the lateral position of TT with the middle of the segmented tendon, and keep its distance to the bone."""
    if "TT" in locator.points and locator.follows_surfaces:
        point = locator.points["TT"]
        shifted = point + locator.axes[0] * surface_landmarks.find_tendon_offset(tuberosity, point, locator.axes) / 2
        before, after = tuberosity.sample_distances(Surface.TIBIA, np.array([point, shifted])).values
        locator.points["TT"] = shifted + locator.axes[1] * np.nan_to_num(after - before)


def _check_tuberosity_metal(locator: LandmarkLocator) -> None:
    """Reject TT if a slice near it shows metal. The refiner can miss the outline of a tibial screw beside it."""
    if "TT" in locator.points:
        predictions, offset = locator.coarse_surfaces.predictions, locator.points["TT"] @ locator.stack.normal
        is_near = np.abs(predictions.offsets - offset) <= _METAL_RANGE_MM
        if (predictions.flag_log_odds[is_near, SliceFlag.METAL] > _METAL_LOG_ODDS).any():
            locator.reject_landmarks(["TT"], f"Metal distorts the images at {TUBEROSITY.anatomy}.")


def _check_geometry(locator: LandmarkLocator) -> None:
    locator.check_distance("T2", "T1", _LATERAL, (25, 75))
    locator.check_distance("T1", "T3", _ANTERIOR, (35, 90))
    locator.check_distance("T2", "T5", _ANTERIOR, (35, 90))
    locator.check_distance("T4", "T3", _LATERAL, (8, 35))
    locator.check_distance("T5", "T4", _LATERAL, (2, 28))
    locator.check_distance("T7", "T6", _LATERAL, (6, 35))
    locator.check_distance("T3", "T6", None, (0, 12))
    locator.check_distance("PM", "PL", None, (22, 62))


def _locate_cruciate(locator: LandmarkLocator, tibia: BonePose) -> None:
    """Locate the PCL and the backs of the tibial condyles.

    Axial slices cut the condyles obliquely, so the direction of their line is averaged with that of the whole `tibia`.
    """
    surfaces = locator.coarse_surfaces
    points = surface_landmarks.find_cruciate_landmarks(surfaces, tibia)
    locator.add_surface_points(points, surfaces, _CRUCIATE_SD_FACTOR, _CRUCIATE_SD_MM)
    if locator.points.keys() >= {"C1", "C2"}:
        shift = tibia.axes[1] * ((locator.points["C1"] - locator.points["C2"]) @ tibia.axes[1]) / 4
        locator.points |= {"C1": locator.points["C1"] - shift, "C2": locator.points["C2"] + shift}


def _locate_groove(locator: LandmarkLocator, trochlea: SegmentedSlices, heights: tuple[float, float]) -> float:
    """Locate the groove on bone, and at the top of its cartilage cover within `heights`. Return the height of that."""
    pose = locator.frame.pose
    xs = pose.to_template(np.array([locator.points[name] for name in SULCUS.landmarks]))[:, 0]
    bone_groove = surface_landmarks.find_groove(trochlea, Surface.FEMUR, pose, xs, heights[0])
    locator.add_surface_points(dict(zip(_BONE_GROOVE, bone_groove, strict=True)), trochlea, GROOVE_SD_FACTOR)
    covered_height = surface_landmarks.find_covered_height(trochlea, pose, xs, heights)
    if locator.require_landmarks(["T7"], COVERED_TROCHLEA.landmarks):
        locator.locate_group(COVERED_TROCHLEA, trochlea, _get_level(locator, covered_height), VOTED_LEVEL_SD_MM)
    locator.check_distance("D4", "D3", _LATERAL, (8, 35))
    locator.check_distance("D5", "D4", _LATERAL, (2, 28))
    return covered_height


def _locate_bump(locator: LandmarkLocator, trochlea: SegmentedSlices, heights: tuple[float, float]) -> None:
    """Locate the anterior cortex, and the bump of the groove within `heights`."""
    pose, stack = locator.frame.pose, locator.stack
    x = pose.to_template(locator.points["T4"])[0]
    top_height = (stack.offsets[-1] - pose.to_patient((x, _CORTEX_Y_MM, 0)) @ stack.normal) / (
        pose.axes[2] @ stack.normal
    )
    lower, upper = np.minimum(CORTEX_HEIGHTS_MM, top_height / pose.scale).tolist()
    if upper - lower < _MIN_CORTEX_LENGTH_MM:
        locator.reject_landmarks(_BUMP, "The series does not cover the femoral cortex above the trochlea.")
        return
    # The refiner resolves the fossa above the trochlea, but was not trained on the shaft.
    region = RefinementRegion(pose.to_patient([(0, _CORTEX_Y_MM, lower)]), 0.8)
    (fossa,) = refine_regions(locator.localization, locator.axes[0], [region])
    cortex = {"B1": (fossa, lower), "B2": (locator.coarse_surfaces, upper)}
    for name, (slices, height) in cortex.items():
        point = surface_landmarks.find_cortex_point(slices, pose, x, height)
        locator.add_surface_points({name: point}, slices, _BUMP_SD_FACTOR)
    if locator.require_landmarks(list(cortex), ["B3"]):
        line = np.array([locator.points[name] for name in cortex])
        locator.add_surface_points({"B3": surface_landmarks.find_bump(trochlea, pose, x, heights, line)}, trochlea, 1)
        # Each point moves along the line onto a slice, because its height is part of the measurement.
        direction = (line[1] - line[0]) / ((line[1] - line[0]) @ stack.normal)
        for name, point in zip(cortex, line, strict=True):
            locator.points[name] = point + direction * (
                stack.offsets[stack.locate_point(point)[0]] - point @ stack.normal
            )


def _add_margins(locator: LandmarkLocator) -> None:
    for groove in (SULCUS.landmarks, _BONE_GROOVE, COVERED_TROCHLEA.landmarks):
        _, floor, medial = groove
        locator.correlate_errors(groove)
        if floor in locator.points and medial in locator.points:
            locator.add_directional_error(medial, locator.points[floor] - locator.points[medial], _RIDGE_SD_MM)
    locator.correlate_errors(PROXIMAL_TROCHLEA.landmarks)
    for edge in WIDEST_PATELLA.landmarks:
        locator.add_directional_error(edge, _ANTERIOR @ locator.axes, _EDGE_SD_MM)
