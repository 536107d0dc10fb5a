"""Model bundles and the ONNX Runtime sessions that run them."""

from kneemetry.inference.manifest import Manifest, Network
from kneemetry.inference.models import Bundle, Device, Models

__all__ = ["Bundle", "Device", "Manifest", "Models", "Network"]
