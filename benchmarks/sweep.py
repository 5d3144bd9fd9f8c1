"""Time every family of operators beside ONNX Runtime, in the small models of sweep_models.py.

    python benchmarks/sweep.py [PATTERN ...] [--threads 2] [--rounds 3] [--growth]

A pattern is a part of a name, such as `sorting/` or `softmax`. The engines take turns, and a time is the median of one
call from Python. A ratio counts only if the answers agree.

With --growth, Tensorkiln alone runs each model at its usual size and at ten times that. Memory is what a run adds to
the peak of a fresh process (on Linux), over the bytes of the inputs and the outputs.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import race
import sweep_models

SIZE = 10
TURN_S = 0.05


def write_model(name: str, size: int, path: Path) -> race.Feeds:
    graph = sweep_models.Graph()
    onnx.save(graph.model(sweep_models.models(size)[name](graph)), path)
    return graph.feeds


def seconds_of(call: race.Call, feeds: race.Feeds) -> float:
    call(feeds)
    times: list[float] = []
    end = time.perf_counter() + TURN_S
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call(feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tolerance(outputs: list[np.ndarray]) -> float:
    """Rounding to so few bits shows a difference in the last bit of float32."""
    return 1e-2 if outputs[0].dtype in (np.float16, np.uint8) else 1e-4


def compare(name: str, ours: race.Call, path: Path, feeds: race.Feeds, threads: int, rounds: int) -> float:
    """Prints one row, and returns the ratio: 0 for a wrong answer."""
    expected = race.onnxruntime(str(path), threads)(feeds)
    error = race.error_of(ours(feeds), expected)
    # A session lasts for one turn, since its idle threads spin.
    turns = [(seconds_of(ours, feeds), seconds_of(race.onnxruntime(str(path), threads), feeds)) for _ in range(rounds)]
    own, theirs = map(statistics.median, zip(*turns, strict=True))
    ratio = theirs / own if error <= tolerance(expected) else 0.0
    print(f"{name:38} {ratio:6.2f}x | {own * 1e3:8.3f} ms | onnxruntime {theirs * 1e3:8.3f} ms | error {error:.0e}")
    return ratio


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def cost_of_run(saved: Path, feeds: race.Feeds, threads: int) -> tuple[float, float]:
    """Its seconds, and its memory as a multiple of its data."""
    import tensorkiln

    model = tensorkiln.load(saved, threads=threads)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")
    data = sum(x.nbytes for x in (*feeds.values(), *model.run(feeds).values()))
    memory = resident_bytes("VmHWM") - before
    return seconds_of(lambda feeds: list(model.run(feeds).values()), feeds), memory / data


def report_growth(name: str, folder: Path, threads: int) -> None:
    import tensorkiln
    from footprint import afresh

    costs = []
    for size in SIZE, 10 * SIZE:
        feeds = write_model(name, size, folder / "model.onnx")
        tensorkiln.compile(folder / "model.onnx", cache=False).save(folder / "model.kiln")
        costs.append(afresh(cost_of_run, folder / "model.kiln", feeds, threads))
    (seconds, memory), (later_seconds, later_memory) = costs
    print(
        f"{name:38} takes {later_seconds / seconds:5.1f} times as long | memory {memory:.1f}, then {later_memory:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--growth", action="store_true")
    args = parser.parse_args()
    names = [name for name in sweep_models.models(SIZE) if any(pattern in name for pattern in args.patterns)]
    if not names:
        parser.error("no model has such a name")
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if args.growth:
                report_growth(name, Path(folder), args.threads)
                continue
            path = Path(folder) / "model.onnx"
            feeds = write_model(name, SIZE, path)
            ours = race.tensorkiln(str(path), args.threads)
            ratios[name] = compare(name, ours, path, feeds, args.threads, args.rounds)
    if wrong := [name for name, ratio in ratios.items() if not ratio]:
        sys.exit(f"wrong answers: {', '.join(wrong)}")
    if ratios:
        behind = [f"{name} {ratio:.2f}x" for name, ratio in ratios.items() if ratio < 1]
        print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}x of {len(ratios)} models")
        print(f"behind: {', '.join(behind) or 'none'}")


if __name__ == "__main__":
    main()
