"""The processing pipeline that is common to both knee MRI analyses."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

import numpy as np

from kneemetry.analyses.base import Analysis, Hints, NetworkSpec
from kneemetry.analyses.editing import LandmarkFrames, attach_side_draft
from kneemetry.analyses.knee_mri.anatomical_frame import derive_frame, score_laterality
from kneemetry.analyses.knee_mri.contract import INPUT_SPECS, LANDMARKS, SliceClass
from kneemetry.analyses.knee_mri.landmarks import LandmarkLocator
from kneemetry.analyses.knee_mri.laterality import decide_side, predict_side
from kneemetry.analyses.knee_mri.limbs import find_limbs
from kneemetry.analyses.knee_mri.localization import CoarseLocalization
from kneemetry.analyses.knee_mri.measurement import measure_report
from kneemetry.analyses.knee_mri.projection import FLIP_Y, can_project, create_landmarks
from kneemetry.analyses.knee_mri.series_selection import SeriesCandidate, select_reports
from kneemetry.analyses.knee_mri.slice_sampler import SliceSampler
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Plane, Series, Stack, is_volume_acquisition, reformat_stack
from kneemetry.imaging.reformat import MAX_VOLUME_SLICE_MM
from kneemetry.inference import Bundle, Manifest, Models
from kneemetry.measurements import MEASUREMENT_SETS, AnalysisResult, ErrorModel, Landmark, Report, Side, SkippedInput
from kneemetry.measurements.report import GrooveSection

_MAX_OBLIQUITY_DEGREES = 30.0
_MAX_PIXEL_MM, _MAX_SLICE_SPACING_MM = 1.25, 7.0
_MIN_SLICE_COUNT, _MIN_STACK_EXTENT_MM = 5, 15.0


class KneeAnalysis(Analysis):
    """Base class of the analyses that measure a knee MRI series in one `plane` of the knee's anatomical frame."""

    network_specs: ClassVar = {
        name: NetworkSpec(spec.shape, LANDMARKS, spec.contract) for name, spec in INPUT_SPECS.items()
    }
    plane: ClassVar[Plane]
    slice_class: ClassVar[SliceClass]
    slice_groups: ClassVar[Sequence[Sequence[str]]]
    """Landmarks that are stored on one slice if they are near it."""

    @abstractmethod
    def locate_landmarks(self, locator: LandmarkLocator, side: Side | None) -> list[GrooveSection]:
        """Use `locator` to locate the landmarks and check their geometry. Return any groove profile."""

    def get_rejection_reason(self, series: Series) -> str | None:
        if series.modality not in MEASUREMENT_SETS[self.name].modalities:
            return "Not an MRI series."
        if series.plane is None:
            return "The images do not state their orientation."
        return None if is_volume_acquisition(series) else self._check_plane(series)

    def _check_plane(self, series: Series) -> str | None:
        if series.plane is Plane.CORONAL:
            return "Coronal series: only axial and sagittal ones are measured."
        return None if series.plane is self.plane else f"The series is not {self.plane}."

    def check_manifest(self, manifest: Manifest) -> str | None:
        """Also accept networks that take single slices and output no surfaces. The shipped networks complete them."""
        networks = dict(manifest.networks)
        for name, spec in INPUT_SPECS.items():
            if (network := networks.get(name)) and network.shape == (1, *spec.shape[1:]):
                contract = network.contract | {"distances": spec.contract["distances"]}
                networks[name] = network.model_copy(update={"shape": spec.shape, "contract": contract})
        return super().check_manifest(manifest.model_copy(update={"networks": networks}))

    def analyse_series(self, study: Sequence[Series], models: Models, hints: Hints) -> AnalysisResult:
        candidates: list[SeriesCandidate] = []
        skipped: list[SkippedInput] = []
        bundle = self.load_bundle(models)
        for series in study:
            try:
                sources = Stack.split_series(series, bundle.map_parallel)
                reports = self._analyse_stacks(sources, bundle, hints)
            except UnsuitableError as error:
                skipped.append(series.create_skipped(str(error)))
            else:
                skipped += [skipped_input for source in sources for skipped_input in source.skipped]
                candidates += [SeriesCandidate(series, report) for report in reports]
        selection = select_reports(candidates)
        return AnalysisResult(reports=selection.reports, skipped=skipped + selection.skipped)

    def prepare_stack(self, source: Stack) -> Stack:
        """Return the slices that the networks see: a reformat of `source` if its slices are thin, and else `source`."""
        is_volume = source.step <= MAX_VOLUME_SLICE_MM and np.ptp(source.offsets) >= _MIN_STACK_EXTENT_MM
        if is_volume and not (source.gaps and source.plane is self.plane):
            return _validate_stack(reformat_stack(source, self.plane))
        if reason := self._check_plane(source.series):
            raise UnsuitableError(reason)
        return _validate_stack(source)

    def _analyse_stacks(self, sources: Sequence[Stack], bundle: Bundle, hints: Hints) -> list[Report]:
        """Return one report for each knee in `sources`. Raise `UnsuitableError` if no knee is recognised."""
        reports, errors, source_by_stack = [], [], {self.prepare_stack(source): source for source in sources}
        for limb in find_limbs(list(source_by_stack)):
            try:
                localization = CoarseLocalization.from_limb(SliceSampler(limb.stack, bundle), limb, self.slice_class)
                reports.append(self._build_report(localization, source_by_stack[limb.stack], hints))
            except UnsuitableError as error:
                errors.append(error)
        if not reports:
            raise errors[0]
        return reports

    def _build_report(self, localization: CoarseLocalization, source: Stack, hints: Hints) -> Report:
        localization.require_knee()
        score = score_laterality(localization)
        side, conflict = decide_side(hints.combine_stated_side(source.series.header), localization.limb.side, score)
        measurement_set, images = MEASUREMENT_SETS[self.name], [source.create_landmark(localization.centre).image]
        draft = Report(
            analysis=self.name,
            side=side,
            study=source.series.study,
            model=localization.sampler.bundle.label,
            images=images,
        )
        if conflict:
            error_model = ErrorModel(landmark_errors=dict.fromkeys(measurement_set.landmarks, conflict))
            draft = draft.model_copy(update={"error_model": error_model})
        else:
            draft = self._add_landmarks(draft, localization, source, hints)
        if conflict or not (side or draft.landmarks):
            with suppress(UnsuitableError):
                side_draft = draft.model_copy(update={"side": predict_side(score)})
                draft = attach_side_draft(draft, self._add_landmarks(side_draft, localization, source, hints))
        return self.compute_measurements(
            draft, LandmarkFrames.from_landmarks([source.series], draft.landmarks, images), hints
        )

    def _add_landmarks(self, draft: Report, localization: CoarseLocalization, source: Stack, hints: Hints) -> Report:
        """Return `draft` with the landmarks, the frame and the error model for `draft.side`."""
        localization = localization.with_side(draft.side)
        frame, coarse_surfaces = derive_frame(localization, hints.companions)
        locator = LandmarkLocator(localization, MEASUREMENT_SETS[self.name], frame, coarse_surfaces, source)
        changes = {
            "groove_profile": self.locate_landmarks(locator, draft.side),
            "frame": frame.to_record(),
            "landmarks": self._create_landmarks(locator),
            "error_model": _build_error_model(locator),
        }
        return draft.model_copy(update=changes)

    def _create_landmarks(self, locator: LandmarkLocator) -> dict[str, Landmark]:
        landmarks: dict[str, Landmark] = {}
        for group in (*([name] for name in sorted(locator.points)), *self.slice_groups):
            if names := [name for name in group if name in locator.points]:
                points = [locator.points[name] for name in names]
                landmarks |= dict(zip(names, create_landmarks(locator.source, points, locator.normal), strict=True))
        return landmarks

    def compute_measurements(
        self, draft: Report, landmark_frames: LandmarkFrames, hints: Hints, other_reports: Sequence[Report] = ()
    ) -> Report:
        return measure_report(draft, landmark_frames, self.plane, hints.conventions)


