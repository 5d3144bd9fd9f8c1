"""ONNX to kernel IR. It knows a target only through `lowering.target.Target`."""
