"""Set `tensorkiln.quantize` beside ONNX Runtime's quantizers, on real samples.

    python benchmarks/quantizing.py ZOO SAMPLES RESULTS [NAME ...]

ZOO is from zoo.py and SAMPLES from real_samples.py. Quantized models go to RESULTS, or are reused from it.

Errors are on samples that no quantizer saw. A speed is the source's time in Tensorkiln at float32 over the model's own,
on the zoo's inputs and 2 threads: in Tensorkiln at precision="high", and in ONNX Runtime. For smollm2_decode it gives
the size and the KL divergence of the next token from the source's.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tensorkiln
from tensorkiln.tools.benchmarking import THEIRS, benchmark

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
from onnxruntime import quantization

THREADS, SECONDS = 2, 1.5
# Where llama.cpp's quantization was scored.
POSITIONS = np.array([32, 64, *range(96, 193)]) - 1


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def ours(source, path, samples, **options):
    onnx.save(tensorkiln.quantize(source, samples, **options), path)


def static(source, path, samples):
    """Its scales by channel need opset 13, which it does not see to itself."""
    model, bytes_ = onnx.load(source), quantization.QuantType.QUInt8
    if min(x.version for x in model.opset_import if not x.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)
    quantization.quantize_static(model, path, Reader(samples), per_channel=True, activation_type=bytes_)


def dynamic(source, path, samples):
    quantization.quantize_dynamic(source, path, per_channel=True, weight_type=quantization.QuantType.QUInt8)


def samples_in(folder):
    return [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]


def made(path, make):
    """How long that took."""
    if path.exists():
        return "kept"
    start = time.perf_counter()
    make(path)
    return f"made in {time.perf_counter() - start:.0f} s"


def first_outputs(model, samples):
    return np.concatenate([next(iter(model.run(sample).values())).ravel() for sample in samples]).astype(np.float64)


def race(folder, samples, results):
    source, name = folder / "model.onnx", folder.name
    given, unseen = samples_in(samples / "given"), samples_in(samples / "unseen")
    feeds = dict(np.load(folder / "inputs.npz"))
    model = tensorkiln.compile(source)
    model.save(baseline := results / f"{name}.kiln")
    exact = first_outputs(model, unseen)
    for quantizer in (ours, static, dynamic):
        path = results / f"{name}.{quantizer.__name__}.onnx"
        making = made(path, partial(quantizer, source, samples=given))
        model = tensorkiln.compile(path, precision="high")
        model.save(compiled := path.with_suffix(".kiln"))
        error = np.linalg.norm(first_outputs(model, unseen) - exact) / np.linalg.norm(exact)
        paths = {"source": str(baseline), "Tensorkiln": str(compiled), THEIRS: str(path)}
        timings = benchmark(paths, feeds, THREADS, SECONDS, lambda share: None)
        times = {engine: x["seconds"]["p50"] for engine, x in timings.items() if "seconds" in x}
        before = times.pop("source")
        speeds = (f"{engine} {before / after:.2f}x" for engine, after in times.items())
        print(f"{name:9} {quantizer.__name__:8} error {error:.3f}", *speeds, making, sep=" | ", flush=True)


def log_probabilities(path, feeds):
    logits = tensorkiln.compile(path, outputs=["logits"]).run(feeds)["logits"][0, POSITIONS].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def score(folder, samples, results):
    source, (text,) = folder / "model.onnx", samples_in(samples / "unseen")
    exact = log_probabilities(source, text)
    for weights, given in (("int8", None), ("int4", None), ("int4", samples_in(samples / "given"))):
        kind = f"{weights}{'.samples' if given else ''}"
        path = results / f"{folder.name}.{kind}.onnx"
        making = made(path, partial(ours, source, samples=given, weights=weights))
        divergence = (np.exp(exact) * (exact - log_probabilities(path, text))).sum(1).mean()
        print(
            f"{folder.name} {kind:12} KL {divergence:.4f} | {path.stat().st_size / 1e6:.1f} MB | {making}", flush=True
        )


def main(zoo, samples, results, *names):
    Path(results).mkdir(parents=True, exist_ok=True)
    for name in names or ("resnet50", "minilm", "vit_base", "smollm2_decode"):
        (score if name == "smollm2_decode" else race)(Path(zoo, name), Path(samples, name), Path(results))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