def _build_error_model(locator: LandmarkLocator) -> ErrorModel:
    source, axes, errors = locator.source, locator.axes * FLIP_Y, list(locator.correlated_errors)
    if not can_project(source.normal, locator.normal):
        # Each landmark was rounded to the nearest slice of another plane.
        errors += [{name: source.normal * source.step / math.sqrt(12)} for name in locator.points]
    return ErrorModel(
        sds={name: locator.sds[name].tolist() for name in locator.points},
        correlated_errors=[
            {name: (axes @ shift).tolist() for name, shift in error.items()} for error in errors if error
        ],
        landmark_errors=locator.landmark_errors,
        frame_errors=np.round(locator.frame.errors, 6).tolist(),
    )


def _validate_stack(stack: Stack) -> Stack:
    if len(stack) < _MIN_SLICE_COUNT or stack.offsets[-1] - stack.offsets[0] < _MIN_STACK_EXTENT_MM:
        raise UnsuitableError(f"Too few slices to find the anatomy: {len(stack)}.")
    if stack.step > _MAX_SLICE_SPACING_MM:
        raise UnsuitableError(f"The slices are {stack.step:.1f} mm apart; the limit is {_MAX_SLICE_SPACING_MM:g} mm.")
    if max(stack.spacing) > _MAX_PIXEL_MM:
        raise UnsuitableError(f"The pixels are {max(stack.spacing):.2f} mm; the limit is {_MAX_PIXEL_MM:g} mm.")
    if (obliquity_degrees := math.degrees(math.acos(min(stack.normal.max(), 1)))) > _MAX_OBLIQUITY_DEGREES:
        raise UnsuitableError(
            f"The slices are {obliquity_degrees:.0f}° off {stack.plane}; the limit is {_MAX_OBLIQUITY_DEGREES:g}°."
        )
    return stack
