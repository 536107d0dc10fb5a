"""Compares a run's reports with the stored revisions. Only another review can change a reviewed report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from kneemetry.db.study_tables import ReviewDecision, RevisionState
from kneemetry.measurements.compatibility import drop_added_measurements, restore_earlier_findings
from kneemetry.measurements.impression import update_impression
from kneemetry.measurements.records import Landmark
from kneemetry.measurements.report import Report
from kneemetry.repositories.leases import JobClaim
from kneemetry.repositories.revisions import (
    ModelProposal,
    MovedReview,
    PreviousRevision,
    ReviewSignature,
    RevisionChange,
)

_POINT_TOLERANCE_PIXELS = 1.0
_CORRECTED = "The patient or order details of the images were corrected."
_INVALIDATED = f"{_CORRECTED} The result must be reviewed again."


@dataclass
class RevisionPlan:
    """The revisions to create and the proposals to store after a run."""

    changes: list[RevisionChange] = field(default_factory=list)
    proposals: dict[int, ModelProposal] = field(default_factory=dict)
    """The proposals by the ID of the reviewed revision."""


def plan_revisions(
    claim: JobClaim,
    previous_revisions: Sequence[PreviousRevision],
    reports: Sequence[Report],
    moved_reviews: Sequence[MovedReview],
) -> RevisionPlan:
    """Return the changes that bring `previous_revisions` up to date with `reports`."""
    plan = RevisionPlan()
    for old, new in _match_reports(previous_revisions, reports):
        if old and old.signature and old.state is RevisionState.REASSIGNED:
            plan.changes.append(_carry_over_review(old, old.signature, new, claim))
        elif old and old.signature:
            plan.proposals[old.id] = _build_proposal(old, new, has_new_images=claim.inputs != claim.previous_inputs)
        elif new and not (old and _is_unchanged(old, new)):
            automatic = RevisionChange(new, old, reason=_get_replacement_reason(old, claim) if old else None)
            plan.changes.append(_apply_moved_review(_keep_swapped_side(automatic), moved_reviews, claim))
        elif old and not new and old.state is not RevisionState.WITHDRAWAL:
            plan.changes.append(
                RevisionChange(old.report, old, RevisionState.WITHDRAWAL, _get_replacement_reason(old, claim))
            )
    return plan


def _get_replacement_reason(old: PreviousRevision, claim: JobClaim) -> str:
    if old.state is RevisionState.REASSIGNED:
        return _CORRECTED
    return (
        "The images were measured again." if claim.inputs == claim.previous_inputs else "New or changed images arrived."
    )


def _keep_swapped_side(change: RevisionChange) -> RevisionChange:
    """Return `change` with the side that the review of the other leg gave to the replaced revision, if it did."""
    old, new = change.replaces, change.report
    if not (old and old.report.side != old.automatic.side == new.side and _has_same_image(old, new)):
        return change
    report = update_impression(new.model_copy(update={"side": old.report.side, "side_assumed": False}))
    return replace(change, report=report, automatic=new)


def _build_proposal(old: PreviousRevision, new: Report | None, *, has_new_images: bool) -> ModelProposal:
    if new and _is_equivalent(old.automatic, new):
        return ModelProposal()
    is_relevant = new is not None or old.state is RevisionState.CURRENT
    return ModelProposal(new, outdated=is_relevant and (has_new_images or old.outdated))


def _carry_over_review(
    old: PreviousRevision, signature: ReviewSignature, new: Report | None, claim: JobClaim
) -> RevisionChange:
    """Return the change that transfers the review of `old` to the corrected patient identity.

    A rejection is always transferred. An approval is invalidated if the model's report has changed, for example because
    the patient's age changes a finding. It is also invalidated for a photo, whose identity is entered manually.
    """
    is_unchanged = new is not None and _is_equivalent(old.automatic, new, is_same_patient=False)
    change = RevisionChange(old.report, old, RevisionState.WITHDRAWAL, old.reason, signature, old.automatic)
    if signature.decision is ReviewDecision.REJECTED:
        return replace(change, proposal=ModelProposal(None if is_unchanged else new, outdated=old.outdated))
    if signature.decision is ReviewDecision.APPROVED and is_unchanged and not claim.is_photo:
        return replace(change, state=RevisionState.CURRENT, reason=_CORRECTED)
    invalidated = replace(signature, decision=ReviewDecision.INVALIDATED)
    return replace(change, reason=_INVALIDATED, signature=invalidated, proposal=ModelProposal(new))


def _apply_moved_review(
    automatic: RevisionChange, moved_reviews: Sequence[MovedReview], claim: JobClaim
) -> RevisionChange:
    """Return `automatic`, or the transferred review if the same images were reviewed in another study.

    The job of the other study withdraws its own result.
    """
    new = automatic.automatic or automatic.report
    for review in moved_reviews:
        old = review.revision
        if old.signature and old.automatic.side == new.side and not review.instance_uids.isdisjoint(new.images):
            report, model_report = (
                source_report.model_copy(update={"study": new.study}) for source_report in (old.report, old.automatic)
            )
            change = _carry_over_review(replace(old, report=report, automatic=model_report), old.signature, new, claim)
            return replace(change, replaces=automatic.replaces)
    return automatic


def _match_reports(
    previous_revisions: Sequence[PreviousRevision], reports: Sequence[Report]
) -> list[tuple[PreviousRevision | None, Report | None]]:
    """Pair each report with the revision that it replaces, best matches first. Pair the remainder with None."""
    old_revisions, new_reports = sorted(previous_revisions, key=lambda old: old.signature is None), list(reports)
    pairs: list[tuple[PreviousRevision | None, Report | None]] = []
    for is_match in (_is_unchanged, _has_same_side_and_image, _has_same_image, _has_same_side):
        pairs += _extract_matches(old_revisions, new_reports, is_match)
    return [*pairs, *((None, new) for new in new_reports), *((old, None) for old in old_revisions)]


def _extract_matches(
    old_revisions: list[PreviousRevision],
    new_reports: list[Report],
    is_match: Callable[[PreviousRevision, Report], bool],
) -> list[tuple[PreviousRevision, Report]]:
    """Remove the pairs that satisfy `is_match` from both lists, and return them."""
    pairs = []
    for new in list(new_reports):
        if old := next((old for old in old_revisions if is_match(old, new)), None):
            old_revisions.remove(old)
            new_reports.remove(new)
            pairs.append((old, new))
    return pairs


def _is_unchanged(old: PreviousRevision, new: Report) -> bool:
    return (old.state is RevisionState.CURRENT or old.signature is not None) and _is_equivalent(old.automatic, new)


def _is_equivalent(old: Report, new: Report, *, is_same_patient: bool = True) -> bool:
    """Return whether `old` and `new` have the same values and landmarks, regardless of the model version.

    Measurements that were not defined when `old` was created are ignored, and so are later rules for findings.
    """
    new = restore_earlier_findings(drop_added_measurements(new, old), old, is_same_patient=is_same_patient)
    before, after = old.landmarks, new.landmarks
    return (
        _dump_comparable_fields(old) == _dump_comparable_fields(new)
        and has_common_image(old, new)
        and before.keys() == after.keys()
        and all(_is_same_point(before[name], after[name]) for name in before)
    )


def _dump_comparable_fields(report: Report) -> dict[str, object]:
    """Return the fields of `report` to compare. Normal ranges are excluded: only the resulting finding is compared."""
    fields = {"side", "side_assumed", "measurements", "withheld"}
    return report.model_dump(include=fields, exclude={"measurements": {"__all__": {"normal"}}})


def _is_same_point(a: Landmark, b: Landmark) -> bool:
    return (a.image, a.frame) == (b.image, b.frame) and math.dist((a.x, a.y), (b.x, b.y)) <= _POINT_TOLERANCE_PIXELS


def has_common_image(first: Report, second: Report) -> bool:
    """Return whether both reports reference at least one common image."""
    return not set(first.images).isdisjoint(second.images)


def _has_same_image(old: PreviousRevision, new: Report) -> bool:
    return has_common_image(old.report, new)


def _has_same_side(old: PreviousRevision, new: Report) -> bool:
    return old.report.side == new.side


def _has_same_side_and_image(old: PreviousRevision, new: Report) -> bool:
    """Compare the model's sides, which identify a limb even if a reviewer has swapped them."""
    return old.automatic.side == new.side and _has_same_image(old, new)
