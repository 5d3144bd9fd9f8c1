"""The algebra of symbolic dims, against plain integers."""

import itertools
import operator
import random

import numpy as np
import pytest
from support import Graph
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir import dims as d
from tensorkiln.compiler.ir.dtypes import DType
from tensorkiln.compiler.ir.indexing import flatten, point, reindex, unflatten
from tensorkiln.compiler.ir.substitution import Substitution
from tensorkiln.compiler.ir.types import TensorType
from tensorkiln.compiler.kernel.builder import KernelBuilder
from tensorkiln.compiler.kernel.ir import Let
from tensorkiln.compiler.routines.tracing import Routine
from tensorkiln.targets.registry import host_target

A, B, C = d.symbol("a"), d.symbol("b", 1, 40), d.symbol("c")
SIGNED, INDEX = d.symbol("s", -20, 20), d.counter("i", A)
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (d.minimum, min),
    (d.maximum, max),
    (d.less, lambda x, y: int(x < y)),
    (d.equal, lambda x, y: int(x == y)),
    (d.at_most, lambda x, y: int(x <= y)),
    (d.within, lambda x, y: int(0 <= x < y)),
    (lambda x, y: d.choose(d.less(x, 2), x, y), lambda x, y: x if x < 2 else y),
    (lambda x, y: d.any_of(d.less(x, y), d.equal(x, 1)), lambda x, y: int(x < y or x == 1)),
    (lambda x, y: d.clamp(x, 0, y), lambda x, y: min(max(x, 0), y)),
    (lambda x, y: (4 * x + y) // 12, lambda x, y: (4 * x + y) // 12),
    (lambda x, y: (x + y) // -3, lambda x, y: (x + y) // -3),
    (lambda x, y: d.round_up(x, 8) - y % 4, lambda x, y: -(-x // 8) * 8 - y % 4),
    (lambda x, y: d.ceildiv(x, d.maximum(y, 1)), lambda x, y: -(-x // max(y, 1))),
    (lambda x, y: x // d.maximum(y, 1), lambda x, y: x // max(y, 1)),
    (lambda x, y: x % d.maximum(y, 1), lambda x, y: x % max(y, 1)),
]


def random_dim(rng, depth):
    """A dim, and a function from the symbols' values to its value."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([A, B, C, SIGNED, INDEX, d.lane(8), *map(d.dim, (-1, 0, 1, 2, 3, 8, 16))])
        return leaf, lambda values: values.get(leaf, leaf.value)
    symbolic, plain = rng.choice(OPERATIONS)
    (x, left), (y, right) = random_dim(rng, depth - 1), random_dim(rng, depth - 1)
    return symbolic(x, y), lambda values: plain(left(values), right(values))


def random_values(rng):
    """Often at the ends of the symbols' ranges, where a wrong proof shows."""

    def between(low, high):
        return rng.choice([low, high, rng.randint(low, high), rng.randint(low, min(low + 3, high))])

    a = between(1, rng.choice([40, 1000]))
    sizes = {A: a, B: between(1, 40), C: between(0, 9)}
    return sizes | {SIGNED: between(-20, 20), INDEX: between(0, a - 1), d.lane(8): between(0, 7)}


SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 200))]


@pytest.mark.parametrize("seed", SEEDS)
def test_simplification_keeps_the_value_and_the_bounds_hold(seed):
    rng = random.Random(seed)
    for _ in range(250):
        x, plain = random_dim(rng, rng.choice([2, 3]))
        for values in (random_values(rng) for _ in range(5)):
            assert Substitution(values).dim(x) == plain(values), (x, values)
            assert x.low <= plain(values) <= x.high, (x, values)
            assert plain(values) >= 0 or not d.never_negative(x), (x, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_code_computes_dims_as_integers_do(seed):
    rng = random.Random(seed)
    dims = [pair for _ in range(60) if not INDEX.leaves & (pair := random_dim(rng, 2))[0].leaves]
    symbols, k = (A, B, C, SIGNED), KernelBuilder("dims")
    given, results = k.parameter("in", DType.i64), k.parameter("out", DType.i64)
    for number, symbol in enumerate(symbols):
        k.emit(Let(symbol.symbol, given[number]))
    for number, (x, _) in enumerate(dims):
        k.store(results, 8 * number + d.lane(8), x)
    code = as_function(k.finish(), given_words=len(symbols), result_words=8 * len(dims))
    for values in (random_values(rng) for _ in range(20)):
        expected = [plain(values | {d.lane(8): lane}) for _, plain in dims for lane in range(8)]
        assert code([values[symbol] for symbol in symbols]) == expected


def as_function(kernel, given_words, result_words):
    """The kernel as the only node of a model."""
    g = Graph()
    compilation = Compilation(g.model(g.Neg(g.input("x", [given_words], np.int64))), host_target())
    _, node, _ = compilation.graph.nodes
    node.output.type = TensorType(DType.i64, (d.dim(result_words),))
    node.primitive = Routine(kernel, (node.output.type,))
    model = compilation.model(1)
    return lambda words: next(iter(model.run({"x": np.array(words)}).values())).tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_reshape_moves_an_index_as_numpy_does(seed):
    rng = random.Random(seed)
    for _ in range(60):
        factors = rng.choices([A, B, *d.shape_of([1, 2, 3, 4])], k=5)

        def grouped(factors):
            cuts = sorted(rng.choices(range(6), k=rng.randint(0, 3)))
            return tuple(d.product(factors[a:b]) for a, b in itertools.pairwise([0, *cuts, 5]))

        source, target = grouped(factors), grouped(rng.choice([factors, rng.sample(factors, 5)]))
        moved, sizes = reindex(point(source), source, target), {A: rng.randint(1, 5), B: rng.randint(1, 5)}
        old, new = (list(map(int, Substitution(sizes).dims(shape))) for shape in (source, target))
        index = [rng.randrange(extent) for extent in old]
        here = Substitution(sizes | dict(zip(point(source), index, strict=True)))
        assert tuple(map(int, here.dims(moved))) == np.unravel_index(np.ravel_multi_index(index, old), new)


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
