"""The distributions of the random operators. Each bound is over six standard errors wide."""

import math

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node, floats, ints
from support import assert_close, normal

COUNT = 200_000


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal(dtype):
    node, like = Node("RandomNormalLike", OPEN, mean=3.0, scale=2.0), np.zeros(COUNT, dtype)
    first, second = (node(like) - 3) / 2, (node(like) - 3) / 2
    assert first.dtype == dtype
    for bound in (-2, -1, 0, 0.5, 3):
        assert np.mean(first < bound) == pytest.approx((1 + math.erf(bound / math.sqrt(2))) / 2, abs=0.007)
    assert abs(np.mean(first * second)) < 0.015
    assert abs(np.mean(first[1:] * first[:-1])) < 0.015


def test_uniform():
    numbers = Node("RandomUniform", shape=[COUNT], low=-1.0, high=3.0)()
    assert np.histogram(numbers, 4, (-1, 3))[0] / COUNT == pytest.approx([0.25] * 4, abs=0.007)
    assert -1 <= numbers.min() < numbers.max() <= 3


def test_a_seed_repeats_the_numbers():
    first, again, other = (Node("RandomNormal", shape=[8], seed=seed)() for seed in (1.0, 1.0, 2.0))
    assert first.tolist() == again.tolist() != other.tolist()


def test_bernoulli():
    hits = Node("Bernoulli", OPEN)(np.tile(floats(0, 0.3, 1), (COUNT, 1))).mean(0, float)
    assert hits.tolist() == [0, pytest.approx(0.3, abs=0.007), 1]


def test_multinomial():
    chances = floats(0.2, 0, 0.5, 0.3, 0, 0, 0, 0, 0, 1).reshape(2, 5)
    with np.errstate(divide="ignore"):
        samples = Node("Multinomial", OPEN, sample_size=COUNT)(np.log(chances) + 200)
    shares = np.stack([np.bincount(row, minlength=5) / COUNT for row in samples])
    assert shares == pytest.approx(chances, abs=0.007)
    assert not shares[chances == 0].any()


def test_dropout():
    node, x = Node("Dropout", OPEN, FIXED, FIXED, outputs=2), normal(COUNT)
    result, mask = node(x, np.float32(0.75), True)
    assert mask.mean() == pytest.approx(0.25, abs=0.007)
    assert_close(result, x * mask * 4)
    assert_close(node(x, np.float32(0.75), False), [x, np.ones(COUNT, bool)], 0)
    node.refuses(x, np.float32(1), True, match="less than 1")


@pytest.mark.parametrize(("opset", "dtype"), [(9, np.float32), (10, bool)])
def test_the_type_of_a_dropout_mask_depends_on_the_opset(opset, dtype):
    assert_close(Node("Dropout", OPEN, outputs=2, ratio=0.3, opset=opset)(normal(3)), [normal(3), np.ones(3, dtype)], 0)


def test_random_refusals():
    Node("RandomNormalLike", OPEN).refuses(ints(1), match="floating-point")
    Node("RandomUniform", shape=[-1]).refuses(match="negative")
    Node("Multinomial", OPEN).refuses(normal(1, 0), match="at least one class")
