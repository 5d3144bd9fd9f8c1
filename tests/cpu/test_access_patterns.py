"""Kernels whose plain loops would gather each lane, or pack what they read only once. All run in the checked build."""

import re

import numpy as np
import pytest
from differential.cases import Build
from differential.comparing import assert_right
from support import Graph, normal
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target

OPTIMISED = {"builds": [Build()]}


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_transposing_at_the_edges_of_squares(dtype):
    g = Graph()
    model = g.model(g.Transpose(g.input("x", [2, "rows", "columns"], dtype), perm=[0, 2, 1]))
    sizes = (0, 3), (1, 1), (15, 17), (16, 32), (300, 33)
    assert_right(model, *({"x": abs(normal(2, *size) * 40).astype(dtype)} for size in sizes), **OPTIMISED)


def test_tiling_runs_that_are_not_whole_vectors():
    g = Graph()
    assert_right(g.model(g.Tile(g.input("x", ["n", 21]), [2, 3])), {"x": normal(5, 21)}, **OPTIMISED)


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax"])
def test_reducing_the_columns_of_a_wide_matrix(op):
    g = Graph()
    model = g.model(getattr(g, op)(g.input("x", ["n", 277]), [0]))
    assert_right(model, {"x": normal(1, 277)}, {"x": normal(40, 277)}, **OPTIMISED)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("rows", "counts"), [(1, [1]), ("m", [1, 2, 9])])
def test_one_row_or_several_by_a_matrix_that_is_fed(is_transposed, rows, counts):
    g, shape = Graph(), (35, 50) if is_transposed else (50, 35)
    model = g.model(g.Gemm(g.input("a", [rows, 50]), g.input("b", shape), transB=is_transposed))
    assert_right(model, *({"a": normal(m, 50), "b": normal(*shape)} for m in counts), **OPTIMISED)


@pytest.mark.parametrize("filters", [2, 3])
def test_several_filters_for_each_channel(filters):
    g, weights = Graph(), normal(7 * filters, 1, 3, 3)
    model = g.model(g.Conv(g.input("x", ["n", 7, "h", "w"]), weights, group=7, pads=[1] * 4))
    assert_right(model, {"x": normal(2, 7, 5, 19)}, {"x": normal(1, 7, 1, 1)}, **OPTIMISED)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_overlapping_windows_on_planes(op):
    g = Graph()
    model = g.model(getattr(g, op)(g.input("x", ["n", 18, "h", "w"]), kernel_shape=[3, 3], pads=[1] * 4))
    assert_right(model, {"x": normal(2, 18, 5, 19)}, {"x": normal(1, 18, 1, 1)}, **OPTIMISED)


@pytest.mark.parametrize(("scale", "pooled"), [(0.5, "u8"), (-0.5, "f32")])
def test_a_maximum_is_taken_of_the_codes_where_their_scale_keeps_the_order(scale, pooled):
    g, codes = Graph(), np.random.default_rng(0).integers(0, 256, (2, 18, 7, 9), np.uint8)
    x = g.DequantizeLinear(g.input("x", ["n", 18, 7, 9], np.uint8), np.float32(scale), np.uint8(130))
    model = g.model(g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    assert re.search(rf": {pooled}\[.*= pool<", Compilation(model, host_target()).listing("graph"))
    assert_right(model, {"x": codes}, **OPTIMISED)
