"""Selection among the radiographs of a study: one image of each exposure, cross-checked by the other exposures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydicom import uid

from kneemetry.analyses.cross_check import Witness, cross_check_report
from kneemetry.analyses.long_leg.fingerprints import LegFingerprint
from kneemetry.analyses.long_leg.inspection import FilmInspection
from kneemetry.imaging import Frame, tags
from kneemetry.measurements import QUANTITIES, Report, SkippedInput
from kneemetry.measurements.long_leg import LENGTH_KEYS

_POSTURE_KEYS = {"JLCA", "joint_line_obliquity", "pelvic_obliquity"}
"""The quantities that a block under one foot or a change of stance is meant to change."""
_SEAM_LOGIT_TOLERANCE, _STRETCH_TOLERANCE = 3.0, 0.05


@dataclass(frozen=True, eq=False)
class MeasuredFilm:
    """The reports of one image, with what is needed to compare it with the other images of its study."""

    label: str
    frame: Frame
    inspection: FilmInspection
    reports: list[Report]
    fingerprints: list[LegFingerprint]
    """They replace the pixels, because a study can have many large images. Empty if it has only this image."""
    is_photo: bool

    @cached_property
    def creation_order(self) -> tuple[str, float, float]:
        header = self.frame.header
        timestamp = tags.get_text(header, "ContentDate") + tags.get_text(header, "ContentTime")
        return timestamp, tags.get_number(header, "SeriesNumber") or 0, tags.get_number(header, "InstanceNumber") or 0

    @property
    def calibration_rank(self) -> int:
        projections = (report.error_model and report.error_model.projection for report in self.reports)
        return max((item.basis.rank for item in projections if item and item.basis), default=0)

    @property
    def originality(self) -> int:
        """2 for an original image, 1 for a derived one, and 0 for a secondary capture."""
        if "Secondary Capture" in uid.UID(tags.get_text(self.frame.header, "SOPClassUID")).name:
            return 0
        return 1 if "DERIVED" in tags.get_terms(self.frame.header, "ImageType") else 2

    def match_legs(self, other: MeasuredFilm) -> list[tuple[LegFingerprint, LegFingerprint]]:
        """Return the pairs of a leg of this image and a leg of `other` that come from the same exposure."""
        pairs = [(first, second) for first in self.fingerprints for second in other.fingerprints]
        return [(first, second) for first, second in pairs if first.is_same_exposure(second)]

    def has_same_geometry(self, other: MeasuredFilm) -> bool:
        pairs = self.match_legs(other)
        return all(first.is_same_geometry(second) for first, second in pairs)

    def is_mirror_of(self, other: MeasuredFilm) -> bool:
        return any(first.lateral_sign != second.lateral_sign for first, second in self.match_legs(other))


def select_films(films: Sequence[MeasuredFilm]) -> tuple[dict[MeasuredFilm, list[Report]], list[SkippedInput]]:
    """Return one image of each exposure in `films` with its cross-checked reports, and the other images as skipped."""
    selected, skipped = dict[MeasuredFilm, list[Report]](), []
    for images in _group_films(films, lambda first, second: bool(first.match_legs(second))):
        best, reports = _select_version(images)
        selected[best] = reports
        skipped += [
            SkippedInput(source=film.label, reason=_describe_replacement(film, best))
            for film in images
            if film is not best
        ]
    checked = {
        film: _cross_check_reports(
            film, reports, [other for other in selected if other is not film], _list_comparable_keys
        )
        for film, reports in selected.items()
    }
    return checked, skipped


def _select_version(images: Sequence[MeasuredFilm]) -> tuple[MeasuredFilm, list[Report]]:
    """Return the best of `images`, which show one exposure, and its reports.

    Images that differ in geometry are versions, of which at most one is right. If the images do not show which, the
    latest is the correction. If their order is also unknown, the values in which they differ are withheld.
    """
    versions = dict(map(_select_copy, _group_films(images, MeasuredFilm.has_same_geometry)))
    candidates = _keep_best(list(versions), lambda film: any(report.side for report in film.reports))
    candidates = _keep_best(candidates, lambda film: film.inspection.marker_agreement)
    candidates = _keep_best(candidates, lambda film: not film.is_photo)
    candidates = _keep_best(candidates, lambda film: not film.inspection.has_fault)
    candidates = _keep_best(candidates, lambda film: -film.inspection.max_seam_logit, _SEAM_LOGIT_TOLERANCE)
    candidates = _keep_best(candidates, lambda film: -abs(film.inspection.stretch.value), _STRETCH_TOLERANCE)
    best = max(candidates, key=lambda film: film.creation_order)
    rivals = [film for film in candidates if film is not best]
    reports = versions[best]
    if any(best.is_mirror_of(film) for film in rivals):
        reports = [report.model_copy(update={"side_assumed": report.side is not None}) for report in reports]
    undated = [film for film in rivals if film.creation_order == best.creation_order]
    return best, _cross_check_reports(best, reports, undated, lambda _first, _second: set(QUANTITIES))


def _select_copy(copies: Sequence[MeasuredFilm]) -> tuple[MeasuredFilm, list[Report]]:
    """Return the best of `copies`, which have the same geometry, and its reports.

    Lengths are withheld if a copy that is as trustworthy has another scale, because one of them was resized.
    """
    candidates = _keep_best(copies, lambda film: sum(bool(report.landmarks) for report in film.reports))
    candidates = _keep_best(candidates, lambda film: film.calibration_rank)
    candidates = _keep_best(candidates, lambda film: film.originality)
    best = max(candidates, key=lambda film: (film.frame.rows * film.frame.columns, film.creation_order))
    rivals = [film for film in candidates if film is not best]
    return best, _cross_check_reports(best, best.reports, rivals, lambda _first, _second: set(LENGTH_KEYS))


def _list_comparable_keys(first: MeasuredFilm, second: MeasuredFilm) -> set[str]:
    """Return the quantities that must agree between two exposures of a leg."""
    keys = QUANTITIES.keys() - _POSTURE_KEYS
    return keys if first.calibration_rank == second.calibration_rank else keys - LENGTH_KEYS


def _cross_check_reports(
    film: MeasuredFilm,
    reports: Sequence[Report],
    others: Sequence[MeasuredFilm],
    list_keys: Callable[[MeasuredFilm, MeasuredFilm], set[str]],
) -> list[Report]:
    def list_witnesses(report: Report) -> list[Witness]:
        return [
            Witness(other_report, f"{film.label} and {other.label} disagree.", list_keys(film, other))
            for other in others
            for other_report in other.reports
            if other_report.side is report.side
        ]

    return [cross_check_report(report, list_witnesses(report)) for report in reports]


def _describe_replacement(film: MeasuredFilm, best: MeasuredFilm) -> str:
    if film.has_same_geometry(best):
        return f"A copy of {best.label}."
    return f"A mirrored copy of {best.label}." if film.is_mirror_of(best) else f"Another version of {best.label}."


def _group_films(
    films: Sequence[MeasuredFilm], is_related: Callable[[MeasuredFilm, MeasuredFilm], bool]
) -> list[list[MeasuredFilm]]:
    """Return the connected components of `films` under `is_related`."""
    groups: list[list[MeasuredFilm]] = []
    for film in films:
        related = [group for group in groups if any(is_related(film, member) for member in group)]
        groups = [group for group in groups if group not in related]
        groups.append([*(member for group in related for member in group), film])
    return groups


def _keep_best(
    films: Sequence[MeasuredFilm], get_score: Callable[[MeasuredFilm], float], tolerance: float = 0
) -> list[MeasuredFilm]:
    """Return the `films` whose score is within `tolerance` of the highest."""
    highest = max(map(get_score, films))
    return [film for film in films if get_score(film) >= highest - tolerance]
