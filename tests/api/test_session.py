"""`InferenceSession`, side by side with ONNX Runtime's."""

import numpy as np
import onnxruntime
import pytest
import tensorkiln
import tensorkiln.onnxruntime
from onnx import helper
from sessions import CPU, TWO_OUTPUTS, WITH_DEFAULT, X, either, either_failing, encoded, errors, parsed
from support import Graph, assert_close, normal


def described(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    metadata = session.get_modelmeta()
    fields = [name for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")]
    return [[str(arg) for arg in group] for group in groups], {name: getattr(metadata, name) for name in fields}


def of_every_kind():
    model = parsed("""kinds
        (float[n, 3] x, string[?] words, int64 count, seq(double[2]) items, optional(float[2]) maybe)
        => (seq(map(int64, float)) maps, string[?] same, int64[2, ?] found, seq(double[2]) more,
            bool has, float16[n, 3] half)
    {
        maps = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(x)
        same = Identity(words)
        found = NonZero(x)
        first = SequenceAt(items, count)
        more = SequenceInsert(items, first)
        has = OptionalHasElement(maybe)
        half = Cast<to = 10>(x)
    }""")
    model.producer_name, model.domain, model.model_version = "a test", "com.example", 7
    model.doc_string, model.graph.doc_string = "Of the model", "Of the graph"
    helper.set_model_props(model, {"labels": "a,b,c"})
    return model.SerializeToString()


@pytest.mark.parametrize("form", ["onnx", "kiln"])
def test_a_model_is_described_and_run_alike(form, tmp_path):
    source = of_every_kind()
    real = onnxruntime.InferenceSession(source)
    if form == "kiln":
        tensorkiln.compile(source).save(source := tmp_path / "model.kiln")
    ours = tensorkiln.InferenceSession(source, providers=[CPU])
    assert described(ours) == described(real)
    feeds = {"x": normal(2, 3), "words": np.array(["é", ""]), "count": np.array(0), "items": [np.ones(2)]}
    for maybe in ({}, {"maybe": None}, {"maybe": normal(2)}):
        (maps, *others), (expected_maps, *expected) = (session.run(None, feeds | maybe) for session in (ours, real))
        assert maps == expected_maps
        assert_close(others, expected, 0)


def test_native_code_never_passes_for_an_onnx_model(tmp_path):
    tensorkiln.compile(TWO_OUTPUTS).save(path := tmp_path / "model.onnx")
    for source in (path, path.read_bytes()):
        with pytest.raises(tensorkiln.Error, match="native code"):
            tensorkiln.InferenceSession(source)


def test_loose_declarations_are_reported_alike():
    g = Graph()
    g.input("x", ["n", None, -1, "?", 2])
    model = g.model(g.Neg("x"), g.Shape("x"))
    model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info(model.graph.output[0].name, 1, ["a", "b", 7, "?", "c"])
    )
    source = model.SerializeToString()
    assert described(tensorkiln.InferenceSession(source)) == described(onnxruntime.InferenceSession(source))


@either
def test_outputs_come_in_the_order_asked_for(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    y, z = np.maximum(X, 0), -X
    for names, expected in ((None, [y, z]), ([], [y, z]), (["z"], [z]), (("z", "y", "z"), [z, y, z])):
        outputs = session.run(output_names=names, input_feed={"x": X})
        assert type(outputs) is list
        assert_close(outputs, expected)
    assert_close(session.run(["z"], {"x": X.tolist(), "no input": None}), [z])


@either
def test_what_a_caller_does_to_a_description_does_not_last(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    session.get_inputs()[0].shape[0] = 1
    session.get_modelmeta().custom_metadata_map["key"] = "value"
    assert (session.get_inputs()[0].shape, session.get_modelmeta().custom_metadata_map) == (["n", 2], {})


@either_failing
def test_a_bad_run_raises_what_applications_catch(ort):
    session, kinds = ort.InferenceSession(TWO_OUTPUTS), errors(ort)
    for kind, names, feeds in (
        (ValueError, None, {}),
        (TypeError, "y", {"x": X}),
        (kinds.InvalidArgument, ["x"], {"x": X}),
        (kinds.InvalidArgument, None, {"x": X, "other": X}),
        (kinds.InvalidArgument, None, {"x": X.astype(np.float64)}),
        (kinds.InvalidArgument, None, {"x": X.T}),
        (kinds.InvalidArgument, None, {"x": X[0]}),
    ):
        with pytest.raises(kind) as caught:
            session.run(names, feeds)
        assert isinstance(caught.value, tensorkiln.Error) == (ort is not onnxruntime)
    adding = ort.InferenceSession(encoded("g (float[n] x, float[m] y) => (float[k] z) { z = Add(x, y) }"))
    with pytest.raises(kinds.Fail):
        adding.run(None, {"x": normal(2), "y": normal(3)})


@either
def test_a_bad_model_raises_what_applications_catch(ort, tmp_path):
    kinds = errors(ort)
    for kind, source in (
        (TypeError, 3),
        (kinds.NoSuchFile, tmp_path / "missing.onnx"),
        (kinds.InvalidProtobuf, b"not a model"),
        (kinds.InvalidArgument, b""),
        (kinds.InvalidGraph, encoded("g (float[1] x) => (float[1] y) { y = Unheard(x) }")),
        (kinds.InvalidGraph, encoded("g (float[] x) => (float[] y) { y = Unheard(x) }")),
    ):
        with pytest.raises(kind):
            ort.InferenceSession(source)


@either_failing
def test_an_initializer_that_is_an_input_can_be_overridden(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(WITH_DEFAULT)
    session = ort.InferenceSession(path)
    path.unlink()
    assert [x.name for x in session.get_inputs()] == ["x"]
    assert [(x.name, x.shape) for x in session.get_overridable_initializers()] == [("w", [2])]
    for feeds in ({}, {"w": normal(2)}, {"w": normal(2, seed=1)}, {}):
        assert_close(session.run(None, {"x": X} | feeds), [X * feeds.get("w", np.float32([1, 2]))])
    with pytest.raises(errors(ort).InvalidArgument):
        session.run(None, {"x": X, "w": normal(1, 2)})


@either
def test_an_input_with_no_declared_rank_takes_any(ort, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkiln.api.origin._SMALL_BYTES", 0)
    (path := tmp_path / "model.onnx").write_bytes(encoded("g (float[] x) => (float[] y) { y = Neg(x) }"))
    session = ort.InferenceSession(path)
    path.unlink()
    assert [(x.type, x.shape) for x in session.get_inputs() + session.get_outputs()] == [("tensor(float)", [])] * 2
    for x in (X, X[0], X[:1]):
        assert_close(session.run(None, {"x": x}), [-x])
    with pytest.raises(ValueError, match="x"):
        session.run(None, {})
