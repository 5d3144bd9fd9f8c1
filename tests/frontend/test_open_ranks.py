"""Ranks, and lengths of operands that decide shapes, which are known only in the run."""

import itertools

import numpy as np
import pytest
import tensorkiln
from one_node import ints
from support import Graph, assert_agrees, assert_close, kernels_of, normal, run

op = tensorkiln.opset(21)


def test_a_squeeze_without_axes_drops_whichever_dims_are_one():
    g = Graph()
    y = g.Squeeze(g.input("x", ["a", 3, 1, "b", "c"]))
    model = g.model(y, g.Softmax(y, axis=0), g.Shape(y))
    assert_agrees(model, *({"x": normal(a, 3, 1, b, c)} for a, b, c in itertools.product((1, 2), (0, 1, 4), (1, 5))))


def test_a_squeeze_may_give_a_scalar_or_strings():
    g = Graph()
    model = tensorkiln.compile(g.model(g.Squeeze(g.input("x", ["a", "b"], object))))
    for words in ([["one"]], [["one", "two"]], [["a", "b"], ["c", "d"]]):
        (result,) = model.run({"x": np.array(words, object)}).values()
        assert result.tolist() == np.squeeze(words).tolist()


def test_a_squeeze_whose_readers_allow_one_rank_costs_nothing():
    def convolved(*axes):
        g = Graph()
        image = g.Squeeze(g.Relu(g.input("x", ["batch", 4, 1, "height", 6])), *axes)
        return g.model(g.Conv(image, normal(8, 4, 3, 3)))

    assert kernels_of(convolved()) == kernels_of(convolved(ints(2)))
    with pytest.raises(tensorkiln.Error, match=r"Conv node .* must have a rank of 4, not 3"):
        run(convolved(), {"x": normal(1, 4, 1, 5, 6)})


def test_a_squeeze_in_a_loop_decides_the_rank_of_what_it_collects():
    g, body = Graph(), Graph()
    body.input("trip", [], np.int64)
    step = body.graph(body.Identity(body.input("going", [], bool)), body.Squeeze(body.Neg(g.input("x", ["n", 2]))))
    model = tensorkiln.compile(g.model(g.Loop(3, True, body=step)))
    for x in (normal(1, 2), normal(4, 2)):
        assert_close(*model.run({"x": x}).values(), np.stack([-x.squeeze()] * 3))


def test_many_squeezes_whose_ranks_never_meet_still_compile():
    g = Graph()
    results = [g.Neg(g.Squeeze(g.input(f"x{n}", [None, 2]))) for n in range(10)]
    model = g.model(g.Sum(*results))
    assert_agrees(model, {f"x{n}": normal(1 if n == 0 else 3, 2, seed=n) for n in range(10)})


def part_of(g, name):
    """The first `count` numbers of a vector, for a fed count."""
    return g.Slice(g.input(name, [8], np.int64), ints(0), g.input("count", [1], np.int64))


def feeding(x, *numbers):
    return {"x": x, "numbers": ints(*numbers, *[1] * (8 - len(numbers))), "count": ints(len(numbers))}


@pytest.mark.parametrize(
    ("build", "operands"),
    [
        (lambda g, x, numbers: g.Tile(x, numbers), [(2, 1, 3)]),
        (lambda g, x, numbers: g.Pad(x, numbers), [(1, 0, 0, 0, 2, 1)]),
        (lambda g, x, numbers: g.Split(x, numbers, axis=2, outputs=2)[1], [(1, 3)]),
        (lambda g, x, numbers: g.Slice(x, ints(1), numbers, ints(2)), [(3,)]),
        (lambda g, x, numbers: g.Slice(x, g.Div(numbers, 2), numbers), [(2,), (1, 3)]),
        (lambda g, x, numbers: g.Reshape(x, numbers), [(24,), (4, -1), (0, 2, 2, 3)]),
        (lambda g, x, numbers: g.Expand(x, numbers), [(4,), (2, 1, 1, 1)]),
        (lambda g, x, numbers: g.Unsqueeze(x, numbers), [(0,), (1, -1)]),
        (lambda g, x, numbers: g.ReduceSum(x, numbers, keepdims=0), [(), (1,), (0, 2)]),
    ],
)
def test_an_operand_of_open_length_decides_a_shape(build, operands):
    g = Graph()
    model = g.model(build(g, g.input("x", [2, 3, 4]), part_of(g, "numbers")))
    assert_agrees(model, *(feeding(normal(2, 3, 4), *numbers) for numbers in operands))


def test_a_length_that_the_other_operands_rule_out_fails_the_run():
    g = Graph()
    model = g.model(g.Tile(g.input("x", [2, 3]), part_of(g, "numbers")))
    with pytest.raises(tensorkiln.Error, match=r"Tile node .* must have a length of 2, not 3"):
        run(model, feeding(normal(2, 3), 1, 1, 1))


def test_the_items_of_a_sequence_are_joined_whichever_rank_they_have():
    g = Graph()
    rows = g.Reshape(g.input("x", [6]), part_of(g, "numbers"))
    sequence = g.SequenceInsert(g.SequenceConstruct(rows), g.Neg(rows), g.input("at", [], np.int64))
    model = g.model(g.ConcatFromSequence(sequence, axis=-1))
    assert_agrees(model, *(feeding(normal(6), *shape) | {"at": np.array(0)} for shape in [(6,), (2, 3)]))


def custom(name, *further):
    g = Graph()
    model = g.model(getattr(g, name)(g.input("x", ["n", 2]), *(g.input(x, [], bool) for x in further), domain="ranks"))
    model.opset_import.add(domain="ranks", version=1)
    return model


@pytest.mark.parametrize("then", [op.Relu, abs])
def test_a_custom_operator_may_return_an_open_rank_but_not_compute_with_it(then):
    def uneven(flag):
        a, b = Graph(), Graph()
        return op.If(flag, then_branch=a.graph(a.Neg(normal(2))), else_branch=b.graph(b.Neg(normal(2, 2))))

    tensorkiln.operator("Returns", domain="ranks")(lambda x, flag: uneven(flag))
    tensorkiln.operator("Computes", domain="ranks")(lambda x, flag: then(uneven(flag)))
    assert_close(run(custom("Returns", "flag"), {"x": normal(1, 2), "flag": True}), [-normal(2)])
    with pytest.raises(tensorkiln.Error, match=r"Computes node .*rank .*depend"):
        tensorkiln.compile(custom("Computes", "flag"))


def test_a_squeeze_in_a_custom_operator_keeps_open_dims():
    tensorkiln.operator("Squeezes", domain="ranks")(lambda x: -op.Squeeze(op.Unsqueeze(x, [0])))
    assert_close(run(custom("Squeezes"), {"x": normal(3, 2)}), [-normal(3, 2)])
    with pytest.raises(tensorkiln.Error, match="give it axes"):
        run(custom("Squeezes"), {"x": normal(1, 2)})
