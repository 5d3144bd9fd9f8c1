"""Much data and few results: the shapes at which the obvious kernel would leave a GPU idle."""

import numpy as np
import pytest
import tensorkiln
from stand_in.models import TARGET, assert_agrees_with_cpu, counting
from support import Graph, assert_close, normal

long = pytest.mark.long
MANY = 100_003


def assert_is_shared_out(gpu, build, expect, *inputs, is_open=False, tolerance=1e-5):
    """`expect` works in float64, since sums in order, as the CPU takes some, are less exact than sums in parts."""
    g, first = Graph(), inputs[0]
    declared = g.input("x", ["m", "n"] if is_open else first.shape, first.dtype)
    model = tensorkiln.compile(g.model(build(g, declared)), target=TARGET)
    for x in inputs:
        with counting(gpu) as counts:
            (actual,) = model.run({"x": x}).values()
        assert_close(actual, expect(x.astype(np.float64)).astype(actual.dtype), tolerance)
        assert not gpu or counts.starved_launches == 0


def reduction(name, axis):
    """Its graph, and its definition."""
    along = {"axis": axis, "keepdims": True}
    return {
        "softmax": (lambda g, x: g.Softmax(x, axis=axis), lambda x: np.exp(x) / np.exp(x).sum(**along)),
        "sum": (lambda g, x: g.ReduceL1(x, np.int64([axis])), lambda x: np.abs(x).sum(**along)),
        "arg_max": (lambda g, x: g.ArgMax(x, axis=axis), lambda x: x.argmax(**along)),
        "norm": (lambda g, x: g.LpNormalization(x, axis=axis), lambda x: x / np.linalg.norm(x, **along)),
    }[name]


@pytest.mark.parametrize(("name", "shape", "axis"), [("softmax", (1, MANY), 1), ("arg_max", (MANY // 3 + 1, 3), 0)])
def test_one_long_row_or_a_few_long_columns(gpu, name, shape, axis):
    assert_is_shared_out(gpu, *reduction(name, axis), normal(*shape))


@long
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["softmax", "sum", "arg_max", "norm"])
def test_reductions_with_open_dims(gpu, name, axis):
    sizes = [(1, MANY), (5, 20_011), (13, 7_700), (127, 790), (1_100, 97), (4_000, 26), (33_400, 3), (2, 9)]
    inputs = [normal(*(size if axis else size[::-1])) for size in sizes]
    assert_is_shared_out(gpu, *reduction(name, axis), *inputs, is_open=True)


@long
def test_a_norm_of_an_image_in_half_precision(gpu):
    def normalised(g, x):
        return g.InstanceNormalization(x, np.float16([2, 2, 2]), np.float16([1, 1, 1]), epsilon=1.0)

    def expect(x):
        return 2 * (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1) + 1

    assert_is_shared_out(gpu, normalised, expect, 3 + normal(1, 3, 260, 259, dtype=np.float16), tolerance=2**-10)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, MANY, 1), pytest.param(1, 1_604, 64, marks=long), pytest.param(9, 12_000, 2, marks=long)],
)
def test_deep_products_with_few_results(gpu, rows, depth, columns):
    x, weights = np.abs(normal(rows, depth)), np.abs(normal(depth, columns, seed=1))
    assert_is_shared_out(gpu, lambda g, x: g.Sqrt(g.MatMul(x, weights)), lambda x: np.sqrt(x @ weights), x)


@long
@pytest.mark.parametrize("combiner", ["add", "min"])
def test_many_updates_to_a_few_places(gpu, combiner):
    at = np.random.default_rng(0).integers(0, 3, (1_700, 1))
    feeds = {"x": np.zeros((3, 64), np.int32), "at": at, "new": (normal(1_700, 64) * 999).astype(np.int32)}
    g = Graph()
    model = g.model(g.ScatterND(*(g.input(name, x.shape, x.dtype) for name, x in feeds.items()), reduction=combiner))
    assert_agrees_with_cpu(model, feeds)
    assert not gpu or min(threads for _, threads in gpu.grids[-2:]) >= 4096


def test_the_stand_in_notices_a_serial_kernel(driver):
    """A running product of floats is one, since it could overflow if it were regrouped."""
    g = Graph()
    with counting(driver) as counts:
        assert_agrees_with_cpu(
            g.model(g.CumProd(g.input("x", [MANY]), np.int64(0))), {"x": np.ones(MANY, np.float32)}, tolerance=0
        )
    assert counts.starved_launches == 1
