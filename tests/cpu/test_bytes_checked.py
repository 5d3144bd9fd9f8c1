"""Products of bytes on awkward operands, in the checked build, with the tiles of each kind of dot product."""

import numpy as np
import pytest
from devices import require_host
from differential.cases import Build
from differential.comparing import assert_right
from support import Graph
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir.dtypes import DType
from tensorkiln.targets.cpu.machines import MACHINES
from tensorkiln.targets.cpu.target import CpuTarget


def any_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def weights(*shape):
    """Small enough for AVX2's instruction to be chosen, and too many to be folded into wider ones."""
    return np.random.default_rng(shape).integers(-64, 65, shape).astype(np.int8)


def one_term(g):
    result = g.MatMulInteger(g.input("x", ["n", 1], np.int8), weights(1, 259), np.int8(5), np.int8(-3))
    return result, [{"x": any_bytes(np.int8, n, 1)} for n in (0, 1, 7)]


def sliced_rows_and_zero_points_at_run_time(g):
    x = g.Slice(g.input("x", ["n", 24], np.uint8), [4], [20], [1])
    result = g.MatMulInteger(x, weights(16, 17), g.input("a", [], np.uint8), g.input("b", [17], np.int8))
    return result, [
        {"x": any_bytes(np.uint8, n, 24), "a": any_bytes(np.uint8), "b": any_bytes(np.int8, 17)} for n in (1, 13)
    ]


def transposed_and_broadcast(g):
    x = g.Expand(g.Transpose(g.input("x", [1, 33, "n"], np.uint8), perm=[0, 2, 1]), [2, 1, 1])
    return g.MatMulInteger(x, weights(33, 9), np.uint8(200)), [{"x": any_bytes(np.uint8, 1, 33, n)} for n in (1, 6)]


def one_channel_and_dilations(g):
    x, options = g.input("x", ["n", 1, "h", "w"], np.uint8), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}
    result = g.ConvInteger(x, weights(29, 1, 3, 3), np.uint8(77), np.int8(2), **options)
    return result, [{"x": any_bytes(np.uint8, n, 1, h, w)} for n, h, w in [(0, 3, 3), (1, 1, 1), (2, 5, 1), (1, 4, 9)]]


def one_feature_of_an_image_read_in_place(g):
    x = g.Transpose(g.input("x", [1, "h", 5, 32], np.uint8), perm=[0, 3, 1, 2])
    result = g.ConvInteger(x, weights(1, 32, 3, 3), np.uint8(1), np.int8(4), strides=[1, 2])
    return result, [{"x": any_bytes(np.uint8, 1, h, 5, 32)} for h in (3, 9)]


def a_channel_of_constants(g):
    x = g.Pad(g.input("x", [1, 3, 8, 8], np.uint8), [0, 1], np.uint8(9), [1])
    return g.ConvInteger(x, weights(8, 4, 3, 3), np.uint8(7), pads=[1] * 4), [{"x": any_bytes(np.uint8, 1, 3, 8, 8)}]


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v4-vnni", "cortex-a76", "neoverse-v1"])
@pytest.mark.parametrize(
    "problem",
    [
        one_term,
        sliced_rows_and_zero_points_at_run_time,
        transposed_and_broadcast,
        one_channel_and_dilations,
        one_feature_of_an_image_read_in_place,
        a_channel_of_constants,
    ],
)
def test_exact_and_in_bounds(problem, tiles):
    require_host(MACHINES["x86-64-v3"])
    result, feeds = problem(g := Graph())
    assert_right(model := g.model(result), *feeds, builds=[Build(tiles=tiles)])
    instruction = MACHINES[tiles].microkernel(DType.i8).instruction
    assert f"{instruction}(" in Compilation(model, CpuTarget(MACHINES[tiles])).listing("kernels")
