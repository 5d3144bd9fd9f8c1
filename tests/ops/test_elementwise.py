"""Remainders, activations, normalizations and losses, at ordinary and special values."""

import math
from fractions import Fraction

import numpy as np
import pytest
from one_node import OPEN, Node, floats, ints
from support import assert_close, normal

SPECIAL = floats(0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-40, 30, -100, 1e30, -3e38, np.inf, -np.inf, np.nan)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x) | np.isnan(x) for x in (actual, expected)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("fmod", [0, 1])
def test_float_remainders_are_exact(dtype, fmod):
    any_bits = np.frombuffer(np.random.default_rng(0).bytes(200 * np.dtype(dtype).itemsize), dtype)
    with np.errstate(all="ignore"):
        x = np.concatenate([SPECIAL.astype(dtype), any_bits, np.array([np.finfo(dtype).smallest_subnormal], dtype)])
        expected = (np.fmod if fmod else np.mod)(x[:, None], x)
    assert_same_bits(Node("Mod", OPEN, OPEN, fmod=fmod, opset=28)(x[:, None], x), expected)


@pytest.mark.parametrize("fmod", [0, 1])
def test_integer_remainders(fmod):
    x = ints(-(2**63), -7, -1, 0, 1, 3, 7, 2**63 - 1)
    with np.errstate(all="ignore"):
        assert_close(Node("Mod", OPEN, OPEN, fmod=fmod)(x[:, None], x), (np.fmod if fmod else np.mod)(x[:, None], x))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_the_mean_of_integers_does_not_overflow(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (40, 7), dtype)
    x[0], x[1], x[2:20] = limits.min, limits.max, x[2:20] % 19 - (9 if limits.min else 0)
    expected = np.array([math.trunc(Fraction(sum(row), len(row))) for row in x.tolist()], dtype)
    assert_close(Node("ReduceMean", OPEN, ints(1), keepdims=0)(x), expected)


@pytest.mark.parametrize("exponent", [0.5, -0.5, -1, 2])
def test_constant_powers_keep_the_special_cases(exponent):
    with np.errstate(all="ignore"):
        expected = np.power(SPECIAL.astype(float), np.full(SPECIAL.shape, exponent)).astype(np.float32)
    actual = Node("Pow", OPEN, np.float32(exponent))(SPECIAL)
    np.testing.assert_allclose(actual, expected, rtol=2e-7)
    assert_same_bits(actual[:2], expected[:2])


ACTIVATIONS = {
    "Mish": ({}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "Softplus": ({}, lambda x: np.logaddexp(x, 0)),
    "Celu": ({"alpha": 2.0}, lambda x: np.maximum(x, 0) + np.minimum(2 * np.expm1(x / 2), 0)),
    "Swish": ({"alpha": 0.5}, lambda x: x / (1 + np.exp(-x / 2))),
    "Sigmoid": ({}, lambda x: 1 / (1 + np.exp(-x))),
    "Shrink": ({"bias": 0.25}, lambda x: np.where(x < -0.5, x + 0.25, np.where(x > 0.5, x - 0.25, 0))),
}


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_activations(op):
    (attributes, meaning), x = ACTIVATIONS[op], np.concatenate([SPECIAL, normal(99) * 5])
    with np.errstate(all="ignore"):
        expected = meaning(x.astype(float))
    np.testing.assert_allclose(Node(op, OPEN, opset=24, **attributes)(x), expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(("op", "name"), [("ThresholdedRelu", "alpha"), ("Shrink", "lambd")])
def test_a_threshold_is_not_rounded_to_half_precision(op, name):
    above = np.float16([0.3])
    assert Node(op, OPEN, **{name: 0.3})(above).tolist() == above.tolist()


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("GroupNormalization", [normal(6), normal(6, seed=1)], {"num_groups": 2}),
        ("RMSNormalization", [np.float32(2)[None]], {"axis": 2, "opset": 23}),
        ("LpNormalization", [], {"axis": 1, "p": 1, "opset": 21}),
        ("LRN", [], {"size": 5, "alpha": 0.5}),
        ("Hardmax", [], {"axis": 1}),
        ("Hardmax", [], {"axis": 2, "opset": 11}),
        ("LogSoftmax", [], {"axis": 1}),
        ("MeanVarianceNormalization", [], {"axes": [1, 3]}),
    ],
)
def test_normalizations(op, operands, attributes):
    node = Node(op, OPEN, *operands, **attributes)
    for shape in [(2, 6, 5, 19), (1, 6, 1, 1)]:
        node.agrees(np.round(normal(*shape), 1))
    assert node(normal(0, 6, 2, 2)).shape == (0, 6, 2, 2)


def test_log_softmax_of_ties_and_infinities():
    x = floats(1, 1, 0, -np.inf, 0, -30, -np.inf, -np.inf, -np.inf, np.nan, 0, 0).reshape(4, 3)
    expected = [np.array([0, 0, -1]) - math.log(2 + 1 / math.e), [-np.inf, -math.exp(-30), -30], *[[np.nan] * 3] * 2]
    np.testing.assert_allclose(Node("LogSoftmax", OPEN)(x), expected, rtol=1e-6)


def test_a_loss_checks_its_labels():
    node = Node("SoftmaxCrossEntropyLoss", OPEN, OPEN, abs(normal(5)), ignore_index=-100)
    node.agrees(normal(3, 5, 2), ints(0, -100, 4, 1, -100, 2).reshape(3, 2))
    node.refuses(normal(1, 5, 1), ints(5)[None], match="index 5 is out of range")
