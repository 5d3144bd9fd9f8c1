"""`tensorkiln quantize`."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorkiln
from click.testing import CliRunner
from float_models import error_of, language_model, perceptron, rows, texts
from tensorkiln.cli.main import main
from tensorkiln.tools.quantizing import saving


def quantize(*arguments):
    return CliRunner().invoke(main, ["quantize", "model.onnx", *arguments], catch_exceptions=False)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_folder_of_samples_and_the_report():
    onnx.save(source := perceptron(), "model.onnx")
    os.mkdir("samples")
    for number, sample in enumerate(rows(8)):
        np.savez(f"samples/{number}.npz", **sample)
    report = json.loads(quantize("--input", "samples", "--max-error", "0.04", "--json").stdout)
    assert report["files"] == ["model.int8.onnx"] and report["samples"] == {"calibration": 6, "kept": 2}
    assert report["error"] == pytest.approx(error_of(onnx.load("model.int8.onnx"), source, rows(8)[3::4]), rel=0.05)
    assert report["bytes"]["after"] == pytest.approx(os.path.getsize("model.int8.onnx"), rel=0.01)
    assert report["decisions"][0]["total"] == 128 and len(report["quantized"]) == 3
    assert min(report["seconds"].values()) > 0


def test_one_file_of_stacked_samples():
    onnx.save(perceptron(), "model.onnx")
    np.save("x.npy", rows(1)[0]["x"])
    shown = quantize("--input", "x.npy", "--weights", "int8", "-o", "small.onnx").stdout
    from_python = tensorkiln.quantize("model.onnx", rows(1), weights="int8")
    assert Path("small.onnx").read_bytes() == from_python.SerializeToString()
    assert "3 int8 weights" in shown and "48 to calibrate, 16 kept back" in shown and "in 'y' (top class)" in shown


def test_weights_that_one_file_cannot_hold(monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 1000)
    onnx.save(source := language_model(), "model.onnx")
    assert "'small.onnx' and 'small.onnx.data'" in quantize("--weights", "int4", "-o", "small.onnx").stderr
    assert os.path.getsize("small.onnx") < os.path.getsize("small.onnx.data")
    onnx.checker.check_model("small.onnx")
    assert error_of(onnx.load("small.onnx"), source, texts(1)) < 0.2


@pytest.mark.posix
@pytest.mark.parametrize("output", ["model.onnx", "link.onnx", "weights.data", "weights", "nowhere/small.onnx"])
def test_the_source_is_never_written_over(output):
    onnx.save(perceptron(), "model.onnx", save_as_external_data=True, location="weights.data")
    os.symlink("model.onnx", "link.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = quantize("--weights", "int8", "-o", output)
    assert result.exit_code == 1 and "-o" in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
