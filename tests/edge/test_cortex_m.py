"""Objects for Cortex-M under qemu-system-arm: this CPU's bits, within the header's arena and stack."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from boards import CORES, run_on_board, try_to_compile
from devices import call
from support import Graph, normal, require_tool, run
from test_node_cases import assert_matches, cases_of, has_only_numbers, plain, sampled

EXAMPLE = Path(__file__).parents[2] / "examples" / "cortex_m" / "run.sh"
SAMPLE = 10


@pytest.fixture(autouse=True)
def tools():
    require_tool("arm-none-eabi-gcc")
    require_tool("qemu-system-arm")


def network(is_quantized, side=24):
    """A stem, an inverted residual, pooling and a classifier. Few extents are whole tiles."""
    g = Graph()

    def rounded(x, zero_point=-128):
        parameters = 0.05, np.int8(zero_point)
        return g.DequantizeLinear(g.QuantizeLinear(x, *parameters), *parameters) if is_quantized else x

    def weights(*shape):
        scale = np.float32(1 / np.sqrt(np.prod(shape[1:])))
        if not is_quantized:
            return normal(*shape) * scale
        values = np.random.default_rng(shape).integers(-127, 128, shape).astype(np.int8)
        return g.DequantizeLinear(values, np.linspace(1, 2, shape[0], dtype=np.float32) * scale / 90, axis=0)

    def convolved(x, features, channels, taps, **attributes):
        w = weights(features, channels, taps, taps)
        return g.Conv(x, w, normal(features) / 4, pads=[taps // 2] * 4, **attributes)

    x = rounded(g.input("x", [1, 3, side, side - 1]), 3)
    stem = rounded(g.Relu(convolved(x, 10, 3, 3)))
    wide = rounded(g.Clip(convolved(stem, 44, 10, 1), 0.0, 6.0))
    wide = rounded(g.Relu(convolved(wide, 44, 1, 3, group=44)))
    x = rounded(g.Add(rounded(convolved(wide, 10, 44, 1), 5), stem), -20)
    x = rounded(g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2]), -20)
    x = rounded(g.Relu(convolved(x, 21, 10, 3, strides=[2, 2])))
    logits = g.Gemm(g.Flatten(rounded(g.GlobalAveragePool(x))), weights(9, 21), normal(9), transB=1)
    return g.model(x, g.Softmax(logits))


def assert_same_bits(folder, model, inputs, core, *flags):
    expected = run(model, dict(zip((x.name for x in model.graph.input), inputs, strict=True)), favor="size")
    done = run_on_board(folder, model, inputs, expected, core, *flags)
    for actual, wanted in zip(done.outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    assert 0 < done.stack_bytes <= done.report["stack_bytes"]
    return done


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("is_quantized", [True, False], ids=["int8", "float32"])
def test_a_network_gives_the_bits_of_this_cpu(core, is_quantized, tmp_path):
    assert_same_bits(tmp_path, network(is_quantized), [normal(1, 3, 24, 23)], core)


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("zero_point", [np.int8(-128), np.int8(7), np.uint8(131), np.int16(-300)], ids=repr)
def test_quantizing_rounds_ties_to_even_and_saturates(core, zero_point, tmp_path):
    extremes = [np.nan, np.inf, -np.inf, 1e30, -1e30, 2**22 + 1, -(2**23) - 1, -1.5 * 2**23, 40000]
    x = np.float32([*np.arange(-300, 300) / 2, *np.nextafter(np.float32([0.5, 1.5]), 1), *extremes])
    g = Graph()
    assert_same_bits(tmp_path, g.model(g.QuantizeLinear(g.input("x", x.shape), 1.0, zero_point)), [x], core)


def test_helium_compares_nans_as_others_do(tmp_path):
    g, x = Graph(), np.float32([np.nan, -1, 0, -0.0, 1, np.inf, -np.inf, 1e-3] * 2)
    g.input("x", x.shape)
    comparisons = (getattr(g, op)("x", 0.0) for op in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"))
    narrow = g.Cast(g.Cast("x", to=onnx.TensorProto.FLOAT8E5M2), to=onnx.TensorProto.FLOAT)
    assert_same_bits(tmp_path, g.model(g.IsNaN("x"), g.Relu("x"), narrow, *comparisons), [x], "cortex-m55")


def test_open_dims_and_the_soft_float_abi(tmp_path):
    g = Graph()
    model = g.model(g.Tanh(g.MatMul(g.input("x", ["rows", 19]), normal(19, 13))))
    assert_same_bits(tmp_path, model, [normal(5, 19)], "cortex-m4", "--dim", "rows=1..8", "--float-abi", "soft")


def test_a_budget_trades_speed_for_memory(tmp_path):
    model, inputs = network(True), [normal(1, 3, 24, 23)]
    fast = assert_same_bits(tmp_path, model, inputs, "cortex-m4", "--favor", "speed")
    ram = fast.report["arena_bytes"] // 2
    small = assert_same_bits(tmp_path, model, inputs, "cortex-m4", "--favor", "speed", "--ram", str(ram))
    assert small.report["arena_bytes"] + small.report["stack_bytes"] <= ram
    sizes = call("arm-none-eabi-size", tmp_path / "model.o").splitlines()[1].split()
    assert list(map(int, sizes[:3])) == [pytest.approx(small.report["flash_bytes"], abs=64), 0, 0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ram 4K", r"needs \d+ bytes of RAM, .* allows 4096\. The peak is at \w+ node '"),
        ("--flash 8KB", r"needs \d+ bytes of flash, \d+ of them for weights, but --flash allows 8192"),
        ("--ram plenty", "takes a number of bytes"),
        ("--ram 1M --shape x=n,3,24,23", "bound the open dims"),
        ("--system linux", "has no operating system"),
        ("--target aarch64", "compile for it alone"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(flags, words, tmp_path):
    result = try_to_compile(tmp_path, network(True), "cortex-m4", *flags.split())
    assert result.exit_code == 1 and re.search(words, " ".join(result.output.split()))
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_the_example_spots_its_keywords(tmp_path):
    for name, command in {"tensorkiln": "-m tensorkiln", "python": ""}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {command} "$@"\n')
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(
        ["sh", EXAMPLE], cwd=tmp_path, env=environment, text=True, stdin=subprocess.DEVNULL
    )
    assert re.findall(r"heard (\w+)", printed) == json.loads((tmp_path / "words.json").read_text())
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "spotter.onnx").graph.node}


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_node:
        return
    parameters = [case for core in CORES for case in sampled(metafunc.config, SAMPLE, core, core)]
    metafunc.parametrize(("core", "name"), parameters)


def test_node(core, name, tmp_path, pytestconfig):
    case = cases_of(pytestconfig)[name]
    model = onnx.load_from_string(case.model)
    inputs, outputs = map(plain, case.data_sets[0])
    if not has_only_numbers(model):
        assert "compile a .kiln" in try_to_compile(tmp_path, model, core).output
        return
    if sum(x.nbytes for x in (*inputs, *outputs)) > 100_000:
        pytest.skip("no hardware with enough memory")
    done = run_on_board(tmp_path, model, inputs, outputs, core)
    assert_matches(done.outputs, outputs, case)
    assert done.stack_bytes <= done.report["stack_bytes"]


def test_helium_converts_vectors_that_are_wider_than_a_register(tmp_path, pytestconfig):
    """This case widens 16 halves at once."""
    core, name = "cortex-m55", "test_attention_24_qk_matmul_output_mode3_softmax_precision"
    test_node(core, name, tmp_path, pytestconfig)
