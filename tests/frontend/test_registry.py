"""Custom operators, the list of operators, and the random stream."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tensorkiln
from click.testing import CliRunner
from support import Graph, assert_close, kernels_of, normal, run
from tensorkiln.api import extending
from tensorkiln.cli.main import main
from tensorkiln.compiler.frontend import registry

DOMAIN = "com.example"
op = tensorkiln.opset(21)


@pytest.fixture(autouse=True)
def forget_custom_operators():
    yield
    while extending._CUSTOM:
        del registry._OPERATORS[extending._CUSTOM.pop()]


def define_snake():
    @tensorkiln.operator("Snake", domain=DOMAIN)
    def snake(x, bias=None, *, alpha: float = 1.0):
        x = x if bias is None else x + bias
        return x + op.Pow(op.Sin(alpha * x), 2) / alpha


def test_a_custom_operator_fuses_like_any_other():
    define_snake()
    g, x, w = Graph(), normal(5, 32), normal(32, 32)
    model = g.model(g.Snake(g.MatMul(g.input("x", ["n", 32]), w), normal(32), alpha=0.5, domain=DOMAIN))
    y = x @ w + normal(32)
    assert_close(run(model, {"x": x}), [y + np.sin(0.5 * y) ** 2 / 0.5])
    assert kernels_of(model) == ["matmul"]


def test_a_custom_operator_may_use_any_operator_and_give_several_results():
    @tensorkiln.operator("Best", domain=DOMAIN)
    def best(x, *, count: int):
        values, where = op.TopK(op.Clip(op.LeakyRelu(x, alpha=2), None, 1), [count], outputs=2)
        return op.Where(values > 0, values, np.float16(-1)), where

    g = Graph()
    model = g.model(*g.Best(g.input("x", ["n"], np.float16), count=3, domain=DOMAIN, outputs=2))
    assert_close(run(model, {"x": np.float16([-3, 0.5, 7, -2])}), [np.float16([1, 0.5, -1]), np.array([2, 1, 3])])


@pytest.mark.parametrize(
    ("inputs", "attributes", "text"),
    [
        (["x"], {"beta": 1.0}, "the attribute 'beta' is not supported"),
        (["x"], {"alpha": "big"}, "the attribute 'alpha' cannot be str"),
        (["x", "x", "x"], {}, "it cannot take 3 inputs"),
        ([None, "x"], {}, "its input x is missing"),
        ([np.array(["a"], object)], {}, "it cannot compute with strings"),
        ([[1, 2]], {}, r"Sin: its input input cannot be a tensor\(int64\)"),
    ],
)
def test_a_node_is_checked_against_the_signature_of_its_function(inputs, attributes, text):
    define_snake()
    g = Graph()
    g.input("x", [2])
    with pytest.raises(tensorkiln.Error, match=f"Snake node 'n': {text}"):
        tensorkiln.compile(g.model(g.Snake(*inputs, name="n", domain=DOMAIN, **attributes)))


def test_misuse_is_explained():
    with pytest.raises(tensorkiln.Error, match="ONNX defines 'Relu' already"):
        tensorkiln.operator("Relu", domain="")
    with pytest.raises(tensorkiln.Error, match="only inside a function"):
        op.Relu(1.0)
    with pytest.raises(tensorkiln.Error, match="no supported operator 'Nope'"):
        op.Nope(1.0)
    tensorkiln.operator("Array", domain=DOMAIN)(lambda x: np.zeros(2))
    g = Graph()
    with pytest.raises(tensorkiln.Error, match="must return tensors, not ndarray"):
        tensorkiln.compile(g.model(g.Array(g.input("x", [2]), domain=DOMAIN)))


def test_no_two_functions_claim_the_same_operator():
    for key, operators in registry.registered().items():
        assert len({(x.since, x.for_strings) for x in operators}) == len(operators), key


def test_the_command_lists_what_is_supported_and_what_a_model_lacks(tmp_path):
    supported, _, rest = CliRunner().invoke(main, ["ops"]).output.partition("Not supported")
    assert {"Conv", "ZipMap", "Tokenizer", "MeanVarianceNormalization"} <= {*supported.split()}
    assert "ImageDecoder" in rest.split()
    g = Graph()
    onnx.save(g.model(g.Snake(g.Relu(g.input("x", None)), domain=DOMAIN)), path := str(tmp_path / "m.onnx"))
    result = CliRunner().invoke(main, ["ops", path])
    assert result.exit_code == 1
    assert "unsupported operators: com.example.Snake;" in result.output
    define_snake()
    assert CliRunner().invoke(main, ["ops", path]).exit_code == 0


def test_the_command_runs_models_with_strings_maps_and_narrow_types(tmp_path):
    g = Graph()
    zipped = g.ZipMap(g.input("x", ["n", 2]), classlabels_strings=["a", "b"], domain="ai.onnx.ml")
    text, narrow = g.StringConcat(g.input("text", [1], object), "text"), g.Cast("x", to=onnx.TensorProto.BFLOAT16)
    path, inputs, outputs = (str(tmp_path / name) for name in ("m.onnx", "in.npz", "out.npz"))
    onnx.save(g.model(zipped, text, narrow), path)
    assert "string[1]" in CliRunner().invoke(main, ["run", path]).output
    np.savez(inputs, x=np.float32([[1, 2]]), text=["é"])
    assert CliRunner().invoke(main, ["run", path, "--input", inputs, "-o", outputs]).exit_code == 0
    saved = {name: array.tolist() for name, array in np.load(outputs).items()}
    assert saved == {f"{zipped}.keys": ["a", "b"], f"{zipped}.values": [[1, 2]], text: ["éé"], narrow: [[1, 2]]}


def drawing(**attributes):
    g, body = Graph(), Graph()
    body.input("i", [], np.int64)
    step = body.graph(body.input("going", [], bool), body.RandomUniform(shape=[4], **attributes))
    return g.model(
        g.RandomUniform(shape=[4], **attributes), g.RandomUniform(shape=[4], **attributes), g.Loop(2, True, body=step)
    )


def draws(model):
    return [tuple(row) for row in np.vstack(list(model.run({}).values()))]


def test_every_node_trip_run_and_thread_draws_afresh():
    model, other = tensorkiln.compile(drawing()), tensorkiln.compile(drawing())
    with ThreadPoolExecutor(4) as pool:
        rows = [row for found in pool.map(draws, [model] * 100 + [other]) for row in found]
    assert len(set(rows)) == len(rows) == 404


def test_a_seed_from_the_caller_or_the_attribute_repeats_the_stream():
    model, runs = tensorkiln.compile(drawing()), []
    for seed in (7, 7, 8):
        model.seed(seed)
        runs.append([draws(model), draws(model)])
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]
    first, second, third = (tensorkiln.compile(drawing(seed=seed)) for seed in (1.0, 1.0, 2.0))
    assert draws(first) == draws(second) != draws(third)
