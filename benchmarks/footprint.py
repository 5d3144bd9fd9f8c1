"""What each model of the zoo costs besides its run: compiling it, its file, and memory.

    python benchmarks/footprint.py DIR [NAME ...]

Each figure comes from a fresh process. Memory is the peak resident size of one that loads the model and runs it twice.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import race

THREADS = 2
T = TypeVar("T")


def compile_seconds(folder: Path, saved: Path) -> float:
    from tensorkiln import compile

    start = time.perf_counter()
    model = compile(folder / "model.onnx")
    seconds = time.perf_counter() - start
    model.save(saved)
    return seconds


def peak_megabytes(folder: Path, saved: Path | None) -> float:
    import tensorkiln

    call = (
        tensorkiln.load(saved, threads=THREADS).run if saved else race.onnxruntime(str(folder / "model.onnx"), THREADS)
    )
    for _ in range(2):
        call(race.feeds_of(folder))
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def afresh(measure: Callable[..., T], *arguments: object) -> T:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(measure, arguments)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    root = Path(sys.argv[1])
    for name in sys.argv[2:] or sorted(path.parent.name for path in root.glob("*/inputs.npz")):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TENSORKILN_CACHE_DIR"], saved = scratch, Path(scratch) / "model.kiln"
            cold, cached = (afresh(compile_seconds, root / name, saved) for _ in range(2))
            ours, theirs = (afresh(peak_megabytes, root / name, file) for file in (saved, None))
            print(
                f"{name:16} compile {cold:5.1f} s | cached {cached:.2f} s | file {saved.stat().st_size / 1e6:6.1f} MB"
                f" | peak {ours:4.0f} MB | onnxruntime's {theirs:4.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
