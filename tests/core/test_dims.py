"""The algebra of symbolic dims, against plain integers."""

import operator
import random

import pytest
from tensorkiln.compiler.ir import dims as d
from tensorkiln.compiler.ir.indexing import flatten, point, reindex, unflatten
from tensorkiln.compiler.ir.scalars import Substitution

A, B = d.symbol("a"), d.symbol("b", 1, 40)
SIGNED, INDEX = d.symbol("s", -20, 20), d.counter("i", A)
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (d.minimum, min),
    (d.maximum, max),
    (d.less, lambda x, y: int(x < y)),
    (d.equal, lambda x, y: int(x == y)),
    (lambda x, y: x // d.maximum(y, 1), lambda x, y: x // max(y, 1)),
    (lambda x, y: x % d.maximum(y, 1), lambda x, y: x % max(y, 1)),
]


def random_dim(rng, depth):
    """A dim, and a function from the symbols' values to its value."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([A, B, SIGNED, INDEX, d.lane(8), *map(d.dim, (-1, 0, 1, 2, 3, 8, 16))])
        return leaf, lambda values: values.get(leaf, leaf.value)
    symbolic, plain = rng.choice(OPERATIONS)
    (x, left), (y, right) = random_dim(rng, depth - 1), random_dim(rng, depth - 1)
    return symbolic(x, y), lambda values: plain(left(values), right(values))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_the_value_and_the_bounds_hold(seed):
    rng = random.Random(seed)
    for _ in range(500):
        x, plain = random_dim(rng, 3)
        for _ in range(4):
            a = rng.randint(1, 40)
            values = {A: a, B: rng.randint(1, 40), SIGNED: rng.randint(-20, 20), INDEX: rng.randrange(a)}
            values[d.lane(8)] = rng.randrange(8)
            assert Substitution(values).dim(x) == plain(values), (x, values)
            assert x.low <= plain(values) <= x.high, (x, values)


def test_an_index_that_is_split_and_joined_cancels():
    shape = (A, B, d.dim(12))
    position = d.counter("position", d.product(shape))
    assert flatten(unflatten(position, shape), shape) is position


def test_a_reshape_leaves_the_axes_that_it_keeps_alone():
    source = (A, B, d.dim(12), d.dim(32))
    index = point(source)
    assert reindex(index, source, (A, B, d.dim(384))) == (index[0], index[1], 32 * index[2] + index[3])


def test_a_lane_drops_out_of_a_quotient():
    assert (16 * A + d.lane(16)) // 32 is A // 2
