"""From PyTorch to ONNX, through PyTorch's own exporter. It is imported only once a caller has imported torch."""
