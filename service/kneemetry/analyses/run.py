"""Route the series of a study to the analyses, and run them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import call

from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Analysis, Hints
from kneemetry.errors import UnreadableError, UnsuitableError
from kneemetry.imaging import Series, is_own_result
from kneemetry.imaging.image_types import get_non_anatomical_reason
from kneemetry.imaging.series_filters import find_excluded_body_part, is_localizer
from kneemetry.inference import Models
from kneemetry.measurements import MEASUREMENT_SETS, AnalysisResult
from kneemetry.measurements.impression import update_impression


@dataclass(frozen=True)
class SeriesRoute:
    """The names of the analyses that accept a series, or the reason why no analysis accepts it."""

    analyses: tuple[str, ...] = ()
    reason: str | None = None


def route_series(
    series: Series, analyses: Mapping[str, Analysis] = ANALYSES, *, is_complete: bool = False
) -> SeriesRoute:
    """Return the `analyses` that accept `series`. Only headers are read. Set `is_complete` if no image is missing."""
    if reason := _get_exclusion_reason(series, is_complete):
        return SeriesRoute(reason=reason)
    rejection_reasons = {name: analysis.get_rejection_reason(series) for name, analysis in analyses.items()}
    accepted_names = tuple(name for name, rejection_reason in rejection_reasons.items() if rejection_reason is None)
    if accepted_names:
        return SeriesRoute(analyses=accepted_names)
    return SeriesRoute(reason=_select_rejection_reason(series, rejection_reasons))


def is_companion(series: Series, analysis: Analysis, *, is_complete: bool = False) -> bool:
    """Return whether `analysis` accepts `series` as a companion, and no rule excludes `series` from all analyses."""
    return bool(series.frames) and analysis.accepts_companion(series) and not _get_exclusion_reason(series, is_complete)


def analyse_study(
    series: Sequence[Series],
    models: Models,
    hints: Hints,
    analyses: Mapping[str, Analysis] = ANALYSES,
    *,
    on_start: Callable[[str], object] = lambda name: None,
) -> AnalysisResult:
    """Run the analyses that accept at least one of `series` concurrently, and return the merged results.

    Each analysis receives its companions from the series that it does not measure and from `hints.companions`. The
    latter are never measured or listed as skipped. `on_start` is called with the name of each analysis before it runs.
    """
    routes = [(candidate, route_series(candidate, analyses, is_complete=True)) for candidate in series]
    unrouted = [candidate.create_skipped(route.reason) for candidate, route in routes if route.reason]
    runs = []
    for name, analysis in analyses.items():
        if accepted_series := [candidate for candidate, route in routes if name in route.analyses]:
            on_start(name)
            others = [candidate for candidate in (*series, *hints.companions) if candidate not in accepted_series]
            companions = [other for other in others if is_companion(other, analysis, is_complete=True)]
            runs.append(
                partial(_run_analysis, analysis, accepted_series, models, replace(hints, companions=companions))
            )
    results = [AnalysisResult(skipped=unrouted), *models.map_parallel(call, runs)]
    return AnalysisResult(
        reports=[update_impression(report) for result in results for report in result.reports],
        skipped=list(dict.fromkeys(skipped for result in results for skipped in result.skipped)),
    )


def _run_analysis(analysis: Analysis, series: Sequence[Series], models: Models, hints: Hints) -> AnalysisResult:
    try:
        return analysis.analyse_series(series, models, hints)
    except (UnreadableError, UnsuitableError) as error:
        return AnalysisResult(skipped=[failed_series.create_skipped(str(error)) for failed_series in series])


def _get_exclusion_reason(series: Series, is_complete: bool) -> str | None:
    if is_own_result(series.header):
        return "A result of kneemetry."
    if not series.frames:
        return "Not an image."
    if is_localizer(series, is_complete=is_complete):
        return "Localizer."
    if body_part := find_excluded_body_part(series):
        return f"Not a knee or leg: the body part is {body_part}."
    return get_non_anatomical_reason(series.frames) if series.is_slice_stack else None


def _select_rejection_reason(series: Series, rejection_reasons: Mapping[str, str | None]) -> str:
    """Return the most frequent rejection reason among the analyses that support the modality of `series`.

    The reasons of other analyses are not informative, for example "Not an MRI series." for a radiograph.
    """
    reasons = [
        reason
        for name, reason in rejection_reasons.items()
        if reason and (name not in MEASUREMENT_SETS or series.modality in MEASUREMENT_SETS[name].modalities)
    ]
    if not reasons:
        return f"No analysis measures {series.modality or 'these'} images."
    return max(reasons, key=reasons.count)
