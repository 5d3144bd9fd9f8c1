"""Counts the instructions and the memory of one run on each Cortex-M, and checks its bits against this CPU's.

    python benchmarks/microcontrollers.py FOLDER [MODEL]... [--core CORE] [--favor speed]

FOLDER has a folder for each model, with model.onnx and inputs.npz. It needs arm-none-eabi-gcc and qemu-system-arm.
The counts are instructions under emulation, not cycles.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import tensorkiln

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from boards import CORES, run_on_board

ROW = "{:12}{:12}{:>14}{:>10}{:>10}{:>10}{:>8}{:>8}  {}"


def measure(folder, core, favor):
    model, host = onnx.load(folder / "model.onnx"), tensorkiln.compile(folder / "model.onnx")
    feeds = dict(np.load(folder / "inputs.npz"))
    expected = list(host.run(feeds).values())
    inputs = [feeds[x.name] for x in model.graph.input if x.name in feeds]
    with tempfile.TemporaryDirectory() as work:
        run = run_on_board(Path(work), model, inputs, expected, core, "--favor", favor)
    is_same = all(a.tobytes() == b.tobytes() for a, b in zip(run.outputs, expected, strict=True))
    sizes = [run.report[f"{name}_bytes"] for name in ("flash", "code", "arena", "stack")]
    numbers = (f"{number:,}" for number in (run.instructions, *sizes, run.stack_bytes))
    print(ROW.format(folder.name, core, *numbers, "same" if is_same else "DIFFERENT"), flush=True)
    return is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--core", action="append", choices=CORES)
    parser.add_argument("--favor", choices=["size", "speed"], default="size")
    arguments = parser.parse_args()
    names = arguments.models or sorted(path.parent.name for path in arguments.folder.glob("*/model.onnx"))
    if not names:
        parser.error(f"no folder in {arguments.folder} has a model.onnx")
    print("Instructions are counted under emulation, and are not cycles. Sizes are in bytes; flash includes the code.")
    print(ROW.format("model", "core", "instructions", "flash", "code", "arena", "stack", "used", "bits"))
    same = [
        measure(arguments.folder / name, core, arguments.favor) for name in names for core in arguments.core or CORES
    ]
    sys.exit(0 if all(same) else 1)


if __name__ == "__main__":
    main()
