"""The commands run, compile, demo and profile."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import Graph, assert_close, normal, oracle
from tensorkiln.api.cli.main import main

HOSTILE = 'x\x1b[2J\n@}"; evil'


def command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    y = g.Softmax(g.MatMul(g.input("x", ["batch", 6]), normal(6, 20), name=HOSTILE))
    onnx.save(model := g.model(y), "model.onnx")
    np.savez("inputs.npz", x=normal(3, 6))
    return model


def test_compile_and_then_run(model):
    assert command("compile", "model.onnx").exit_code == 0
    for path in ("model.onnx", "model.kiln"):
        assert command("run", path, "--input", "inputs.npz", "-o", "outputs.npz").exit_code == 0
        assert_close(list(np.load("outputs.npz").values()), oracle(model, {"x": normal(3, 6)}))


def test_run_makes_up_the_same_inputs_each_time_and_says_so(model):
    first, second = (command("run", "model.onnx", "--dim", "batch=4") for _ in range(2))
    assert "seeded random inputs: x float32[4, 6]" in first.stderr
    assert first.stdout == second.stdout and "float32[4, 20]" in first.stdout


@pytest.mark.parametrize(
    ("stage", "text"), [("graph", "matmul("), ("kernels", "parallel"), ("llvm", "define "), ("asm", "kiln_entry:")]
)
def test_each_stage_can_be_listed(model, stage, text):
    listing = command("compile", "model.onnx", "--emit", stage).stdout
    assert text in listing and HOSTILE not in listing


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run absent.onnx", "cannot read 'absent.onnx'"),
        ("run inputs.npz", "is a zip archive"),
        ("run model.onnx --input model.onnx", "it is not text, nor an .npz"),
        ("run model.onnx --input inputs.npz --dim batch=2", "input 'x' has an extent of 3 on axis 0"),
        ("run model.onnx --dim batch", "NAME=SIZE"),
        ("run model.onnx --dim rows=1", "no input has a dim named 'rows'"),
        ("run model.onnx --shape x=1,-6", "NAME=AXIS"),
        ("run model.onnx --threads 0", "threads must be a positive integer"),
        ("compile model.onnx --target z80", "unknown target 'z80'"),
        ("compile model.onnx -o model.onnx", "is the model itself"),
        ("compile model.onnx -o absent/model.kiln", "cannot write"),
    ],
)
def test_a_refusal_is_one_line_and_a_failure(model, arguments, cause):
    refused = command(*arguments.split())
    assert refused.exit_code == 1
    assert cause in refused.stderr and len(refused.stderr.splitlines()) == 1


def test_a_shape_can_be_given_for_an_input_that_declares_none(tmp_path):
    g = Graph()
    onnx.save(g.model(g.Relu(g.input("x", None))), path := tmp_path / "open.onnx")
    assert "float32[2, 5, 3]" in command("run", str(path), "--shape", "x=2,n,3", "--dim", "n=5").stdout


def test_the_demo_runs_and_can_be_saved(tmp_path):
    shown = command("demo", "-o", str(tmp_path / "demo.onnx")).stdout
    assert "probabilities: float32[1, 10]" in shown and "One run takes" in shown
    onnx.checker.check_model(tmp_path / "demo.onnx")


def test_profile_lists_each_kernel_with_its_nodes(model):
    _, *rows, summary, _ = command(
        "profile", "model.onnx", "--input", "inputs.npz", "--trace", "t.json"
    ).stdout.splitlines()
    assert sorted(row.split()[6] for row in rows) == ["matmul", "reduce"]
    assert "2 kernels" in summary and "\x1b" not in "".join(rows)
    with open("t.json") as file:
        product, softmax = json.load(file)["traceEvents"]
    assert product["args"]["operations"] == 2 * 3 * 6 * 20
    assert softmax["ts"] > product["ts"] and softmax["args"]["nodes"][0].startswith("Softmax")
