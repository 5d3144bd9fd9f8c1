"""Products of one operand become one, however their weights are stored, and give the bits that they give apart."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import Graph, kernels_of, normal, run

DEPTH, WIDTHS = 384, (384, 192, 176)


def integers(low, high, shape, dtype):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def floats(g, x, width):
    return g.Add(g.MatMul(x, normal(DEPTH, width)), normal(width))


def bfloats(g, x, width):
    weights = normal(width, DEPTH).astype(ml_dtypes.bfloat16).astype(np.float32)
    return g.MatMul(x, g.Transpose(weights))


def halves(g, x, width):
    return g.Cast(g.MatMul(g.Cast(x, to=10), normal(DEPTH, width, dtype=np.float16)), to=1)


def bytes_by_column(g, x, width):
    parts = integers(0, 256, (DEPTH, width), np.uint8), normal(width), integers(0, 256, (width,), np.uint8)
    return g.MatMul(x, g.DequantizeLinear(*parts, axis=1))


def nibbles_in_blocks(g, x, width):
    scales = g.Cast(normal(DEPTH // 32, width, dtype=np.float16), to=1)
    return g.MatMul(
        x, g.DequantizeLinear(integers(-8, 8, (DEPTH, width), ml_dtypes.int4), scales, axis=0, block_size=32)
    )


def n_bits(g, x, width):
    weights, zeros = (integers(0, 256, (width, *shape), np.uint8) for shape in [(DEPTH // 32, 16), (DEPTH // 64,)])
    sizes = {"K": DEPTH, "N": width, "block_size": 32}
    return g.MatMulNBits(x, weights, normal(width, DEPTH // 32), zeros, **sizes, domain="com.microsoft")


def projections(project, widths, in_branch=False):
    g = Graph()
    x = g.input("x", [1, "n", DEPTH])
    outputs = [project(g, x, width) for width in widths]
    if in_branch:
        inner, other = g.graph(*outputs), Graph()
        del inner.input[:], inner.initializer[:]
        g.nodes = []
        otherwise = other.graph(*(other.Identity(x) for _ in widths))
        is_empty = g.Equal(g.Size(x), 0)
        outputs = [f"result{width}" for width in widths]
        g.nodes.append(helper.make_node("If", [is_empty], outputs, then_branch=otherwise, else_branch=inner))
    return g.model(*outputs)


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("project", [floats, bfloats, halves, bytes_by_column, nibbles_in_blocks, n_bits])
def test_three_products_are_one(project, in_branch):
    assert kernels_of(projections(project, WIDTHS, in_branch)).count("matmul") == 1


@pytest.mark.parametrize(
    ("project", "precision"),
    [(floats, "high"), (bfloats, "highest"), (halves, "highest"), (nibbles_in_blocks, "medium"), (n_bits, "highest")],
)
def test_each_keeps_its_bits(project, precision):
    feeds = {"x": normal(1, 7, DEPTH)}
    *_, together = run(projections(project, WIDTHS), feeds, precision=precision)
    (alone,) = run(projections(project, WIDTHS[-1:]), feeds, precision=precision)
    np.testing.assert_array_equal(together, alone)


def test_weights_that_are_stored_differently_stay_apart():
    g = Graph()
    x = g.input("x", ["n", DEPTH])
    assert kernels_of(g.model(bytes_by_column(g, x, 192), nibbles_in_blocks(g, x, 192))).count("matmul") == 2
