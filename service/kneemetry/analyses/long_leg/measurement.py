"""Computation of the measurements of a leg from its landmarks in stored image coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from kneemetry.analyses.base import Hints
from kneemetry.analyses.editing import record_contralateral_leg
from kneemetry.analyses.long_leg import preprocessing, uncertainty
from kneemetry.analyses.long_leg.camera import PERTURBATION_STEP
from kneemetry.analyses.long_leg.preprocessing import Floats, apply_homography, invert_matrix
from kneemetry.imaging import Frame, read_age_years
from kneemetry.measurements import (
    ErrorModel,
    Landmark,
    Measurement,
    Projection,
    Report,
    Unit,
    evaluate_measurements,
    widen_intervals,
)
from kneemetry.measurements.geometry import DegenerateError
from kneemetry.measurements.long_leg import (
    CONTRALATERAL_LANDMARKS,
    LENGTH_KEYS,
    LONG_LEG,
    compute_osteotomy_points,
    rename_as_contralateral,
)
from kneemetry.measurements.osteotomy.miniaci import describe_missing_plan, get_miniaci_withholding_reason
from kneemetry.measurements.osteotomy.planner import REQUIRED_KEYS, MeasuredLeg, plan_osteotomy
from kneemetry.measurements.osteotomy.records import OsteotomyPlan
from kneemetry.measurements.osteotomy.solver import list_independent_errors

_IMPLANT_NOTES = {
    preprocessing.TOTAL_KNEE: "Knee prosthesis: the joint lines are those of the implant.",
    preprocessing.TOTAL_HIP: "Hip prosthesis: lengths start at the top of its cup.",
}
_HINGE_SD_MM = 3.0
_MINIACI_KEY, _PROSTHESIS_REASON = "miniaci_angle", "The knee has a prosthesis."


@dataclass(frozen=True)
class LegMeasurer:
    """Computes the measurements, derived landmarks and notes of one draft report."""

    draft: Report
    error_model: ErrorModel
    projection: Projection
    frame: Frame
    hints: Hints
    contralateral_report: Report | None
    """The report of the other leg on the same radiograph."""

    def build_report(self) -> Report:
        points = self._project_landmarks(self.draft.landmarks)
        sds = _get_landmark_sds(self.draft)
        landmark_errors = dict(self.error_model.landmark_errors)
        points |= self._derive_osteotomy_points(points, sds, landmark_errors)
        self._add_contralateral_landmarks(points, sds, landmark_errors)
        errors: list[Mapping[str, ArrayLike]] = [
            *self.error_model.correlated_errors,
            *self._compute_perspective_errors(points),
        ]
        blocked = self.error_model.disputed | self.error_model.image_faults | self._list_blocked_measurements()
        evaluate_points = partial(
            evaluate_measurements,
            LONG_LEG.name,
            sds=sds,
            age_years=read_age_years(self.frame.header),
            correlated_errors=errors,
            landmark_errors=landmark_errors,
            normal_ranges=self.hints.conventions.normal_ranges,
        )
        measurements, withheld = evaluate_points(points, blocked_measurements=blocked)
        plan, reason = self._plan_osteotomy(
            points, list_independent_errors(points, sds, errors), measurements, withheld
        )
        if plan and not reason:
            points |= compute_osteotomy_points(points, plan.target_percent)
            points |= self._project_landmarks({"H": plan.cuts[0].hinge})
            measurements, withheld = evaluate_points(points, blocked_measurements=blocked)
        elif reason and measurements.pop(_MINIACI_KEY, None):
            withheld[_MINIACI_KEY] = reason
        derived = {
            name: self.frame.create_landmark(*apply_homography(self._to_stored, points[name]))
            for name in ("H", "W")
            if name in points
        }
        changes = {
            "measurements": widen_intervals(measurements, self.error_model.differences),
            "withheld": withheld,
            "osteotomy": plan,
            "landmarks": self.draft.landmarks | derived,
            "notes": self._build_notes(measurements, plan),
            "error_model": record_contralateral_leg(self.error_model, self.contralateral_report),
        }
        return self.draft.model_copy(update=changes)

    def _plan_osteotomy(
        self,
        points: Mapping[str, Floats],
        errors: Sequence[Mapping[str, Floats]],
        measurements: Mapping[str, Measurement],
        withheld: Mapping[str, str],
    ) -> tuple[OsteotomyPlan | None, str | None]:
        """Return the plan, if there is one, and the reason why the Miniaci angle must be withheld, if there is one."""
        if self._has_knee_prosthesis:
            return None, _PROSTHESIS_REASON
        if reason := next((withheld[key] for key in REQUIRED_KEYS if key in withheld), None):
            return None, reason
        age_years, request = read_age_years(self.frame.header), self.draft.osteotomy_request
        leg = MeasuredLeg(points, errors, measurements, self.projection, self.draft.landmarks["v1"], age_years)
        try:
            plan = plan_osteotomy(leg, request, self.hints.conventions)
        except DegenerateError:
            return None, "No wedge at the knee moves the weight-bearing line to the target."
        return plan, get_miniaci_withholding_reason(plan) if plan else describe_missing_plan(measurements, request)

    @property
    def _has_knee_prosthesis(self) -> bool:
        return any(preprocessing.IMPLANTS[implant] is preprocessing.KNEE for implant in self.draft.implants)

    @cached_property
    def _to_stored(self) -> Floats:
        return invert_matrix(np.array(self.projection.matrix))

    def _project_landmarks(self, landmarks: Mapping[str, Landmark]) -> dict[str, Floats]:
        return {
            name: apply_homography(np.array(self.projection.matrix), (landmark.x, landmark.y))
            for name, landmark in landmarks.items()
        }

    def _derive_osteotomy_points(
        self, points: Mapping[str, Floats], sds: dict[str, Floats], landmark_errors: dict[str, str]
    ) -> dict[str, Floats]:
        """Return the hinge H and the target W, and add their entries to `sds` or to `landmark_errors`."""
        if missing := next((name for name in LONG_LEG.derived_landmarks["H"] if name not in points), None):
            reason = landmark_errors.get(missing) or LONG_LEG.describe_missing_landmark(missing)
            landmark_errors |= dict.fromkeys(("H", "W"), reason)
            return {}
        sds |= {"W": np.hypot(sds["EM"], sds["EL"]) / 2, "H": np.hypot(sds["EL"], _HINGE_SD_MM)}
        return compute_osteotomy_points(points, self.hints.conventions.miniaci_target_percent)

    def _add_contralateral_landmarks(
        self, points: dict[str, Floats], sds: dict[str, Floats], landmark_errors: dict[str, str]
    ) -> None:
        if self.contralateral_report is None:
            reason = "The other leg is not shown from hip to ankle on this image."
            landmark_errors |= dict.fromkeys(CONTRALATERAL_LANDMARKS, reason)
            return
        points |= rename_as_contralateral(self._project_landmarks(self.contralateral_report.landmarks))
        sds |= rename_as_contralateral(_get_landmark_sds(self.contralateral_report))
        landmark_errors |= {
            name: "The other leg's hip or ankle was not found."
            for name in CONTRALATERAL_LANDMARKS
            if name not in points
        }

    def _compute_perspective_errors(self, points: Mapping[str, Floats]) -> list[dict[str, Floats]]:
        """Return the shifts of `points` for each independent perspective error of a photo, at one standard
        deviation.
        """
        perturbations = (
            np.array(perturbation) @ self._to_stored for perturbation in self.projection.perturbed_matrices
        )
        return [
            {
                name: (apply_homography(perturbation, point) - point) / PERTURBATION_STEP
                for name, point in points.items()
            }
            for perturbation in perturbations
        ]

    def _list_blocked_measurements(self) -> dict[str, str]:
        blocked = {} if self.projection.has_scale else dict.fromkeys(LENGTH_KEYS, self.projection.scale_note)
        if self._has_knee_prosthesis:
            blocked[_MINIACI_KEY] = _PROSTHESIS_REASON
        return blocked

    def _build_notes(self, measurements: Mapping[str, Measurement], plan: OsteotomyPlan | None) -> list[str]:
        notes = [_IMPLANT_NOTES[implant] for implant in self.draft.implants if implant in _IMPLANT_NOTES]
        if plan and _MINIACI_KEY in measurements:
            notes.append(f"Miniaci target: {plan.target_percent:g}% of the plateau's width, from medial.")
        if any(measurement.unit == Unit.MILLIMETRE for measurement in measurements.values()):
            notes.append(self.projection.scale_note)
        return notes + self.projection.notes


def _get_landmark_sds(report: Report) -> dict[str, Floats]:
    model_sds = report.error_model.sds if report.error_model else {}
    return {name: np.array(model_sds.get(name) or uncertainty.get_manual_sd(name)) for name in report.landmarks}


def find_contralateral_report(draft: Report, other_reports: Sequence[Report]) -> Report | None:
    """Return the report among `other_reports` that has landmarks of the opposite leg on the image of `draft`."""
    for report in other_reports:
        is_same_image = report.analysis == draft.analysis and report.images == draft.images
        if is_same_image and report.landmarks and draft.side and report.side is draft.side.opposite:
            return report
    return None
