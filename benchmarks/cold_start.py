"""Time from `import` to the first result, in a new process, beside the peers.

    python benchmarks/cold_start.py DIR [NAME ...]

"cold" is Tensorkiln with an empty cache, and "warm" with what that left. "retrained" then compiles a copy with other
weights, whose kernels are in the cache. The peers keep none. A figure is the median of three.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx
from onnx import numpy_helper

ROUNDS = 3
PROGRAM = """
import sys, time, numpy, race
engine, model, inputs = sys.argv[1:]
feeds = dict(numpy.load(inputs))
start = time.perf_counter()
if engine == "tensorkiln":
    import tensorkiln
    tensorkiln.compile(model, threads=2).run(feeds)
else:
    race.ENGINES[engine](model, 2)(feeds)
print(time.perf_counter() - start)
"""


def retrain(source: Path, copy: Path) -> None:
    """Halving a matrix changes every weight, and keeps it exact in the types that it was exact in."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and sum(extent > 1 for extent in tensor.dims) > 1:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) / 2, tensor.name))
    onnx.save(model, copy, save_as_external_data=source.with_suffix(".onnx.data").exists())


def starts(folder: Path, work: Path) -> dict[str, float]:
    """Without a peer that cannot run the model."""
    model, copy = folder / "model.onnx", work / "retrained.onnx"
    retrain(model, copy)
    runs = {"cold": ("tensorkiln", model), "warm": ("tensorkiln", model), "retrained": ("tensorkiln", copy)}
    runs |= {peer: (peer, model) for peer in ("onnxruntime", "openvino")}
    times = defaultdict(list)
    for number in range(ROUNDS):
        cache = {"TENSORKILN_CACHE_DIR": str(work / f"cache{number}"), "PYTHONPATH": str(Path(__file__).parent)}
        for label, (engine, path) in runs.items():
            command = [sys.executable, "-P", "-c", PROGRAM, engine, path, folder / "inputs.npz"]
            done = subprocess.run(command, env=os.environ | cache, capture_output=True, check=engine == "tensorkiln")
            if not done.returncode:
                times[label].append(float(done.stdout.split()[-1]))
    return {label: statistics.median(seconds) for label, seconds in times.items()}


def main(root: Path, names: list[str]) -> None:
    rows = []
    for name in names or sorted(path.parent.name for path in root.glob("*/inputs.npz")):
        with tempfile.TemporaryDirectory() as work:
            rows.append(starts(root / name, Path(work)))
        print(f"{name:18}", *(f"{label} {seconds:.2f} s" for label, seconds in rows[-1].items()), sep=" | ", flush=True)
    if ratios := [row["cold"] / row["openvino"] for row in rows if "openvino" in row]:
        print(f"a cold start takes {statistics.geometric_mean(ratios):.1f} times OpenVINO's")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
