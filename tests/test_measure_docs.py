"""Tests that run the Python code in `docs/measure.md` exactly as it is printed."""

import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from kneemetry.analyses import ANALYSES
from kneemetry.demo.scenario import SAMPLES_DIRECTORY

PAGE = (Path(__file__).parents[1] / "docs" / "measure.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module", params=[pytest.param("knee", marks=pytest.mark.slow), "long-leg.dcm"])
def example_globals(request, tmp_path_factory) -> dict:
    """The variables of the example after it has run on an `export.zip` with one demo sample."""
    directory = tmp_path_factory.mktemp("example")
    shutil.make_archive(str(directory / "export"), "zip", SAMPLES_DIRECTORY, request.param)
    (source,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    namespace = {}
    with chdir(directory):
        exec(source, namespace)
        yield namespace


def test_example_encodes_a_report(example_globals):
    assert example_globals["unreadable"] == []
    assert example_globals["report"].measurements
    assert example_globals["sr"].Modality == "SR"
    assert {state.Modality for state in example_globals["presentation_states"]} == {"PR"}
    assert "PixelData" in example_globals["key_image"]


def test_measure_landmarks_expression_reproduces_the_values(example_globals):
    (expression,) = re.findall(r"`(ANALYSES\[.*?)`", PAGE)
    report = example_globals["report"]
    recomputed = eval(expression, example_globals | {"ANALYSES": ANALYSES, "landmarks": report.landmarks})
    assert recomputed.measurements == report.measurements
