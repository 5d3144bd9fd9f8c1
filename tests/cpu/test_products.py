"""The matmul template, at the edges of its tiles and panels, and on every kind of operand."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_agrees, assert_close, normal, run
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target

ROWS = (0, 1, 2, 3, 5, 6, 7, 11, 13, 19, 25, 49, 301)


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (3, 3), (13, 8), (37, 24), (64, 33), (700, 130)])
def test_constant_weights_at_any_number_of_rows(depth, columns):
    g = Graph()
    model = g.model(g.Add(g.MatMul(g.input("x", ["rows", depth]), normal(depth, columns)), normal(columns)))
    assert_agrees(model, *({"x": normal(rows, depth)} for rows in ROWS))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_every_extent_open(dtype):
    g = Graph()
    model = tensorkiln.compile(g.model(g.MatMul(g.input("a", list("bmk"), dtype), g.input("b", list("ckn"), dtype))))
    for b, c, m, k, n in [(1, 1, 1, 1, 1), (3, 3, 7, 5, 17), (2, 1, 13, 40, 3), (1, 4, 6, 9, 32), (2, 2, 4, 0, 5)]:
        left, right = (normal(b, m, k) * 9).astype(dtype), (normal(c, k, n) * 9).astype(dtype)
        assert_close(*model.run({"a": left, "b": right}).values(), left @ right)


@pytest.mark.parametrize("transposed", [(0, 1), (1, 0), (1, 1)])
def test_transposed_operands(transposed):
    g = Graph()
    a = g.input("a", [21, "m"] if transposed[0] else ["m", 21])
    b = normal(35, 21) if transposed[1] else normal(21, 35)
    model = g.model(g.Gemm(a, b, normal(35), transA=transposed[0], transB=transposed[1], alpha=0.5))
    assert_agrees(model, {"a": normal(21, 9) if transposed[0] else normal(9, 21)})


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, np.float16])
def test_weights_that_fit_half_precision_are_stored_so_with_the_same_result(narrow):
    g, weights = Graph(), normal(260, 270).astype(narrow).astype(np.float32)
    model = g.model(g.MatMul(g.input("x", ["rows", 260]), weights))
    narrowed, plain = (Compilation(model, host_target(), fusion=fusion) for fusion in (True, False))
    assert narrowed.program.weights.size == plain.program.weights.size // 2
    narrowed, plain = narrowed.model(), plain.model()
    for feeds in ({"x": normal(rows, 260)} for rows in ROWS):
        np.testing.assert_array_equal(*narrowed.run(feeds).values(), *plain.run(feeds).values())


@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16])
def test_an_embedding_table_that_is_tied_to_a_matmul_is_stored_once(stored):
    g, table = Graph(), normal(1001, 72).astype(stored)
    weights = g.constant(table.astype(np.float32))
    rows = g.Gather(weights, g.input("ids", ["n"], np.int64))
    model = g.model(g.Gemm(g.Tanh(rows), weights, transB=1), rows)
    assert Compilation(model, host_target()).program.weights.size < 1.1 * table.nbytes
    assert_agrees(model, {"ids": np.array([0, 1000, -1, 17, 992])})


def test_a_tied_table_keeps_its_subnormals():
    g, table = Graph(), normal(1001, 72)
    table[5, :2] = 1e-40, -0.0
    rows = g.Gather(weights := g.constant(table), g.input("ids", ["n"], np.int64))
    _, actual = run(g.model(g.Gemm(rows, weights, transB=1), rows), {"ids": np.array([5])})
    assert actual.tobytes() == table[5].tobytes()


def test_one_weight_that_needs_all_its_bits_keeps_them():
    g, weights = Graph(), np.ones((256, 256), np.float32)
    weights[3, 5] += 2**-20
    (result,) = run(g.model(g.MatMul(g.input("x", [1, 256]), weights)), {"x": np.eye(256, dtype=np.float32)[3:4]})
    np.testing.assert_array_equal(result, weights[3:4])


def test_dequantized_operands_are_multiplied_as_integers():
    rng, g = np.random.default_rng(0), Graph()
    codes, scales = rng.integers(-127, 128, (40, 600)).astype(np.int8), np.abs(normal(40))
    x = g.DequantizeLinear(g.input("x", ["rows", 600], np.uint8), 0.1, np.uint8(131))
    model = g.model(g.Gemm(x, g.DequantizeLinear(codes, scales, axis=0), transB=1))
    assert re.search(r"= (vp\w+|pmaddwd|smlal|sdot|usmmla)\(", Compilation(model, host_target()).listing("kernels"))
    assert_agrees(model, {"x": rng.integers(0, 256, (9, 600)).astype(np.uint8)})


def test_a_scale_for_each_block_of_the_depth_stays_inside_the_sum():
    rng, g = np.random.default_rng(0), Graph()
    codes = rng.integers(-127, 128, (640, 40)).astype(np.int8)
    x = g.DequantizeLinear(g.input("x", ["rows", 640], np.uint8), 0.1)
    model = g.model(g.MatMul(x, g.DequantizeLinear(codes, np.abs(normal(20, 40)), axis=0, block_size=32)))
    assert Compilation(model, host_target()).program.weights.size < 2 * codes.size
    assert_agrees(model, *({"x": rng.integers(0, 256, (rows, 640)).astype(np.uint8)} for rows in (1, 20)))


@pytest.mark.parametrize(
    ("op", "definition", "absolute"),
    [
        ("Gelu", lambda x: 0.5 * x * math.erfc(-x / math.sqrt(2)), 1e-7),
        ("Sigmoid", lambda x: 1 / (1 + math.exp(min(-x, 700))), 2e-38),
    ],
)
def test_activations_are_accurate_far_into_both_tails(op, definition, absolute):
    g = Graph()
    x = np.concatenate([np.linspace(-100, 100, 200001), [-3e38, -1e6, 1e6, 3e38, np.inf, np.nan]]).astype(np.float32)
    (result,) = run(g.model(getattr(g, op)(g.input("x", ["n"]))), {"x": x})
    np.testing.assert_allclose(result, list(map(definition, x.tolist())), rtol=4e-7, atol=absolute)
