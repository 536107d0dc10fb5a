"""The part of the viewer's JSON that blind labelling never receives: impression, follow-up, plan and ruler."""

from collections.abc import Iterator, Sequence
from typing import Any

from kneemetry.analyses.long_leg.ruler_edit import has_ruler
from kneemetry.imaging import Series
from kneemetry.measurements import Report
from kneemetry.measurements.impression import compute_values_digest, generate_impression, get_impression
from kneemetry.measurements.osteotomy.presentation import format_cut_name
from kneemetry.web.dashboard.osteotomy import build_simulation
from kneemetry.web.dashboard.overlay import build_overlay
from kneemetry.web.dashboard.rendering import render_fragment


def build_review_overlay(report: Report, study: Sequence[Series], previous: Report | None = None) -> dict[str, Any]:
    """Return the overlay of `report` with its conclusions. `changes` lists the differences from `previous`."""
    overlay = build_overlay(report, study, previous)
    return overlay | {
        "summary": render_fragment("report_summary.html", report=report),
        "follow_up": render_fragment("follow_up.html", report=report),
        "impression": get_impression(report),
        "generated_impression": generate_impression(report),
        "impression_edit": report.impression_edit,
        "values_digest": compute_values_digest(report),
        "comment": report.comment,
        "plan": render_fragment("osteotomy_plan.html", report=report),
        "osteotomy_request": report.osteotomy_request,
        "target_percent": report.osteotomy and report.osteotomy.target_percent,
        "simulation": build_simulation(report.osteotomy),
        "has_ruler": has_ruler(report),
        "changes": [*overlay["changes"], *(_describe_changes(report, previous) if previous else ())],
    }


def get_editable_fields(report: Report) -> dict[str, Any]:
    """Return the stored value behind each field of an edit. The viewer compares them to detect conflicting edits."""
    projection = report.error_model.projection if report.error_model else None
    return {
        "side": report.side,
        "impression": report.impression_edit and report.impression_edit.text,
        "comment": report.comment,
        "osteotomy_request": report.osteotomy_request,
        "ruler": projection and projection.matrix,
    }


def _describe_changes(report: Report, previous: Report) -> Iterator[str]:
    if has_ruler(report) != has_ruler(previous):
        yield "Scale: calibrated on a ruler" if has_ruler(report) else "Scale: the ruler is removed"
    if report.osteotomy != previous.osteotomy:
        cuts = report.osteotomy.cuts if report.osteotomy else []
        yield f"Osteotomy: {'; '.join(f'{format_cut_name(cut)}, {cut.angle:.1f}°' for cut in cuts) or 'none'}"
        for violation in report.osteotomy.violations if report.osteotomy else ():
            yield f"Limit exceeded: {violation}"
    if get_impression(report) != get_impression(previous):
        replaced_text = get_impression(previous) if previous.is_impression_edited else ""
        yield f"Impression: {get_impression(report)}{_describe_replaced_text(replaced_text)}"
    if report.impression_edit and report.impression_edit.is_outdated:
        yield f"Not used, because it was written for other values: {report.impression_edit.text}"
    if report.comment != previous.comment:
        yield f"Comment: {report.comment or 'removed'}{_describe_replaced_text(previous.comment)}"


def _describe_replaced_text(text: str) -> str:
    return f" (was: {text})" if text else ""
