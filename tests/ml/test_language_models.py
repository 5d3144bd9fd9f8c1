"""Tiny seeded models of today's families, as onnxruntime-genai's builder writes them, against ONNX Runtime."""

import json
import os
import subprocess
import sys
from pathlib import Path

import build_language_models
import numpy as np
import onnx
import pytest
import tensorkiln
from decoders import ByHand
from one_node import between
from support import assert_close, oracle

pytestmark = pytest.mark.long
WORDS, WINDOWED_ROOM = 128, 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if given := os.environ.get("TENSORKILN_BUILT_MODELS"):
        return Path(given)
    pytest.importorskip("onnxruntime_genai")
    built = tmp_path_factory.mktemp("built")
    subprocess.run([sys.executable, build_language_models.__file__, built], check=True)
    return built


def in_float32(path):
    """Without the permission to round activations to bytes, which two engines use differently."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model


def initial_state(model, head_size):
    sizes = {
        "batch_size": 1,
        "past_sequence_length": 0,
        "past_sliding_length": WINDOWED_ROOM,
        "kv_cache_dim": head_size,
    }
    pasts = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input if x.name.startswith("past")}
    return {
        name: np.zeros([sizes.get(x.dim_param, x.dim_value) for x in dims], np.float32) for name, dims in pasts.items()
    }


def steps(model):
    """A prompt, single tokens until they have overrun any window, and a second prompt."""
    seen = 0
    for count in (3, 1, 1, 1, 1, 1, 1, 2):
        feeds = {
            "input_ids": between(3, WORDS - seen, 1, count),
            "attention_mask": np.ones((1, seen + count), np.int64),
        }
        if any(x.name == "position_ids" for x in model.graph.input):
            feeds["position_ids"] = np.arange(seen, seen + count) + np.arange(3).reshape(3, 1, 1)
        seen += count
        yield feeds


@pytest.mark.parametrize("family", build_language_models.FAMILIES)
def test_decoding_agrees_by_hand_and_in_a_stream(folder, family):
    model = in_float32(folder / family / "model.onnx")
    settings = json.loads((folder / family / "genai_config.json").read_text())["model"]["decoder"]
    initial = initial_state(model, settings["head_size"])
    pairs = {name: "present." + name.partition(".")[2] for name in initial}
    names = [x.name for x in model.graph.output]
    reference = ByHand(lambda feeds: dict(zip(names, oracle(model, feeds), strict=True)), pairs, initial)
    by_hand = ByHand(tensorkiln.compile(model).run, pairs, initial)
    stream = tensorkiln.compile(model, state="auto").stream()
    for feeds in steps(model):
        expected = reference.run(feeds)["logits"]
        assert_close([ours.run(feeds)["logits"] for ours in (by_hand, stream)], [expected] * 2, 1e-4)
