"""`precision` in the commands, and in the interface of ONNX Runtime."""

import json
import math

import numpy as np
import onnx
import pytest
import tensorkiln
import tensorkiln.onnxruntime as ort
from click.testing import CliRunner
from support import Graph, normal, oracle
from tensorkiln.cli import models
from tensorkiln.cli.main import main
from tensorkiln.tools.precisions import deviation

X = normal(3, 6)


def command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def report(line):
    return json.loads(command(f"{line} --json").stdout)


def product(scale=1):
    g = Graph()
    g.nodes.append(onnx.helper.make_node("MatMul", [g.input("x", ["n", 6]), g.constant(normal(6, 20) * scale)], ["y"]))
    return onnx.shape_inference.infer_shapes(g.model("y"))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "model.onnx")
    np.savez("inputs.npz", x=X)


def test_inspect_shows_the_precision_that_a_kiln_records():
    tensorkiln.compile("model.onnx", precision="medium").save("model.kiln")
    assert report("inspect model.kiln")["compiled"]["precision"] == "medium"
    assert report("inspect model.onnx")["compiled"]["precision"] == "highest"
    assert "Precision       high\n" in command("inspect model.onnx --precision high").stdout


@pytest.mark.parametrize("name", ["run", "check", "inspect", "bench"])
def test_a_kiln_refuses_another_precision(name):
    tensorkiln.compile("model.onnx").save("model.kiln")
    assert "give --precision when compiling it" in command(f"{name} model.kiln --precision high").stderr


@pytest.mark.parametrize("name", ["run", "check", "inspect", "bench", "profile"])
def test_an_unknown_precision_is_refused_with_the_choices(name):
    assert "'highest', 'high', 'medium'" in command(f"{name} model.onnx --precision low").stderr


@pytest.mark.parametrize(("error", "passing"), [(1e-2, ["high", "medium"]), (1e-1, ["medium"]), (1, [])])
def test_check_judges_by_the_precision_given_or_recorded(error, passing):
    np.savez("saved.npz", y=oracle(product(1 + error), {"x": X})[0])
    for precision in ("highest", "high", "medium"):
        tensorkiln.compile("model.onnx", precision=precision).save("model.kiln")
        for subject in ("model.kiln", f"model.onnx --precision {precision}"):
            found = report(f"check {subject} --input inputs.npz --reference saved.npz")
            assert found["outputs"]["y"]["passed"] == (precision in passing)


def test_bench_times_each_precision_that_changes_the_code_beside_its_error(monkeypatch):
    """Here high has weights that are off by a known share, and medium has the same."""

    def open_model(path, dims, shapes, threads, precision):
        model = tensorkiln.compile(product(1 if precision in (None, "highest") else 1.01))
        model._facts["precision"] = precision or "highest"
        return model

    monkeypatch.setattr(models, "open_model", open_model)
    monkeypatch.setattr("tensorkiln.tools.peers.has_onnxruntime", lambda: False)
    found = report("bench model.onnx --input inputs.npz --seconds 0.01")
    errors = {name: (x["precision"], x["relative_error"]) for name, x in found["engines"].items()}
    assert errors == {"Tensorkiln": ("highest", 0), "Tensorkiln high": ("high", pytest.approx(0.01, 1e-3))}
    assert found["unused_precisions"] == ["medium"]
    rows = command("bench model.onnx --input inputs.npz --seconds 0.01 --precision medium").stdout.splitlines()
    assert [(row.split()[1], row.split()[-1]) for row in rows[1:3]] == [("highest", "0"), ("medium", "1.0e-02")]


@pytest.mark.parametrize(
    ("actual", "exact", "error", "changed"),
    [
        ([3, 4.5, np.inf, np.nan], [3.0, 4, np.inf, np.nan], 0.1, 0),
        ([np.nan, 1], [1.0, 1], math.inf, 0),
        ([1.0], [np.inf], math.inf, 0),
        ([1.0], [0.0], math.inf, 0),
        ([1, 2, 3], [1, 5, 5], 0, 2),
        ([1.0], [1.0, 2], math.inf, None),
    ],
)
def test_the_deviation_of_odd_outputs(actual, exact, error, changed):
    found = deviation({"y": np.array(actual)}, {"y": np.array(exact)})
    assert found == {"relative_error": error, "changed_values": changed}


def precision_of_a_session(entry=None):
    options = ort.SessionOptions()
    if entry is not None:
        options.add_session_config_entry("tensorkiln.precision", entry)
    return ort.InferenceSession("model.onnx", options)._engine.model_for({"x": X})._facts["precision"]


def test_a_session_takes_its_precision_from_its_options_or_else_the_environment(monkeypatch):
    assert precision_of_a_session() == "highest"
    monkeypatch.setenv("TENSORKILN_PRECISION", "medium")
    assert precision_of_a_session() == "medium"
    assert precision_of_a_session("high") == "high"
    monkeypatch.setenv("TENSORKILN_PRECISION", "fast")
    with pytest.raises(tensorkiln.Error, match=r"TENSORKILN_PRECISION: .*'fast'; choose one of highest, high, medium"):
        precision_of_a_session()
    with pytest.raises(tensorkiln.Error, match=r"tensorkiln\.precision: unknown precision ''"):
        precision_of_a_session("")
