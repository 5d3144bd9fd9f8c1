"""A model is untrusted: what asks for too much is refused before it is done, or is done within bounds."""

import numpy as np
import onnx
import pytest
import tensorkiln
from onnx import helper, numpy_helper
from support import Graph, assert_agrees, assert_close, normal, run
from tensorkiln.compiler.frontend import census, progress
from tensorkiln.compiler.frontend.importer import import_model
from tensorkiln.compiler.ir import limits
from tensorkiln.compiler.ir.primitives import Constant


def chained(step, x, count):
    for _ in range(count):
        x = step(x)
    return x


def nested(g, depth, wrap):
    """`wrap(graph, body)` adds a node with that subgraph."""
    inner = Graph()
    return g.Neg("x") if depth == 0 else wrap(g, inner, nested(inner, depth - 1, wrap))


def branch(g, inner, result):
    other = Graph()
    return g.If("flag", then_branch=inner.graph(result), else_branch=other.graph(other.Abs("x")))


def growing_loop(g, inner, result):
    """Its state changes shape, so its body is traced more than once."""
    _, going, state = inner.input("i", [], np.int64), inner.input("going", [], bool), inner.input("state", [None])
    return g.Loop(2, True, "x", body=inner.graph(going, inner.Concat(state, result, axis=0)))


def calls(depth, width):
    """Each function calls the one before it `width` times."""
    g, functions = Graph(), []
    for level in range(depth):
        body = Graph()
        call = (
            body.Neg
            if level == 0
            else lambda x, body=body, level=level: getattr(body, f"F{level - 1}")(x, domain="local")
        )
        functions.append(helper.make_function("local", f"F{level}", ["x"], [chained(call, "x", width)], body.nodes, []))
    model = g.model(getattr(g, f"F{depth - 1}")(g.input("x", [2]), domain="local"))
    model.functions.extend(functions)
    return model


def built(build):
    g = Graph()
    outputs = build(g)
    return g.model(*([outputs] if isinstance(outputs, str) else outputs))


def sparse(g, shape):
    values, indices = numpy_helper.from_array(normal(1)), numpy_helper.from_array(np.array([0]))
    return g.Constant(sparse_value=onnx.SparseTensorProto(values=values, indices=indices, dims=shape))


def claimed(g, shape, type=onnx.TensorProto.FLOAT):
    """A tensor with four bytes of data, whatever its shape."""
    return g.Constant(value=onnx.TensorProto(name="claimed", data_type=type, dims=shape, raw_data=bytes(4)))


def matching(g, pattern):
    return g.RegexFullMatch(g.input("x", [1], object), pattern=pattern)


def stump(g, targets):
    return g.TreeEnsembleRegressor(
        g.input("x", ["n", 1]),
        domain="ai.onnx.ml", n_targets=max(targets) + 1, nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2],
        nodes_featureids=[0, 0, 0], nodes_values=[0.0] * 3, nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], target_treeids=[0, 0], target_nodeids=[1, 1],
        target_ids=targets, target_weights=[1.0, 1.0],
    )  # fmt: skip


def ngrams(g, counts, indexes):
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    x = g.input("x", [4], np.int64)
    return g.TfIdfVectorizer(x, mode="IDF", ngram_counts=counts, ngram_indexes=indexes, pool_int64s=[1, 2], **lengths)


def squares(g):
    return chained(lambda x: g.Add(g.Mul(x, x), [1]), g.ReduceSum(g.Shape(g.input("x", ["a", "b", "c"]))), 40)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda g: claimed(g, [2**40]), "does not match its shape"),
        (lambda g: claimed(g, [2**40], onnx.TensorProto.INT4), "does not match its shape"),
        (lambda g: claimed(g, [2**62, 2**62, 0]), r"'claimed' has over 2\*\*48 elements"),
        (lambda g: claimed(g, [1] * 70), "'claimed' has a rank of 70, and the limit is 32"),
        (lambda g: sparse(g, [2**16, 2**16]), "too large to hold dense"),
        (lambda g: g.Neg(g.input("x", [1] * 33)), "input 'x' has a rank of 33"),
        (lambda g: g.Unsqueeze(1.0, [*range(100)]), "Unsqueeze node .* a rank of 100"),
        (lambda g: g.Expand(1.0, [2**40] * 2), r"Expand node .* over 2\*\*48 elements"),
        (squares, "Mul node .* unrolls into too much code"),
        (lambda g: g.Pad(g.input("x", ["n"] * 32), [1] * 64), "too intricate"),
        (lambda g: stump(g, [0, 2**40]), "its leaves would need a table of"),
        (lambda g: ngrams(g, [0], [0, 2**31 - 1]), "its weights would need a table of"),
        (lambda g: ngrams(g, [0, 2**40], [0, 1]), "do not cut its pool"),
        (lambda g: matching(g, "(a{999}){999}"), "too many states"),
        (lambda g: matching(g, "((a?){300}){100}"), "too many states"),
        (lambda g: matching(g, "a{0}" * 30_000), "has over 100,000 characters"),
        (lambda g: matching(g, "".join(map(chr, range(0x4E00, 0x6000)))), r"'\.\.\. needs too many states"),
    ],
)
def test_what_is_too_large_is_refused(build, text):
    with pytest.raises(tensorkiln.Error, match=text):
        tensorkiln.compile(built(build))


