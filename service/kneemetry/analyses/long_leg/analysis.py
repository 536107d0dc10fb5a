"""The long-leg analysis, which creates one report for each leg on each radiograph."""

from collections.abc import Sequence
from typing import ClassVar

from kneemetry.analyses.base import Analysis, Hints, NetworkSpec
from kneemetry.analyses.editing import NO_MODEL, LandmarkFrames
from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.draft_reports import DraftReportBuilder
from kneemetry.analyses.long_leg.film_selection import MeasuredFilm, select_films
from kneemetry.analyses.long_leg.fingerprints import LegFingerprint
from kneemetry.analyses.long_leg.inspection import FilmInspection
from kneemetry.analyses.long_leg.measurement import LegMeasurer, find_contralateral_report
from kneemetry.analyses.long_leg.orientation_search import search_orientations
from kneemetry.analyses.long_leg.projection import estimate_projection
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.rectification import RectifiedPhoto
from kneemetry.errors import UnreadableError, UnsuitableError
from kneemetry.imaging import Frame, Series, read_patient_orientation, tags
from kneemetry.imaging.limits import count_frames
from kneemetry.inference import Models
from kneemetry.measurements import AnalysisResult, ErrorModel, Report, SkippedInput, withhold_all_measurements
from kneemetry.measurements.long_leg import LONG_LEG

_LATERAL_VIEWS = ("LL", "RL", "LAT", "LATERAL", "ML", "LM")
_MAX_FRAME_COUNT = 4


class LongLegAnalysis(Analysis):
    name = LONG_LEG.name
    network_specs: ClassVar = {
        "finder": NetworkSpec(
            (3, preprocessing.FINDER_ROWS, 128), preprocessing.FINDER_LANDMARKS, {"stride": preprocessing.FINDER_STRIDE}
        ),
        "refiner": NetworkSpec(
            (3, preprocessing.CROP_PIXELS, preprocessing.CROP_PIXELS),
            preprocessing.LANDMARKS,
            preprocessing.REFINER_CONTRACT,
        ),
    }

    def get_rejection_reason(self, series: Series) -> str | None:
        if series.modality not in LONG_LEG.modalities:
            return "Not a radiograph."
        reasons = [_get_frame_rejection_reason(frame) for frame in series.frames]
        return next(iter(reasons), "Not an image.") if all(reasons) else None

    def analyse_series(self, study: Sequence[Series], models: Models, hints: Hints) -> AnalysisResult:
        """Measure each frame in `study`, and report the best image of each exposure."""
        films: dict[MeasuredFilm, LandmarkFrames] = {}
        skipped: list[SkippedInput] = []
        is_compared = sum(len(series.frames) for series in study) > 1
        for series in study:
            for frame in series.frames:
                label = series.label if len(series.frames) == 1 else series.format_frame_label(frame)
                try:
                    landmark_frames = LandmarkFrames(series, {}, frame)
                    film = self._measure_film(label, landmark_frames, models, hints, is_compared=is_compared)
                    films[film] = landmark_frames
                except (UnreadableError, UnsuitableError) as error:
                    skipped.append(SkippedInput(source=label, reason=str(error)))
        selected, replaced = select_films(list(films))
        # A cross-checked report is computed again, because its osteotomy plan can rest on a disputed value.
        reports = [
            report if report in film.reports else self.compute_measurements(report, films[film], hints, film_reports)
            for film, film_reports in selected.items()
            for report in film_reports
        ]
        return AnalysisResult(reports=reports, skipped=skipped + replaced)

    def _measure_film(
        self, label: str, landmark_frames: LandmarkFrames, models: Models, hints: Hints, *, is_compared: bool
    ) -> MeasuredFilm:
        series, _, frame = landmark_frames
        if reason := _get_frame_rejection_reason(frame):
            raise UnsuitableError(reason)
        radiograph, bundle = Radiograph.from_frame(frame), self.load_bundle(models)
        search_result = search_orientations(frame, radiograph, bundle)
        inspection = FilmInspection.from_search_result(search_result, bundle)
        drafts = DraftReportBuilder(series.study, frame, search_result, inspection, bundle.label, hints).build_drafts()
        reports = [self.compute_measurements(draft, landmark_frames, hints, drafts) for draft in drafts]
        radiograph, finder_result, legs = search_result
        fingerprints = [LegFingerprint.from_leg(leg, radiograph, finder_result.polarity) for leg in legs if is_compared]
        return MeasuredFilm(label, frame, inspection, reports, fingerprints, isinstance(radiograph, RectifiedPhoto))

    def compute_measurements(
        self, draft: Report, landmark_frames: LandmarkFrames, hints: Hints, other_reports: Sequence[Report] = ()
    ) -> Report:
        frame, error_model = landmark_frames.reference_frame, draft.error_model or ErrorModel()
        has_image_changed = draft.model != NO_MODEL and draft.images != [frame.source]
        if set(landmark_frames.frames.values()) - {frame} or has_image_changed:
            raise UnsuitableError("The landmarks of a leg must all lie on the radiograph that it was measured on.")
        if draft.side is None and draft.landmarks:
            raise UnsuitableError("The side is required: state which leg this is.")
        projection = error_model.projection or estimate_projection(draft, frame, hints.spacing_mm)
        if projection is None:
            reason = error_model.landmark_errors.get("v1") or "Place the centres of the hip, the knee and the ankle."
            return draft.model_copy(
                update={"measurements": {}, "withheld": withhold_all_measurements(self.name, reason)}
            )
        contralateral_report = find_contralateral_report(draft, other_reports)
        return LegMeasurer(draft, error_model, projection, frame, hints, contralateral_report).build_report()


def _get_frame_rejection_reason(frame: Frame) -> str | None:
    sagittal = {"A", "P"} & set(read_patient_orientation(frame.header) or ())
    if sagittal or tags.get_term(frame.header, "ViewPosition") in _LATERAL_VIEWS:
        return "A lateral view: alignment is measured from the front."
    if count_frames(frame.header) > _MAX_FRAME_COUNT:
        return "A run of frames, not a radiograph."
    return None
