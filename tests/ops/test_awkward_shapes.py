"""Kernels that choose their loops by the sizes in each run, on both sides of each choice and in the checked build."""

import numpy as np
import pytest
import tensorkiln
from differential.cases import Build
from differential.comparing import assert_right
from one_node import between
from support import Graph, normal

BUILDS = [Build(threads=3)]
NARROW_VECTORS = Build(tiles="aarch64")


def check(op, declared, shapes, *constants, dtype=np.float32, builds=BUILDS, **attributes):
    g = Graph()
    results = getattr(g, op)(g.input("x", declared, dtype), *constants, **attributes)
    feeds = ({"x": (normal(*shape) * 9 + 40).astype(dtype)} for shape in shapes)
    assert_right(g.model(*([results] if isinstance(results, str) else results)), *feeds, builds=builds)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("short", [2, 3, 7])
def test_transposing_a_short_axis(short, dtype):
    check("Transpose", [short, "n"], [(short, 1), (short, 53)], dtype=dtype)
    check("Transpose", ["n", short], [(16, short), (53, short)], dtype=dtype)


def test_transposing_an_axis_that_turns_out_short():
    shapes = [(2, 3, 150), (2, 150, 4), (1, 5, 5), (1, 0, 2), (1, 2, 0)]
    check("Transpose", ["n", "a", "b"], shapes, perm=[0, 2, 1])


@pytest.mark.parametrize("step", [-3, -1, 2, 5, 8, 9])
def test_strided_reads_stay_inside(step):
    ends = ([0], [2**62]) if step > 0 else ([-1], [-(2**62)])
    check("Slice", ["n"], [(15 * abs(step) + 1,), (200,)], *ends, [0], [step])


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_open_extents_that_may_or_may_not_be_broadcast(dtype):
    g = Graph()
    model = g.model(g.Add(g.input("a", ["p", "q"], dtype), g.input("b", ["r", "s"], dtype)))
    pairs = [((50, 3), (50, 3)), ((50, 1), (50, 2)), ((1, 70), (3, 70)), ((1, 1), (1, 1)), ((90, 1), (90, 1))]
    feeds = ({"a": between(0, 99, *a).astype(dtype), "b": between(1, 9, *b).astype(dtype)} for a, b in pairs)
    assert_right(model, *feeds, builds=BUILDS)


@pytest.mark.parametrize("pads", [[0, 2, 5, 0, 0, 1, 3, 0], [0, -1, -2, 0, 0, 1, 30, 0]])
def test_padding_pixels(pads):
    check("Pad", ["n", "h", "w", "c"], [(2, 4, 9, 3), (1, 2, 3, 1), (1, 2, 2, 20)], pads)


def test_gathering_rows_of_any_length():
    g = Graph()
    model = g.model(g.Gather(g.input("x", ["n", "c"]), g.input("i", ["k"], np.int64)))
    feeds = ({"x": normal(9, c), "i": between(-9, 9, 70)} for c in (1, 3, 64, 150))
    assert_right(model, *feeds, builds=BUILDS)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "ArgMax"])
def test_rows_that_turn_out_short(op):
    check(op, ["n", "c"], [(37, 1), (37, 8), (5, 9), (0, 3)], axis=1)


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMin"])
def test_blocks_of_columns(op):
    check(op, ["a", "n", "c"], [(1, 9, 127), (2, 3, 128), (1, 4, 2100), (1, 0, 130)], [1])


def test_one_long_row_with_several_reductions():
    check("LogSoftmax", ["n"], [(1,), (8192,), (20_001,)])
    check("DynamicQuantizeLinear", ["n"], [(5,), (20_001,)], outputs=3)


@pytest.mark.parametrize("reverse", [0, 1])
def test_running_sums_down_columns(reverse):
    check("CumSum", ["n", "c"], [(5, 1), (5, 16), (4, 17), (3, 530), (2, 0)], 0, reverse=reverse, exclusive=reverse)


def test_non_zero_across_chunks():
    g = Graph()
    feeds = ({"x": normal(n, 100) > least} for n, least in [(41, 0), (70, 3.3), (21, -9), (0, 0)])
    assert_right(g.model(g.NonZero(g.input("x", ["n", "c"], np.bool_))), *feeds, builds=BUILDS)


WINDOWS = [
    ([(2, 3, 9, 37), (1, 3, 70, 1100), (1, 3, 3, 3)], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    ([(1, 3, 30, 41)], {"kernel_shape": [12, 13], "dilations": [2, 1], "pads": [11, 0, 3, 12]}),
    ([(2, 3, 20), (1, 3, 3300)], {"kernel_shape": [5], "strides": [3], "dilations": [2], "pads": [4, 2]}),
    ([(1, 3, 4, 5, 19)], {"kernel_shape": [2, 3, 2], "strides": [2, 1, 1], "pads": [1, 1, 0, 0, 2, 1]}),
]


@pytest.mark.parametrize(("shapes", "window"), WINDOWS)
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pooling_planes(op, shapes, window):
    check(op, [None] * len(shapes[0]), shapes, **window)


@pytest.mark.parametrize(("shapes", "window"), WINDOWS)
@pytest.mark.parametrize(("groups", "features"), [(3, 3), (1, 4)])
def test_filtering_planes(groups, features, shapes, window):
    weights = normal(features, 3 // groups, *window["kernel_shape"])
    declared = [None, 3, *[None] * len(window["kernel_shape"])]
    builds = [NARROW_VECTORS] if groups == 1 else BUILDS
    check("Conv", declared, shapes, weights, normal(features), group=groups, builds=builds, **window)


@pytest.mark.parametrize("size", [2, 4])
def test_small_groups_with_the_channels_last(size):
    g = Graph()
    x = g.Transpose(g.input("x", ["n", "h", "w", 20]), perm=[0, 3, 1, 2])
    model = g.model(g.Conv(x, normal(20, size, 3, 3), group=20 // size, pads=[1] * 4))
    assert_right(model, {"x": normal(2, 4, 19, 20)}, builds=[*BUILDS, NARROW_VECTORS])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_each_way_to_sort(dtype):
    g = Graph()
    model = g.model(*g.TopK(g.input("x", ["n", "c"], dtype), g.input("k", [1], np.int64), outputs=2))
    problems = [(3, 192, 12, 9), (3, 193, 12, 9), (2, 193, 193, 300), (2, 17_000, 600, 2**40), (1, 200, 200, 1)]
    feeds = ({"x": between(-top, top, n, c).astype(dtype), "k": np.array([k])} for n, c, k, top in problems)
    assert_right(model, *feeds, builds=BUILDS)


def test_sorting_integers_that_span_the_whole_type():
    x = np.concatenate([between(-(2**62), 2**62 - 1, 300) * 2, [2**63 - 1, -(2**63)] * 2])
    g = Graph()
    model = g.model(*g.TopK(g.input("x", ["n"], np.int64), [len(x)], largest=0, outputs=2))
    assert list(tensorkiln.compile(model).run({"x": x}).values())[1].tolist() == np.argsort(x, kind="stable").tolist()


def test_unique_rows_by_digits():
    g = Graph()
    model = g.model(*g.Unique(g.input("x", ["n", "c"], np.int64), axis=0, outputs=4))
    feeds = [between(-2, 2, 500, 3) * 1000, between(0, 2, 300, 9), np.ones((200, 2), np.int64)]
    assert_right(model, *({"x": x} for x in feeds), builds=BUILDS)
