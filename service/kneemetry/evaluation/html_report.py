"""Rendering of an evaluation as one HTML file without scripts or external resources."""

import base64
import io
from collections.abc import Sequence
from datetime import date
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from kneemetry import __version__
from kneemetry.evaluation import paper_results, plots, statistics, worst_cases
from kneemetry.evaluation.cases import EvaluationCase
from kneemetry.evaluation.summary import AnalysisSummary, Evaluation, collect_landmark_errors, collect_value_pairs
from kneemetry.measurements import MEASUREMENT_SETS, QUANTITIES

CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_WORST_CASE_COUNT = 5
_MIN_PATIENT_COUNT = 30
_MIN_CORRELATION = -0.5
_DOTS_PER_INCH = 130


def render_html_report(evaluation: Evaluation, cases: Sequence[EvaluationCase], today: date) -> str:
    """Return the HTML report of `evaluation`. `cases` provide the data for the plots and the worst-case images."""
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.globals |= {
        "format_proportion": paper_results.format_proportion,
        "estimate_proportion": statistics.estimate_proportion,
    }
    sections = [
        _build_section(name, summary, [case for case in cases if case.analysis == name])
        for name, summary in evaluation.analyses.items()
    ]
    variables = {
        "today": today,
        "version": __version__,
        "content_security_policy": CONTENT_SECURITY_POLICY,
        "quantities": QUANTITIES,
    }
    return environment.get_template("page.html").render(evaluation=evaluation, sections=sections, **variables)


def _build_section(analysis: str, summary: AnalysisSummary, cases: Sequence[EvaluationCase]) -> dict[str, Any]:
    pairs = {
        _format_label(key): value_pairs
        for key, value_pairs in collect_value_pairs(cases).items()
        if summary.measurements[key].reported
    }
    errors = collect_landmark_errors(cases)
    ranked_cases = sorted(
        (case for case in cases if case.compute_differences()), key=lambda case: case.severity, reverse=True
    )
    paper_keys = [key for key in summary.measurements if key in paper_results.PAPER_MEASUREMENTS]
    paper_description, paper_rows = paper_results.compare_with_paper(analysis, summary)
    return {
        "measurement_set": MEASUREMENT_SETS[analysis],
        "summary": summary,
        "warnings": list_warnings(summary),
        "main_keys": paper_keys or list(summary.measurements)[:5],
        "paper_description": paper_description,
        "paper_rows": paper_rows,
        "bland_altman_plot": _encode_plot(plots.plot_bland_altman(pairs, "the reference")) if pairs else None,
        "box_plot": _encode_plot(plots.plot_error_boxes(errors)) if errors else None,
        "worst_cases": [
            (case, list(map(_encode_image, worst_cases.render_case_tiles(case))))
            for case in ranked_cases[:_WORST_CASE_COUNT]
        ],
    }


def list_warnings(summary: AnalysisSummary) -> list[str]:
    """Return warnings about conditions that make the statistics of `summary` misleading."""
    warnings = []
    if summary.wrong_side:
        warnings.append(f"The model reported the wrong side in {summary.wrong_side} of {summary.cases} cases.")
    for key, agreement in summary.measurements.items():
        if agreement.reported >= 10 and (agreement.correlation or 0) < _MIN_CORRELATION:
            warnings.append(
                f"{key} is negatively correlated with the reference. Check the sign of the reference values."
            )
    origins = summary.by["reference"].groups if "reference" in summary.by else {}
    if model_assisted_count := sum(origins[name].cases for name in ("approved", "corrected") if name in origins):
        warnings.append(
            f"In {model_assisted_count} of {summary.cases} cases the reviewer started from a model's landmarks. "
            "These references are biased toward that model, because an unchanged landmark has no error. "
            "Blind reviews avoid this bias."
        )
    if summary.patients < _MIN_PATIENT_COUNT:
        warnings.append(
            f"The number of patients is only {summary.patients}. Check the intervals. Rare failures may be missing."
        )
    return warnings


def _format_label(key: str) -> str:
    quantity = QUANTITIES[key]
    return f"{quantity.label} ({unit})" if (unit := quantity.unit.suffix.strip()) else quantity.label


def _encode_plot(figure: Figure) -> tuple[str, int]:
    """Return `figure` as a PNG data URL, and its display width in CSS pixels."""
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=_DOTS_PER_INCH)
    return _build_data_url("png", buffer), round(figure.get_figwidth() * 90)


def _encode_image(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "jpeg", quality=88, subsampling=0)
    return _build_data_url("jpeg", buffer)


def _build_data_url(image_format: str, buffer: io.BytesIO) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
