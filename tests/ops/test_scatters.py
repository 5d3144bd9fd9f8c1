"""Scatters, and the other operators that go by an index."""

import itertools

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node, between, floats, ints
from support import normal

REDUCTIONS = ["none", "add", "mul", "max", "min"]


@pytest.mark.parametrize(("reduction", "axis"), list(zip(REDUCTIONS, [0, 1, -1, 0, 1], strict=True)))
def test_scatter_elements(reduction, axis):
    node = Node("ScatterElements", OPEN, OPEN, OPEN, axis=axis, reduction=reduction)
    for data, updates in [((4, 5, 19), (3, 4, 19)), ((1, 1, 1),) * 2, ((3, 3, 3), (2, 0, 3)), ((9, 40, 700),) * 2]:
        node.agrees(normal(*data), between(-data[axis], data[axis], *updates), normal(*updates, seed=1))
    node.refuses(normal(2, 2, 2), np.full((1, 1, 1), 2), normal(1, 1, 1), match="index 2 is out of range")
    node.refuses(normal(2, 2, 2), np.full((1, 1, 1), 0), normal(1, 2, 1), match="its updates must have an extent of 1")


@pytest.mark.parametrize(("reduction", "depth"), list(zip(REDUCTIONS, [1, 1, 2, 3, 2], strict=True)))
def test_scatter_nd(reduction, depth):
    node = Node("ScatterND", OPEN, OPEN, OPEN, reduction=reduction)
    for data, rows in [((3, 3, 601), 7), ((1, 1, 1), 1), ((2, 2, 2), 0)]:
        node.agrees(normal(*data), between(-data[0], data[0], rows, depth), normal(rows, *data[depth:], seed=1))
    node.refuses(normal(0, 2, 2), np.zeros((1, depth), int), normal(1, *[2] * (3 - depth)), match="axis of size 0")
    node.refuses(normal(2, 2, 2), np.full((1, depth), -(2**63)), normal(1, *[2] * (3 - depth)), match="out of range")


def test_truths_add_as_in_logic():
    node = Node("ScatterElements", FIXED, ints(0, 0, 1), FIXED, reduction="add")
    node.agrees(np.array([True, False, False]), np.array([True, False, True]))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int8])
def test_a_mean_of_integers_is_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    node = Node("ScatterElements", FIXED, ints(0, 0, 1, 1), FIXED, reduction="mean", opset=29)
    result = node(np.array([high, low, 5], dtype), np.array([high, high - 1, low, low + 4], dtype))
    assert result.tolist() == [high - 1, low + 1, 5]


def test_a_cache_refuses_an_update_beyond_its_end():
    node = Node("TensorScatter", OPEN, OPEN, OPEN, opset=24)
    node.agrees(normal(2, 5, 19), normal(2, 2, 19), ints(3, 0))
    node.refuses(normal(2, 5, 19), normal(2, 2, 19), ints(4, 0), match="update at 4 does not fit in a cache of 5")


def test_max_unpool():
    node, x = Node("MaxUnpool", OPEN, OPEN, kernel_shape=[2, 2], strides=[2, 2]), normal(2, 3, 2, 5)
    node.agrees(x, np.arange(60).reshape(x.shape) * 4)
    node.refuses(x, np.full(x.shape, 240), match="between 0 and 239, but is 240")


@pytest.mark.parametrize("axis", [0, -1])
def test_one_hot(axis):
    node = Node("OneHot", OPEN, FIXED, floats(-1, 3), axis=axis)
    for shape, depth in [((3, 7), 19), ((1, 1), 1), ((0, 2), 3)]:
        node.agrees(between(-25, 25, *shape), np.int64(depth))
    node.refuses(ints(0)[None], np.int64(0), match="depth must be positive")


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(time_axis):
    node = Node("ReverseSequence", OPEN, OPEN, time_axis=time_axis, batch_axis=1 - time_axis)
    node.agrees(normal(4, 4, 19), ints(0, 1, 3, 4))
    node.refuses(normal(2, 2, 1), ints(0, 3), match="a length must lie between 0 and 2, but is 3")


@pytest.mark.parametrize("axis", [None, 1])
def test_compress(axis):
    node = Node("Compress", OPEN, OPEN, axis=axis)
    for length in (0, 1, 5, 40):
        node.agrees(normal(2, 7, 2), normal(length) > 0)


def test_triangles_and_blocks():
    triangle = Node("Trilu", OPEN, FIXED, upper=0)
    for shape, k in itertools.product([(2, 5, 19), (1, 1, 1), (2, 0, 3)], [-(2**40), -1, 0, 3]):
        triangle.agrees(normal(*shape), np.int64(k))
    for mode in ("DCR", "CRD"):
        Node("DepthToSpace", OPEN, blocksize=3, mode=mode).agrees(normal(2, 18, 3, 5))
    space_to_depth = Node("SpaceToDepth", OPEN, blocksize=2)
    space_to_depth.agrees(normal(2, 3, 4, 38))
    space_to_depth.refuses(normal(1, 1, 4, 5), match="width of 5 is no multiple of 2")
