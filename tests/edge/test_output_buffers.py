"""`run(feeds, out=...)`, and the memory of the outputs that a run makes itself."""

import mmap
import sys
from collections import OrderedDict

import numpy as np
import pytest
import tensorkiln
from devices import call
from onnx import TensorProto, helper
from support import Graph, assert_close, normal

X = normal(40, 40)


def compiled(g, **outputs):
    for name, value in outputs.items():
        next(node for node in g.nodes if value in node.output).output[0] = name
    return tensorkiln.compile(g.model(*outputs))


@pytest.fixture(scope="module")
def model():
    """Were `turned` written over `x` in place, both it and `negated` would be wrong."""
    g = Graph()
    x = g.input("x", ["n", "m"])
    return compiled(g, turned=g.Transpose(x), negated=g.Neg(x), items=g.SequenceConstruct(x))


def check(outputs, x=X):
    assert list(outputs) == ["turned", "negated", "items"]
    assert_close(list(outputs.values()), [x.T, -x, [x]], 0)


def unaligned(shape):
    return np.zeros(4 * np.prod(shape) + 1, np.uint8)[1:].view(np.float32).reshape(shape)


@pytest.mark.parametrize(
    "make",
    [np.zeros_like, lambda x: np.zeros_like(x).T, lambda x: np.zeros_like(x)[::-1], lambda x: unaligned(x.shape)],
    ids=["dense", "transposed", "reversed", "unaligned"],
)
def test_an_array_of_the_right_shape_is_the_result(model, make):
    outputs = model.run({"x": X}, out={"negated": (array := make(X))})
    assert outputs["negated"] is array
    check(outputs)


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("rows", [0, 7, 40])
def test_a_flat_array_gives_a_view_of_its_start(model, rows, step):
    flat, x = np.full(X.size * step, 9, np.float32)[::step], X[:rows]
    check(model.run({"x": x}, out={"turned": flat}), x)
    assert flat.tolist() == [*x.T.flat, *[9] * (X.size - x.size)]


def test_feeds_and_out_may_need_converting(model, tmp_path):
    mapped = np.memmap(tmp_path / "out", np.float32, "w+", shape=X.shape)
    check(model.run({"x": X.tolist()}, out=OrderedDict(negated=mapped)))
    assert_close(np.asarray(mapped), -X, 0)


@pytest.mark.parametrize("shift", [0, 1, X.size - 1])
def test_an_array_may_overlap_an_input(model, shift):
    memory = np.concatenate([X.ravel(), X.ravel()])
    check(model.run({"x": memory[: X.size].reshape(X.shape)}, out={"turned": memory[shift:]}))
    assert_close(memory[shift:][: X.size], X.T.ravel(), 0)


def test_an_array_may_overlap_an_item_of_a_sequence():
    g = Graph()
    g.inputs.append(helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, X.shape))
    x = X.copy()
    compiled(g, y=g.Transpose(g.SequenceAt("list", 0))).run({"list": [x]}, out={"y": x})
    assert_close(x, X.T, 0)


def test_arrays_may_interleave(model):
    both = np.zeros((*X.shape, 2), np.float32)
    check(model.run({"x": X}, out={"turned": both[..., 0], "negated": both[..., 1]}))
    assert_close(both, np.stack([X.T, -X], -1), 0)


