"""The analyses of `kneemetry.registry`, by name."""

from pkgutil import resolve_name

from kneemetry.analyses.base import Analysis
from kneemetry.registry import REGISTRY

ANALYSES: dict[str, Analysis] = {name: resolve_name(entry.implementation)() for name, entry in REGISTRY.items()}