def test_functions_are_counted_without_being_expanded():
    with pytest.raises(tensorkiln.Error, match="over 500,000 nodes, with its functions expanded"):
        tensorkiln.compile(calls(depth=30, width=2))
    assert_close(run(calls(depth=5, width=2), {"x": normal(2)}), [normal(2)])


def test_the_nodes_of_the_graph_count_too(monkeypatch):
    monkeypatch.setattr(census, "MAX_NODES", 9)
    with pytest.raises(tensorkiln.Error, match="over 9 nodes"):
        tensorkiln.compile(built(lambda g: chained(g.Neg, g.input("x", [1]), 10)))


def test_nesting_is_allowed_up_to_its_limit():
    assert_close(run(calls(depth=32, width=1), {"x": normal(2)}), [-normal(2)])
    with pytest.raises(tensorkiln.Error, match="over 32 deep"):
        tensorkiln.compile(calls(depth=33, width=1))
    g = Graph()
    g.input("x", [2]), g.input("flag", [], bool)
    assert_close(run(g.model(nested(g, 30, branch)), {"x": normal(2), "flag": True}), [-normal(2)])


def test_subgraphs_nested_beyond_what_protobuf_parses():
    model = onnx.ModelProto(ir_version=10)
    graph = model.graph
    for _ in range(400):
        graph.output.add(name="y")
        graph = graph.node.add(op_type="If", output=["y"]).attribute.add(name="then_branch", type="GRAPH").g
    for source in (model, model.SerializeToString()):
        with pytest.raises(tensorkiln.Error, match="over 32 deep"):
            tensorkiln.compile(source)


def test_loops_in_loops_cannot_be_traced_without_end(monkeypatch):
    def model(depth):
        return built(lambda g: g.input("x", [2]) and nested(g, depth, growing_loop))

    assert_agrees(model(3), {"x": normal(2)})
    monkeypatch.setattr(progress.Progress, "of", lambda _: progress.Progress(300))  # To be quick.
    with pytest.raises(tensorkiln.Error, match="within too many loops"):
        tensorkiln.compile(model(12))


def test_folding_stops_at_its_allowance_and_the_run_does_the_rest(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_BYTES", 1 << 18)

    def doubling(times):
        return built(lambda g: chained(lambda x: g.Concat(x, g.Neg(x), axis=0), g.constant(normal(4)), times))

    constants = [x.primitive for x in import_model(doubling(40), {}).graph.walk() if isinstance(x.primitive, Constant)]
    assert 1 << 16 < sum(x.array.nbytes for x in constants) < 1 << 19
    assert_agrees(doubling(18), {})


def test_a_tensor_in_a_function_is_read_once_however_often_it_is_called():
    g, body = Graph(), Graph()
    result = body.Add("x", body.Constant(value=onnx.numpy_helper.from_array(normal(100))))
    model = g.model(chained(lambda x: g.Shift(x, domain="local"), g.input("x", [100]), 5))
    model.functions.append(onnx.helper.make_function("local", "Shift", ["x"], [result], body.nodes, []))
    arrays = [x.primitive.array for x in import_model(model, {}).graph.walk() if isinstance(x.primitive, Constant)]
    assert len(arrays) == 5
    assert all(np.shares_memory(array, arrays[0]) for array in arrays)


def test_extents_stay_simple_along_any_chain():
    g = Graph()

    def step(x):
        return g.Slice(g.Concat(x, g.Slice(x, [0], [2**40], [0], [3]), [1.0], axis=0), [0], [2**40], [0], [2])

    model = g.model(chained(step, g.input("x", ["n"]), 14))
    extents = [x for node in import_model(model, {}).graph.walk() for value in node.outputs for x in value.shape]
    assert 10**4 < max(extent.bulk for extent in extents) < 10**6
    assert_agrees(model, {"x": normal(9)}, {"x": normal(3000)})


def test_a_long_computation_on_a_shape_becomes_a_kernel():
    g = Graph()
    size = g.Cast(g.Shape(g.input("x", ["n"])), to=onnx.TensorProto.FLOAT)
    assert_agrees(g.model(chained(lambda x: g.Sqrt(g.Add(x, x)), size, 300)), {"x": normal(5)})


@pytest.mark.parametrize("storage_order", [0, 1])
def test_the_indices_of_a_large_window_are_not_unrolled(storage_order):
    g = Graph()
    window = {"kernel_shape": [40, 33], "pads": [3, 2, 1, 0], "strides": [2, 5], "storage_order": storage_order}
    model = g.model(*g.MaxPool(g.input("x", [2, 3, "h", "w"]), **window, outputs=2))
    assert_agrees(model, {"x": normal(2, 3, 45, 50).round()})


def test_an_einsum_of_many_operands():
    g = Graph()
    model = g.model(g.Einsum(*[g.input("x", [2, 2])] * 200, equation=",".join(["ab"] * 200) + "->a"))
    assert run(model, {"x": np.float32([[1, -1], [0, -1]])})[0].tolist() == [2, 1]
