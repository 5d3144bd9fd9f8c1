"""GGUF's formats, and products that choose their weights."""

import numpy as np
import pytest
import tensorkiln
from onnx.reference import ReferenceEvaluator
from support import Graph, assert_close, normal, run

FORMATS = {
    "q1_0": (128, 18), "q2_0": (64, 18), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24),
    "q8_0": (32, 34), "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176),
    "q6_k": (256, 210), "q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54),
    "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36),
}  # fmt: skip


def packed_model(name, shape):
    g = Graph()
    return g.model(g.DequantizePacked(g.input("x", [None], np.uint8), format=f"gguf:{name}", shape=shape), opset=29)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_format(name):
    (size, block_bytes), blocks = FORMATS[name], 300 if "fp4" in name else 6
    model = packed_model(name, [blocks // 2, 2 * size])
    feeds = {"x": np.random.default_rng(0).integers(0, 256, blocks * block_bytes, np.uint8)}
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(run(model, feeds), expected)


def test_formats_with_codebooks_are_refused():
    with pytest.raises(tensorkiln.Error, match="gguf:iq2_xs"):
        tensorkiln.compile(packed_model("iq2_xs", [256]))


def test_grouped_matmul():
    g, weights, bias = Graph(), normal(5, 70, 19), normal(5, 70)
    product = g.GroupedMatMul(g.input("x", [None, 19]), weights, g.input("which", [None, 2], np.int64), bias, transB=1)
    compiled = tensorkiln.compile(g.model(product, opset=29))
    x, which = normal(23, 19), np.random.default_rng(0).choice([0, 1, 4], (23, 2))
    expected = np.einsum("mk,msnk->msn", x, weights[which]) + bias[which]
    assert_close(*compiled.run({"x": x, "which": which}).values(), expected)
    for stray in 5, -1:
        with pytest.raises(tensorkiln.Error, match=f"no group {stray} among its 5"):
            compiled.run({"x": x[:1], "which": np.int64([[0, stray]])})
