"""Small float models to quantize, and samples for them."""

import numpy as np
import onnx
import tensorkiln
from onnx import helper
from support import Graph, normal, oracle

WORDS, WIDTH = 300, 64


def weights(*shape, seed=0, dtype=np.float32):
    return (normal(*shape, seed=seed) / np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0])).astype(dtype)


def finished(g, y, shape, dtype=np.float32, opset=17):
    """Declared in full, as ONNX's checker asks."""
    g.nodes.append(helper.make_node("Identity", [y], ["y"]))
    model = g.model("y", opset=opset)
    del model.opset_import[1:]
    declared = helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    model.graph.output[0].CopyFrom(declared)
    helper.set_model_props(model, {"labels": "cat,dog"})
    return model


def perceptron(width=256, dtype=np.float32, opset=17):
    g = Graph()
    x = g.input("x", ["batch", width], dtype)
    x = g.Relu(g.Gemm(x, weights(width, width, dtype=dtype), normal(width, dtype=dtype), transB=1, name="first"))
    x = g.Relu(g.MatMul(x, weights(width, width, seed=1, dtype=dtype), name="second"))
    y = g.MatMul(x, weights(width, width, seed=2, dtype=dtype), name="third")
    return finished(g, y, ["batch", width], dtype, opset)


def rows(count=16, width=256, seed=0, dtype=np.float32):
    """Correlated, as real features are."""
    mixed = (normal(64, 24, seed=seed + n) @ weights(24, width) + 0.1 * normal(64, width, seed=n) for n in range(count))
    return [{"x": x.astype(dtype)} for x in mixed]


def residual_cnn():
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["batch", 32, 16, 16]), weights(64, 32, 3, 3), normal(64), pads=[1] * 4))
    inner = g.Relu(g.Conv(x, weights(64, 64, 1, 1)))
    inner = g.Conv(inner, weights(64, 64, 3, 3), pads=[1] * 4)
    y = g.Conv(g.Relu(g.Add(x, inner)), weights(64, 64, 1, 1, seed=1), strides=[2, 2])
    return finished(g, y, ["batch", 64, 8, 8])


def images(count=12, seed=0):
    return [{"x": normal(1, 32, 16, 16, seed=seed + number)} for number in range(count)]


def language_model(is_copied=False):
    """Its head is its table: transposed by a node, or stored again."""
    g = Graph()
    table = normal(WORDS, WIDTH) / 8
    name = g.constant(table)
    x = g.Gather(name, g.input("ids", [1, "length"], np.int64))
    normed = g.LayerNormalization(x, np.exp(normal(WIDTH)))
    x = g.Add(x, g.MatMul(g.Relu(g.MatMul(normed, weights(WIDTH, 160))), weights(160, WIDTH)))
    return finished(g, g.MatMul(x, table.T if is_copied else g.Transpose(name)), [1, "length", WORDS])


def texts(count=8, seed=0):
    return [{"ids": np.random.default_rng(seed + n).integers(0, 24, (1, 40 + n))} for n in range(count)]


def error_of(quantized, source, samples):
    """By ONNX Runtime, once the result is known to be valid and to look like its source from outside."""
    onnx.checker.check_model(quantized, full_check=True)
    assert {entry.domain for entry in quantized.opset_import} == {""}
    assert (quantized.graph.input, quantized.graph.output) == (source.graph.input, source.graph.output)
    assert quantized.metadata_props == source.metadata_props
    model = tensorkiln.compile(quantized)
    exact, theirs = (_joined(oracle(x, sample)[0] for sample in samples) for x in (source, quantized))
    ours = _joined(model.run(sample)["y"] for sample in samples)
    error = np.linalg.norm(theirs - exact) / np.linalg.norm(exact)
    assert np.linalg.norm(ours - theirs) / np.linalg.norm(exact) < error / 2
    return error


def _joined(arrays):
    return np.concatenate([array.ravel() for array in arrays]).astype(np.float64)


def operators(model):
    return [node.op_type for node in model.graph.node]
