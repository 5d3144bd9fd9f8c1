"""Streams through the C runtime, in an object file, and in the commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorkiln
from click.testing import CliRunner
from decoders import ByHand, named
from devices import SOURCES, STRICT, call, tool
from support import Graph, normal, oracle
from tensorkiln.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "c_stream" / "run.sh"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def tiny_detector():
    """With the inputs and outputs of Silero VAD."""
    g = Graph()
    x, state, rate = g.input("input", [None, None]), g.input("state", [2, None, 128]), g.input("sr", [], np.int64)
    state = g.Tanh(g.Add(state, g.Slice(x, [0], [128], [1])))
    chance = g.Mul(g.MatMul(g.Gather(state, 0), normal(128, 1)), g.Div(g.Cast(rate, to=1), 1e6))
    return g.model(named(g, chance, "output"), named(g, state, "stateN"))


@pytest.mark.posix
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_example_detects_speech(is_real, shipped, tmp_path):
    model = shipped("silero-vad==6.3", "silero_vad/data/silero_vad.onnx") if is_real else tiny_detector()
    onnx.save(model, tmp_path / "vad.onnx")
    (tmp_path / "tensorkiln").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tensorkiln "$@"\n')
    (tmp_path / "tensorkiln").chmod(0o755)
    seconds = np.arange(20 * 512) / 16000
    sound = np.float32(sum(np.sin(2 * np.pi * n * 120 * seconds * (1 + seconds)) / n for n in range(1, 30)) / 5)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", EXAMPLE, "vad.onnx"], input=sound.tobytes(), cwd=tmp_path, env=environment)

    reference = ByHand(
        lambda feeds: dict(zip(["output", "stateN"], oracle(model, feeds), strict=True)),
        {"state": "stateN"},
        {"state": np.zeros((2, 1, 128), np.float32)},
    )
    chunks = np.lib.stride_tricks.sliding_window_view(np.pad(sound, (64, 0)), 576)[::512]
    expected = [reference.run({"input": x[None].copy(), "sr": np.array(16000)})["output"][0, 0] for x in chunks]
    np.testing.assert_allclose(np.float32(printed.split()), expected, atol=1e-5)


def summing(keeps_a_total):
    """It sums its cache, and then looks `probe` up in that."""
    g = Graph()
    x = g.input("x", [2, "new"])
    present = g.Concat(g.input("past", [2, "length"]), x, axis=1)
    y, state = g.ReduceSum(present, [1], keepdims=0), [named(g, present, "present")]
    if keeps_a_total:
        y = g.Add(g.input("state", [2]), y)
        state.append(named(g, y, "state_out"))
    return g.model(named(g, g.Gather(y, g.input("probe", [], np.int64)), "y"), *state)


OBJECTS = r"""
#include "check.h"
#include "cache.h"
#include "both.h"
static char arena[CACHE_ARENA_BYTES + BOTH_ARENA_BYTES];
static const float x[] = {1, 2, 3, 10, 20, 30};
static const int64_t dims[] = {2, 3};
static float y;
#define STEP(net, state, probe) net##_run(state, x, dims, &(int64_t){probe}, &y, arena, sizeof arena, 0)

int main(void) {
    static cache_state first, second;
    for (int step = 1; step <= 14; step++) {
        CHECK(STEP(cache, &first, 2) == CACHE_BAD_INPUT);
        CHECK(STEP(cache, &first, 1) == CACHE_OK && y == 60 * step && cache_length(&first) == 3 * step);
    }
    CHECK(STEP(cache, &first, 0) == CACHE_BAD_INPUT && STEP(cache, 0, 0) == CACHE_BAD_INPUT);
    second = first;
    CHECK(cache_truncate(&second, 43) == CACHE_BAD_INPUT && cache_truncate(&second, 4) == CACHE_OK);
    CHECK(STEP(cache, &second, 1) == CACHE_OK && y == 130 && cache_length(&first) == 42);
    cache_reset(&first);
    CHECK(STEP(cache, &first, 0) == CACHE_OK && y == 6);

    static both_state third;
    for (int round = 0; round < 2; round++, both_reset(&third)) {
        for (int step = 1; step <= 3; step++) {
            CHECK(STEP(both, &third, 0) == BOTH_OK && y == 3 * step * (step + 1));
            CHECK(STEP(both, &third, 2) == BOTH_BAD_INPUT);
        }
        CHECK(both_truncate(&third, 0) == BOTH_BAD_INPUT);
    }
    return 0;
}
"""


def test_an_object_file_keeps_its_state_in_the_callers_struct(tmp_path):
    for name in ("cache", "both"):
        onnx.save(summing(name == "both"), source := tmp_path / f"{name}.onnx")
        options = ["--emit=object", "--state=auto", "--dim=new=1..3", "-o", tmp_path / f"{name}.o"]
        assert "A stream keeps past from present" in command("compile", source, *options, "--dim=length=0..40").stderr
    assert "bound the open dims, ['length']" in command("compile", source, *options).stderr
    (tmp_path / "main.c").write_text(OBJECTS)
    call(tool("gcc"), *STRICT, f"-I{SOURCES}", "main.c", "cache.o", "both.o", "-o", "main", cwd=tmp_path)
    call(tmp_path / "main")


def test_the_commands_take_a_first_step(tmp_path):
    onnx.save(summing(True), source := tmp_path / "model.onnx")
    np.savez(inputs := tmp_path / "inputs.npz", x=np.float32([[1, 2], [3, 4]]), probe=1)
    pairs = ["--state", "past=present", "--state", "state=state_out"]
    report = json.loads(command("compile", source, *pairs, "-o", kiln := tmp_path / "model.kiln", "--json").stdout)
    assert report["state"] == json.loads(command("inspect", kiln, "--json").stdout)["state"]
    assert report["state"] == {"past": "present", "state": "state_out"}
    assert json.loads(command("run", kiln, "--input", inputs, "--json").stdout) == {"y": 7}
    np.savez(saved := tmp_path / "saved.npz", y=np.float32(7))
    assert command("check", kiln, "--input", inputs, "--reference", saved).exit_code == 0
    assert "no reference keeps state" in command("check", source, kiln, "--input", inputs).stdout
    assert "give --state when compiling" in command("run", kiln, "--state=auto").stderr
    assert "INPUT=OUTPUT" in command("run", source, "--state=past").stderr
    assert "OUTPUT=AXIS" in command("run", source, "--last=y").stderr


@pytest.mark.long
def test_a_stream_is_timed(tmp_path):
    onnx.save(summing(True), source := tmp_path / "model.onnx")
    tensorkiln.compile(source, state="auto").save(kiln := tmp_path / "model.kiln")
    assert json.loads(command("profile", source, "--state=auto", "--json").stdout)["kernels"]
    assert json.loads(command("bench", kiln, "--seconds=0.1", "--json").stdout)["engines"]
