"""Conversion of the legs on one radiograph to draft reports, which have landmarks but no measurements."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kneemetry.analyses.base import Hints
from kneemetry.analyses.editing import attach_side_draft
from kneemetry.analyses.long_leg import uncertainty
from kneemetry.analyses.long_leg.inspection import FilmInspection
from kneemetry.analyses.long_leg.laterality import describe_side_conflict, list_truncated_legs, sign_to_side
from kneemetry.analyses.long_leg.measurement import LegMeasurer, find_contralateral_report
from kneemetry.analyses.long_leg.orientation_search import LegSearchResult, describe_missing_joints
from kneemetry.analyses.long_leg.precision_limits import explain_unknown_roll, limit_photo_angles
from kneemetry.analyses.long_leg.projection import build_projection
from kneemetry.analyses.long_leg.rectification import RectifiedPhoto
from kneemetry.analyses.long_leg.refinement import RefinedLeg
from kneemetry.analyses.long_leg.roll import estimate_roll_sd, is_picture
from kneemetry.analyses.long_leg.scale import ImageScale, determine_film_scale
from kneemetry.analyses.long_leg.viewports import SPLIT_REASON, has_two_viewports
from kneemetry.imaging import Frame
from kneemetry.measurements import ErrorModel, Projection, Report, Side
from kneemetry.measurements.long_leg import CONTRALATERAL_LANDMARKS, LONG_LEG


@dataclass(frozen=True)
class DraftReportBuilder:
    """Builds the draft reports for the `search_result` of one frame."""

    study: str
    frame: Frame
    search_result: LegSearchResult
    inspection: FilmInspection
    model: str
    hints: Hints

    def build_drafts(self) -> list[Report]:
        """Return one draft for each leg, right before left. If the side is in conflict, return one withheld draft."""
        radiograph, finder_result, legs = self.search_result
        stated_side = self.hints.combine_stated_side(self.frame.header)
        if conflict := describe_side_conflict(
            finder_result, radiograph.size[0], stated_side, self.inspection.marker_agreement
        ):
            projection = self._build_projection(legs[0].detection.lateral_sign, legs[0]) if len(legs) == 1 else None
            draft = self._build_withheld_draft(None, conflict, projection)
            if len(legs) == 1:
                draft = attach_side_draft(draft, self._limit_precision([self._build_leg_draft(legs[0])])[0])
            return [draft]
        drafts = self._limit_precision([self._build_leg_draft(leg) for leg in legs])
        for lateral_sign, joints in list_truncated_legs(finder_result).items():
            side, projection = sign_to_side(lateral_sign), self._build_projection(lateral_sign, legs[0])
            reason = SPLIT_REASON if self._is_split else describe_missing_joints(joints)
            drafts.append(self._build_withheld_draft(side, reason, projection))
        return sorted(drafts, key=lambda report: report.side is Side.LEFT)

    @cached_property
    def _scale(self) -> ImageScale:
        if self._is_split:
            return ImageScale(None, SPLIT_REASON)
        return determine_film_scale(self.frame, self.search_result, self.hints)

    @cached_property
    def _is_side_known(self) -> bool:
        """Whether the header has an orientation, or the only leg in the image has the side that is stated for it."""
        radiograph, finder_result, legs = self.search_result
        is_unilateral = len(legs) == 1 and not list_truncated_legs(finder_result)
        stated = self.hints.combine_stated_side(self.frame.header)
        is_stated = not stated.is_bilateral and stated.side is sign_to_side(legs[0].detection.lateral_sign)
        return radiograph.is_oriented or (is_unilateral and is_stated)

    @cached_property
    def _is_split(self) -> bool:
        return is_picture(self.frame) and has_two_viewports(*self.search_result)

    @cached_property
    def _roll_sd(self) -> float:
        """The roll in degrees. That of a photo is part of its pose errors."""
        radiograph, _, legs = self.search_result
        if isinstance(radiograph, RectifiedPhoto) or not is_picture(self.frame):
            return 0.0
        return estimate_roll_sd(radiograph, [leg.detection for leg in legs])

    def _limit_precision(self, drafts: list[Report]) -> list[Report]:
        def measure_draft(draft: Report) -> Report:
            assert draft.error_model
            assert draft.error_model.projection
            other = find_contralateral_report(draft, drafts)
            return LegMeasurer(
                draft, draft.error_model, draft.error_model.projection, self.frame, self.hints, other
            ).build_report()

        if isinstance(self.search_result.radiograph, RectifiedPhoto):
            return [limit_photo_angles(draft, measure_draft) for draft in drafts]
        return [explain_unknown_roll(draft, measure_draft) for draft in drafts] if self._roll_sd else drafts

    def _build_projection(self, lateral_sign: int, leg: RefinedLeg) -> Projection:
        return build_projection(
            self.search_result.radiograph, lateral_sign, self._scale, leg.detection.units_per_mm, self._roll_sd
        )

    def _build_leg_draft(self, leg: RefinedLeg) -> Report:
        radiograph, lateral_sign = self.search_result.radiograph, leg.detection.lateral_sign
        landmark_errors = uncertainty.find_landmark_errors(leg, radiograph)
        if self._is_split:
            landmark_errors |= dict.fromkeys(CONTRALATERAL_LANDMARKS, SPLIT_REASON)
        landmarks = {
            name: self.frame.create_landmark(*radiograph.to_stored_point(point))
            for name, point in leg.points.items()
            if name not in landmark_errors
        }
        size_ratio = (self._scale.mm_per_unit or 0) * leg.detection.units_per_mm or 1
        error_model = ErrorModel(
            sds={
                name: np.multiply(sd, size_ratio).tolist()
                for name, sd in uncertainty.compute_landmark_sds(leg).items()
                if name in landmarks
            },
            correlated_errors=[
                {name: (size_ratio * x, size_ratio * y) for name, (x, y) in error.items()}
                for error in (*uncertainty.CORRELATED_ERRORS, self.inspection.poses[lateral_sign].knee_error)
            ],
            landmark_errors=landmark_errors,
            image_faults=self.inspection.list_faults(lateral_sign),
            projection=self.inspection.extend_projection(self._build_projection(lateral_sign, leg), lateral_sign),
        )
        return self._create_report(sign_to_side(lateral_sign), error_model, landmarks=landmarks, implants=leg.implants)

    def _build_withheld_draft(self, side: Side | None, reason: str, projection: Projection | None) -> Report:
        landmark_errors = dict.fromkeys(LONG_LEG.editable_landmarks, reason)
        return self._create_report(side, ErrorModel(landmark_errors=landmark_errors, projection=projection))

    def _create_report(self, side: Side | None, error_model: ErrorModel, **fields: Any) -> Report:
        return Report(
            analysis=LONG_LEG.name,
            side=side,
            study=self.study,
            model=self.model,
            images=[self.frame.source],
            side_assumed=side is not None and not self._is_side_known,
            error_model=error_model,
            **fields,
        )
