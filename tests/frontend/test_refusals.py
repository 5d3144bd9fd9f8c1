"""What a user is told about bad models and bad inputs, and what is left behind."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
import tensorkiln
from onnx import TensorProto, helper
from support import Graph, assert_close, normal
from tensorkiln import backend

GOOD = {"x": normal(2, 3), "y": normal(2, 3), "rows": np.array([1, 0])}


def picking():
    g = Graph()
    total = g.Add(g.input("x", ["batch", 3]), g.input("y", ["batch", 3]), name="sum")
    return g.model(g.Gather(total, g.input("rows", ["count"], np.int64), name="pick"))


@pytest.fixture(scope="module")
def model():
    return tensorkiln.compile(picking())


@pytest.mark.parametrize(
    ("feeds", "text"),
    [
        ({"x": normal(2, 3)}, r"missing input 'y' \(float32\[batch, 3\]\), 'rows' \(int64\[count\]\)"),
        (GOOD | {"z": normal(1)}, r"unknown input 'z'; the model takes 'x' \(float32\[batch, 3\]\), 'y'"),
        (GOOD | {"x": np.zeros((2, 3))}, r"input 'x' is float64, but the model expects float32\[batch, 3\].*astype"),
        (GOOD | {"rows": [0.5]}, r"input 'rows' is a list with values that are not int64"),
        (GOOD | {"rows": [2**63]}, r"input 'rows' is a list with values that are not int64"),
        (GOOD | {"x": [[1.0], []]}, r"input 'x' is not an array"),
        (GOOD | {"x": None}, r"input 'x' is None"),
        (GOOD | {"x": normal(3)}, r"input 'x' has a rank of 1, but the model expects float32\[batch, 3\]"),
        (GOOD | {"y": normal(2, 4)}, r"input 'y' has an extent of 4 on axis 1, but .* float32\[batch, 3\]"),
        (GOOD | {"y": normal(5, 3)}, r"Add node 'sum'.* 2 with one of 5; check axis 0 of input 'x' and .* input 'y'"),
        (GOOD | {"rows": [0, -3]}, r"Gather node 'pick': index -3 is out of range for an axis of size 2"),
        (list(GOOD.values()), r"expected a dict from input names to arrays, not list"),
    ],
)
def test_a_bad_input_is_named_and_the_model_still_works(model, feeds, text):
    with pytest.raises(tensorkiln.Error, match=text):
        model.run(feeds)
    assert_close(*model.run(GOOD).values(), (GOOD["x"] + GOOD["y"])[::-1])


def test_inputs_that_lose_nothing_are_converted(model):
    feeds = {"x": np.asfortranarray(GOOD["x"]), "y": GOOD["y"].astype(">f4"), "rows": np.int32([1, 0])}
    assert_close(*model.run(feeds).values(), *model.run(GOOD).values())


@pytest.mark.parametrize(
    ("name", "count", "attributes"),
    [
        ("Adagrad", 2, {}),
        ("Adam", 3, {}),
        ("Momentum", 2, {"alpha": 0.9, "beta": 0.9, "mode": "standard", "norm_coefficient": 0.0}),
        ("Gradient", 0, {"xs": ["x"], "zs": ["step", "z"], "y": "x"}),
    ],
)
def test_a_sequence_in_a_mixed_list_of_tensors_is_refused(name, count, attributes):
    g, domain = Graph(), "ai.onnx.preview.training"
    x = g.input("x", [1])
    inputs = [x, g.input("step", [], np.int64), *[x] * count, g.SequenceConstruct(x)]
    model = g.model(getattr(g, name)(*inputs, domain=domain, **attributes))
    model.opset_import.append(helper.make_opsetid(domain, 1))
    with pytest.raises(tensorkiln.Error, match=rf"{name} node.* cannot be a seq\(tensor\(float\)\)"):
        tensorkiln.compile(model)


def test_all_unsupported_operators_are_listed_at_once():
    g, branch = Graph(), Graph()
    x = g.Warp(g.Frobnicate(g.input("x", [1])), domain="com.example")
    inner = branch.graph(branch.ImageDecoder(x))
    with pytest.raises(tensorkiln.Error) as raised:
        tensorkiln.compile(g.model(g.If(True, then_branch=inner, else_branch=inner)))
    assert "operators: Frobnicate (opset 21), ImageDecoder (opset 21), com.example.Warp; " in str(raised.value)
    assert "tensorkiln.operator" in str(raised.value)


@pytest.mark.parametrize(("position", "text"), [(0, "opset 999, and"), (1, r"opset 999 of ai\.onnx\.ml, and")])
def test_a_newer_opset_is_refused(position, text):
    model = picking()
    model.opset_import[position].version = 999
    with pytest.raises(tensorkiln.Error, match=rf"{text} the newest supported is \d+; export it for that"):
        tensorkiln.compile(model)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda g, x: g.Relu(x, slope=1), "Relu node .*: it has no attribute 'slope'"),
        (lambda g, x: g.Softmax(x, axis=1.0), "the attribute 'axis' must have the type INT"),
        (lambda g, x: g.Concat(x, x), "the attribute 'axis' is missing"),
        (lambda g, x: g.Relu(x, x), "it cannot take 2 inputs"),
        (lambda g, x: g.Add(None, x), "its input A is missing"),
        (lambda g, x: g.Not(x), r"its input X cannot be a tensor\(float\)"),
        (lambda g, x: g.Relu(g.SequenceConstruct(x)), r"cannot be a seq\(tensor\(float\)\)"),
        (lambda g, x: g.Cast(x, to=TensorProto.COMPLEX64), "element type complex64, which is not supported"),
    ],
)
def test_a_node_that_does_not_fit_its_operator_is_refused(build, text):
    g = Graph()
    with pytest.raises(tensorkiln.Error, match=text):
        tensorkiln.compile(g.model(build(g, g.input("x", [2]))))


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


@pytest.mark.linux
def test_runs_leak_nothing_whether_or_not_they_fail():
    g, body = Graph(), Graph()
    i, going, state = body.input("i", [], np.int64), body.input("going", [], bool), body.input("state", [None])
    step = body.graph(going, body.Add(state, body.Gather([1.0, 2.0, 3.0], i)), body.Neg(state))
    _, history = g.Loop(g.input("trips", [], np.int64), True, g.input("x", ["n"]), body=step, outputs=2)
    text = g.StringConcat(g.input("text", [1], object), "text")
    zipped = g.ZipMap(g.Slice(history, [0], [1], [1]), classlabels_strings=["first"], domain="ai.onnx.ml")
    model = tensorkiln.compile(g.model(history, text, zipped), threads=1)
    feeds = {"x": normal(20_000), "text": np.array(["é" * 20_000], object)}

    def run_many():
        for _ in range(400):
            model.run(feeds | {"trips": 3})
            for bad in ({"trips": 4}, {"trips": 3, "text": np.array([None])}):
                with pytest.raises(tensorkiln.Error):
                    model.run(feeds | bad)
        gc.collect()

    run_many()
    references, before = [sys.getrefcount(x) for x in (*feeds.values(), feeds["text"][0])], resident_bytes()
    tracemalloc.start()
    run_many()
    objects, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert resident_bytes() - before < 8e6
    assert objects < 16 * 1200  # Less than the smallest object for each run; caches and other threads take some.
    assert [sys.getrefcount(x) for x in (*feeds.values(), feeds["text"][0])] == references


def test_the_backend_takes_a_list_or_a_dict_and_names_its_outputs():
    model, expected = picking(), (GOOD["x"] + GOOD["y"])[::-1]
    prepared = backend.prepare(model, "CPU", dims={"batch": 2})
    assert_close(prepared.run(list(GOOD.values()))[0], expected)
    assert_close(backend.run_model(model, GOOD)[model.graph.output[0].name], expected)
    with pytest.raises(tensorkiln.Error, match=r"takes 3 inputs \('x', 'y', 'rows'\), not 1"):
        prepared.run(GOOD["x"])


def test_the_backend_runs_single_nodes():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(clip, [np.float32([1, 5]), np.float32(2)])[0].tolist() == [1, 2]
    scaler = helper.make_node("Scaler", ["x"], ["y"], domain="ai.onnx.ml", offset=[1.0], scale=[2.0])
    assert backend.run_node(scaler, [np.float32([[3]])])[0].tolist() == [[4]]


def test_the_backend_says_what_it_cannot_run():
    g = Graph()
    assert backend.is_compatible(picking())
    assert not backend.is_compatible(g.model(g.Frobnicate(g.input("x", [1]))))
    assert backend.supports_device("CPU")
    with pytest.raises(tensorkiln.Error, match="the device 'TPU' is not supported"):
        backend.prepare(picking(), "TPU")
