"""Determination of the side of a knee. The stated side must agree with the anatomy."""

from typing import NamedTuple

from kneemetry.imaging import HeaderLaterality
from kneemetry.measurements import Side

UNKNOWN_SIDE_REASON = "The side is not stated, and the anatomy does not show it clearly."
_MIN_DECISIVE_SCORE, _MIN_CONFLICT_SCORE = 1.0, 0.5


class SideDecision(NamedTuple):
    """The side, if it is known, and the description of any conflict between its sources."""

    side: Side | None
    conflict: str | None = None


def predict_side(laterality_score: float) -> Side:
    return Side.LEFT if laterality_score > 0 else Side.RIGHT


def decide_side(stated: HeaderLaterality, position_side: Side | None, laterality_score: float) -> SideDecision:
    """Determine the side from the `stated` side, the position of the limb and the anatomy.

    `position_side` is set if the series contains both limbs. `laterality_score` is positive for a left knee, and is
    decisive beyond ±1.
    """
    predicted_side = predict_side(laterality_score)
    if not position_side and stated.conflict:
        return SideDecision(None, stated.conflict)
    expected_side = position_side or stated.side
    if expected_side is None:
        return SideDecision(predicted_side if abs(laterality_score) >= _MIN_DECISIVE_SCORE else None)
    if predicted_side is not expected_side and abs(laterality_score) >= _MIN_CONFLICT_SCORE:
        return SideDecision(
            expected_side,
            f"The side is in conflict: it is stated as {expected_side} but looks like a {predicted_side} knee.",
        )
    return SideDecision(expected_side)
