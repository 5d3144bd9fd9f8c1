"""Time Tensorkiln beside its peers on the models of zoo.py, in one run.

    python benchmarks/race.py DIR [NAME ...] [--threads 2] [--batch 1] [--chart FILE.svg] [--engines A,B]
                              [--precision high]

Every engine has its own process and gets the model with its symbolic dims left
symbolic. They take turns, so that noise hits all alike and no idle pool spins beside
another engine's turn. A figure is the median time of one call from Python, outputs
included. "x" is the fastest peer's time over Tensorkiln's: above 1, Tensorkiln is ahead. A
peer's time counts whatever its error; Tensorkiln's counts only within tolerance.

At the default precision every engine computes in float32. At a lower one, OpenVINO also runs as
it is installed, which is in bfloat16 on a CPU that has it.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]
Call = Callable[[Feeds], list[np.ndarray]]
ROUNDS, TURN_S, PAUSE_S = 5, 0.3, 0.1
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def tensorkiln(path: str, threads: int, precision: str = "highest") -> Call:
    import tensorkiln

    model = tensorkiln.compile(path, threads=threads, cache=False, precision=precision)
    return lambda feeds: list(model.run(feeds).values())


def onnxruntime(path: str, threads: int, optimize: bool = True) -> Call:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino(path: str, threads: int, exact: bool = True) -> Call:
    sys.modules["openvino_telemetry"] = None  # No usage reports.
    import openvino as ov

    config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    config |= {"INFERENCE_PRECISION_HINT": "f32"} if exact else {}
    request = ov.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())


def openvino_default(path: str, threads: int) -> Call:
    return openvino(path, threads, exact=False)


ENGINES = {engine.__name__: engine for engine in (tensorkiln, onnxruntime, openvino, openvino_default)}
IN_FLOAT32 = ["tensorkiln", "onnxruntime", "openvino"]


def feeds_of(folder: Path, batch: int = 1) -> Feeds:
    """`batch` repeats every input along its first axis."""
    return {name: np.concatenate([x] * batch) if x.ndim else x for name, x in np.load(folder / "inputs.npz").items()}


def serve(engine: str, folder: Path, threads: int, batch: int, precision: str, pipe: Connection) -> None:
    feeds = feeds_of(folder, batch)
    options = {"precision": precision} if engine == "tensorkiln" else {}
    try:
        call = ENGINES[engine](str(folder / "model.onnx"), threads, **options)
        pipe.send(call(feeds))
    except Exception as error:
        pipe.send(" ".join(f"{type(error).__name__}: {error}".split())[:160])
        return
    while pipe.recv():
        call(feeds)
        times: list[float] = []
        end = time.perf_counter() + TURN_S
        while len(times) < 2 or time.perf_counter() < end:
            start = time.perf_counter()
            call(feeds)
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


def error_of(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst output's relative L2 error; infinite on a wrong count, shape, type or a NaN."""
    if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in expected]:
        return float("inf")
    pairs = [(x.astype(np.float64), y.astype(np.float64)) for x, y in zip(outputs, expected, strict=True)]
    errors = [np.linalg.norm(x - y) / (np.linalg.norm(y) or 1) for x, y in pairs]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


# Some graphs amplify last-bit differences: in its float weights alone, they move minilm_int8 by up to 0.13.
# At level 4 of MatMulNBits, it is the reference that rounds activations to 8 bits.
TOLERANCES = {"minilm_int8": 0.25, "resnet50_int8": 0.05, "piper_tts": 1e-3, "smollm2_4bit_level4": 0.02}
# How many times the usual error a model has at a lower precision, judged by its error in OpenVINO's bfloat16.
SENSITIVITIES = {"mobilenetv2": 10, "piper_tts": 20}


def tolerance(name: str, precision: str = "highest") -> float:
    usual = {"highest": 0, "high": 2e-3, "medium": 1e-2}[precision]
    return max(TOLERANCES.get(name, 1e-4), usual * SENSITIVITIES.get(name, 1))


def race(folder: Path, engines: list[str], threads: int, batch: int, precision: str = "highest") -> float:
    """Print one model's row, and return Tensorkiln's ratio: 0 if it failed or did not run."""
    expected = onnxruntime(str(folder / "model.onnx"), 1, optimize=False)(feeds_of(folder, batch))
    spawn = multiprocessing.get_context("spawn")
    pipes, errors, cells = {}, {}, []
    has_default = precision != "highest" and "openvino" in engines
    for engine in [*engines, "openvino_default"] if has_default else engines:
        ours, theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(engine, folder, threads, batch, precision, theirs), daemon=True).start()
        theirs.close()
        try:
            outputs = ours.recv()
        except EOFError:
            outputs = "crashed"
        if isinstance(outputs, str):
            cells.append(f"{engine} failed ({outputs})")
        else:
            pipes[engine], errors[engine] = ours, error_of(outputs, expected)
    turns: dict[str, list[float]] = {engine: [] for engine in pipes}
    for _ in range(ROUNDS):
        for engine, pipe in pipes.items():
            time.sleep(PAUSE_S)
            pipe.send(True)
            turns[engine].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    times = {engine: statistics.median(values) for engine, values in turns.items()}
    cells[:0] = [f"{engine} {t * 1e3:.4g} ms (error {errors[engine]:.0e})" for engine, t in times.items()]
    own = times.pop("tensorkiln", None)
    counts = own and times and errors["tensorkiln"] <= tolerance(folder.name, precision)
    ratio = min(times.values()) / own if counts else 0.0
    print(f"{folder.name:16} {ratio:5.2f}x", *cells, sep=" | ", flush=True)
    return ratio


def draw(ratios: dict[str, float], threads: int, path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race"})
    names = sorted(ratios, key=ratios.__getitem__)
    figure = Figure((7, 1 + 0.26 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [ratios[name] for name in names], color="#c8553d")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#333333", linewidth=1)
    axes.set_xlabel(f"Speed over the faster of ONNX Runtime and OpenVINO, on {threads} threads")
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--engines", default=",".join(IN_FLOAT32))
    parser.add_argument("--precision", choices=["highest", "high", "medium"], default="highest")
    args = parser.parse_args()
    names = args.names or sorted(path.parent.name for path in args.dir.glob("*/inputs.npz"))
    ratios = [
        race(args.dir / name, args.engines.split(","), args.threads, args.batch, args.precision) for name in names
    ]
    print(f"geometric mean {statistics.geometric_mean(ratios) if all(ratios) else 0:.2f}x, worst {min(ratios):.2f}x")
    if args.chart:
        draw(dict(zip(names, ratios, strict=True)), args.threads, args.chart)
    sys.exit(not all(ratios))


if __name__ == "__main__":
    main()
