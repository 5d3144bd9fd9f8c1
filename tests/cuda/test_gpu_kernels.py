"""Each kind of kernel, on sizes that cross the edges of its tiles."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from stand_in.models import TARGET, assert_agrees_with_cpu, package_of
from support import Graph, normal, run

pytestmark = pytest.mark.usefixtures("gpu")
long = pytest.mark.long
SPECIAL = np.array([0.0, -0.0, 0.5, -1.5, 2.5, 1e-40, 3e9, -3e9, 1e19, -1e30, np.inf, -np.inf, np.nan], np.float32)


def pairs(values):
    return {"x": np.repeat(values, len(values)), "y": np.tile(values, len(values))}


def test_floats_at_their_limits():
    g = Graph()
    x, y = g.input("x", ["n"]), g.input("y", ["n"])
    casts = [g.Cast(x, to=getattr(TensorProto, name)) for name in ("INT32", "UINT64", "INT8", "BOOL", "FLOAT16")]
    model = g.model(g.Max(x, y), g.Min(x, y), g.Div(x, y), g.Round(x), g.Add(g.Mul(x, y), y), *casts)
    assert_agrees_with_cpu(model, pairs(SPECIAL), tolerance=0)


@pytest.mark.parametrize("dtype", [np.int8, pytest.param(np.uint16, marks=long), pytest.param(np.int64, marks=long)])
def test_integers_at_their_limits(dtype):
    g, limits = Graph(), np.iinfo(dtype)
    x, y = g.input("x", ["n"], dtype), g.input("y", ["n"], dtype)
    model = g.model(g.Div(x, y), g.Mod(x, y), g.Mul(x, y), g.Abs(x), g.Less(x, y))
    assert_agrees_with_cpu(model, pairs(np.array([limits.min, -7, -1, 0, 1, 3, limits.max]).astype(dtype)))


def test_sines_of_every_size():
    g = Graph()
    x = g.input("x", ["n"])
    sizes = (1 + abs(normal(1500)) % 1) * 2.0 ** (np.arange(1500) % 150 - 23)
    angles = np.concatenate([SPECIAL, sizes, -sizes, np.arange(1, 500) * np.pi / 2]).astype(np.float32)
    sines, cosines = run(g.model(g.Sin(x), g.Cos(x)), {"x": angles}, target=TARGET)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(sines, np.sin(angles.astype(np.float64)), rtol=3e-7)
        np.testing.assert_allclose(cosines, np.cos(angles.astype(np.float64)), rtol=3e-7)


@pytest.mark.parametrize(("length", "axis"), [("n", -1), (700, -1), (5, 0)])
def test_softmax(length, axis):
    g = Graph()
    sizes = [(1, 1), (9, 70), (0, 3)] if length == "n" else [(3, length)]
    model = g.model(g.Softmax(g.input("x", ["rows", length]), axis=axis))
    assert_agrees_with_cpu(model, *({"x": normal(*size)} for size in sizes))


@pytest.mark.parametrize("dtype", [np.int64, pytest.param(np.float64, marks=long), pytest.param(np.int8, marks=long)])
def test_one_long_row(dtype):
    g = Graph()
    x = g.input("x", ["n"], dtype)
    feeds = [{"x": (normal(n) * 2 ** (4 * np.dtype(dtype).itemsize + 1)).astype(dtype)} for n in (0, 1, 300, 70000)]
    assert_agrees_with_cpu(g.model(g.ReduceMax(x) if dtype is np.int8 else g.ReduceSum(x)), *feeds)


def test_a_matmul_takes_each_of_its_kernels(few_multiprocessors):
    """By warps; in split tiles; in small tiles; in large ones."""
    g = Graph()
    model = g.model(g.Relu(g.Add(g.MatMul(g.input("x", ["n", 140]), normal(140, 70)), normal(70))))
    assert len(package_of(model).sources) == 4
    assert_agrees_with_cpu(model, *({"x": normal(n, 140)} for n in (0, 1, 3, 9, 200, 400)))


@pytest.mark.parametrize(
    ("flip_left", "flip_right"),
    [(False, False), (True, True), *(pytest.param(x, not x, marks=long) for x in (True, False))],
)
@pytest.mark.parametrize("size", [(20, 24, 68), pytest.param((67, 19, 9), marks=long)])
def test_batches_of_operands_in_either_order(size, flip_left, flip_right):
    g, (m, k, n) = Graph(), size
    feeds = {
        "a": normal(2, k, m) if flip_left else normal(2, m, k),
        "b": normal(2, n, k) if flip_right else normal(2, k, n),
    }
    a, b = (g.input(name, x.shape) for name, x in feeds.items())
    a, b = (g.Transpose(x, perm=[0, 2, 1]) if flips else x for x, flips in ((a, flip_left), (b, flip_right)))
    assert_agrees_with_cpu(g.model(g.MatMul(a, b)), feeds)


@long
@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64, ml_dtypes.bfloat16])
def test_matmul_with_every_extent_open(dtype):
    g = Graph()
    model = g.model(g.MatMul(g.input("a", ["m", "k"], dtype), g.input("b", ["k", "n"], dtype)))
    sizes = [(1, 1, 1), (3, 0, 5), (66, 131, 7), (2, 300, 65)]
    feeds = [{"a": (normal(m, k) * 9).astype(dtype), "b": (normal(k, n) * 9).astype(dtype)} for m, k, n in sizes]
    assert_agrees_with_cpu(model, *feeds, tolerance=2**-7 if dtype is ml_dtypes.bfloat16 else 1e-12)


@pytest.mark.parametrize(
    ("shape", "filters", "attributes"),
    [
        ((2, 12, 7, 6), (10, 6, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}),
        ((1, 5, 6, 7), (10, 1, 3, 3), {"group": 5, "strides": [1, 2], "pads": [1, 1, 1, 1]}),
        pytest.param((2, 16, 30), (3, 16, 5), {"pads": [2, 2]}, marks=long),
        pytest.param((1, 4, 4, 5, 3), (9, 4, 2, 2, 2), {}, marks=long),
    ],
)
@pytest.mark.parametrize("is_constant", [True, pytest.param(False, marks=long)])
def test_convolutions(shape, filters, attributes, is_constant):
    g, feeds = Graph(), {"x": normal(*shape)} | ({} if is_constant else {"w": normal(*filters)})
    w = normal(*filters) if is_constant else g.input("w", filters)
    assert_agrees_with_cpu(g.model(g.Conv(g.input("x", shape), w, normal(filters[0]), **attributes)), feeds)


def test_routines_with_vectors_and_with_serial_parts():
    g = Graph()
    x = g.input("x", ["n", 19])
    model = g.model(g.CumSum(x, np.int64(0)), g.NonZero(g.Greater(x, 1.0)), g.ScatterND(x, [[1], [0]], normal(2, 19)))
    assert_agrees_with_cpu(model, {"x": normal(2, 19)}, {"x": normal(33, 19)})


def test_the_length_of_a_range_of_floats_is_left_to_the_host():
    g = Graph()
    steps = g.Range(0.25, g.input("end", []), 0.5)
    model = g.model(g.Mul(g.input("x", ["n", 1]), steps))
    assert ".f64" not in package_of(model).ptx()
    assert_agrees_with_cpu(model, *({"x": normal(3, 1), "end": np.float32(end)} for end in (0, 3.25, 9.1)))
