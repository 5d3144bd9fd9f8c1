"""TopK, Unique and NonMaxSuppression."""

import itertools

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node, between, floats, ints
from support import normal


@pytest.mark.parametrize(
    ("dtype", "axis", "largest"), [(np.float32, -1, 1), (np.float64, 0, 0), (np.int64, 1, 1), (np.int32, 1, 0)]
)
def test_top_k_prefers_the_earlier_of_equals(dtype, axis, largest):
    node = Node("TopK", OPEN, FIXED, axis=axis, largest=largest, outputs=2)
    for shape in [(37, 37), (1, 1), (300, 1000)]:
        for k in {1, (shape[axis] + 1) // 2, shape[axis]}:
            node.agrees(between(-20, 20, *shape).astype(dtype), ints(k))
    assert node(np.zeros((3, 3), dtype), ints(0))[1].size == 0
    node.refuses(np.zeros((3, 3), dtype), ints(4), match="cannot take 4 of 3 elements")
    node.refuses(np.zeros((3, 3), dtype), ints(-1), match="cannot take -1 of 3 elements")


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_nan_is_the_largest_and_zeros_are_equal(dtype):
    x = np.array([-0.0, -np.inf, -np.nan, 0.0, np.inf, np.nan, -1], dtype)
    assert Node("TopK", FIXED, ints(7), outputs=2)(x)[1].tolist() == [2, 5, 4, 0, 3, 6, 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
def test_unsigned_numbers_sort_by_size(dtype):
    x = np.array([1, np.iinfo(dtype).max, 0], dtype)
    assert Node("TopK", FIXED, ints(3), outputs=2)(x)[1].tolist() == [1, 0, 2]


@pytest.mark.parametrize(("axis", "ordered"), [(None, 1), (None, 0), (1, 0), (0, 1)])
def test_unique(axis, ordered):
    node = Node("Unique", OPEN, axis=axis, sorted=ordered, outputs=4)
    for shape, kinds in [((2, 50), 3), ((50, 2), 3), ((1, 1), 1), ((30, 41), 500)]:
        node.agrees(between(-1, kinds, *shape).astype(np.float32))
    assert [result.size for result in node(normal(0, 0))] == [0] * 4


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    node = Node("NonMaxSuppression", OPEN, OPEN, FIXED, FIXED, FIXED, center_point_box=centred)
    limits = [(2**63 - 1, 0.3, -1), (5, 0, 0.5), (0, 0.5, 0), (9, 1, 9)]
    for (batch, classes, count), (most, overlap, least) in itertools.product(
        [(2, 3, 200), (1, 1, 1), (1, 2, 0)], limits
    ):
        scores = np.round(normal(batch, classes, count), 1)
        node.agrees(normal(batch, count, 4), scores, ints(most), floats(overlap), floats(least))
    node.refuses(normal(1, 2, 4), normal(1, 1, 2), ints(1), floats(1.5), floats(0), match="between 0 and 1")
    node.refuses(normal(1, 3, 4), normal(1, 1, 2), ints(1), floats(0), floats(0), match="its boxes must have")


def test_suppression_with_no_thresholds():
    Node("NonMaxSuppression", OPEN, OPEN, ints(20)).agrees(normal(1, 30, 4), normal(1, 2, 30))
