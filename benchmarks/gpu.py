"""Time the CUDA target beside PyTorch and ONNX Runtime, and its matmul beside cuBLAS.

    python benchmarks/gpu.py [NAME ...] [--precision high] [--compiled]

Needs a GPU, tensorkiln[cuda], torch, transformers and onnxscript; onnxruntime-gpu is raced if it is there. The models
are built here with seeded weights, so it needs no network. Each runs in float32 and in float16. A model's figure is the
median time of one call, from NumPy arrays to NumPy arrays; the decoder's is for a token, with the KV cache on the GPU.
A matmul's operands and result stay on the GPU, and neither side allocates. `--precision high` gives every engine TF32.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpu_decoder
import numpy as np
import tensorkiln
import torch
import transformers
from onnx import helper, numpy_helper
from tensorkiln.targets.cuda.gpus import GPUS
from zoo import calibrated, export, first_output, normal, tokens

DEVICE = "cuda"
ROUNDS, TURN_S, WARM_UP = 5, 0.3, 3
BATCHES = (1, 32)
MATMULS = [(8192, 8192, 8192), (4096, 4096, 4096), (1024, 1024, 1024), (197, 768, 3072), (1, 4096, 4096)]
TOKENS = 256
Call = Callable[[], Any]


def resnet50() -> tuple[Any, np.ndarray]:
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return calibrated(net), normal(max(BATCHES), 3, 224, 224)


def minilm() -> tuple[Any, np.ndarray]:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return transformers.BertModel(config, add_pooling_layer=False), tokens(max(BATCHES), 128)


def vit_base() -> tuple[Any, np.ndarray]:
    net = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    return net, normal(max(BATCHES), 3, 224, 224)


MODELS = {build.__name__: build for build in (resnet50, minilm, vit_base)}


@dataclass(frozen=True)
class Setting:
    target: str
    precision: str
    dtype: str
    races_compiled: bool

    def compile(self, source: Any, **options: Any) -> Any:
        return tensorkiln.compile(source, target=self.target, precision=self.precision, **options)

    def accepts(self, errors: dict[str, float]) -> bool:
        """Against float32 on the CPU. Rounding may cost a few times what it costs PyTorch."""
        return errors["tensorkiln"] <= max(4 * errors["eager"], 1e-4 if self.precision == "highest" else 1e-2)


def own_target() -> str:
    major, minor = torch.cuda.get_device_capability()
    return f"cuda:sm_{max(number for number in GPUS if number <= 10 * major + minor)}"


def median_times(calls: dict[str, Call]) -> dict[str, float]:
    """They take turns, so that noise hits all alike. Each call has finished on the GPU when it returns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            for _ in range(WARM_UP):
                call()
            end = time.perf_counter() + TURN_S
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / np.linalg.norm(wide))


def report(title: str, calls: dict[str, Call], expected: np.ndarray, setting: Setting, steps: int = 1) -> bool:
    """Returns whether Tensorkiln's answer was right."""
    print(f"{title}, {setting.dtype}", flush=True)
    errors = {engine: error_of(call(), expected) for engine, call in calls.items()}
    times = median_times(calls)
    for engine, seconds in times.items():
        ratio = times["eager"] / seconds
        print(f"  {engine:<14}{seconds / steps * 1e3:9.3f} ms {ratio:6.2f}x eager  error {errors[engine]:.1e}")
    return setting.accepts(errors)


def peers(net: Any, path: Path, x: np.ndarray, setting: Setting) -> dict[str, Call]:
    import onnxruntime

    def through(module: Any) -> Call:
        return lambda: module(torch.from_numpy(x).to(DEVICE)).cpu().numpy()

    calls = {"eager": through(net)}
    if setting.races_compiled:
        calls["torch.compile"] = through(torch.compile(net, mode="reduce-overhead", dynamic=False))
    if (provider := "CUDAExecutionProvider") in onnxruntime.get_available_providers():
        options = {"use_tf32": int(setting.precision == "high")}
        session = onnxruntime.InferenceSession(path, providers=[(provider, options)])
        calls["onnxruntime"] = lambda: session.run(None, {"x": x})[0]
    return calls


