"""If, Loop and Scan, all inside the native function."""

import numpy as np
import pytest
import tensorkiln
from onnx import TensorProto, helper
from support import Graph, assert_agrees, assert_close, normal, run
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir.control import Loop
from tensorkiln.targets.registry import host_target


def loop_body(*shapes):
    """A graph, the trip's number, the condition, and a float32 value for each shape."""
    body = Graph()
    names = [f"carried{next(Graph._serial)}" for _ in range(2 + len(shapes))]
    state = [body.input(name, shape) for name, shape in zip(names[2:], shapes, strict=True)]
    body.inputs[:0] = [helper.make_tensor_value_info(*pair, []) for pair in zip(names, (7, 9), strict=False)]
    return body, *names[:2], *state


def choose(g, condition, then, otherwise):
    """Each side is a function from a graph to its result."""
    a, b = Graph(), Graph()
    return g.If(condition, then_branch=a.graph(then(a)), else_branch=b.graph(otherwise(b)))


def test_a_growing_value_a_non_zero_and_a_sequence_in_one_loop():
    g = Graph()
    x = g.input("x", ["n"])
    body, i, going, grown = loop_body([None])
    body.inputs.append(helper.make_tensor_sequence_value_info("kept", TensorProto.FLOAT, None))
    above = body.GatherND(x, body.Transpose(body.NonZero(body.Greater(x, body.Cast(i, to=TensorProto.FLOAT)))))
    step = body.graph(body.Identity(going), body.Concat(grown, above, axis=0), body.SequenceInsert("kept", above))
    results = g.Loop(g.input("trips", [], np.int64), True, x, g.SequenceEmpty(), body=step, outputs=2)
    assert_agrees(
        g.model(*results), *({"x": 2 * normal(n), "trips": np.array(t)} for n, t in [(9, 4), (40, 7), (3, 1)])
    )


def test_a_loop_stops_on_its_condition_and_may_never_start():
    g = Graph()
    body, _, _, x = loop_body(["n"])
    doubled = body.Add(x, x)
    step = body.graph(body.Less(body.ReduceMax(doubled, keepdims=0), 100.0), doubled, body.Neg(x))
    model = g.model(*g.Loop(None, g.input("start", [], bool), g.input("x", ["n"]), body=step, outputs=2))
    assert_agrees(model, {"start": np.array(True), "x": np.float32([1, 3])})
    final, history = run(model, {"start": False, "x": np.float32([1, 3])})
    assert (final.tolist(), history.shape) == ([1, 3], (0, 2))


def test_carried_values_may_swap_places():
    g = Graph()
    body, _, going, a, b, c = loop_body([None], [None], [None])
    step = body.graph(body.Identity(going), body.Identity(b), body.Concat(a, c, axis=0), body.Identity(c))
    model = g.model(
        *g.Loop(g.input("trips", [], np.int64), True, normal(1), normal(2), normal(3), body=step, outputs=3)
    )
    assert_agrees(model, *({"trips": np.array(trips)} for trips in (0, 1, 5)))


def test_a_value_that_only_later_trips_change_is_still_carried():
    g = Graph()
    body, _, going, grown, total = loop_body([None], [1])
    is_short = body.Less(body.Size(grown), 2)
    later = choose(body, is_short, lambda h: h.Identity(total), lambda h: h.Add(total, 1.0))
    step = body.graph(body.Identity(going), body.Concat(grown, grown, axis=0), later)
    assert_agrees(g.model(*g.Loop(4, True, g.input("x", [1]), [0.0], body=step, outputs=2)), {"x": normal(1)})


def test_weights_that_pass_through_nested_loops_stay_constants():
    g = Graph()
    inner, _, inner_going, y, inner_w = loop_body([2, 8], [8, 8])
    inner_step = inner.graph(inner.Identity(inner_going), inner.Tanh(inner.MatMul(y, inner_w)), inner.Identity(inner_w))
    outer, i, going, x, w = loop_body([2, 8], [8, 8])
    step = outer.graph(outer.Identity(going), *outer.Loop(i, True, x, w, body=inner_step, outputs=2))
    model = g.model(*g.Loop(4, True, g.input("x", [2, 8]), normal(8, 8) / 3, body=step, outputs=2))
    assert_agrees(model, {"x": normal(2, 8)})
    loops = [node for node in Compilation(model, host_target()).graph.walk() if isinstance(node.primitive, Loop)]
    assert [len(loop.inputs) for loop in loops] == [1, 1]


def test_a_scan_of_batches_refuses_a_state_whose_rank_grows():
    g, body = Graph(), Graph()
    step = body.graph(body.Add(body.input("state", [2]), body.input("row", [2])))
    final = g.Scan(None, g.input("start", [1]), g.input("x", [1, 3, 2]), body=step, num_scan_inputs=1)
    with pytest.raises(tensorkiln.Error, match="keep the rank of each state"):
        tensorkiln.compile(g.model(final, opset=8))


