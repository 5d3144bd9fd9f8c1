"""A loop updates a carried tensor where it lies, unless something could tell."""

import numpy as np
import pytest
import tensorkiln
from checked import CheckedModel
from support import Graph, assert_close, normal, oracle
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.routines.updates import Overwrite
from tensorkiln.targets.registry import host_target


def loop(g, trips, initial, step, outputs=None):
    """`step` takes a graph, the trip's number and the carried values, and gives a list."""
    body, serial = Graph(), next(Graph._serial)
    trip, going = body.input(f"trip{serial}", [], np.int64), body.input(f"going{serial}", [], bool)
    carried = [body.input(f"carried{serial}_{n}", ["n", 3]) for n in range(len(initial))]
    graph = body.graph(body.Identity(going), *step(body, trip, *carried))
    return g.Loop(trips, True, *initial, body=graph, outputs=outputs or len(initial))


def put(g, x, trip):
    """Row `trip` becomes a function of the row before it."""
    row = g.Reshape(trip, [1, 1])
    return g.ScatterND(x, row, g.Add(g.GatherND(x, g.Sub(row, 1)), 1.0))


def sometimes(g, trip, then, otherwise):
    a, b = Graph(), Graph()
    is_even = g.Equal(g.Mod(trip, 2), 0)
    return g.If(is_even, then_branch=a.graph(a.Identity(then(a))), else_branch=b.graph(b.Identity(otherwise(b))))


def plain(g, x):
    return [loop(g, 4, [x], lambda b, i, y: [put(b, y, i)])]


def twice_from_a_value_that_lives_on(g, x):
    x = g.Neg(x)
    return [g.Add(loop(g, 4, [x], lambda b, i, y: [put(b, put(b, y, i), b.Add(i, 1))]), x)]


def in_a_branch(g, x):
    return [loop(g, 4, [x], lambda b, i, y: [sometimes(b, i, lambda c: put(c, y, i), lambda c: y)])]


def nested(g, x):
    return [loop(g, 2, [x], lambda b, _, y: [loop(b, 4, [y], lambda c, j, z: [put(c, z, j)])])]


def swapped(g, x):
    return loop(g, 4, [x, x], lambda b, i, y, z: [put(b, z, i), b.Identity(y)])


def read_afterwards(g, x):
    return loop(g, 4, [x, x], lambda b, i, y, z: [new := put(b, y, i), b.Add(z, b.Sub(new, y))])


def kept_as_well(g, x):
    return loop(g, 4, [x, x], lambda b, i, y, _: [put(b, y, i), b.Identity(y)])


def collected(g, x):
    return loop(g, 4, [x], lambda b, i, y: [new := put(b, y, i), b.Identity(new)], outputs=2)


def sometimes_the_input(g, x):
    return [loop(g, 4, [x], lambda b, i, y: [sometimes(b, i, lambda c: x, lambda c: put(c, y, i))])]


def captured(g, x):
    x = g.Neg(x)
    return [loop(g, 4, [g.Abs(x)], lambda b, i, y: [b.Add(y, put(b, x, i))])]


IN_PLACE = {plain: 1, twice_from_a_value_that_lives_on: 2, in_a_branch: 1, nested: 1, swapped: 1}
COPIED = dict.fromkeys([read_afterwards, kept_as_well, collected, sometimes_the_input, captured], 0)


@pytest.mark.parametrize(("build", "count"), (IN_PLACE | COPIED).items())
def test_updates(build, count):
    g = Graph()
    model = g.model(*build(g, g.input("x", ["n", 3])))
    compilation = Compilation(model, host_target())
    assert sum(isinstance(node.primitive, Overwrite) for node in compilation.graph.walk()) == count
    assert_close(list(CheckedModel(compilation).run({"x": normal(6, 3)}).values()), oracle(model, {"x": normal(6, 3)}))


def test_a_long_loop_needs_one_copy():
    g = Graph()
    rows = 50_000
    model = tensorkiln.compile(g.model(loop(g, rows, [g.input("x", ["n", 3])], lambda b, i, y: [put(b, y, i)])))
    x = np.zeros((rows, 3), np.float32)
    out = np.empty_like(x)
    model.memory_limit = x.nbytes * 3 // 2
    model.run({"x": x}, out=dict.fromkeys([port.name for port in model._signature.outputs], out))
    assert (out[:, 0] == np.arange(1, rows + 1)).all() and not x.any()
