"""The effects of a review on the report of the other side: its side, and values such as the leg-length discrepancy."""

from collections.abc import Sequence

from kneemetry.analyses.base import Analysis, Hints
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Series
from kneemetry.measurements import MEASUREMENT_SETS, Report, Side
from kneemetry.measurements.follow_up.comparison import update_follow_up
from kneemetry.measurements.impression import update_impression
from kneemetry.measurements.long_leg import LONG_LEG
from kneemetry.repositories.reviews import ReviewTarget
from kneemetry.repositories.revision_diff import has_common_image
from kneemetry.repositories.revisions import PreviousRevision

_REJECTED_REASON = "It rests on the other side's landmarks, which a reviewer has rejected."


def find_swapped_revision(target: ReviewTarget, side: Side | None) -> PreviousRevision | None:
    """Return the revision that must change to the opposite side if the report of `target` has `side`, or None.

    Raise `UnsuitableError` if another report has `side` and must keep it: it is verified, it is of a knee, whose side
    the scanner's coordinates determine, or `side` is not a change.
    """
    report, is_radiograph = target.base.report, target.analysis == LONG_LEG.name
    is_changed = side is not report.side
    for other in (other for other in target.others if side and other.report.side is side):
        if has_common_image(other.report, report) if is_radiograph else is_changed:
            if is_radiograph and is_changed and not other.signature:
                return other
            raise UnsuitableError(
                f"Another {'verified ' if other.signature else ''}report is for the {side} "
                f"{MEASUREMENT_SETS[target.analysis].body_part}. State the other side, or reject that report first."
            )
    return None


def update_contralateral_values(
    analysis: Analysis, series: Sequence[Series], hints: Hints, report: Report, contralateral_report: Report | None
) -> Report:
    """Return `report` with its contralateral values recomputed from the reviewed `contralateral_report`.

    If `contralateral_report` is None, the other side was rejected and these values are withheld.
    """
    measurement_set = MEASUREMENT_SETS[report.analysis]
    keys = {definition.key for definition in measurement_set.quantities if definition.contralateral_landmarks}
    if not (keys and report.measurements):
        return report
    if contralateral_report:
        recomputed = analysis.measure_landmarks(series, report.landmarks, hints, report, [contralateral_report])
        keys &= report.measurements.keys() | recomputed.measurements.keys()
    else:
        keys &= report.measurements.keys()
        recomputed = report.model_copy(update={"measurements": {}, "withheld": dict.fromkeys(keys, _REJECTED_REASON)})
    sources = {
        definition.key: recomputed if definition.key in keys else report for definition in measurement_set.definitions
    }
    measurements = {key: source.measurements[key] for key, source in sources.items() if key in source.measurements}
    withheld = {key: source.withheld[key] for key, source in sources.items() if key in source.withheld}
    return update_impression(
        update_follow_up(report.model_copy(update={"measurements": measurements, "withheld": withheld}))
    )
