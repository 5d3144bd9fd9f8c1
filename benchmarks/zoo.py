"""The yardstick models, written by the exporters that users really use.

    python benchmarks/zoo.py DIR [NAME ...]

writes DIR/NAME/model.onnx and DIR/NAME/inputs.npz, skipping those already there.
Needs: torch==2.13.0 transformers onnxscript onnxruntime scikit-learn skl2onnx
xgboost-cpu onnxmltools. Weights are the published ones, except in the models marked
"seeded weights", where only the architecture matters.
"""

from __future__ import annotations

import os
import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Builder = Callable[[Path], Feeds]
MODELS: dict[str, Builder] = {}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def model(build: Builder) -> Builder:
    MODELS[build.__name__] = build
    return build


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def tokens(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1000, 20000, (batch, length))


def export(module: Any, feeds: Feeds, path: Path, dims: dict[str, dict[int, str]], dynamo: bool = True) -> Feeds:
    """Export with `dims` symbolic, through either of PyTorch's two exporters."""
    import torch

    args = tuple(torch.from_numpy(x) for x in feeds.values())
    if dynamo:  # A traced size of 1 would be frozen into the graph.
        args = tuple(
            torch.cat([x, x]) if 0 in dims.get(name, {}) and len(x) == 1 else x
            for name, x in zip(feeds, args, strict=True)
        )
        options = {"dynamic_shapes": tuple(dims.get(name) for name in feeds)}
    else:
        options = {"dynamic_axes": dims, "opset_version": 17}
    torch.onnx.export(module.eval(), args, path, input_names=list(feeds), dynamo=dynamo, verbose=False, **options)
    return feeds


def first_output(inner: Any) -> Any:
    """A transformers model as a module of one tensor in and one tensor out."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, x: Any) -> Any:
            return self.inner(x)[0]

    return FirstOutput()


def image_model(inner: Any, path: Path, size: int = 224) -> Feeds:
    return export(first_output(inner), {"image": normal(1, 3, size, size)}, path, {"image": {0: "batch"}})


def calibrated(net: Any, size: int = 224) -> Any:
    """Give seeded weights real batch-norm statistics, so that activations keep their scale."""
    import torch

    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        net.train()(torch.from_numpy(normal(8, 3, size, size)))
    return net


def download(repo: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, file), path)


def sibling(path: Path, name: str) -> tuple[Path, Feeds]:
    folder = build(path.parent.parent, name)
    return folder / "model.onnx", dict(np.load(folder / "inputs.npz"))


def table(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    x, y = make_classification(rows, columns, n_informative=columns // 2, flip_y=0.05, random_state=0)
    return x.astype(np.float32), y


# Vision


@model
def resnet50(path: Path) -> Feeds:
    from transformers import AutoModelForImageClassification

    return image_model(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), path)


@model
def mobilenetv2(path: Path) -> Feeds:
    """Seeded weights."""
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    return image_model(calibrated(MobileNetV2ForImageClassification(config)), path)


@model
def vit_base(path: Path) -> Feeds:
    from transformers import AutoModelForImageClassification

    return image_model(AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), path)


@model
def resnet50_int8(path: Path) -> Feeds:
    """Static per-channel QDQ quantization."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    source, feeds = sibling(path, "resnet50")
    batches = iter([feeds])

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(batches, None)

    quantize_static(source, path, Reader(), per_channel=True, activation_type=QuantType.QUInt8)
    return feeds


# Text and speech


@model
def minilm(path: Path) -> Feeds:
    download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", path)
    ids = tokens(1, 128)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


@model
def minilm_query(path: Path) -> Feeds:
    """The same model on a search query of 12 tokens."""
    source, feeds = sibling(path, "minilm")
    shutil.copyfile(source, path)
    return {name: np.ascontiguousarray(x[:, :12]) for name, x in feeds.items()}


@model
def minilm_int8(path: Path) -> Feeds:
    """Dynamic quantization, as published."""
    download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", path)
    return sibling(path, "minilm")[1]


@model
def whisper_encoder(path: Path) -> Feeds:
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return export(first_output(encoder), {"mel": normal(1, 80, 3000)}, path, {})


