"""Sorts, scans, scatters, trees and RNNs: the CPU's results, from many threads."""

import numpy as np
import pytest
import tensorkiln
from stand_in.models import assert_agrees_with_cpu
from support import Graph, normal

pytestmark = pytest.mark.usefixtures("gpu")
long = pytest.mark.long
MANY, ENOUGH_THREADS = 100_000, 4096


def integers(limit, *shape):
    return np.random.default_rng(1).integers(0, limit, shape)


def assert_is_parallel(gpu, name):
    assert not gpu or min(threads for kernel, threads in gpu.grids if kernel.startswith(name)) >= ENOUGH_THREADS


def test_a_long_running_sum(gpu):
    g = Graph()
    model = g.model(g.CumSum(g.input("x", ["rows", "n"], np.int64), np.int64(1), reverse=1))
    assert_agrees_with_cpu(model, {"x": integers(99, 1, MANY + 3)})
    assert_is_parallel(gpu, "scan")
    assert_agrees_with_cpu(
        model, *({"x": integers(99, *size)} for size in ((3, 1), (2, 0), (0, 5), (5, 33), (2, 1100)))
    )


@long
@pytest.mark.parametrize("shape", [(2, 700, 40), (3, 600, 2), (4, 9, 3)])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int32])
def test_running_sums_across_other_axes(shape, dtype):
    g = Graph()
    model = g.model(g.CumSum(g.input("x", shape, dtype), np.int64(1), exclusive=1))
    assert_agrees_with_cpu(model, {"x": integers(4, *shape).astype(dtype)}, tolerance=0)


@long
def test_a_running_product_does_not_overflow_past_a_zero():
    g = Graph()
    model = g.model(g.CumProd(g.input("x", ["n"]), np.int64(0)))
    assert_agrees_with_cpu(model, {"x": np.float32([0, *[1e9] * 900])}, tolerance=0)


