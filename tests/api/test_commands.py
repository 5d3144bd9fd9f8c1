"""The commands run, compile, bench, demo and profile, and what all commands share."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import Graph, assert_close, normal, oracle
from tensorkiln.cli.main import main
from tensorkiln.tools.limits import Limits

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
        ("run model.onnx --dim batch=1..4", "only `compile` takes a range"),
        ("run model.onnx --dim batch=1 --dim batch=2", "gives 'batch' twice"),
        ("run model.onnx --tensor absent", "no tensor named 'absent'"),
        ("run model.onnx --columns a,b", "it needs one"),
        ("run model.onnx --input inputs.npz -o inputs.npz", "is an input"),
        ("run model.onnx --input x=inputs.npz -o inputs.npz", "is an input"),
        ("run model.onnx --input inputs.npz --columns a,b", "arrays have no names"),
        ("run model.onnx --input inputs.npz -o out.xlsx", "outputs are written as"),
        ("compile model.onnx --emit graph --json", "it needs -o"),
        ("inspect model.onnx --html model.onnx", "is the model itself"),
        ("check model.onnx model.onnx", "two models must be a .kiln and the .onnx"),
        ("check model.onnx --reference onnxruntime --reference inputs.npz", "takes one engine"),
        ("bench model.onnx --input inputs.npz --dim batch=2", "input 'x' has an extent of 3 on axis 0"),
        ("demo -o -", "-o cannot write to standard output"),
        ("runtime -o -", "-o cannot write to standard output"),
        ("inspect model.onnx --html -", "--html cannot write to standard output"),
        ("profile model.onnx --trace -", "--trace cannot write to standard output"),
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


def test_a_dim_or_an_input_that_would_do_nothing_is_not_passed_over(model):
    command("compile", "model.onnx")
    assert "no effect" not in command("run", "model.kiln", "--dim", "batch=2").stderr
    for name in ("run model.kiln", "check model.onnx model.kiln"):
        assert "--dim rows has no effect" in command(*name.split(), "--dim", "rows=2").stderr
    np.savez("other.npz", y=normal(3, 6))
    assert "unknown input 'y'" in command("inspect", "model.onnx", "--input", "other.npz").stderr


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


def test_profile_names_nodes_for_every_kernel_and_adds_up_each_kind(model, monkeypatch):
    monkeypatch.setattr("tensorkiln.tools.limits.measure_limits", lambda threads: Limits(1e11, 1e10))
    g, branch = Graph(), Graph()
    x = g.MatMul(g.input("x", [2, 64]), normal(64, 64))
    y = g.MatMul(x, normal(64, 32))
    narrow = g.constant(normal(32, 512).astype(np.float16).astype(np.float32))
    either = branch.graph(branch.MatMul(y, narrow))
    onnx.save(g.model(g.If(g.input("c", [], bool), then_branch=either, else_branch=either)), "mixed.onnx")
    found = json.loads(command("profile", "mixed.onnx", "--json").stdout)
    assert all(kernel["nodes"] for kernel in found["kernels"])
    assert sum(x["operations"] for x in found["kinds"].values()) == 2 * 2 * (64 * 64 + 64 * 32 + 32 * 512)
    assert sum(x["kernels"] for x in found["kinds"].values()) == len(found["kernels"])
    assert re.search(r"By kind\n.*\n(.*\n)*.* matmul +[23]\n", command("profile", "mixed.onnx").stdout)


def test_outputs_go_to_standard_output_and_not_to_a_file_called_minus(model):
    outputs = json.loads(command("run", "model.onnx", "--input", "inputs.npz", "-o", "-").stdout)
    assert_close([np.float32(*outputs.values())], oracle(model, {"x": normal(3, 6)}))
    assert not os.path.exists("-")


def test_a_name_that_the_code_page_of_a_pipe_lacks_is_escaped(model):
    g = Graph()
    onnx.save(g.model(g.Neg(g.input("模é", [1]))), "named.onnx")
    result = CliRunner(charset="cp1252").invoke(main, ["inspect", "named.onnx"], catch_exceptions=False)
    assert "\\u6a21é" in result.stdout


def test_a_chosen_tensor_replaces_the_outputs(model):
    (product,) = model.graph.node[0].output
    command("compile", "model.onnx", "--tensor", product)
    for arguments in (["model.onnx", "--tensor", product], ["model.kiln"]):
        outputs = json.loads(command("run", *arguments, "--input", "inputs.npz", "--json").stdout)
        assert [*outputs] == [product]
        assert_close(np.float32(outputs[product]), normal(3, 6) @ normal(6, 20))


def test_a_table_in_a_code_page_is_read_by_the_models_own_categories(model):
    g = Graph()
    categories = {"keys_strings": ["Łódź", "Bern"], "values_int64s": [7, 8], "domain": "ai.onnx.ml"}
    onnx.save(g.model(code := g.LabelEncoder(g.input("city", ["n", 1], object), **categories)), "cities.onnx")
    Path("cities.csv").write_bytes("Nr;City\r\n1;Łódź\r\n2;Bern\r\n".encode("cp1250"))
    command("compile", "cities.onnx")
    for path in ("cities.onnx", "cities.kiln"):
        assert "read as cp1250" in command("run", path, "--input", "cities.csv", "-o", "codes.csv").stderr
        assert Path("codes.csv").read_text().split() == [f'"{code}"', "7", "8"]


def test_bench_times_each_engine_and_measures_its_own_memory(model):
    g = Graph()
    onnx.save(g.model(g.Neg(g.input("x", ["n"]))), "wide.onnx")
    report = json.loads(command("bench", "wide.onnx", "--dim", "n=8000000", "--seconds", "0.05", "--json").stdout)
    ours, theirs = (report["engines"][name] for name in ("Tensorkiln", "ONNX Runtime"))
    assert report["speedup"] == theirs["seconds"]["p50"] / ours["seconds"]["p50"]
    for engine in (ours, theirs):
        assert [*engine["seconds"].values()] == sorted(engine["seconds"].values()) and engine["runs"] >= 1
    assert 0.9 * 32e6 < ours["memory_bytes"] < 2.5 * 32e6


def test_bench_goes_on_when_onnx_runtime_cannot_run_the_model(model):
    shown = command("bench", "model.onnx", "--shape", "x=2,2,6", "--seconds", "0.01").stdout
    assert re.search(r"^Tensorkiln .* us", shown, re.MULTILINE) and "ONNX Runtime cannot run it" in shown


@pytest.mark.parametrize(
    ("arguments", "key"),
    [("targets", "host"), ("ops", "supported"), ("ops model.onnx", "supported"), ("compile model.onnx", "files")],
)
def test_a_report_can_be_json(model, arguments, key):
    assert json.loads(command(*arguments.split(), "--json").stdout)[key]


def test_help_has_examples_that_parse_and_imports_nothing_heavy():
    names = main.list_commands(None)
    for name in names:
        examples = re.findall(r"^ +tensorkiln (\w+) ?(.*)$", command(name, "--help").stdout, re.MULTILINE)
        assert examples
        for example, arguments in examples:
            main.get_command(None, example).make_context(example, shlex.split(arguments.partition(" < ")[0]))
    script = f"""
