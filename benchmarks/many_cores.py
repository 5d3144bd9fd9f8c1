"""SIMULATES a machine of many cores, on any: counts the items of each parallel loop, and works out a speed-up.

    python benchmarks/many_cores.py ZOO [MODEL...] [--cores 8 32 64]

The model is told that it has so many threads, so it splits its work as it would there, but every loop is run and timed
on one. A loop is then taken to last as long as the most items that one thread would get, plus a microsecond for each
level of the pool's tree. Memory's bandwidth and the caches are left out, so the speed-up is a ceiling and no
measurement. `items` is the median over the loops, weighted by their time. Needs a C compiler.
"""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tensorkiln
from tensorkiln.runtime.signature import DTYPE_NAMES
from tensorkiln.runtime.sources import runtime_sources

RUNS = 5
LEVEL_SECONDS = 1e-6
MOST_LOOPS = 1 << 16
# It follows the runtime in one file, and so sees the pool's own constants.
RECORDER = f"""
int64_t loops[{MOST_LOOPS}][3], loop_count;
const int fan_out = FAN_OUT;

static KILN_ABI kiln_word record(kiln_call *call, kiln_word task, kiln_word closure, kiln_word count, kiln_word cost) {{
    if (count <= 0) return 0;
    int64_t start = kiln_nanoseconds();
    ((kiln_task *)task)(call, closure, 0, count, 0);
    int64_t *loop = loops[loop_count++ % {MOST_LOOPS}];
    loop[0] = kiln_nanoseconds() - start;
    loop[1] = count;
    loop[2] = larger(smaller(count / (1 + WORTHWHILE_CYCLES / (cost + 1)), call->threads), 1);
    return 0;
}}

int64_t run_recording(const char *path, int threads, kiln_value *inputs, int runs, double *seconds) {{
    static kiln_table table;
    kiln_model *model;
    if (kiln_open(path, 0, &model, NULL)) return -1;
    kiln_context *context = kiln_context_new(model, threads);
    table = TABLE;
    table.parallel = record;
    context->call.table = KILN_WORD(&table);
    kiln_value *outputs = calloc(model->outputs, sizeof *outputs);
    for (int run = 0; run < runs; run++) {{
        int64_t start = kiln_nanoseconds();
        loop_count = 0;
        if (kiln_run(context, inputs, outputs, NULL)) return -1;
        *seconds = (kiln_nanoseconds() - start) / 1e9;
    }}
    int64_t arena = context->arena_bytes;
    free(outputs);
    kiln_context_free(context);
    kiln_close(model);
    return arena;
}}
"""


def build_recorder(folder: Path) -> ctypes.CDLL:
    for name, text in runtime_sources().items():
        (folder / name).write_text(text + RECORDER * (name == "kiln.c"))
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", "kiln.c", "-o", "recorder.so"], cwd=folder, check=True)
    recorder = ctypes.CDLL(str(folder / "recorder.so"))
    recorder.run_recording.restype = ctypes.c_int64
    return recorder


def record(recorder: ctypes.CDLL, path: Path, feeds: list[np.ndarray], threads: int) -> tuple[float, np.ndarray, int]:
    """A warm run's seconds; the nanoseconds, items and threads of each of its loops; and its arena."""
    codes = {name: code for code, name in DTYPE_NAMES.items()}
    shapes = [np.array(x.shape, np.int64) for x in feeds]
    pairs = zip(feeds, shapes, strict=True)
    values = np.int64([[1, codes[x.dtype.name], 0, x.ndim, dims.ctypes.data, x.ctypes.data, 0, 0] for x, dims in pairs])
    seconds = ctypes.c_double()
    arena = recorder.run_recording(bytes(path), threads, values.ctypes, RUNS, ctypes.byref(seconds))
    count = ctypes.c_int64.in_dll(recorder, "loop_count").value
    if arena < 0 or count > MOST_LOOPS:
        raise SystemExit(f"{path.stem} failed, or has too many loops")
    return seconds.value, np.array((ctypes.c_int64 * 3 * MOST_LOOPS).in_dll(recorder, "loops"))[:count], arena


def simulated(seconds: float, loops: np.ndarray, fan_out: int) -> float:
    nanoseconds, items, threads = loops.T
    levels = np.ceil(np.log(threads * (fan_out - 1) + 1) / np.log(fan_out) - 1e-9) - 1
    shared = nanoseconds / 1e9 * np.ceil(items / threads) / items + levels * LEVEL_SECONDS
    return seconds - nanoseconds.sum() / 1e9 + shared.sum()


def median_items(loops: np.ndarray) -> int:
    nanoseconds, items, _ = loops[loops[:, 1].argsort()].T
    return int(items[np.searchsorted(nanoseconds.cumsum(), nanoseconds.sum() / 2)]) if len(loops) else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--cores", nargs="+", type=int, default=[8, 32, 64])
    options = parser.parse_args()
    print(f"{'SIMULATED':<18}{'cores':>6}{'loops':>7}{'items':>8}{'speed-up':>10}{'arena, MB':>11}")
    with tempfile.TemporaryDirectory() as folder:
        recorder = build_recorder(Path(folder))
        fan_out = ctypes.c_int.in_dll(recorder, "fan_out").value
        for name in options.models or sorted(x.parent.name for x in options.zoo.glob("*/model.onnx")):
            model = tensorkiln.compile(options.zoo / name / "model.onnx")
            model.save(path := Path(folder, f"{name}.kiln"))
            arrays = np.load(options.zoo / name / "inputs.npz")
            feeds = [np.asarray(arrays[port.name], order="C") for port in model._signature.inputs]
            alone, _, _ = record(recorder, path, feeds, 1)
            for cores in options.cores:
                seconds, loops, arena = record(recorder, path, feeds, cores)
                speedup = alone / simulated(seconds, loops, fan_out)
                print(f"{name:<18}{cores:6}{len(loops):7}{median_items(loops):8}{speedup:9.1f}x{arena / 1e6:11.1f}")
            path.unlink()


if __name__ == "__main__":
    main()
