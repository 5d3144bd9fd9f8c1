"""Turns a float ONNX model into a quantized one. `quantizer.py` is the way in."""