def test_scalars_strings_and_outputs_that_are_inputs_or_constants():
    g = Graph()
    x, text = g.input("x", [3]), g.input("text", [2], object)
    outputs = {"sum": g.ReduceSum(x, keepdims=0), "same": g.Identity(x), "again": g.Identity(x)}
    model = compiled(g, **outputs, fixed=g.Identity([4, 5]), words=g.Identity(text), some=g.Optional(x))
    feeds = {"x": [1, 2, 3], "text": ["a", "é"]}
    out = {name: np.zeros_like(y) for name, y in model.run(feeds).items()}
    assert all(y is out[name] for name, y in model.run(feeds, out=out).items())
    assert [y.tolist() for y in out.values()] == [6, [1, 2, 3], [1, 2, 3], [4, 5], ["a", "é"], [1, 2, 3]]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([X.copy()], "must be a dict"),
        ({"y": X.copy()}, r"unknown output 'y'.*'turned' \(float32"),
        ({"items": X.copy()}, "a sequence.*no array can hold"),
        ({"turned": X.tolist()}, "is a list"),
        ({"turned": None}, "is a NoneType"),
        ({"turned": X.astype(float)}, "is float64.*dtype='float32'"),
        ({"turned": X.astype(">f4")}, "is >f4"),
        ({"turned": np.broadcast_to(X, X.shape)}, "read-only"),
        ({"turned": X[1:].copy()}, "turned.*needs 6400 bytes, but its buffer holds 6240"),
        ({"turned": np.zeros(0, np.float32)}, "turned.*needs 6400 bytes"),
        ({"turned": X.copy().ravel()[::2]}, r"'turned' has the shape \(40, 40\), but its array has \(800,\)"),
        ({"turned": np.zeros((40, 41), np.float32)}, r"shape \(40, 40\), but its array has \(40, 41\)"),
        (dict.fromkeys(["turned", "negated"], X.copy()), "'turned' and 'negated' overlap"),
    ],
)
def test_a_mistake_is_named(model, out, message):
    with pytest.raises(tensorkiln.Error, match=message):
        model.run({"x": X}, out=out)
    check(model.run({"x": X}))


def test_nothing_is_written_beyond_an_array_that_is_too_small(model):
    memory = np.zeros(X.size, np.float32)
    with pytest.raises(tensorkiln.Error):
        model.run({"x": X}, out={"negated": memory[:-1]})
    assert memory[-1] == 0


@pytest.fixture(scope="module")
def decoder():
    g = Graph()
    return compiled(g, present=g.Concat(g.input("past", [3, "n", 64]), g.input("token", [3, 1, 64]), axis=1))


@pytest.mark.parametrize("way", ["two flat arrays", "one flat array", "one strided array"])
def test_a_cache_grows_in_the_callers_memory(decoder, way):
    tokens, stores = normal(3, 9, 64), np.zeros((2, 3, 9, 64), np.float32)
    past = stores[0, :, :0]
    for n in range(9):
        store = stores[n % 2 if way == "two flat arrays" else 0]
        out = {"present": store[:, : n + 1] if "strided" in way else store.ravel()}
        past = decoder.run({"past": past, "token": tokens[:, n : n + 1]}, out=out)["present"]
    assert_close(stores[0], tokens, 0)


def test_an_output_keeps_its_value_through_later_runs_and_outlives_its_model():
    g, kept = Graph(), {}
    model = compiled(g, y=g.Neg(g.input("x", ["n"])))
    for number in range(60):
        y = model.run({"x": np.full(5000 + number % 7 * 300, number, np.float32)})["y"]
        if number % 3 == 0:
            kept[number] = y[1:]
    del model
    assert all((y == -number).all() for number, y in kept.items())


@pytest.mark.linux
def test_the_memory_of_dead_outputs_is_not_faulted_in_again(decoder, tmp_path):
    decoder.save(tmp_path / "model.kiln")
    script = """if True:
        import resource, sys, numpy as np, tensorkiln
        model = tensorkiln.load(sys.argv[1], threads=1)
        feeds = {"past": np.ones((3, 50_000, 64), np.float32), "token": np.ones((3, 1, 64), np.float32)}
        for run in range(6):
            if run == 1:
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            model.run(feeds)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    pages_of_one_output = 3 * 50_000 * 64 * 4 // mmap.PAGESIZE
    assert int(call(sys.executable, "-c", script, tmp_path / "model.kiln")) < pages_of_one_output / 100
