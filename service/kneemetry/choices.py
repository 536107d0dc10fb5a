"""The registered names as types, which Typer and Pydantic validate and list as choices."""

from typing import TYPE_CHECKING, Literal

from kneemetry.registry import REGISTRY

BUNDLE_NAMES = sorted({entry.bundle for entry in REGISTRY.values()})

if TYPE_CHECKING:
    AnalysisName = str
    BundleName = str
else:
    AnalysisName, BundleName = Literal[*REGISTRY], Literal[*BUNDLE_NAMES]
