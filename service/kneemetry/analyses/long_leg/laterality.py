"""Comparison of the anatomical side of a leg with the side that the header, the user and the markers state."""

from collections.abc import Sequence

import numpy as np

from kneemetry.analyses.long_leg.detection import FinderResult, LegDetection
from kneemetry.analyses.long_leg.markers import SideMarker
from kneemetry.analyses.long_leg.preprocessing import Floats
from kneemetry.imaging import HeaderLaterality
from kneemetry.measurements import Side

_MIDLINE_MARGIN_MM = 40.0
"""A marker this close to the midline can belong to either leg."""
_JOINT_RADIUS_MM, _MIN_LOGIT_AT_JOINT = 45.0, 4.0
"""The outlines of a joint can resemble a letter, so a marker beside one needs more evidence."""
_MIN_COMPLETE_MARGIN_MM, _MIN_MARGIN_DIFFERENCE_MM = 60.0, 50.0
"""A hip that is closer to the image edge has lost part of its trochanter."""
_MIRROR_ADVICE = "Check whether the image is mirrored, and send it again."


def sign_to_side(lateral_sign: int) -> Side:
    return Side.LEFT if lateral_sign > 0 else Side.RIGHT


def side_to_sign(side: Side) -> int:
    return 1 if side is Side.LEFT else -1


def list_truncated_legs(finder_result: FinderResult) -> dict[int, dict[str, Floats]]:
    """Return, by lateral sign, the joints of each leg that is partly visible."""
    complete_signs = {leg.lateral_sign for leg in finder_result.legs}
    return {
        sign: joints
        for sign, joints in finder_result.visible_joints.items()
        if sign not in complete_signs and len(joints) > 1
    }


def compare_markers(markers: Sequence[SideMarker], finder_result: FinderResult) -> int:
    """Return 1 if `markers` confirm the sides of the anatomy, -1 if they contradict them, and otherwise 0.

    With two legs, the position of a marker counts and its mirroring does not: lead markers are often placed face down.
    """
    leg, joints = finder_result.legs[0], np.vstack([leg.joints for leg in finder_result.legs])
    radius = _JOINT_RADIUS_MM * leg.units_per_mm
    markers = [
        marker
        for marker in markers
        if marker.logit > _MIN_LOGIT_AT_JOINT or np.linalg.norm(joints - marker.point, axis=1).min() > radius
    ]
    other_joints = finder_result.visible_joints[-leg.lateral_sign]
    if len(finder_result.legs) == 1 and not list_truncated_legs(finder_result):
        votes = {1 if side_to_sign(marker.side) == leg.lateral_sign else -1 for marker in markers}
        return sum(votes)
    other_points = finder_result.legs[1].joints if len(finder_result.legs) == 2 else np.array([*other_joints.values()])
    midline = (leg.joints[:, 0].mean() + other_points[:, 0].mean()) / 2
    offsets_mm = ((marker.point[0] - midline) * side_to_sign(marker.side) / leg.units_per_mm for marker in markers)
    return sum({int(np.sign(offset)) for offset in offsets_mm if abs(offset) > _MIDLINE_MARGIN_MM})


def describe_side_conflict(
    finder_result: FinderResult, width: float, stated: HeaderLaterality, marker_agreement: int
) -> str | None:
    """Return the reason why the sides of the legs on a radiograph of `width` are unreliable, or None.

    `marker_agreement` is the result of `compare_markers`. A radiograph of both legs often states one side, either the
    symptomatic side or a default value. That is a conflict only if the radiograph is aimed at the other leg.
    """
    legs = finder_result.legs
    if len(legs) == 2:
        right, left = sorted(legs, key=lambda leg: leg.lateral_sign)
        if right.joints[0, 0] > left.joints[0, 0]:
            return "The side is in doubt: the leg shaped like a left one stands on the right."
    if marker_agreement < 0:
        return f"The side is in conflict: the side marker contradicts the anatomy. {_MIRROR_ADVICE}"
    is_bilateral = len(legs) == 2 or list_truncated_legs(finder_result)
    if not is_bilateral and stated.conflict:
        return stated.conflict
    subject = _find_subject_leg(legs, width)
    if subject is None or (is_bilateral and marker_agreement > 0):
        return None
    predicted_side = sign_to_side(subject.lateral_sign)
    if stated.side in (None, predicted_side):
        return None
    conflict = f"it is stated as {stated.side}, but the anatomy shows a {predicted_side} leg"
    return f"The side is in conflict: {conflict}. {_MIRROR_ADVICE}"


def _find_subject_leg(legs: Sequence[LegDetection], width: float) -> LegDetection | None:
    """Return the only one of `legs` that the image shows whole, or None if it shows both legs alike."""

    def compute_margin_mm(leg: LegDetection) -> float:
        xs = leg.joints[:, 0]
        return float(width - xs.max() if leg.lateral_sign > 0 else xs.min()) / leg.units_per_mm

    nearest, *others = sorted(legs, key=compute_margin_mm)
    if not others:
        return nearest
    margin_mm = compute_margin_mm(nearest)
    is_cut = (
        margin_mm < _MIN_COMPLETE_MARGIN_MM and compute_margin_mm(others[0]) > margin_mm + _MIN_MARGIN_DIFFERENCE_MM
    )
    return others[0] if is_cut else None
