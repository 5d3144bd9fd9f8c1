"""A product with dequantized constants keeps them narrow."""

import ml_dtypes
import numpy as np
import pytest
from support import Graph, assert_close, kernels_of, normal, run


def product(dtype, block, has_zeros, transposed=False):
    """The model and its real weights. A block of 0 has one scale for each column."""
    rng, limits, depth, columns = np.random.default_rng(0), ml_dtypes.iinfo(dtype), 300, 250
    blocks = -(-depth // (block or depth))
    codes, zeros = (rng.integers(limits.min, limits.max + 1, (rows, columns)) for rows in (depth, blocks))
    scales = normal(blocks, columns)
    spread = [np.repeat(x, block or depth, 0)[:depth] for x in (zeros * has_zeros, scales)]
    operands = [codes.astype(dtype), scales, zeros.astype(dtype)][: 2 + has_zeros]
    operands[1:] = [x if block else x[0] for x in operands[1:]]
    g, axis = Graph(), int(transposed == bool(block))
    weights = g.DequantizeLinear(*(x.T if transposed else x for x in operands), axis=axis, block_size=block)
    model = g.model(g.Gemm(g.input("x", [None, depth]), weights, transB=int(transposed)), opset=25)
    return model, ((codes - spread[0]) * spread[1]).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "transposed", "kernel"),
    [
        (ml_dtypes.int4, 32, False, False, "coded_matmul"),
        (ml_dtypes.uint4, 48, True, True, "coded_matmul"),
        (ml_dtypes.int2, 128, True, False, "coded_matmul"),
        (np.int8, 0, True, True, "coded_matmul"),
        (np.uint8, 0, False, False, "coded_matmul"),
        (ml_dtypes.int4, 10, True, False, "matmul"),
    ],
)
def test_weights_stay_codes(dtype, block, has_zeros, transposed, kernel):
    model, weights = product(dtype, block, has_zeros, transposed)
    assert kernel in kernels_of(model)
    assert_close(run(model, {"x": normal(5, 300)}), [normal(5, 300) @ weights])
