"""Training loop, losses, compression and ONNX export, shared by all models."""
