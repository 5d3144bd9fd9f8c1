"""Runs a model on an emulated Cortex-M, as the example does, and measures the run."""

import json
import math
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner
from tensorkiln.cli.main import main

BOARD = Path(__file__).parents[1] / "examples" / "cortex_m"
# For each core: QEMU's machine, its instructions in a tick of the clock, and what tells GCC of its FPU.
CORES = {
    "cortex-m4": ("mps2-an386", 40, "-mfpu=fpv4-sp-d16"),
    "cortex-m7": ("mps2-an500", 40, "-mfpu=fpv5-sp-d16"),
    "cortex-m55": ("mps3-an547", 31.25, "-mfpu=auto"),
}

_PROGRAM = r"""
#include "board.h"
#include "model.h"

#ifndef MODEL_ARENA_BYTES
#define MODEL_ARENA_BYTES (128 << 10)
#endif
enum { PAINT = 0x5AC3A53C, GUARD = 64 };
static uint8_t arena[MODEL_ARENA_BYTES + GUARD];
%(declarations)s

int main(void) {
    %(reading)s
    for (size_t i = 0; i < sizeof arena; i++) arena[i] = (uint8_t)PAINT;
    static model_error error;
    uint32_t *top, *word;
    __asm__ volatile("mov %%0, sp" : "=r"(top));
    for (word = board_stack_limit; word < top; word++) *word = PAINT;
    board_ticks();
    int status = model_run(%(arguments)s, arena, MODEL_ARENA_BYTES, &error);
    uint32_t ticks = board_ticks();
    for (word = board_stack_limit; *word == PAINT; word++) continue;
    if (status) return board_print(error.message), status;
    for (size_t i = MODEL_ARENA_BYTES; i < sizeof arena; i++)
        if (arena[i] != (uint8_t)PAINT) return board_print("the run wrote beyond its arena"), 1;
    %(writing)s
    board_write("measures", (uint32_t[]){ticks, 4 * (top - word)}, 8);
    return 0;
}
"""


@dataclass
class Run:
    """`report` is the compiler's. `stack_bytes` is how much of the painted stack the run touched."""

    outputs: list
    report: dict
    instructions: int
    stack_bytes: int


def try_to_compile(folder, model, core, *flags):
    onnx.save(model, folder / "model.onnx")
    arguments = ["compile", folder / "model.onnx", "--target", core, "-o", folder / "model.o", "--json", *flags]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_on_board(folder, model, inputs, like, core, *flags):
    """`inputs` are arrays in order, and the outputs have the types and the ranks of those in `like`."""
    result = try_to_compile(folder, model, core, *flags)
    assert result.exit_code == 0, result.output
    declaration = (folder / "model.h").read_text().split("int model_run(\n")[1]
    is_open = ["_dims[" in line for line in declaration.splitlines()[: len(inputs) + len(like)]]
    (folder / "main.c").write_text(_program(inputs, like, is_open))
    for number, array in enumerate(inputs):
        (folder / f"tensor{number}").write_bytes(array.tobytes())

    machine, instructions_per_tick, fpu = CORES[core]
    abi = "softfp" if "soft" in flags else "hard"
    sources = BOARD / "board.c", "main.c", "model.o"
    options = "-O1", "-Wall", "-Werror", "-ffreestanding", "-nostdlib", "-I", BOARD, "-T", BOARD / "board.ld"
    _call(folder, "arm-none-eabi-gcc", f"-mcpu={core}", fpu, f"-mfloat-abi={abi}", *options, *sources, "-o", "main.elf")
    emulation = "-nographic", "-nic", "none", "-semihosting", "-icount", "shift=0,sleep=off"
    _call(folder, "qemu-system-arm", "-M", machine, *emulation, "-kernel", "main.elf")

    outputs = []
    for number, array in enumerate(like, len(inputs)):
        shape = np.fromfile(folder / f"dims{number}", np.int64) if is_open[number] else array.shape
        outputs.append(np.fromfile(folder / f"tensor{number}", array.dtype, math.prod(shape)).reshape(shape))
    ticks, stack_bytes = np.fromfile(folder / "measures", np.uint32).tolist()
    return Run(outputs, json.loads(result.stdout), round(ticks * instructions_per_tick), stack_bytes)


def _program(inputs, like, is_open):
    declarations, reading, arguments, writing = [], [], [], []
    for number, array in enumerate([*inputs, *like]):
        tensor, dims, is_input = f"tensor{number}", f"dims{number}", number < len(inputs)
        declarations.append(f"static uint64_t {tensor}[{array.nbytes // 8 + 1}];")
        arguments.append(f"(void *){tensor}")
        if is_input:
            reading.append(f'board_read("{tensor}", {tensor}, sizeof {tensor});')
        else:
            writing.append(f'board_write("{tensor}", {tensor}, sizeof {tensor});')
        if is_open[number]:
            extents = array.shape if is_input else [0] * array.ndim
            declarations.append(f"static int64_t {dims}[] = {{{', '.join(map(str, extents))}}};")
            arguments += [dims] if is_input else [str(array.size), dims]
            writing.append(f'board_write("{dims}", {dims}, sizeof {dims});')
    parts = {"declarations": declarations, "reading": reading, "writing": writing}
    return _PROGRAM % ({name: "\n".join(lines) for name, lines in parts.items()} | {"arguments": ", ".join(arguments)})


def _call(folder, *command):
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{command[0]} gave {done.returncode}\n{done.stdout}{done.stderr}"