def decode_step(repo: str, path: Path) -> Feeds:
    """One token against a key/value cache of 128, as a generation loop calls it."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    inner = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    config = inner.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, ids: Any, mask: Any, past: list[Any]) -> Any:
            cache = DynamicCache()
            for layer in range(config.num_hidden_layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.inner(ids, attention_mask=mask, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    with torch.no_grad():
        prefix = inner(torch.from_numpy(tokens(1, 128)), use_cache=True).past_key_values
    past = [x.contiguous() for layer in prefix.layers for x in (layer.keys, layer.values)]
    assert past[0].shape == (1, heads, 128, width)
    names = [f"past.{i // 2}.{('key', 'value')[i % 2]}" for i in range(len(past))]
    torch.onnx.export(
        Step().eval(),
        (torch.from_numpy(tokens(1, 3)), torch.ones(1, 131, dtype=torch.int64), past),
        path,
        input_names=["input_ids", "attention_mask", *names],
        output_names=["logits", *(name.replace("past", "present") for name in names)],
        dynamic_shapes=({1: "new"}, {1: "total"}, [{2: "past"}] * len(past)),
        verbose=False,
    )
    feeds = {"input_ids": tokens(1, 1), "attention_mask": np.ones((1, 129), np.int64)}
    return feeds | {name: x.numpy() for name, x in zip(names, past, strict=True)}


@model
def smollm2_decode(path: Path) -> Feeds:
    return decode_step("HuggingFaceTB/SmolLM2-135M-Instruct", path)


@model
def piper_tts(path: Path) -> Feeds:
    """Its output length depends on the data. The noise scales are 0, so a run repeats."""
    download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", path)
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 64))
    return {"input": phonemes, "input_lengths": np.array([64]), "scales": np.array([0, 1, 0], np.float32)}


# Small models, scored one request at a time


@model
def keyword_lstm(path: Path) -> Feeds:
    """Seeded weights."""
    import torch

    class Spotter(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm = torch.nn.LSTM(40, 64, num_layers=2, batch_first=True)
            self.head = torch.nn.Linear(64, 12)

        def forward(self, x: Any) -> Any:
            return self.head(self.lstm(x)[0][:, -1]).softmax(-1)

    return export(Spotter(), {"mfcc": normal(1, 49, 40)}, path, {"mfcc": {1: "frames"}}, dynamo=False)


@model
def keyword_cnn(path: Path) -> Feeds:
    """Seeded weights; the depthwise-separable keyword spotter of MLPerf Tiny."""
    from torch import nn

    layers = [nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU()]
    for _ in range(4):
        layers += [nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.BatchNorm2d(64), nn.ReLU()]
        layers += [nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.ReLU()]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12), nn.Softmax(-1))
    return export(net, {"mfcc": normal(1, 1, 49, 10)}, path, {})


@model
def recommender(path: Path) -> Feeds:
    """Seeded weights; embedding tables, pairwise interactions and an MLP over 32 candidates."""
    import torch
    from torch import nn

    class Ranker(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(20000, 16) for _ in range(12))
            self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, 16), nn.ReLU())
            self.top = nn.Sequential(nn.Linear(16 + 13 * 13, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())

        def forward(self, dense: Any, ids: Any) -> Any:
            x = self.bottom(dense)
            features = torch.stack([x, *(table(ids[:, i]) for i, table in enumerate(self.tables))], 1)
            return self.top(torch.cat([x, (features @ features.mT).flatten(1)], 1))

    feeds = {"dense": normal(32, 13), "ids": tokens(32, 12)}
    return export(Ranker(), feeds, path, {name: {0: "batch"} for name in feeds})


def from_sklearn(estimator: Any, path: Path, rows: int) -> Feeds:
    from skl2onnx import to_onnx

    x, y = table(8000, 30)
    proto = to_onnx(estimator.fit(x, y), x[:1], options={"zipmap": False}, target_opset={"": 17, "ai.onnx.ml": 3})
    path.write_bytes(proto.SerializeToString())
    return {"X": x[:rows]}


@model
def fraud_mlp(path: Path) -> Feeds:
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return from_sklearn(make_pipeline(StandardScaler(), MLPClassifier((64, 32), max_iter=20, random_state=0)), path, 1)


@model
def random_forest(path: Path) -> Feeds:
    from sklearn.ensemble import RandomForestClassifier

    return from_sklearn(RandomForestClassifier(100, max_depth=12, random_state=0), path, 1000)


def boosted(path: Path) -> tuple[Any, np.ndarray]:
    """Writes the model. Returns XGBoost's own form of it, and rows to score."""
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    x, y = table(8000, 30)
    booster = XGBClassifier(n_estimators=300, max_depth=6, random_state=0).fit(x, y)
    path.write_bytes(convert_xgboost(booster, initial_types=[("X", FloatTensorType([None, 30]))]).SerializeToString())
    return booster.get_booster(), x[:1000]


@model
def xgboost(path: Path) -> Feeds:
    return {"X": boosted(path)[1]}


def build(root: Path, name: str) -> Path:
    folder = root / name
    if not (folder / "inputs.npz").exists():  # Written last, so it marks a finished model.
        import torch

        torch.manual_seed(0)
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "inputs.npz", **MODELS[name](folder / "model.onnx"))
    return folder


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(MODELS):
        sys.exit(f"{__doc__}\nNames: {' '.join(MODELS)}")
    warnings.simplefilter("ignore")
    for name in sys.argv[2:] or MODELS:
        print(build(Path(sys.argv[1]), name), flush=True)


if __name__ == "__main__":
    main()
