"""Products of 8-bit integers on the tensor cores, and of floats with quantized weights."""

import numpy as np
import pytest
from stand_in.models import TARGET, assert_agrees_with_cpu, package_of
from support import Graph, normal

pytestmark = pytest.mark.usefixtures("gpu")
long = pytest.mark.long


def some(dtype, *shape):
    return np.random.default_rng(len(shape)).integers(0, 256, shape).astype(np.uint8).view(dtype)


@pytest.mark.parametrize(
    ("left", "right", "target", "rows", "is_constant"),
    [
        (np.uint8, np.int8, TARGET, 19, True),
        pytest.param(np.int8, np.uint8, "cuda:sm_75", 19, True, marks=long),
        pytest.param(np.uint8, np.uint8, TARGET, 390, False, marks=long),
        pytest.param(np.int8, np.int8, TARGET, 2, True, marks=long),
    ],
)
def test_bytes_with_zero_points(few_multiprocessors, left, right, target, rows, is_constant):
    g, feeds = Graph(), {"x": some(left, rows, 528), "zero": some(left, rows)}
    feeds |= {} if is_constant else {"w": some(right, 528, 70)}
    x, zero, *w = (g.input(name, x.shape, x.dtype) for name, x in feeds.items())
    model = g.model(g.MatMulInteger(x, w[0] if w else some(right, 528, 70), zero, some(right, 70)))
    assert ("mma.sync" in package_of(model, target).ptx()) == (rows > 4)
    assert_agrees_with_cpu(model, feeds, target=target, tolerance=0)


@long
@pytest.mark.parametrize("weight_zero", [0, 5])
def test_a_convolution_is_padded_with_its_zero_point(weight_zero):
    g, zeros = Graph(), (np.uint8(99), np.int8(weight_zero))
    x = g.ConvInteger(g.input("x", [2, 3, 7, 6], np.uint8), some(np.int8, 32, 3, 3, 3), *zeros, pads=[1] * 4)
    y = g.ConvInteger(g.Cast(x, to=2), some(np.int8, 10, 16, 3, 3), *zeros, pads=[1] * 4, strides=[2, 1], group=2)
    model = g.model(y)
    assert "s32.u8.s8" in package_of(model).ptx()
    assert_agrees_with_cpu(model, {"x": some(np.uint8, 2, 3, 7, 6)}, tolerance=0)


@pytest.mark.parametrize(
    ("rows", "columns", "bits", "dtype"),
    [
        (1, 2050, 4, np.float32),
        pytest.param(19, 70, 4, np.float32, marks=long),
        pytest.param(19, 70, 4, np.float16, marks=long),
        pytest.param(2, 70, 8, np.float16, marks=long),
        pytest.param(2, 70, 2, np.float32, marks=long),
    ],
)
def test_weights_in_blocks(gpu, rows, columns, bits, dtype):
    g, depth, blocks = Graph(), 128, 4
    stored = some(np.uint8, columns, blocks, 4 * bits), normal(columns * blocks, dtype=dtype) / 99
    zero_points = some(np.uint8, columns * blocks * bits // 8)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    model = g.model(g.MatMulNBits(g.input("x", [rows, depth], dtype), *stored, zero_points, **attributes))
    assert ("mma.sync" in package_of(model).ptx()) == (dtype is np.float16 and rows > 4)
    feeds = {"x": normal(rows, depth, dtype=dtype)}
    assert_agrees_with_cpu(model, feeds, tolerance=1e-5 if dtype is np.float32 else 2**-9)
    assert not gpu or rows > 1 or gpu.grids[-1][1] >= 8 * columns


@long
def test_dequantized_columns_are_packed_for_a_single_row():
    g = Graph()
    weights = g.DequantizeLinear(some(np.int8, 72, 40), abs(normal(40)), axis=1)
    model = g.model(g.MatMul(g.input("x", [1, 72]), weights))
    (source,) = package_of(model).sources.values()
    assert "shuffle(" in source.text and "shared(" not in source.text
    assert_agrees_with_cpu(model, {"x": normal(1, 72)})
