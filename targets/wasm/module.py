"""Compiles a program to the files of a JavaScript module."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np

from ...compiler.ir.dims import Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.graph import Region
from ...compiler.ir.scalars import Expr
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL
from ...compiler.lowering.host import Program
from ...compiler.lowering.target import Target
from ...runtime.abi import ALIGNMENT, CallField
from ...runtime.errors import ModelError
from ...runtime.signature import Signature
from ..bare import calls, services
from ..bare.budget import Budget, round_blocks_to_powers_of_two
from ..bare.interface import require_plain_tensors
from ..bare.procedures import State, begin_call, procedure
from ..bare.services import MESSAGE_BYTES
from ..bare.stack import stack_bytes
from ..bare.state import count_the_run
from ..llvm.functions import emit_procedures
from ..llvm.machine_code import compile_with_frames
from . import scripts
from .linker import link
from .services import GROWING_ARENA, MEMORY_BYTES, REPLACEMENTS, STREAMS
from .spelling import CLEAR_BYTES, PAGE_BYTES, respelt
from .target import RELAXED_SIMD, SIMD, WASM32
from .threads import POOL, SLOT_BYTES

_BUILDS = {"simd": SIMD, "relaxed": RELAXED_SIMD}
_STAMP_BYTES = 16
# An engine turns to optimised code only when a function is next called, so a loop is not one long call.
_PIECES = 16


def compile_module(
    graph: Region, signature: Signature, ranges: Mapping[Dim, range], target: Target, name: str
) -> dict[str, bytes | memoryview]:
    """The files, by what follows `name` in theirs."""
    require_plain_tensors(signature, "a JavaScript module")
    program = target.program(graph)
    budget = Budget(graph, program.entry, ranges)
    _require_room(graph, program, budget)
    round_blocks_to_powers_of_two(budget)

    source = _source(program.entry, bool(budget.state_buffers))
    compiled = {build: compile_with_frames(source, processor) for build, processor in _BUILDS.items()}
    linked = {build: link(code) for build, (code, _) in compiled.items()}

    # The stamp has the first bytes to itself, and the weights stay aligned.
    weights = np.zeros(ALIGNMENT + program.weights.size, np.uint8)
    program.weights.write(weights[ALIGNMENT:])
    digest = hashlib.sha256(weights.data)
    digest.update(b"".join(x.code for x in linked.values()))
    stamp = digest.digest()[:_STAMP_BYTES]
    weights[:_STAMP_BYTES] = list(stamp)

    layout = {
        "stamp": list(stamp),
        "limitsOffsets": {build: x.limits_offset for build, x in linked.items()},
        "tableSize": max(x.table_size for x in linked.values()),
        "dataBytes": PAGE_BYTES * max(1, *(x.data_pages for x in linked.values())),
        "stackBytes": max(stack_bytes(source, frames, "run") for _, frames in compiled.values()),
        "clearBytes": CLEAR_BYTES,
        "slotBytes": SLOT_BYTES,
        "messageBytes": MESSAGE_BYTES,
        "stateBuffers": max(budget.state_buffers, default=0),
        "weightBytes": weights.size,
    }
    return {
        ".mjs": scripts.loader(name, signature, layout).encode(),
        ".d.mts": scripts.declarations(signature).encode(),
        **{scripts.FILES[build]: x.stamped(stamp) for build, x in linked.items()},
        scripts.FILES["weights"]: weights.data,
    }


def _require_room(graph: Region, program: Program, budget: Budget) -> None:
    tensors = {*graph.nodes[0].outputs, *graph.results}
    working = budget.least_bytes + sum(budget.least(value.tensor.bytes) for value in tensors)
    if program.weights.size + working > MEMORY_BYTES:
        raise ModelError(
            f"the model needs {program.weights.size:,} bytes for its weights and at least {working:,} for a run, but "
            "WebAssembly has 4 GiB of memory in all; quantize it, give it smaller dims, or try --favor size"
        )


def _source(entry: ir.Kernel, has_state: bool) -> str:
    def start(
        k: KernelBuilder,
        inputs: Expr,
        outputs: Expr,
        weights: Expr,
        pool: Expr,
        threads: Expr,
        random: Expr,
        message: Expr,
        arena: Expr,
        stream: Expr,
    ) -> int:
        """`random` points to the seed and the counter, which last from run to run."""
        generator = k.buffer_at(random, DType.i64)
        fields: dict[int, Expr | int] = {
            CallField.WEIGHTS: weights + ALIGNMENT,
            CallField.THREADS: threads,
            CallField.RANDOM_SEED: generator[0],
            CallField.RANDOM_COUNTER: generator[1],
            State.MESSAGE: message,
            State.POOL: pool,
            State.STREAM: stream,
        }
        begin_call(k, arena, MEMORY_BYTES - arena, fields)
        k.emit(ir.Launch(entry, (inputs, outputs)))
        k.store(generator, 1, CALL[CallField.RANDOM_COUNTER])
        if has_state:
            count_the_run(k)
        return 0

    needed = services.needed_by(entry)
    own = REPLACEMENTS | STREAMS if has_state else REPLACEMENTS
    procedures = [procedure(calls.START, 9, start), *services.procedures(needed, own)]
    run = calls.exported("run", ["i32"] * 9, needed, attributes='"wasm-export-name"="run"')
    program = respelt(emit_procedures(procedures, WASM32.features))
    return "".join([program, calls.FAIL, calls.parallel_loop("i32", _PIECES), POOL, GROWING_ARENA, run])
