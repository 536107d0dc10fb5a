"""Patellar height and tibial slope on sagittal MRI."""

import numpy as np

from kneemetry.analyses.knee_mri.analysis import KneeAnalysis
from kneemetry.analyses.knee_mri.bone_registration import BonePose
from kneemetry.analyses.knee_mri.contract import LONGEST_PATELLA, TENDON, TROCHLEA, SliceClass
from kneemetry.analyses.knee_mri.landmarks import LandmarkLocator
from kneemetry.analyses.knee_mri.laterality import UNKNOWN_SIDE_REASON
from kneemetry.analyses.knee_mri.levels import (
    VOTED_LEVEL_SD_MM,
    RefinementRegion,
    move_to_level,
    refine_regions,
    vote_for_level,
)
from kneemetry.analyses.knee_mri.surface_landmarks import SLOPE_PLANES_MM, find_slope_landmarks, has_cartilage_gap
from kneemetry.analyses.knee_mri.surfaces import SegmentedSlices
from kneemetry.imaging import Lps, Plane
from kneemetry.measurements import Side
from kneemetry.measurements.report import GrooveSection

_INFERIOR = np.array([0.0, 1.0])
_SLOPE_LANDMARKS = ("S1", "S2", "S3", "S4", "S5", "S6")
_CARTILAGE_END_SD_MM, _APEX_SD_MM = 1.0, 0.6
"""Additional errors of P3 and P4. The cartilage tapers, and a thick slice rounds the apex."""
_SLOPE_SD_FACTOR = 0.78
"""Calibrated on synthetic stacks."""


class PatellarHeightAnalysis(KneeAnalysis):
    name = "patellar-height"
    plane = Plane.SAGITTAL
    slice_class = SliceClass.SAGITTAL
    slice_groups = (
        LONGEST_PATELLA.landmarks + TROCHLEA.landmarks,
        TENDON.landmarks,
        ("S1", "S2"),
        ("S3", "S4"),
        ("S5", "S6"),
    )

    def locate_landmarks(self, locator: LandmarkLocator, side: Side | None) -> list[GrooveSection]:
        _locate_patellar_landmarks(locator)
        locator.check_distance("P1", "P4", _INFERIOR, (20, 65))
        locator.check_distance("P1a", "P2", _INFERIOR, (12, 50))
        locator.check_distance("P1", "P1a", None, (0, 14))
        locator.check_distance("P4", "P5", _INFERIOR, (8, 95))
        locator.check_distance("P6", "P5", _INFERIOR, (5, 50))
        locator.check_distance("P3", "P6", _INFERIOR, (18, 70))
        locator.add_directional_error("P3", _INFERIOR @ locator.axes, _CARTILAGE_END_SD_MM)
        locator.add_directional_error("P4", _INFERIOR @ locator.axes, _APEX_SD_MM)
        if side is None:
            locator.reject_landmarks(_SLOPE_LANDMARKS, UNKNOWN_SIDE_REASON)
        elif tibia := locator.require_tibia(_SLOPE_LANDMARKS):
            surfaces = _segment_slope_planes(locator, tibia)
            locator.add_surface_points(find_slope_landmarks(surfaces, tibia), surfaces, _SLOPE_SD_FACTOR)
        return []


def _segment_slope_planes(locator: LandmarkLocator, tibia: BonePose) -> SegmentedSlices:
    """Return the coarse segmentation, with the slices on both sides of each plane of the slope landmarks."""
    stack = locator.stack
    targets = tibia.to_patient([(x, 0, -5) for x in SLOPE_PLANES_MM]) @ stack.normal
    is_adjacent = (np.abs(stack.offsets[:, None] - targets) < stack.step).any(1)
    return SegmentedSlices(stack, locator.localization.extend_predictions(np.flatnonzero(is_adjacent).tolist()))


def _locate_patellar_landmarks(locator: LandmarkLocator) -> None:
    """Locate P1 to P6. P3 is in the plane of the patella, unless that plane is lateral to the trochlea."""
    localization, normal = locator.localization, locator.normal

    def select_medial(*levels: Lps) -> Lps:
        return min(levels, key=lambda level: float(level @ normal))

    patella, trochlea, tendon = (vote_for_level(localization, group) for group in (LONGEST_PATELLA, TROCHLEA, TENDON))
    plans = ((LONGEST_PATELLA, patella, 1.6), (TROCHLEA, select_medial(patella, trochlea), 1.0), (TENDON, tendon, 1.3))
    regions = [
        RefinementRegion(move_to_level(localization.estimate_landmarks(group), level, normal), margin_steps)
        for group, level, margin_steps in plans
    ]
    patella_slices, trochlea_slices, tendon_slices = refine_regions(localization, locator.axes[0], regions)
    patella = vote_for_level(localization, LONGEST_PATELLA, patella_slices)
    locator.locate_group(LONGEST_PATELLA, patella_slices, patella, VOTED_LEVEL_SD_MM)
    _check_cartilage_end(locator, patella_slices)
    locator.locate_group(TROCHLEA, trochlea_slices, select_medial(patella, trochlea), VOTED_LEVEL_SD_MM)
    locator.locate_group(TENDON, tendon_slices, vote_for_level(localization, TENDON, tendon_slices), VOTED_LEVEL_SD_MM)


def _check_cartilage_end(locator: LandmarkLocator, slices: SegmentedSlices) -> None:
    """Reject P2 if the segmented cartilage can also end higher up."""
    points = locator.points
    if points.keys() >= {"P1a", "P2"} and has_cartilage_gap(slices, points["P1a"], points["P2"], locator.axes[0]):
        locator.reject_landmarks(["P2"], "The patellar cartilage is interrupted, so its lower end is ambiguous.")