@long
def test_non_zero(gpu):
    g = Graph()
    model = g.model(g.NonZero(g.input("x", ["m", "n"], bool)))
    assert_agrees_with_cpu(model, {"x": normal(100, MANY // 100) > 1})
    assert_is_parallel(gpu, "fill")
    assert_agrees_with_cpu(model, {"x": normal(3, 5) > 9}, {"x": normal(0, 5) > 0}, {"x": normal(7, 99) < 9})


def top_k():
    g = Graph()
    return g.model(*g.TopK(g.input("x", ["rows", "n"]), g.input("k", [1], np.int64), outputs=2))


def test_top_k_with_ties_through_several_merges():
    sizes = [(2, 1, 1), (3, 128, 0), (0, 9, 2), (2, 129, 129), (1, 1100, 200), (2, 1030, 3)]
    feeds = [{"x": integers(300, rows, n).astype(np.float32), "k": [k]} for rows, n, k in sizes]
    assert_agrees_with_cpu(top_k(), *feeds, tolerance=0)


def test_top_k_of_a_shape_that_is_fed():
    g = Graph()
    x = g.Reshape(g.input("x", ["m", "n"]), g.input("shape", [2], np.int64))
    model = g.model(*g.TopK(x, np.int64([1]), outputs=2))
    assert_agrees_with_cpu(model, {"x": normal(6, 50), "shape": [2, 150]}, tolerance=0)


@long
def test_top_k_of_many(gpu):
    assert_agrees_with_cpu(top_k(), {"x": normal(1, MANY), "k": [300]}, tolerance=0)
    assert_is_parallel(gpu, "select")


@long
def test_unique_rows():
    g = Graph()
    model = g.model(*g.Unique(g.input("x", ["n", 3], np.int64), axis=0, sorted=0, outputs=4))
    assert_agrees_with_cpu(model, {"x": integers(5, 300, 3)}, {"x": integers(5, 1, 3)})


@pytest.mark.parametrize("reduction", ["none", "add", *(pytest.param(x, marks=long) for x in ("mul", "max"))])
def test_updates_that_collide_apply_in_order(reduction):
    g = Graph()
    operands = g.input("x", [2, "m", 2]), g.input("at", [2, "n", 2], np.int64), g.input("new", [2, "n", 2])
    model = g.model(g.ScatterElements(*operands, axis=1, reduction=reduction))

    def feeds(m, n):
        return {"x": normal(2, m, 2), "at": integers(m, 2, n, 2), "new": 1 + normal(2, n, 2) / 9}

    compiled = assert_agrees_with_cpu(model, feeds(5, 0), feeds(7, 300), tolerance=0)
    assert_agrees_with_cpu(model, feeds(1, 600))
    with pytest.raises(tensorkiln.Error, match="out of"):
        compiled.run(feeds(3, 4) | {"x": normal(2, 0, 2)})


@long
@pytest.mark.parametrize(("reduction", "rows"), [("none", MANY // 20), ("add", MANY // 20), ("add", 9)])
def test_scattered_rows(gpu, reduction, rows):
    g, feeds = Graph(), {"x": normal(300, 20), "at": integers(300, rows, 1), "new": normal(rows, 20)}
    model = g.model(g.ScatterND(*(g.input(name, x.shape, x.dtype) for name, x in feeds.items()), reduction=reduction))
    assert_agrees_with_cpu(model, feeds, tolerance=0)
    assert not gpu or rows == 9 or max(threads for _, threads in gpu.grids) >= MANY


@pytest.mark.parametrize(("trees", "targets"), [(40, 3), pytest.param(5, 1, marks=long)])
def test_a_forest(gpu, trees, targets):
    """Each tree has a split, a leaf to its left, and another split to its right."""
    g = Graph()
    scores = g.TreeEnsembleRegressor(
        g.input("x", ["n", 6]),
        domain="ai.onnx.ml",
        n_targets=targets,
        nodes_treeids=np.repeat(range(trees), 5).tolist(),
        nodes_nodeids=[*range(5)] * trees,
        nodes_modes=["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF"] * trees,
        nodes_featureids=integers(6, 5 * trees).tolist(),
        nodes_values=normal(5 * trees).tolist(),
        nodes_truenodeids=[1, 0, 3, 0, 0] * trees,
        nodes_falsenodeids=[2, 0, 4, 0, 0] * trees,
        target_treeids=np.repeat(range(trees), 3).tolist(),
        target_nodeids=[1, 3, 4] * trees,
        target_ids=integers(targets, 3 * trees).tolist(),
        target_weights=normal(3 * trees).tolist(),
    )
    assert_agrees_with_cpu(g.model(scores), *({"x": normal(n, 6)} for n in (0, 1, 110)))
    assert not gpu or max(threads for _, threads in gpu.grids) >= 110 * trees


@pytest.mark.parametrize(
    ("op", "gates", "units", "launches"),
    [
        ("LSTM", 4, 12, 2),
        pytest.param("LSTM", 4, 132, 1 + 3, marks=long),
        pytest.param("GRU", 3, 7, 2, marks=long),
        pytest.param("GRU", 3, 150, 1 + 2 * 3, marks=long),
    ],
)
def test_a_small_rnn_is_one_loop_and_a_large_one_a_launch_for_each_stage(gpu, op, gates, units, launches):
    g = Graph()
    w, r = normal(2, gates * units, 3), normal(2, gates * units, units) / units
    x, lengths = g.input("x", ["steps", "batch", 3]), g.input("lengths", ["batch"], np.int32)
    model = g.model(*getattr(g, op)(x, w, r, "", lengths, direction="bidirectional", hidden_size=units, outputs=2))
    feeds = {"x": normal(3, 5, 3), "lengths": np.int32([3, 0, 1, 2, 3])}
    compiled = assert_agrees_with_cpu(model, feeds)
    assert not gpu or sum(name.startswith("recurrence") for name, _ in gpu.grids) == launches
    with pytest.raises(tensorkiln.Error, match="the length 4, but there are 3 steps"):
        compiled.run(feeds | {"lengths": np.int32([3, 4, 1, 0, 3])})
