"""From the start of a process to the first result: kiln-run against ONNX Runtime.

    python benchmarks/startup.py FOLDER [THREADS]

FOLDER has a model.onnx and an inputs.npz, as zoo.py writes them. For kiln-run the clock covers the whole process.
For ONNX Runtime it covers only making the session and the first run. Memory is the process's peak, and also how far
that lies above a Python that has only imported ONNX Runtime. Needs Linux, cc and GNU time.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROUNDS = 9
PEER = """
import re, sys, time, numpy, onnxruntime

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

feeds, options = dict(numpy.load(sys.argv[1] + "/inputs.npz")), onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
before, start = kilobytes("VmRSS"), time.perf_counter()
onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx", options).run(None, feeds)
print(time.perf_counter() - start, kilobytes("VmHWM"), kilobytes("VmHWM") - before)
"""


def run(*command: object) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, check=True)


def prepare(folder: Path, work: Path) -> list[Path]:
    """The command that runs the model."""
    run(sys.executable, "-m", "tensorkiln", "compile", folder / "model.onnx", "-o", work / "model.kiln")
    run(sys.executable, "-m", "tensorkiln", "runtime", "-o", work)
    run("cc", "-O2", "-pthread", work / "kiln.c", work / "kiln-run.c", "-o", work / "kiln-run")
    inputs = {work / f"{number}.npy": x for number, x in enumerate(np.load(folder / "inputs.npz").values())}
    for path, array in inputs.items():
        np.save(path, array)
    return [work / "kiln-run", work / "model.kiln", *inputs]


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    folder, threads = Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "2"
    results: dict[str, list[tuple[float, ...]]] = {"kiln-run": [], "ONNX Runtime": []}
    with tempfile.TemporaryDirectory() as work:
        command = [*prepare(folder, Path(work)), "--threads", threads]
        for _ in range(ROUNDS):
            start = time.perf_counter()
            run(*command)
            seconds, peak = time.perf_counter() - start, float(run("time", "-f%M", *command).stderr)
            results["kiln-run"].append((seconds, peak, peak))
            figures = run(sys.executable, "-c", PEER, folder, threads).stdout
            results["ONNX Runtime"].append(tuple(map(float, figures.split())))
    for name, rounds in results.items():
        seconds, peak, added = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:<14}{1e3 * seconds:7.1f} ms{peak / 1024:7.1f} MB at the peak{added / 1024:7.1f} MB added")


if __name__ == "__main__":
    main()
