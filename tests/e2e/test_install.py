"""Installation of the package outside the checkout, without PyTorch. These tests need the package index."""

import json
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REAL_KNEE_DIRECTORY = ROOT.parent / "shared/data/mri/knee-1"


def run_command(*command, cwd: Path) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory) -> Path:
    """Both installation methods share one virtual environment, so that the dependencies are downloaded once."""
    directory = tmp_path_factory.mktemp("venv")
    venv.create(directory, with_pip=True)
    return directory / "bin"


def build_wheel(directory: Path) -> str:
    run_command(sys.executable, "-m", "build", "--outdir", directory, ROOT, cwd=directory)
    return str(next(directory.glob("*.whl")))


def get_git_url(_directory: Path) -> str:
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, pytest.param(get_git_url, marks=pytest.mark.needs("git"))])
def test_installed_package_runs_demo_and_measure(source, bin_directory, tmp_path):
    run_command(bin_directory / "pip", "uninstall", "--yes", "kneemetry", cwd=tmp_path)
    run_command(
        bin_directory / "pip", "install", "--constraint", ROOT / "requirements.lock", source(tmp_path), cwd=tmp_path
    )
    assert "torch" not in run_command(bin_directory / "pip", "list", cwd=tmp_path)

    output = run_command(bin_directory / "kneemetry", "demo", "--once", cwd=tmp_path)
    assert all(text in output for text in ("HKA", "TGD", "CDI", "Presentation State", "The models ran on"))

    (samples,) = bin_directory.parent.glob("lib/*/site-packages/kneemetry/demo/samples")
    result = json.loads(run_command(bin_directory / "kneemetry", "measure", "--json", samples, cwd=tmp_path))
    assert {report["analysis"] for report in result["reports"]} == {"trochlea", "patellar-height", "long-leg"}
    if REAL_KNEE_DIRECTORY.is_dir():
        result = json.loads(
            run_command(bin_directory / "kneemetry", "measure", "--json", REAL_KNEE_DIRECTORY, cwd=tmp_path)
        )
        assert {"SA", "CDI"} <= {key for report in result["reports"] for key in report["measurements"]}


def test_setup_files_name_same_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    requirement = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    assert requirement.startswith(f">={version},<")
    assert set(re.findall(r"FROM python:([\d.]+)", (ROOT / "docker/Dockerfile").read_text())) == {version}


def test_lock_file_pins_versions_and_names_no_registry():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line)] == []
