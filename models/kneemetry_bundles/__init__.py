"""The shipped model bundles. Each is a directory with ONNX files and a manifest."""
