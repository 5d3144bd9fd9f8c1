"""Kernels whose plain loops would gather each lane, or pack what they read only once. All run in the checked build."""

import re

import numpy as np
import pytest
import tensorkiln
from checked import MODES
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


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_padding_rows_with_vectors_on_both_sides_of_each_bound(mode):
    g = Graph()
    model = g.model(g.Pad(g.input("x", ["h", "w"]), [1, 19, 2, 17], mode=mode))
    assert_right(model, *({"x": normal(3, width)} for width in (20, 28, 29, 30, 45, 77)), **OPTIMISED)


@pytest.mark.parametrize("order", [[0, 2, 1], [0, 1, 2]])
def test_crossing_an_open_axis_that_turns_out_short(order):
    g = Graph()
    model = g.model(g.Transpose(g.Slice(g.input("x", [2, "long", "short"]), [1], [9], [2]), perm=order))
    assert_right(model, *({"x": normal(2, *size)} for size in [(3, 2), (259, 4), (518, 5), (7, 6)]), **OPTIMISED)


def test_looking_up_rows_of_any_length():
    g, rows = Graph(), np.array([2, -3, 0, -1])
    model = g.model(g.Gather(g.input("x", [3, "width"]), g.input("rows", ["n"], np.int64)))
    assert_right(model, *({"x": normal(3, width), "rows": rows} for width in (3, 16, 37, 64, 80, 131)), **OPTIMISED)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_index_out_of_range_is_named_however_far_out(dtype):
    g, limits = Graph(), np.iinfo(dtype)
    model = tensorkiln.compile(g.model(g.Gather(g.input("x", ["n"]), g.input("at", ["m"], dtype))))
    for index in limits.min, limits.min + 2, -4, 3, limits.max - 2, limits.max:
        with pytest.raises(tensorkiln.Error, match=f"index {index} is out of range for an axis of size 3"):
            model.run({"x": normal(3), "at": np.array([0, index], dtype)})


@pytest.mark.parametrize("features", [1, 3])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_making_a_picture_of_many_channels(features, is_channels_last):
    g = Graph()
    x = g.input("x", ["n", 24, "h", "w"])
    x = g.Conv(x, normal(24, 24, 1, 1)) if is_channels_last else x
    model = g.model(g.Conv(x, normal(features, 24, 3, 3), pads=[1] * 4))
    assert_right(model, {"x": normal(2, 24, 7, 19)}, {"x": normal(1, 24, 1, 1)}, **OPTIMISED)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exponential_of_a_softmax_has_the_bits_of_any_other(dtype):
    g = Graph()
    x = g.input("x", ["n", 2], dtype)
    below_peak = g.ReduceMin(g.Exp(g.Sub(x, g.ReduceMax(x, [1]))), [1])
    model = tensorkiln.compile(g.model(below_peak, g.Exp(g.input("y", ["n", 1], dtype))))
    y = np.array([0, -0.0, -1e-40, -np.inf, np.nan, *np.linspace(-760, 0, 4001)], dtype)[:, None]
    np.testing.assert_array_equal(*model.run({"x": np.hstack([y, np.zeros_like(y)]), "y": y}).values())


def test_sampling_beyond_an_image_gives_zeros_whatever_it_holds():
    g, grid = Graph(), np.full((1, 3, 19, 2), -3, np.float32)
    model = g.model(g.GridSample(g.input("x", [1, 2, "h", "w"]), g.input("grid", grid.shape)))
    compiled = Build().compile(model)
    for shape in (1, 2, 4, 4), (1, 2, 0, 4):
        (result,) = compiled.run({"x": np.full(shape, np.nan, np.float32), "grid": grid}, MODES[0]).values()
        np.testing.assert_array_equal(result, np.zeros((1, 2, 3, 19)))
