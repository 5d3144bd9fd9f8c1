"""Published models against ONNX Runtime. TENSORKILN_ZOO is the folder that benchmarks/zoo.py wrote."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorkiln
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target

pytestmark = pytest.mark.long
NAMES = ("resnet50", "mobilenetv2", "minilm", "minilm_query", "vit_base")


def folder_of(name):
    return Path(os.environ.get("TENSORKILN_ZOO") or pytest.skip("needs TENSORKILN_ZOO")) / name


def relative_error(actual, expected):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual.values(), expected, strict=True))


def resized(x, batch, length):
    """Images differ from each other; sequences are cut or repeated."""
    if x.ndim == 4:
        return np.concatenate([np.roll(x, 17 * item, -1) for item in range(batch)])
    return np.resize(x, (batch, length))


@pytest.mark.parametrize("name", NAMES)
def test_one_compilation_is_right_at_every_size_and_on_any_threads(name, tmp_path):
    path, feeds = folder_of(name) / "model.onnx", dict(np.load(folder_of(name) / "inputs.npz"))
    session, model = onnxruntime.InferenceSession(path), tensorkiln.compile(path)
    for case in [
        feeds,
        *({key: resized(x, *size) for key, x in feeds.items()} for size in [(3, 37), (2, 1), (1, 300)]),
    ]:
        assert relative_error(model.run(case), session.run(None, case)) <= 1e-4

    model.save(tmp_path / "model.kiln")
    runs = [tensorkiln.load(tmp_path / "model.kiln", threads=threads).run(feeds) for threads in (1, 2, 5)]
    assert len({b"".join(x.tobytes() for x in outputs.values()) for outputs in runs}) == 1
    unfused = Compilation(path, host_target(), fusion=False).model()
    assert relative_error(unfused.run(feeds), runs[0].values()) <= 1e-4


def test_greedy_generation_gives_the_same_tokens():
    path, first = folder_of("smollm2_decode") / "model.onnx", dict(np.load(folder_of("smollm2_decode") / "inputs.npz"))
    session, model = onnxruntime.InferenceSession(path), tensorkiln.compile(path)
    past = [value.name for value in onnx.load(path, load_external_data=False).graph.input[2:]]

    def generate(run):
        feeds = first
        for _ in range(64):
            logits, *cache = run(feeds)
            yield (token := int(logits[0, -1].argmax()))
            mask = np.ones((1, cache[0].shape[2] + 1), np.int64)
            feeds = {"input_ids": np.array([[token]]), "attention_mask": mask, **dict(zip(past, cache, strict=True))}

    assert list(generate(lambda x: model.run(x).values())) == list(generate(lambda x: session.run(None, x)))
