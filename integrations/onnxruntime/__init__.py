"""ONNX Runtime's Python interface, over compiled models. Only `onnx_engine` imports the compiler."""
