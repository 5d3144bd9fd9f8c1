"""The zoo's neural models, from the folder in TENSORKILN_ZOO, which benchmarks/zoo.py fills."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorkiln
from stand_in.models import TARGET, counting, package_of
from tensorkiln.targets.cuda.assembler import assemble

pytestmark = pytest.mark.long
SMALL = ["fraud_mlp", "keyword_cnn", "keyword_lstm", "minilm_query", "mobilenetv2", "recommender"]
LARGE = ["minilm_int8", "piper_tts", "resnet50", "resnet50_int8", "smollm2_decode", "vit_base", "whisper_encoder"]


def folder_of(name):
    folder = Path(os.environ.get("TENSORKILN_ZOO", "zoo"), name)
    return folder if (folder / "inputs.npz").exists() else pytest.skip(f"needs {name} in TENSORKILN_ZOO")


@pytest.mark.parametrize("name", SMALL + LARGE)
def test_every_kernel_assembles_without_spills_or_float64(name):
    package = package_of(folder_of(name) / "model.onnx", "cuda:sm_75,sm_80,sm_90,sm_120")
    for architecture in package.architectures:
        ptx = package.ptx(architecture)
        assert ".f64" not in ptx
        assert set(re.findall(r"(\d+) bytes spill", assemble(ptx, architecture).report)) == {"0"}


@pytest.mark.parametrize("name", SMALL)
def test_outputs_are_those_of_the_cpu(name, gpu):
    path, feeds = folder_of(name) / "model.onnx", dict(np.load(folder_of(name) / "inputs.npz"))
    actual, expected = (tensorkiln.compile(path, target=target).run(feeds) for target in (TARGET, "host"))
    for key, value in expected.items():
        assert np.linalg.norm(actual[key] - value) <= 1e-4 * np.linalg.norm(value)


def test_a_step_of_a_language_model_is_one_graph_launch_with_no_allocation(gpu, monkeypatch):
    if gpu:
        monkeypatch.setattr(gpu, "optimisation", "-O1")
    path = folder_of("smollm2_decode") / "model.onnx"
    ours, cpus = (tensorkiln.compile(path, target=target, state="auto").stream() for target in (TARGET, "host"))
    for length, token in enumerate([504, 3575, 282, 4649], 1):
        feeds = {"input_ids": [[token]], "attention_mask": np.ones((1, length), np.int64)}
        with counting(gpu) as counts:
            actual = ours.run(feeds)["logits"]
        expected = cpus.run(feeds)["logits"]
        assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)
    assert not gpu or (counts.launches, counts.replays, counts.allocations) == (0, 1, 0)
