"""The errors of the elementary functions, in units in the last place. With -s, the tests print what they measure."""

import itertools
import math

import numpy as np
import pytest
import tensorkiln
from one_node import OPEN, Node
from onnx import TensorProto
from support import Graph


def erf(x):
    """A series with no cancellation, in the precision of `x`."""
    size = np.minimum(abs(x), 7)
    term = total = size
    for n in range(3, 400, 2):
        term = term * (2 * size * size / n)
        total = total + term
    return np.copysign(total * np.exp(-size * size) / np.sqrt(np.arctan(x.dtype.type(1))), x)


# The meaning, and the bounds for float32 and float64.
FUNCTIONS = {
    "Exp": (np.exp, 1.1, 1.1),
    "Expm1": (np.expm1, 1.7, 2),
    "Log": (np.log, 1, 1),
    "Log1p": (np.log1p, 2, 2),
    "Erf": (erf, 2, 5),
    "Sin": (np.sin, 0.6, 3),
    "Cos": (np.cos, 0.6, 3),
    "Tan": (np.tan, 2.5, 4.5),
    "Asin": (np.arcsin, 3, 3),
    "Acos": (np.arccos, 3, 3),
    "Atan": (np.arctan, 2.5, 2.5),
    "Sinh": (np.sinh, 3, 3),
    "Cosh": (np.cosh, 3, 3),
    "Tanh": (np.tanh, 3, 3),
    "Asinh": (np.arcsinh, 2.5, 2.5),
    "Acosh": (np.arccosh, 3, 3),
    "Atanh": (np.arctanh, 3, 3),
}
TYPES = [np.float32, np.float64]


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 2, 3, 2**53, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-size for size in sizes)], dtype)


def sample(dtype, count):
    """Any bits at all, numbers of ordinary size, and the neighbours of the points where a function is delicate."""
    rng, info = np.random.default_rng(count), np.finfo(dtype)
    ordinary = rng.standard_normal(count) * 2.0 ** rng.integers(-3, 10, count)
    limits = [math.log(size) + shift for size in (info.max, info.smallest_subnormal) for shift in (0, math.log(2))]
    # The last is the float64 that lies nearest to a multiple of π/2.
    delicate = [
        1,
        -1,
        *limits,
        *(math.pi / 2 * n for n in (1, 2, 3, 4, 29, 204551, 2**22)),
        6381956970095103 * 2.0**797,
    ]
    nearby = np.outer(delicate, 1 + np.arange(-40, 41) * float(info.eps)).ravel()
    parts = [np.frombuffer(rng.bytes(count * info.bits // 8), dtype), ordinary, nearby, special_values(dtype)]
    return np.concatenate(parts, dtype=dtype)


def wider(x):
    if x.dtype == np.float64 and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("no hardware for floats wider than 64 bits")
    return x.astype(np.longdouble if x.dtype == np.float64 else np.float64)


def worst_error(actual, exact):
    """Infinity counts as the next power of two. NaNs and the signs of zeros must match."""
    info, is_number = np.finfo(actual.dtype), ~np.isnan(exact)
    np.testing.assert_array_equal(~np.isnan(actual), is_number)
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    limit = np.ldexp(exact.dtype.type(1), info.maxexp)
    actual, exact = (x[is_number].clip(-limit, limit) for x in (wider(actual), exact))
    exponents = np.frexp(np.maximum(abs(exact), info.smallest_normal))[1]
    return float(np.ldexp(abs(actual - exact), info.nmant + 1 - exponents).max())


@pytest.mark.parametrize("count", [10_000, pytest.param(1_000_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", FUNCTIONS)
@np.errstate(all="ignore")
def test_a_sample(op, dtype, count):
    (meaning, *bounds), x = FUNCTIONS[op], sample(dtype, count)
    error = worst_error(Node(op, OPEN, opset=29)(x), meaning(wider(x)))
    print(f"{op} of {dtype.__name__}: {error:.2f}")
    assert error <= bounds[TYPES.index(dtype)]


@pytest.mark.parametrize("count", [10_000, pytest.param(1_000_000, marks=pytest.mark.long)])
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 0.6), (np.float64, 1.1)])
@np.errstate(all="ignore")
def test_powers(dtype, bound, count):
    rng, x = np.random.default_rng(0), sample(dtype, count)
    in_range = (rng.uniform(-1, 1, x.shape) * math.log(np.finfo(dtype).max) / np.log(abs(x))).astype(dtype)
    special = np.array(list(itertools.product(special_values(dtype), repeat=2))).T
    x, y = np.hstack([[abs(x), in_range], [x, np.round(in_range)], [x, rng.permutation(x)], special])
    error = worst_error(Node("Pow", OPEN, OPEN)(x, y), np.power(wider(x), wider(y)))
    print(f"Pow of {dtype.__name__}: {error:.2f}")
    assert error <= bound


ODD, EVEN = {"Erf", "Sin", "Tan", "Asin", "Atan", "Sinh", "Tanh", "Asinh", "Atanh"}, {"Cos", "Cosh"}
# These have shortcuts that are not accurate in their tails: the size below which a unit stops shrinking, and the bound.
ACTIVATIONS = {"Sigmoid": (2.0**-103, 4.2), "Gelu": (1.0, 1.5)}
_BLOCK, _SIGN = 1 << 18, 1 << 31


def error_meter(op, least_size):
    """A model of the worst error at `x`, and at `-x` too if the function is symmetric, which spares half the work.

    For speed, the model itself compares with the float64 function, which the samples check against NumPy.
    """
    g = Graph()
    function, x = getattr(g, op), g.input("x", [_BLOCK])

    def bounded(y):
        return g.Clip(g.Cast(y, to=TensorProto.DOUBLE), np.float64(-(2.0**128)), np.float64(2.0**128))

    exact = bounded(function(g.Cast(x, to=TensorProto.DOUBLE)))
    exponent = g.BitwiseAnd(g.BitCast(exact, to=TensorProto.INT64), np.int64(0x7FF << 52))
    unit = g.Mul(g.Max(g.BitCast(exponent, to=TensorProto.DOUBLE), np.float64(least_size)), np.float64(2.0**-23))
    results = [function(x)]
    if op in ODD | EVEN:
        results.append(g.Neg(function(g.Neg(x))) if op in ODD else function(g.Neg(x)))
    errors = [
        g.Where(g.And(g.IsNaN(actual), g.IsNaN(exact)), np.float64(0), g.Abs(g.Sub(actual, exact)))
        for actual in map(bounded, results)
    ]
    return tensorkiln.compile(g.model(g.ReduceMax(g.Div(g.Max(*errors), unit)), opset=29), threads=1)


@pytest.mark.long
@pytest.mark.parametrize("op", [*FUNCTIONS, *ACTIVATIONS])
def test_every_float32(op):
    least_size, bound = ACTIVATIONS.get(op) or (2.0**-126, FUNCTIONS[op][1])
    meter, bits = error_meter(op, least_size), np.arange(_BLOCK, dtype=np.uint32)
    starts = range(0, _SIGN if op in ODD | EVEN else 2 * _SIGN, _BLOCK)
    error = np.max([[*meter.run({"x": (bits + start).view(np.float32)}).values()] for start in starts])
    print(f"{op} of every float32: {error:.3f}")
    assert error <= bound