def test_a_scan_along_any_axes_in_either_direction():
    g, body = Graph(), Graph()
    state, a, b = (body.input(name, [None]) for name in ("state", "a", "b"))
    following = body.Add(body.Mul(state, a), b)
    inputs = g.input("start", ["n"]), g.input("x", ["n", "t"]), g.input("y", ["u", "n"])
    results = g.Scan(
        *inputs,
        body=body.graph(following, body.Neg(b), body.Identity(a)),
        num_scan_inputs=2,
        scan_input_axes=[-1, 0],
        scan_input_directions=[0, 1],
        scan_output_axes=[1, 0],
        scan_output_directions=[1, 0],
        outputs=3,
    )
    model = g.model(*results)
    assert_agrees(model, *({"start": normal(n), "x": normal(n, t), "y": normal(t, n)} for n, t in [(3, 5), (1, 1)]))
    assert [y.shape for y in run(model, {"start": normal(3), "x": normal(3, 0), "y": normal(0, 3)})] == [
        (3,),
        (3, 0),
        (0, 3),
    ]
    with pytest.raises(tensorkiln.Error, match=r"scanned extents must be equal.*input 'y'"):
        run(model, {"start": normal(3), "x": normal(3, 2), "y": normal(4, 3)})


def test_the_old_scan_heeds_the_length_of_each_item():
    g, body = Graph(), Graph()
    total = body.Add(body.input("state", [2]), body.input("row", [2]))
    inputs = g.input("lengths", [3], np.int64), g.input("start", [3, 2]), g.input("x", [3, 4, 2])
    results = g.Scan(
        *inputs, body=body.graph(total, body.Identity(total)), num_scan_inputs=1, directions=[1], outputs=2
    )
    assert_agrees(
        g.model(*results, opset=8), {"lengths": np.array([4, 1, 2]), "start": normal(3, 2), "x": normal(3, 4, 2)}
    )


def squeezed_if_one(g, x, axis):
    """As PyTorch exports `x.squeeze(axis)`."""
    is_one = g.Equal(g.Gather(g.Shape(x), axis), 1)
    return choose(g, is_one, lambda h: h.Squeeze(x, [axis]), lambda h: h.Identity(x))


def test_a_rank_that_depends_on_a_branch_reaches_the_outputs():
    g = Graph()
    y = squeezed_if_one(g, g.input("x", ["n", "m", 3]), 1)
    z = g.Softmax(squeezed_if_one(g, y, 0), axis=0)
    model = g.model(y, g.Reshape(z, g.Concat([1], g.Shape(z), axis=0)), g.ReduceSum(g.Exp(z), keepdims=0))
    assert_agrees(model, *({"x": normal(n, m, 3)} for n in (1, 2) for m in (1, 4)))


def test_a_rank_that_cannot_work_is_refused_when_it_comes():
    g = Graph()
    y = g.Relu(squeezed_if_one(g, g.input("x", [2, 3, "n"]), 2))
    model = tensorkiln.compile(g.model(g.Gemm(g.Transpose(y, perm=[1, 0]), np.eye(2, dtype=np.float32))))
    with pytest.raises(tensorkiln.Error, match=r"Relu node .* must have a rank of 2"):
        model.run({"x": normal(2, 3, 2)})
    assert_close(*model.run({"x": normal(2, 3, 1)}).values(), np.maximum(normal(2, 3, 1)[..., 0].T, 0))


def test_ranks_that_meet_again_do_not_multiply_the_code():
    def launches(layers):
        g = Graph()
        x = g.input("x", ["n", "m"])
        for _ in range(layers):
            x = g.Reshape(g.Softmax(squeezed_if_one(g, x, 1), axis=-1), g.Shape(x))
        assert_agrees(g.model(x), {"x": normal(3, 1)}, {"x": normal(3, 2)})
        return len(Compilation(g.model(x), host_target()).program.launches)

    assert launches(6) < 2.5 * launches(3)


def test_a_rank_that_grows_for_ever_is_refused():
    g = Graph()
    body, _, going, x = loop_body(None)
    step = body.graph(going, body.Unsqueeze(x, [0]))
    with pytest.raises(tensorkiln.Error, match="rank of a carried value grows"):
        tensorkiln.compile(g.model(g.Loop(g.input("trips", [], np.int64), True, 1.0, body=step)))


def test_a_branch_that_is_not_taken_cannot_fail():
    g = Graph()
    x = g.input("x", [3])
    y = choose(g, g.input("flag", [], bool), lambda h: h.Gather(h.Reshape(x, [2, 2]), 0), lambda h: h.Neg(x))
    model = tensorkiln.compile(g.model(y))
    with pytest.raises(tensorkiln.Error, match=r"Reshape node .*cannot reshape 3 elements"):
        model.run({"x": normal(3), "flag": True})
    assert_close(*model.run({"x": normal(3), "flag": False}).values(), -normal(3))
