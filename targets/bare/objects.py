"""Joins a program, its weights and the services that it calls into one object file."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...compiler.ir.arithmetic import clip, equal
from ...compiler.ir.control import Inputs
from ...compiler.ir.dims import MAX_EXTENT, Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.graph import Region
from ...compiler.ir.scalars import Expr, lift
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.lowering.records import Record
from ...compiler.lowering.target import Target
from ...compiler.lowering.weights import Weights
from ...runtime.abi import ALIGNMENT, NUMBER_MARK, CallField, Kind, Service, Status, ValueField
from ...runtime.errors import Error
from ...runtime.signature import Signature
from ..cpu.target import CpuTarget
from ..llvm.elf import Elf
from ..llvm.functions import emit_procedures
from ..llvm.machine_code import Processor, compile_with_frames
from ..llvm.object_formats import ELF
from ..llvm.relocations import LinkError
from . import calls, interface, services
from .budget import Budget, round_blocks_to_bounds, round_blocks_to_powers_of_two
from .cpu_checks import cpu_check
from .interface import Argument
from .procedures import State, begin_call, procedure, refuse_if
from .stack import stack_bytes
from .state import StateLayout, count_the_run
from .systems import System

_WEIGHTS = "model.weights"
# The header has the size of an arena for each of these.
_THREAD_COUNTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class BareModel:
    """`code_bytes` counts the constants of the code too. It is known only of ELF. `peak` names a layer."""

    object_file: bytearray
    header: str
    arena_bytes: int | None
    stack_bytes: int
    weight_bytes: int
    code_bytes: int | None
    peak: str

    @property
    def flash_bytes(self) -> int:
        return len(self.object_file) if self.code_bytes is None else self.weight_bytes + self.code_bytes


def compile_bare(
    graph: Region, signature: Signature, ranges: Mapping[Dim, range], target: Target, prefix: str, system: System
) -> BareModel:
    if not isinstance(target, CpuTarget):
        raise Error("a GPU model needs the runtime, so it cannot be an object file; compile it to a .kiln")
    machine = target.machine
    abi = system.abi(machine)
    interface.require_plain_tensors(signature, "an object file")
    program = target.program(graph)

    thread_counts = _THREAD_COUNTS if target.has_threads else (1,)
    budgets = [Budget(graph, program.entry, ranges, threads) for threads in thread_counts]
    arenas = {budget.threads: budget.arena_bytes for budget in budgets if budget.arena_bytes}
    if len(arenas) == len(budgets):
        round_blocks_to_bounds(budgets)
    else:
        round_blocks_to_powers_of_two(budgets[0])
        arenas = {}
    state = StateLayout(budgets[-1], _open_dims(graph, ranges)) if budgets[-1].state_buffers else None
    tensors = [*graph.nodes[0].outputs[: len(signature.inputs)], *graph.results]
    arguments = interface.arguments_of(signature, [budgets[0].most(value.tensor.size) for value in tensors])

    source = abi.conforming(_source(program.entry, target, arguments, prefix, state))
    object_file, frames = _with_weights(source, system.processor(machine), program.weights)
    system.object_format.mend(object_file)
    if undefined := [name for name in system.object_format.undefined(object_file) if name not in abi.library]:
        raise LinkError(f"the code calls {', '.join(undefined)}, which nothing defines")
    stack = max(stack_bytes(source, frames, name) for name in (f"{prefix}_run", f"{prefix}_run_on") if name in frames)
    facts = interface.Facts(f"{machine.name} and {system.name}", arenas, thread_counts[-1], stack, state)
    header = interface.header(prefix, arguments, facts, cpu_check(prefix, machine, system))
    weight_bytes = program.weights.size
    code_bytes = Elf(object_file).loaded_bytes - weight_bytes if system.object_format is ELF else None
    peak = program.arena.origin_of_peak()
    return BareModel(object_file, header, arenas.get(1), stack, weight_bytes, code_bytes, peak)


def _open_dims(graph: Region, ranges: Mapping[Dim, range]) -> list[str]:
    """The names of those that have no bound."""
    entry = graph.nodes[0]
    assert isinstance(entry.primitive, Inputs)
    names = (
        name
        for port, value in zip(entry.primitive.ports, entry.outputs, strict=True)
        for name, extent in zip(port.dims or (), value.shape, strict=True)
        if isinstance(name, str) and extent not in ranges
    )
    return list(dict.fromkeys(names))


def _source(
    entry: ir.Kernel, target: CpuTarget, arguments: list[Argument], prefix: str, state: StateLayout | None
) -> str:
    machine = target.machine
    size = f"i{machine.processor.architecture.pointer_bits}"
    types = [size if text.startswith("size_t") else "ptr" for x in arguments for text in x.parameters()]
    types = [*(["ptr"] if state else []), *types, "ptr", size, "ptr"]

    def start(k: KernelBuilder, weights: Expr, pool: Expr, *words: Expr) -> int:
        *given, arena, arena_bytes, message = words
        threads = k.variable(1)
        with k.branch(~equal(pool, 0)):
            offered = k.buffer_at(pool, DType[f"u{size[1:]}"])[0]
            k.assign(threads, clip(offered, 1, _THREAD_COUNTS[-1]).cast(DType.i64))
        fields: dict[int, Expr | int] = {CallField.WEIGHTS: weights, CallField.THREADS: threads.value}
        if state:
            fields[State.STREAM] = given.pop(0)
        begin_call(k, arena, arena_bytes, fields | {State.MESSAGE: message, State.POOL: pool})
        refuse_if(k, equal(arena, 0), Status.BAD_INPUT, "the arena is null")
        if state:
            refuse_if(k, equal(ir.CALL[State.STREAM], 0), Status.BAD_INPUT, "the state is null")
        _launch(k, entry, arguments, given)
        if state:
            count_the_run(k)
        return 0

    needed = [service for service in services.needed_by(entry) if target.has_threads or service is not Service.PARALLEL]
    own = {services.name_of(Service.STATE): state.buffer} if state else {}
    procedures = [procedure(calls.START, 2 + len(types), start), *services.procedures(needed, own)]
    parts = [
        emit_procedures(procedures, machine.features),
        calls.FAIL,
        calls.exported(f"{prefix}_run", types, needed, [f"@{_WEIGHTS}", "null"]),
    ]
    if target.has_threads:
        run_on = calls.exported(f"{prefix}_run_on", ["ptr", *types], needed, [f"@{_WEIGHTS}"])
        parts += [calls.parallel_loop(size), calls.callers_pool(size), run_on]
    return "".join(parts)


def _with_weights(source: str, processor: Processor, weights: Weights) -> tuple[bytearray, dict[str, int]]:
    """LLVM would take minutes to parse them, so it only reserves their room, which starts with a mark."""
    mark = hashlib.sha256(source.encode()).hexdigest()[:32]
    rest = f"[{max(weights.size - len(mark), 0)} x i8]"
    contents = f'{{[{len(mark)} x i8], {rest}}} {{[{len(mark)} x i8] c"{mark}", {rest} zeroinitializer}}'
    source += f"@{_WEIGHTS} = internal constant {contents}, align {ALIGNMENT}\n"
    code, frames = compile_with_frames(source, processor)
    object_file = bytearray(code)
    room = np.frombuffer(object_file, np.uint8)[code.index(mark.encode()) :]
    room[: len(mark)] = 0
    weights.write(room)
    return object_file, frames


def _launch(k: KernelBuilder, entry: ir.Kernel, arguments: list[Argument], given: list[Expr]) -> None:
    """Describes the typed arguments as the runtime would, and runs the program."""
    records = Record(k, k.local("records", DType.i64, len(arguments) * len(ValueField)).address())
    remaining = iter(given)
    for position, argument in enumerate(arguments):
        fields = _describe(k, argument, remaining)
        for part in ValueField:
            records.following(position)[part] = lift(fields.get(part, 0))
    outputs = records.following(sum(argument.is_input for argument in arguments))
    k.emit(ir.Launch(entry, (records.address, outputs.address)))


def _describe(k: KernelBuilder, argument: Argument, words: Iterator[Expr]) -> dict[ValueField, Expr | int]:
    port, data = argument.port, next(words)
    refuse_if(k, equal(data, 0), Status.BAD_INPUT, f"{argument.name} is null")
    if not argument.is_input:
        elements = next(words) if argument.is_open else lift(math.prod(map(int, argument.dims)))
        capacity = elements.apply("min", elements.cast(DType.u64), 2**56).cast(DType.i64) * port.dtype.itemsize
        return {
            ValueField.DATA: data,
            ValueField.CAPACITY: capacity,
            ValueField.DIMS: next(words) if argument.is_open else 0,
        }

    if argument.is_open:
        dims = k.buffer_at(next(words), DType.i64)
        refuse_if(k, equal(dims.address(), 0), Status.BAD_INPUT, f"{argument.name}_dims is null")
        with k.loop(0, len(argument.dims)) as axis:
            text = f"{argument.name} has an extent of {NUMBER_MARK}"
            refuse_if(k, dims[axis].cast(DType.u64) > MAX_EXTENT, Status.BAD_INPUT, text, dims[axis])
    else:
        dims = k.local("dims", DType.i64, len(argument.dims))
        for position, extent in enumerate(argument.dims):
            k.store(dims, position, int(extent))
    return {
        ValueField.KIND: Kind.TENSOR,
        ValueField.DTYPE: port.dtype_code,
        ValueField.RANK: len(argument.dims),
        ValueField.DIMS: dims.address(),
        ValueField.DATA: data,
    }
