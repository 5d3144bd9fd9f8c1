"""Sequences, optionals and maps."""

import numpy as np
import pytest
import tensorkiln
from onnx import TensorProto, helper
from support import Graph, assert_agrees, assert_close, kernels_of, normal, oracle, run

ML = "ai.onnx.ml"
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, ["n"])


def declare(g, name, type):
    g.inputs.append(helper.make_value_info(name, type))
    return name


def map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


def test_a_sequence_is_edited_at_positions_that_come_at_run_time():
    g = Graph()
    given, at = declare(g, "given", helper.make_sequence_type_proto(FLOATS)), g.input("at", [], np.int64)
    longer = g.SequenceInsert(given, g.Neg(g.SequenceAt(given, at)), at)
    shorter = g.SequenceErase(longer, 0)
    model = g.model(longer, shorter, g.ConcatFromSequence(shorter, axis=0), g.SequenceLength(longer), given)
    items = [normal(3), normal(0), normal(5)]
    assert_agrees(model, *({"given": items, "at": np.array(at)} for at in (0, 2, -3)))
    with pytest.raises(tensorkiln.Error, match=r"SequenceAt node .*position 3 is out of range for a sequence of 3"):
        run(model, {"given": items, "at": 3})


def test_a_sequence_in_plain_sight_is_never_made():
    g = Graph()
    x = g.input("x", ["n", 4])
    sequence = g.SequenceErase(g.SequenceInsert(g.SequenceConstruct(g.Exp(x), x), g.Neg(x), 1), -1)
    model = g.model(g.Add(g.SequenceAt(sequence, 0), g.SequenceAt(sequence, -1)))
    assert kernels_of(model) == ["map"]
    assert_agrees(model, {"x": normal(3, 4)})


@pytest.mark.parametrize("split", [None, 3, [1, 0, 6], "sizes"])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_splitting_into_a_sequence(split, keepdims):
    g = Graph()
    x, _ = g.input("x", ["n", "m"]), g.input("sizes", ["parts"], np.int64)
    model = g.model(g.SplitToSequence(x, split, axis=-1, keepdims=keepdims if split is None else 1))
    assert_agrees(model, {"x": normal(2, 7), "sizes": np.array([2, 4, 1])})
    for sizes in ([5, 5], [-1, 8], [3]) if split == "sizes" else ():
        with pytest.raises(tensorkiln.Error, match=r"SplitToSequence node .* an extent of 7"):
            run(model, {"x": normal(2, 7), "sizes": sizes})


def test_the_items_of_a_sequence_may_differ_in_rank():
    g, body = Graph(), Graph()
    sequence = g.SequenceConstruct(g.input("a", [3]), g.input("b", [2, "n"]), 5.0)
    chosen = g.Relu(g.SequenceAt(sequence, g.input("at", [], np.int64)))
    model = g.model(chosen, g.Shape(chosen), g.SequenceMap(sequence, body=body.graph(body.Neg(body.input("x", None)))))
    compiled, items = tensorkiln.compile(model), [normal(3), normal(2, 4), np.array(5, np.float32)]
    for at, item in enumerate(items):
        expected = [np.asarray(np.maximum(item, 0)), np.array(item.shape, np.int64), [np.asarray(-x) for x in items]]
        assert_close(list(compiled.run({"a": items[0], "b": items[1], "at": at}).values()), expected)


def test_items_that_do_not_fit_together_are_refused():
    g = Graph()
    given = declare(g, "given", helper.make_sequence_type_proto(FLOATS))
    model = tensorkiln.compile(g.model(g.ConcatFromSequence(given, axis=0, new_axis=1)))
    for items, text in ([normal(2), normal(3)], "do not fit"), ([normal(2, 1)], "do not fit"), ([], "is empty"):
        with pytest.raises(tensorkiln.Error, match=text):
            model.run({"given": items})


def test_an_optional_input_may_be_left_out():
    g, given, missing = Graph(), Graph(), Graph()
    x = declare(g, "x", helper.make_optional_type_proto(FLOATS))
    then = given.graph(given.Optional(given.Neg(given.OptionalGetElement(x))))
    negated = g.If(g.OptionalHasElement(x), then_branch=then, else_branch=missing.graph(missing.Optional(type=FLOATS)))
    model = tensorkiln.compile(g.model(negated, x))
    for feeds in ({}, {"x": normal(5)}, {"x": None}, {"x": normal(0)}):
        fed, outputs = feeds.get("x"), list(model.run(feeds).values())
        if fed is None:
            assert outputs == [None, None]
        else:
            assert_close(outputs, [-fed, fed])
    with pytest.raises(tensorkiln.Error, match=r"'x' has a rank of 2, but the model expects float32\[n\] or None"):
        model.run({"x": normal(1, 1)})
    with pytest.raises(tensorkiln.Error, match=r"OptionalGetElement node .*holds no value"):
        run(g.model(g.OptionalGetElement(x)), {})


@pytest.mark.parametrize("labels", [{"classlabels_strings": ["é", "", "z"]}, {"classlabels_int64s": [7, -1, 2**40]}])
def test_zipping_rows_into_maps(labels):
    g = Graph()
    scores = g.Softmax(g.input("x", ["n", 3]))
    model = tensorkiln.compile(g.model(g.ZipMap(scores, domain=ML, **labels), scores))
    for rows in (4, 0, 1):
        maps, matrix = model.run({"x": normal(rows, 3)}).values()
        assert maps == [dict(zip(*labels.values(), row, strict=True)) for row in matrix.tolist()]


def test_maps_as_inputs():
    g = Graph()
    named = declare(g, "named", map_type(TensorProto.STRING, TensorProto.FLOAT))
    numbered = declare(g, "numbered", map_type(TensorProto.INT64, TensorProto.FLOAT))
    model = g.model(
        g.DictVectorizer(named, string_vocabulary=["a", "é", "b", "a"], domain=ML),
        g.CastMap(numbered, domain=ML),
        g.CastMap(numbered, cast_to="TO_INT64", map_form="SPARSE", max_map=5, domain=ML),
    )
    feeds = {"named": {"é": 2.5, "unknown": 1.0, "a": -4.0}, "numbered": {3: 1.5, 0: 7.0, 9: 2.0}}
    assert_close(run(model, feeds), oracle(model, feeds))
    assert run(g.model(named, numbered), feeds) == list(feeds.values())
    assert run(model, {"named": {}, "numbered": {}})[0].tolist() == [[0, 0, 0, 0]]
    for bad in ([1.0], {1: 1.0}, {"a": "b"}):
        with pytest.raises(tensorkiln.Error, match=r"input 'named' .* expects a map from string to float32"):
            run(model, feeds | {"named": bad})
