"""A product with dequantized constants keeps them narrow."""

import re

import ml_dtypes
import numpy as np
import pytest
from support import Graph, assert_close, normal, run
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import find_targets, host_target


def product(dtype, block, has_zeros, transposed=False):
    """The model and its real weights. A block of 0 has one scale for each column."""
    rng, limits, depth, columns = np.random.default_rng(0), ml_dtypes.iinfo(dtype), 300, 250
    blocks = -(-depth // (block or depth))
    values, zeros = (rng.integers(limits.min, limits.max + 1, (rows, columns)) for rows in (depth, blocks))
    scales = normal(blocks, columns)
    spread = [np.repeat(x, block or depth, 0)[:depth] for x in (zeros * has_zeros, scales)]
    operands = [values.astype(dtype), scales, zeros.astype(dtype)][: 2 + has_zeros]
    operands[1:] = [x if block else x[0] for x in operands[1:]]
    g, axis = Graph(), int(transposed == bool(block))
    weights = g.DequantizeLinear(*(x.T if transposed else x for x in operands), axis=axis, block_size=block)
    model = g.model(
        g.Relu(g.Gemm(g.input("x", [None, depth]), weights, normal(columns), transB=int(transposed))), opset=25
    )
    return model, ((values - spread[0]) * spread[1]).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "transposed"),
    [
        (ml_dtypes.int4, 32, False, False),
        (ml_dtypes.uint4, 48, True, True),
        (ml_dtypes.int2, 128, True, False),
        (np.int8, 0, True, True),
        (np.uint8, 0, False, False),
        (ml_dtypes.int4, 10, True, True),
    ],
)
def test_with_a_bias_and_a_relu_it_is_one_kernel_that_reads_narrow_weights(dtype, block, has_zeros, transposed):
    model, weights = product(dtype, block, has_zeros, transposed)
    compilation = Compilation(model, host_target())
    assert len(compilation.program.launches) == 1
    assert compilation.program.weights.size < weights.nbytes / 2
    compiled, x = compilation.model(), normal(20, 300)
    (whole,) = compiled.run({"x": x}).values()
    assert_close([whole], [np.maximum(x @ weights + normal(250), 0)])
    for rows in (1, 2, 5):
        np.testing.assert_array_equal(*compiled.run({"x": x[:rows]}).values(), whole[:rows])


def test_the_tile_follows_the_target():
    model, _ = product(np.int8, 0, False)
    for name, lanes in ("x86-64-v4", 16), ("x86-64-v3", 8), ("aarch64", 4):
        kernels = Compilation(model, *find_targets(name)).listing("kernels")
        assert set(re.findall(r"var sum\d+<(\d+)>", kernels)) == {str(lanes)}


def test_a_large_zero_point_costs_no_digits_and_an_infinity_stays_one():
    values = (200 + np.sign(normal(64, 40))).astype(np.uint8)
    g, x = Graph(), 1000 + normal(3, 64)
    x[1, 5] = np.inf
    model = g.model(g.MatMul(g.input("x", x.shape), g.DequantizeLinear(values, 0.5, np.uint8(200))))
    np.testing.assert_allclose(*run(model, {"x": x}), x.astype(float) @ (values - 200.0) / 2, rtol=0, atol=5e-3)
