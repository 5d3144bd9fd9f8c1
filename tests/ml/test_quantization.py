"""Quantized operators, against exact integer arithmetic and ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_agrees, normal, oracle, run

SIGNS = [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)]


def codes(dtype, *shape, seed=0):
    """Half of them are extremes, on which narrow instructions would saturate."""
    rng, limits = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    extremes = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 0.5, extremes, rng.integers(limits.min, limits.max, shape)).astype(dtype)


def requantized(sums, multiplier, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(sums.astype(np.float32) * multiplier) + zero, limits.min, limits.max).astype(zero.dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, ml_dtypes.int4])
def test_quantize_rounds_to_even_and_saturates(dtype):
    g, x = Graph(), np.float32([-np.inf, -3e9, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 3e9, np.inf])
    (actual,) = run(g.model(g.QuantizeLinear(g.input("x", [None]), 0.5, np.array(3, dtype))), {"x": x})
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    assert actual.astype(int).tolist() == [low, low, 1, 1, 3, 3, 5, 5, high, high]


@pytest.mark.parametrize(("shape", "options"), [((7,), {"axis": -2}), ((3, 3, 5), {"axis": 1, "block_size": 3})])
def test_round_trip_by_axis_and_by_block(shape, options):
    g, scale, zero = Graph(), np.abs(normal(*shape)) / 50 + 0.01, codes(np.int8, *shape) // 4
    quantized = g.QuantizeLinear(g.input("x", [None] * 3), scale, zero, **options)
    model = g.model(quantized, g.DequantizeLinear(quantized, scale, zero, **options))
    assert_agrees(model, {"x": normal(3, 7, 5)}, tolerance=0)
    with pytest.raises(tensorkiln.Error, match=r"QuantizeLinear.*extent"):
        run(model, {"x": normal(3, 12, 5)})


def test_dynamic_quantization():
    g = Graph()
    model = g.model(*g.DynamicQuantizeLinear(g.input("x", [None, None]), outputs=3))
    cases = normal(9, 33), np.abs(normal(2, 3)), -np.abs(normal(2, 3)), np.zeros((2, 2), np.float32)
    assert_agrees(model, *({"x": x} for x in cases), tolerance=0)


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize("is_constant", [True, False])
def test_matmul_is_exact(left, right, is_constant):
    g, b, a_zero, b_zero = Graph(), codes(right, 301, 67), codes(left, seed=1), codes(right, 67) * (right is np.uint8)
    a, weights = g.input("a", [None, None, 301], left), b if is_constant else g.input("b", [301, None], right)
    scales, zero = np.abs(normal(67)) / 900, left(9)
    narrow = g.QLinearMatMul(a, 0.3, a_zero, weights, scales, b_zero, 0.7, zero)
    compiled = tensorkiln.compile(g.model(g.MatMulInteger(a, weights, a_zero, b_zero), narrow))
    for x in codes(left, 2, 13, 301), codes(left, 1, 1, 301):
        sums, result = compiled.run({"a": x} | ({} if is_constant else {"b": b})).values()
        expected = (x.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)
        np.testing.assert_array_equal(sums, expected)
        np.testing.assert_array_equal(result, requantized(expected, np.float32(0.3) * scales / np.float32(0.7), zero))


def test_zero_point_for_each_row():
    g, a, b, zeros = Graph(), codes(np.uint8, 4, 4), codes(np.int8, 4, 5), codes(np.uint8, 4)
    (actual,) = run(g.model(g.MatMulInteger(g.input("a", [4, 4], np.uint8), b, zeros)), {"a": a})
    np.testing.assert_array_equal(actual, (a.astype(int) - zeros[:, None]) @ b)


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize(("channels", "group", "stride"), [(3, 1, 2), (18, 2, 1), (18, 18, 1)])
def test_convolution_is_exact(left, right, channels, group, stride):
    x, w, bias = (
        codes(left, 2, channels, 7, 9),
        codes(right, 18, channels // group, 3, 3),
        np.arange(18, dtype=np.int32) * 99,
    )
    x_zero, w_zero, zero, scales = left(77), codes(right, 18) * (right is np.uint8), left(5), np.abs(normal(18)) / 500
    options = {"group": group, "strides": [stride] * 2, "pads": [1, 0, 1, 2]}
    g = Graph()
    source = g.input("x", [None, channels, None, None], left)
    narrow = g.QLinearConv(source, 0.3, x_zero, w, scales, w_zero, 0.7, zero, bias, **options)
    sums, result = run(g.model(g.ConvInteger(source, w, x_zero, w_zero, **options), narrow), {"x": x})

    # These sums are below 2**24, so float32 holds them exactly.
    g = Graph()
    real = g.Conv(g.input("x", x.shape), w.astype(np.float32) - w_zero[:, None, None, None], **options)
    expected = oracle(g.model(real), {"x": x.astype(np.float32) - x_zero})[0].astype(np.int32)
    np.testing.assert_array_equal(sums, expected)
    multiplier = np.float32(0.3) * scales / np.float32(0.7)
    np.testing.assert_array_equal(result, requantized(expected + bias[:, None, None], multiplier[:, None, None], zero))
