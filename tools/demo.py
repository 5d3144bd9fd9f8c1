"""A small image classifier with seeded weights, to try things on."""

from __future__ import annotations

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

_CHANNELS = (3, 16, 32, 64)
_SIDE, _CLASSES = 64, 10


def classifier() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def layer(op: str, *shapes: tuple[int, ...], **attributes: object) -> None:
        """Follows the last one, with new weights of these shapes."""
        inputs = [nodes[-1].output[0] if nodes else "image"]
        for shape in shapes:
            inputs.append(f"weight{len(weights)}")
            array = rng.normal(0, np.sqrt(2 * shape[0] / np.prod(shape)), shape).astype(np.float32)
            weights.append(numpy_helper.from_array(array, inputs[-1]))
        nodes.append(helper.make_node(op, inputs, [f"{op.lower()}{len(nodes)}"], **attributes))  # type: ignore[arg-type]

    for before, after in itertools.pairwise(_CHANNELS):
        layer("Conv", (after, before, 3, 3), (after,), pads=[1] * 4)
        layer("Relu")
        layer("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    layer("GlobalAveragePool")
    layer("Flatten")
    layer("Gemm", (_CLASSES, _CHANNELS[-1]), (_CLASSES,), transB=1, alpha=0.1)
    layer("Softmax")
    nodes[-1].output[0] = "probabilities"
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", _CHANNELS[0], _SIDE, _SIDE])
    result = helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", _CLASSES])
    graph = helper.make_graph(nodes, "demo", [image], [result], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
