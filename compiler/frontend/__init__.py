"""ONNX to graph IR."""