import sys
from tensorkiln.cli.main import main
for arguments in [["--version"], ["--help"], *([name, "--help"] for name in {names})]:
    main(arguments, standalone_mode=False)
sys.exit(" ".join({{"numpy", "onnx", "llvmlite", "rich"}} & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.linux
def test_a_terminal_gets_progress_and_colour_and_a_pipe_neither(model):
    piped = command("check", "model.onnx")
    assert "\x1b" not in piped.output and "Compiling" not in piped.output
    ours, theirs = os.openpty()
    environment = {"TERM": "xterm", **{key: x for key, x in os.environ.items() if key not in ("TERM", "NO_COLOR")}}
    arguments, shown = [sys.executable, "-m", "tensorkiln", "check", "model.onnx"], b""
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=environment), open(ours, "rb", 0) as terminal:
        os.close(theirs)
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"Compiling" in shown and b"\x1b[32m" in shown and b"seeded random inputs" in shown


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    features = g.Concat(g.input("amount", ["n", 1]), g.input("age", ["n", 1]), axis=1)
    fraud = g.model(g.Sigmoid(g.MatMul(features, np.float32([[1e-3], [-0.1]]))))
    onnx.save(onnx.shape_inference.infer_shapes(fraud), "fraud.onnx")
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    Path("payments.csv").write_text(re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1])
    lines = [line for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) for line in block.splitlines()]
    assert len(lines) > 5
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        result = command(*arguments)
        assert (program, result.exit_code) == ("tensorkiln", 0), result.output
    scores = np.loadtxt("scores.csv", skiprows=1)
    np.testing.assert_allclose(scores, 1 / (1 + np.exp([4.1 - 1.2345, 2.9 - 0.08])), 1e-6)
