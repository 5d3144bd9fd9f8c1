"""Whole models under qemu-user. TENSORKILN_ZOO names the folder that benchmarks/zoo.py wrote."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorkiln
from devices import Device, require_host
from support import assert_close, oracle
from tensorkiln.api.compilation import Compilation
from tensorkiln.api.objects import compile_object
from tensorkiln.targets.cpu.machines import MACHINES
from tensorkiln.targets.registry import find_targets

pytestmark = pytest.mark.long


def from_zoo(name):
    folder = Path(os.environ.get("TENSORKILN_ZOO") or pytest.skip("needs the zoo, in TENSORKILN_ZOO")) / name
    return onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))


@pytest.mark.parametrize("name", ["mobilenetv2", "minilm", "keyword_lstm", "random_forest"])
@pytest.mark.parametrize(("target", "architecture"), [("aarch64", "aarch64"), ("armv7", "arm")])
def test_a_model_gives_the_right_answers(name, target, architecture):
    model, feeds = from_zoo(name)
    with Device(architecture) as device:
        outputs = device.run(tensorkiln.compile(model, target=target), feeds)
    assert_close(outputs, oracle(model, feeds), 1e-4)
    if target == "aarch64":
        require_host(MACHINES["x86-64-v3"])
        here = tensorkiln.compile(model, target="x86-64-v3").run(feeds)
        assert [x.tobytes() for x in outputs] == [x.tobytes() for x in here.values()]


def test_keyword_cnn_as_an_object_is_little_more_than_its_weights():
    model, _ = from_zoo("keyword_cnn")
    weights = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)
    bare = compile_object(Compilation(model, *find_targets("aarch64", "size")), "net")
    assert len(bare.object_file) <= weights + 48 * 1024