def network(name: str, setting: Setting, path: Path) -> list[bool]:
    """Each batch is compiled with its size pinned, as cuDNN chooses its kernels for each size."""
    torch.manual_seed(0)
    inner, items = MODELS[name]()
    net = first_output(inner).eval()
    expected = net(torch.from_numpy(items)).numpy()
    items = items.astype(setting.dtype) if items.dtype.kind == "f" else items
    export(net.to(getattr(torch, setting.dtype)), {"x": items[:1]}, path, {"x": {0: "batch"}})
    net.to(DEVICE)

    def race(x: np.ndarray) -> bool:
        model = setting.compile(path, shapes={"x": x.shape})
        calls = {"tensorkiln": lambda: next(iter(model.run({"x": x}).values())), **peers(net, path, x, setting)}
        return report(f"{name}, batch {len(x)}", calls, expected[: len(x)], setting)

    return [race(items[:batch]) for batch in BATCHES]


def decoder(setting: Setting, path: Path) -> bool:
    """Every step's logits come to the host, as sampling needs them."""
    torch.manual_seed(0)
    net = gpu_decoder.Decoder().eval()
    steps = [{"token": token, "position": np.array([at])} for at, token in enumerate(tokens(TOKENS, 1))]
    caches = [f"{layer}.{kind}" for layer in range(gpu_decoder.LAYERS) for kind in ("key", "value")]

    def past_of(length: int) -> list[torch.Tensor]:
        return [net.embedding.weight.new_zeros(1, gpu_decoder.KV_HEADS, length, gpu_decoder.HEAD_WIDTH) for _ in caches]

    def eager() -> np.ndarray:
        past = past_of(0)
        for step in steps:
            logits, *past = net(*(torch.from_numpy(x).to(past[0].device) for x in step.values()), *past)
            result = logits.cpu().numpy()
        return result

    def ours() -> np.ndarray:
        stream.reset()
        for step in steps:
            result = stream.run(step)["logits"]
        return result

    expected = eager()
    net.to(getattr(torch, setting.dtype))
    torch.onnx.export(
        net,
        (*map(torch.from_numpy, steps[0].values()), *past_of(2)),
        path,
        input_names=["token", "position", *(f"past.{cache}" for cache in caches)],
        output_names=["logits", *(f"present.{cache}" for cache in caches)],
        dynamic_axes={f"past.{cache}": {2: "past"} for cache in caches},
        dynamo=False,
    )
    stream = setting.compile(path, state="auto").stream()
    net.to(DEVICE)
    return report("decoder", {"tensorkiln": ours, "eager": eager}, expected, setting, TOKENS)


def matmul(rows: int, depth: int, columns: int, setting: Setting) -> bool:
    """Both sides get a layer's weights in the order that they like."""
    x = normal(rows, depth).astype(setting.dtype)
    w = (normal(depth, columns) / depth**0.5).astype(setting.dtype)
    declared = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    outputs = [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph([node], "matmul", [declared], outputs, [numpy_helper.from_array(w, "w")])
    model = setting.compile(helper.make_model(graph))
    left = torch.from_numpy(x).to(DEVICE)
    right = torch.from_numpy(w.T.copy()).to(DEVICE)
    product = left.new_empty(rows, columns)

    def cublas() -> None:
        torch.matmul(left, right.T, out=product)
        torch.cuda.synchronize()

    # A result that is dropped goes to the free list, from which the next run takes it.
    times = median_times({"tensorkiln": lambda: model.run({"x": left}), "cublas": cublas})
    error = error_of(torch.from_dlpack(model.run({"x": left})["y"]).cpu().numpy(), product.cpu().numpy())
    ours, theirs = (2 * rows * depth * columns / seconds / 1e12 for seconds in times.values())
    size = f"{rows}x{depth}x{columns}"
    print(f"matmul {size:<16}{setting.dtype} {ours:7.2f} TFLOP/s {ours / theirs:5.0%} of cuBLAS  error {error:.1e}")
    return error <= (1e-5 if (setting.dtype, setting.precision) == ("float32", "highest") else 2e-3)


def run(name: str, setting: Setting) -> list[bool]:
    if name == "matmul":
        return [matmul(*size, setting) for size in MATMULS]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.onnx")
        return [decoder(setting, path)] if name == "decoder" else network(name, setting, path)


def main() -> None:
    every_name = ["matmul", *MODELS, "decoder"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(every_name)}; by default all")
    parser.add_argument("--precision", choices=["highest", "high"], default="highest")
    parser.add_argument("--compiled", action="store_true", help="also race torch.compile, which takes minutes")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(every_name):
        parser.error(f"unknown name {unknown.pop()!r}")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    warnings.simplefilter("ignore")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = arguments.precision == "high"
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), target := own_target())
    are_right = []
    for name in arguments.names or every_name:
        for dtype in ("float32", "float16"):
            are_right += run(name, Setting(target, arguments.precision, dtype, arguments.compiled))
    sys.exit(None if all(are_right) else "Tensorkiln's error is too large.")


if __name__ == "__main__":
    main()
