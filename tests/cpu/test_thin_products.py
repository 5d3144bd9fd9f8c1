"""Products of fed operands with few rows or columns, on both sides of each choice that the run makes."""

import numpy as np
import pytest
import tensorkiln
from differential.cases import Build
from differential.comparing import assert_right
from support import Graph, normal

# Rows, K and columns.
SIZES = [(1, 4500, 1), (37, 33, 3), (5, 15, 2), (1, 1100, 37), (7, 19, 70), (17, 20, 16), (2, 0, 5), (0, 40, 1)]


def product(transposed=(0, 0), dtype=np.float32):
    g = Graph()
    a, b = g.input("a", ["p", "q"], dtype), g.input("b", ["r", "s"], dtype)
    return g.model(g.Relu(g.Gemm(a, b, transA=transposed[0], transB=transposed[1])))


def operands(rows, depth, columns, transposed=(0, 0)):
    a, b = normal(rows, depth), normal(depth, columns)
    return {"a": a.T.copy() if transposed[0] else a, "b": b.T.copy() if transposed[1] else b}


@pytest.mark.parametrize(("transposed", "tiles"), [((0, 0), "host"), ((0, 1), "aarch64"), ((1, 0), "host")])
def test_every_way_stays_inside_its_operands(transposed, tiles):
    feeds = (operands(*size, transposed) for size in SIZES)
    assert_right(product(transposed), *feeds, builds=[Build(threads=3, tiles=tiles)])


def test_one_query_for_each_of_a_batch():
    g = Graph()
    keys = g.Transpose(g.input("b", ["n", "length", 24], np.float16), perm=[0, 2, 1])
    model = g.model(g.MatMul(g.input("a", ["n", 1, 24], np.float16), keys))
    assert_right(model, {"a": np.float16(normal(3, 1, 24)), "b": np.float16(normal(3, 35, 24))}, builds=[Build()])


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1)])
def test_a_row_has_the_same_bits_in_any_batch(transposed):
    model = tensorkiln.compile(product(transposed))
    for columns in 3, 70:
        feeds = operands(60, 2100, columns, transposed)
        (whole,) = model.run(feeds).values()
        for rows in 1, 5, 40:
            (part,) = model.run(feeds | {"a": feeds["a"][:rows]}).values()
            np.testing.assert_array_equal(part, whole[:rows])


def test_a_long_dot_is_accurate_and_needs_no_memory():
    model = tensorkiln.compile(product(), threads=2)
    model.memory_limit = 1 << 20
    a, b = np.full((1, 2_000_000), 0.1, np.float32), np.ones((2_000_000, 1), np.float32)
    np.testing.assert_allclose(*model.run({"a": a, "b": b}).values(), 200_000, rtol=1e-5)
