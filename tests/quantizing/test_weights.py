"""weights="int8" and "int4"."""

import numpy as np
import onnx
import pytest
import tensorkiln
from float_models import WIDTH, WORDS, error_of, finished, language_model, perceptron, rows, texts, weights
from onnx import TensorProto
from support import Graph


def stored(model, dtype):
    return sorted(list(tensor.dims) for tensor in model.graph.initializer if tensor.data_type == dtype)


@pytest.mark.parametrize(
    ("kind", "dtype", "most"), [("int8", TensorProto.INT8, 0.015), ("int4", TensorProto.INT4, 0.2)]
)
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_tied_table_is_stored_once(kind, dtype, most, is_copied):
    source = language_model(is_copied)
    quantized = tensorkiln.quantize(source, weights=kind)
    assert stored(quantized, dtype) == [[WIDTH, 160], [WIDTH, WORDS], [160, WIDTH]]
    assert all(len(dims) < 2 for dims in stored(quantized, TensorProto.FLOAT))
    assert error_of(quantized, source, texts(2)) < most


def test_samples_make_up_for_rounding():
    source, unseen = perceptron(), rows(2, seed=100)
    blind, informed = (tensorkiln.quantize(source, samples, weights="int4") for samples in (None, rows(8)))
    assert error_of(informed, source, unseen) < 0.6 * error_of(blind, source, unseen)


def test_a_model_of_half_precision():
    source = perceptron(dtype=np.float16)
    assert error_of(tensorkiln.quantize(source, weights="int4"), source, rows(1, dtype=np.float16)) < 0.2


def test_a_last_block_may_be_short_and_a_column_may_be_zeros():
    g, matrix = Graph(), weights(45, 7)
    matrix[:, 3] = 0
    source = finished(g, g.MatMul(g.input("x", ["batch", 45]), matrix), ["batch", 7])
    assert error_of(tensorkiln.quantize(source, weights="int4"), source, rows(1, 45)) < 0.12


def test_the_branches_of_an_if_share_their_weights():
    g = Graph()
    x, matrix = g.input("x", ["batch", 64]), g.constant(weights(64, 64))

    def branch(activation):
        inner = Graph()
        return inner.graph(getattr(inner, activation)(inner.MatMul(x, matrix)))

    y = g.If(g.input("flag", [], bool), then_branch=branch("Relu"), else_branch=branch("Tanh"))
    source = finished(g, y, ["batch", 64])
    quantized = tensorkiln.quantize(source, weights="int8")
    assert stored(quantized, TensorProto.INT8) == [[64, 64]]
    samples = [{**rows(1, 64)[0], "flag": np.array(flag)} for flag in (False, True)]
    assert error_of(quantized, source, samples) < 0.01


def test_every_form_of_a_source_gives_the_same_bytes(tmp_path):
    source = language_model()
    encoded = source.SerializeToString()
    onnx.save(source, tmp_path / "whole.onnx")
    onnx.save(onnx.load_from_string(encoded), tmp_path / "split.onnx", save_as_external_data=True)
    forms = source, encoded, tmp_path / "whole.onnx", str(tmp_path / "split.onnx")
    assert len({tensorkiln.quantize(form, weights="int4").SerializeToString() for form in forms}) == 1
    assert source.SerializeToString() == encoded


def test_a_budget_is_checked():
    with pytest.raises(tensorkiln.Error, match=r"int4 weights the error may be 0\.\d+, over max_error=0.001.*'int8'"):
        tensorkiln.quantize(perceptron(), rows(8), weights="int4", max_error=0.001)
