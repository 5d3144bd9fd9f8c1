"""Operators whose axes are inputs of the model, and padding."""

import itertools

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node, ints
from support import assert_close, normal

SHAPES = [(3, 5, 17), (1, 1, 1), (2, 1, 33)]


@pytest.mark.parametrize(("op", "keepdims"), [("ReduceMean", 0), ("ReduceMax", 1), ("ReduceLogSumExp", 0)])
def test_reductions(op, keepdims):
    node = Node(op, OPEN, FIXED, keepdims=keepdims)
    for shape, axes in itertools.product(SHAPES, [(0, 1), (2, 0), (-1, -2)]):
        node.agrees(normal(*shape), ints(*axes))
    node.refuses(normal(2, 2, 2), ints(0, 3), match="axis 3 is out of range for rank 3")
    node.refuses(normal(2, 2, 2), ints(2, -1), match="axis 2 more than once")


def test_a_sum_over_an_empty_axis():
    node = Node("ReduceSum", OPEN, FIXED, keepdims=0)
    for axis in range(3):
        node.agrees(normal(2, 0, 3), ints(axis))


def test_slice():
    node = Node("Slice", OPEN, FIXED, FIXED, FIXED, FIXED)
    ranges = [((1, -2), (2**63 - 1, -(2**63)), (2, -1)), ((-99, 4), (99, 1), (1, 1)), ((0, 9), (-1, 0), (1, -3))]
    for shape, axes, (starts, ends, steps) in itertools.product(SHAPES, [(0, 2), (-1, 1)], ranges):
        node.agrees(normal(*shape), ints(*starts), ints(*ends), ints(*axes), ints(*steps))
    node.refuses(normal(2, 2, 2), ints(0, 0), ints(1, 1), ints(0, 1), ints(1, 0), match="step cannot be 0")


def test_squeeze_and_unsqueeze():
    squeeze, unsqueeze = Node("Squeeze", OPEN, FIXED), Node("Unsqueeze", OPEN, FIXED)
    for axes, shape in itertools.product(itertools.permutations(range(4), 2), [(3, 19), (0, 2)]):
        unsqueeze.agrees(normal(*shape), ints(axes[0] - 4, axes[1]))
        squeeze.agrees(np.expand_dims(normal(*shape), axes), ints(*axes))
    squeeze.refuses(normal(1, 2, 1, 3), ints(0, 1), match="axis 1 cannot be squeezed: its extent is 2")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    node = Node("Pad", OPEN, FIXED, np.float32(7), FIXED, mode=mode)
    for pads, axes in itertools.product([(1, 2, 0, 1), (-1, 1, 1, -1), (0, 0, 0, 0)], [(1, 2), (-1, 0)]):
        node.agrees(normal(4, 5, 35), ints(*pads), ints(*axes))
    x, options = normal(2, 1, 3), {"constant_values": 7} if mode == "constant" else {}
    assert_close(node(x, ints(3, 8, 2, 20), ints(1, 2)), np.pad(x, [(0, 0), (3, 2), (8, 20)], mode, **options))
    node.refuses(x, ints(0, -2, 0, -2), ints(1, 2), match="remove more than the 3 elements of axis 2")
    if mode == "constant":
        node.agrees(normal(2, 0, 3), ints(1, 0, 1, 1), ints(1, 2))
    else:
        node.refuses(normal(2, 0, 3), ints(1, 0, 1, 1), ints(1, 2), match="axis 1 is empty")


def test_pad_with_attributes():
    Node("Pad", OPEN, pads=[1, 0, 0, 2], value=1.5, opset=10).agrees(normal(2, 3))
    Node("Pad", OPEN, ints(1, 1), mode="mirror").refuses(normal(2), match="mode='mirror'")
    Node("Pad", OPEN, ints(1, 1)).refuses(normal(2, 2), match="needs 4 pads")


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_cumulative_sum(exclusive, reverse):
    node = Node("CumSum", OPEN, FIXED, exclusive=exclusive, reverse=reverse)
    for shape, axis in itertools.product([*SHAPES, (2, 0, 3), (40, 300, 20)], [0, 1, -1]):
        node.agrees(normal(*shape), np.int64(axis))
    node.refuses(normal(1, 1, 1), np.int64(-4), match="axis -4 is out of range")


def test_a_half_precision_sum_does_not_stall():
    assert Node("CumSum", OPEN, np.int64(0))(np.ones(4096, np.float16))[-1] == 4096


def test_a_long_sum_does_not_drift():
    x = np.full((300, 7, 100), 0.8, np.float32)
    assert Node("ReduceMean", OPEN, FIXED, keepdims=0)(x, ints(0, 1, 2)) == np.float32(0.8)
