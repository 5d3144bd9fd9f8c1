"""Whole models: the real host program and the real runtime drive the kernels."""

import numpy as np
import pytest
import tensorkiln
from onnx import TensorProto, helper
from stand_in.models import TARGET, assert_agrees_with_cpu
from support import Graph, normal

pytestmark = pytest.mark.usefixtures("gpu")


def test_a_cnn():
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", [2, 3, 10, 10]), normal(8, 3, 3, 3), normal(8), pads=[1] * 4))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Conv(g.Conv(x, normal(8, 1, 3, 3), pads=[1] * 4, group=8), normal(8, 8, 3, 3) / 8, pads=[1] * 4)
    x = g.Flatten(g.GlobalAveragePool(g.Concat(g.Relu(g.Add(x, y)), x, axis=1)))
    assert_agrees_with_cpu(g.model(g.Softmax(g.Gemm(x, normal(16, 5) / 50))), {"x": normal(2, 3, 10, 10)})


def test_a_transformer_with_open_dims():
    g, width = Graph(), 16
    x = g.Gather(normal(30, width), g.input("ids", ["batch", "length"], np.int64))
    x = g.LayerNormalization(x, normal(width), normal(width, seed=1))

    def heads(seed, order):
        return g.Transpose(g.Reshape(g.MatMul(x, normal(width, width, seed=seed) / 4), [0, 0, 2, 8]), perm=order)

    scores = g.Mul(g.MatMul(heads(0, [0, 2, 1, 3]), heads(1, [0, 2, 3, 1])), 0.35)
    mixed = g.Transpose(g.MatMul(g.Softmax(scores), heads(2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    model = g.model(g.Add(x, g.Gelu(g.MatMul(g.Reshape(mixed, [0, 0, width]), normal(width, width) / 4))))
    ids = np.random.default_rng(0).integers(0, 30, (2, 37))
    assert_agrees_with_cpu(model, {"ids": ids}, {"ids": ids[:1, :3]}, {"ids": ids[:, :0]})


def test_a_loop_that_grows_a_value_and_stops_on_data():
    body = Graph()
    body.input("trip", [], np.int64), body.input("going", [], bool)
    grown = body.Concat(body.input("state", ["k"]), body.Mul("x", body.Cast("trip", to=TensorProto.FLOAT)), axis=0)
    total = body.ReduceSum(body.Abs(grown), keepdims=0)
    g = Graph()
    x = g.input("x", ["n"])
    results = g.Loop(np.int64(50), np.True_, x, body=body.graph(body.Less(total, 30.0), grown, total), outputs=2)
    assert_agrees_with_cpu(g.model(*results), {"x": normal(3)}, {"x": normal(60)}, {"x": normal(3)})


def test_sequences_in_and_out():
    g = Graph()
    g.inputs.append(helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, [None, 2]))
    longer = g.SequenceInsert("items", g.Neg(g.SequenceAt("items", np.int64(0))))
    model = g.model(longer, g.ConcatFromSequence(longer, axis=0))
    assert_agrees_with_cpu(model, {"items": [normal(3, 2), normal(0, 2), normal(1, 2)]})


def test_maps_out():
    g = Graph()
    maps = g.ZipMap(g.Neg(g.input("x", ["n", 2])), classlabels_int64s=[7, 9], domain="ai.onnx.ml")
    compiled = tensorkiln.compile(g.model(maps), target=TARGET)
    assert compiled.run({"x": [[1, 2], [3, 4]]})[maps] == [{7: -1, 9: -2}, {7: -3, 9: -4}]


def test_a_fault_names_its_node_and_leaves_the_model_working():
    g = Graph()
    picked = g.Gather(normal(5, 3), g.input("at", ["n"], np.int64), name="lookup")
    compiled = tensorkiln.compile(g.model(picked), target=TARGET)
    with pytest.raises(tensorkiln.Error, match=r"lookup.* 17\b"):
        compiled.run({"at": [0, 17, 1]})
    with pytest.raises(tensorkiln.Error, match="rank of 2"):
        compiled.run({"at": [[0]]})
    np.testing.assert_array_equal(compiled.run({"at": [4, -5]})[picked], normal(5, 3)[[4, 0]])


def test_random_numbers_are_those_of_the_cpu():
    g = Graph()
    model, runs = g.model(g.Softmax(g.Softmax(g.RandomUniform(shape=[4, 50])), axis=0)), []
    for target in (TARGET, "host"):
        (compiled := tensorkiln.compile(model, target=target)).seed(5)
        runs.append([next(iter(compiled.run({}).values())) for _ in range(4)])
    np.testing.assert_allclose(*runs, rtol=1e-5)
    assert len({x.tobytes() for x in runs[0]}) == 4
