"""Time the CUDA target beside PyTorch and ONNX Runtime, and its matmul beside cuBLAS.

    python benchmarks/gpu.py [NAME ...] [--tf32]

Needs a GPU, tensorkiln[cuda], torch, transformers and onnxscript; onnxruntime-gpu is raced if it is there. The models
are built here with seeded weights, so it needs no network. A model's figure is the median time of one call at batch 1,
from NumPy arrays to NumPy arrays. A matmul's operands stay on the GPU. TF32 is off for every engine unless asked for.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorkiln
import torch
import transformers
from onnx import helper, numpy_helper
from tensorkiln.targets.cuda.gpus import GPUS
from zoo import calibrated, export, first_output, normal, tokens

DEVICE = "cuda"
ROUNDS, TURN_S, WARM_UP = 5, 0.3, 3
MATMULS = [(4096, 4096, 4096), (1024, 1024, 1024), (197, 768, 3072), (1, 4096, 4096)]
Call = Callable[[], Any]


def resnet50() -> tuple[Any, np.ndarray]:
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return calibrated(net), normal(1, 3, 224, 224)


def minilm() -> tuple[Any, np.ndarray]:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return transformers.BertModel(config, add_pooling_layer=False), tokens(1, 128)


def vit_base() -> tuple[Any, np.ndarray]:
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)), normal(1, 3, 224, 224)


MODELS = {build.__name__: build for build in (resnet50, minilm, vit_base)}


def own_target(tf32: bool) -> str:
    major, minor = torch.cuda.get_device_capability()
    return f"cuda:sm_{max(number for number in GPUS if number <= 10 * major + minor)}{',tf32' * tf32}"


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


def peers(net: Any, path: Path, x: np.ndarray, tf32: bool) -> dict[str, Call]:
    def through(module: Any) -> Call:
        return lambda: module(torch.from_numpy(x).to(DEVICE)).cpu().numpy()

    def onnxruntime() -> Call:
        import onnxruntime

        provider = "CUDAExecutionProvider"
        session = onnxruntime.InferenceSession(path, providers=[(provider, {"use_tf32": int(tf32)})])
        if provider not in session.get_providers():
            raise RuntimeError("it would run on the CPU")
        return lambda: session.run(None, {"x": x})[0]

    calls = {"eager": through(net)}
    optional = {
        "torch.compile": lambda: through(torch.compile(net, mode="reduce-overhead")),
        "onnxruntime": onnxruntime,
    }
    for name, prepare in optional.items():
        try:
            (call := prepare())()
            calls[name] = call
        except Exception as error:
            print(f"  {name} is left out: {' '.join(str(error).split())[:100]}")
    return calls


def race(name: str, target: str, tf32: bool) -> bool:
    """Returns whether Tensorkiln's answer was right."""
    print(name, flush=True)
    torch.manual_seed(0)
    inner, x = MODELS[name]()
    net = first_output(inner).eval()
    with tempfile.TemporaryDirectory() as folder:
        export(net, {"x": x}, path := Path(folder, "model.onnx"), {"x": {0: "batch"}})
        model = tensorkiln.compile(path, target=target)
        with torch.no_grad():
            expected = net(torch.from_numpy(x)).numpy()
            calls = {"tensorkiln": lambda: next(iter(model.run({"x": x}).values()))}
            calls |= peers(net.to(DEVICE), path, x, tf32)
            errors, times = {engine: error_of(call(), expected) for engine, call in calls.items()}, median_times(calls)
    for engine, seconds in times.items():
        print(
            f"  {engine:<14}{seconds * 1e3:9.3f} ms {times['eager'] / seconds:6.2f}x eager  error {errors[engine]:.1e}"
        )
    return errors["tensorkiln"] <= (1e-2 if tf32 else 1e-4)


def matmul(rows: int, depth: int, columns: int, dtype: str, target: str, tf32: bool) -> bool:
    """Both sides get a layer's weights in the order that they like."""
    x, w = normal(rows, depth).astype(dtype), (normal(depth, columns) / depth**0.5).astype(dtype)
    declared = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    node, weights = helper.make_node("MatMul", ["x", "w"], ["y"]), numpy_helper.from_array(w, "w")
    graph = helper.make_graph([node], "matmul", [declared], [helper.make_empty_tensor_value_info("y")], [weights])
    model = tensorkiln.compile(helper.make_model(graph), target=target)
    left, right = torch.from_numpy(x).to(DEVICE), torch.from_numpy(w.T.copy()).to(DEVICE)

    def cublas() -> Any:
        product = torch.nn.functional.linear(left, right)
        torch.cuda.synchronize()
        return product

    calls = {"tensorkiln": lambda: torch.from_dlpack(model.run({"x": left})["y"]), "cublas": cublas}
    error, times = error_of(*(call().cpu().numpy() for call in calls.values())), median_times(calls)
    ours, theirs = (2 * rows * depth * columns / seconds / 1e12 for seconds in times.values())
    size = f"{rows}x{depth}x{columns}"
    print(f"  {size:<16}{dtype} {ours:7.2f} TFLOP/s {ours / theirs:5.0%} of cuBLAS  error {error:.1e}")
    return error <= (1e-5 if dtype == "float32" and not tf32 else 2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}, matmul; by default all")
    parser.add_argument("--tf32", action="store_true")
    arguments = parser.parse_args()
    names, tf32 = arguments.names or [*MODELS, "matmul"], arguments.tf32
    if unknown := set(names) - {*MODELS, "matmul"}:
        parser.error(f"unknown name {unknown.pop()!r}")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    warnings.simplefilter("ignore")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), target := own_target(tf32))
    are_right = [race(name, target, tf32) for name in names if name in MODELS]
    if "matmul" in names:
        print("matmul")
        are_right += [matmul(*size, dtype, target, tf32) for dtype in ("float32", "float16") for size in MATMULS]
    sys.exit(None if all(are_right) else "Tensorkiln's error is too large.")


if __name__ == "__main__":
    main()
