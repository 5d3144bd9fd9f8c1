"""Joins a program, its weights and the services that it calls into one ELF object."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...compiler.ir.arithmetic import equal
from ...compiler.ir.dims import MAX_EXTENT, Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.graph import Region
from ...compiler.ir.scalars import Expr, lift
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL
from ...compiler.lowering.records import Record
from ...compiler.lowering.target import Target
from ...runtime.abi import ALIGNMENT, NUMBER_MARK, CallField, Kind, Status, ValueField
from ...runtime.errors import Error, ModelError
from ...runtime.signature import Signature
from ..cpu.target import CpuTarget
from ..llvm.elf import Elf
from ..llvm.functions import emit_procedures
from ..llvm.linker import require_self_contained
from ..llvm.machine_code import compile_object
from . import interface, services
from .budget import Budget
from .interface import Argument
from .services import State, refuse_if

_START, _WEIGHTS = "model.start", "model.weights"


@dataclass(frozen=True)
class BareModel:
    object_file: bytearray
    header: str
    arena_bytes: int | None


def compile_bare(
    graph: Region, signature: Signature, ranges: Mapping[Dim, range], target: Target, prefix: str
) -> BareModel:
    if not isinstance(target, CpuTarget):
        raise Error("a GPU model needs the runtime, so it cannot be an object file; compile it to a .kiln")
    interface.require_plain_tensors(signature)
    program = target.program(graph)
    _require_served(program.entry)
    budget = Budget(graph, program.entry, ranges)
    tensors = [*graph.nodes[0].outputs, *graph.results]
    arguments = interface.arguments_of(signature, [budget.most(value.tensor.size) for value in tensors])

    size = f"i{target.machine.processor.architecture.pointer_bits}"
    types = [size if text.startswith("size_t") else "ptr" for x in arguments for text in x.parameters()]
    types += ["ptr", size, "ptr"]
    start = services.procedure(_START, len(types), lambda k, *words: _start(k, program.entry, arguments, *words))
    source = emit_procedures([start, *services.services()], target.machine.features) + services.SERIAL_LOOP
    # LLVM only reserves the room for the weights, since it would take minutes to parse them.
    source += f"@{_WEIGHTS} = internal constant [{program.weights.size} x i8] zeroinitializer, align {ALIGNMENT}\n"
    object_file = bytearray(compile_object(source + _exported(f"{prefix}_run", types), target.machine.processor))

    require_self_contained(elf := Elf(object_file))
    symbol = elf.symbol(_WEIGHTS)
    program.weights.write(np.frombuffer(object_file, np.uint8)[elf.sections[symbol.section].offset + symbol.offset :])
    header = interface.header(prefix, target.machine.name, arguments, budget.arena_bytes)
    return BareModel(object_file, header, budget.arena_bytes)


def _require_served(entry: ir.Kernel) -> None:
    kernels = {entry, *(s.kernel for s in ir.statements(entry.body) if isinstance(s, ir.Launch))}
    requested = {s.service for kernel in kernels for s in ir.statements(kernel.body) if isinstance(s, ir.Request)}
    if not requested <= services.SERVED:
        raise ModelError(
            "the model uses sequences, strings or a Loop with scan outputs, which need the runtime; compile a .kiln"
        )


def _exported(name: str, types: list[str]) -> str:
    """Puts the call and the table on the stack, so that the object has no data to relocate, and widens the words."""
    lines = [f"%call = alloca [{max(State) + 1} x i64], align 8", f"%table = alloca [{max(services.SERVED) + 1} x ptr]"]
    for service in sorted(services.SERVED):
        lines.append(f"%{service.name} = getelementptr ptr, ptr %table, i32 {service.value}")
        lines.append(f"store ptr @{services.name_of(service)}, ptr %{service.name}")
    for field, pointer in {CallField.TABLE: "%table", CallField.WEIGHTS: f"@{_WEIGHTS}"}.items():
        lines.append(f"%{field.name} = getelementptr i64, ptr %call, i32 {field.value}")
        lines += [
            f"%{field.name}.word = ptrtoint ptr {pointer} to i64",
            f"store i64 %{field.name}.word, ptr %{field.name}",
        ]
    widen = {"ptr": "ptrtoint", "i32": "zext", "i64": "bitcast"}
    lines += [f"%word{n} = {widen[type]} {type} %given{n} to i64" for n, type in enumerate(types)]
    lines += [
        f"call i64 @{_START}(ptr %call, {', '.join(f'i64 %word{n}' for n in range(len(types)))})",
        f"%place = getelementptr i64, ptr %call, i32 {CallField.STATUS.value}",
        "%status = load i32, ptr %place",
        "ret i32 %status",
    ]
    parameters = ", ".join(f"{type} %given{n}" for n, type in enumerate(types))
    return "\n  ".join([f"define dso_local i32 @{name}({parameters}) #0 {{", *lines]) + "\n}\n"


def _start(k: KernelBuilder, entry: ir.Kernel, arguments: list[Argument], *words: Expr) -> int:
    """Describes the typed arguments as the runtime would, and runs the program."""
    *given, arena, arena_bytes, message = words
    padding = -arena & (ALIGNMENT - 1)
    state: dict[int, Expr | int] = {CallField.THREADS: 1, State.MESSAGE: message, State.START: arena + padding}
    state[State.ROOM] = arena_bytes - padding
    for field in (*CallField, *State):
        if field not in (CallField.TABLE, CallField.WEIGHTS):
            k.store(CALL, field, state.get(field, 0))
    refuse_if(k, equal(arena, 0), Status.BAD_INPUT, "the arena is null")

    records = Record(k, k.local("records", DType.i64, len(arguments) * len(ValueField)).address())
    remaining = iter(given)
    for position, argument in enumerate(arguments):
        fields = _describe(k, argument, remaining)
        for part in ValueField:
            records.following(position)[part] = lift(fields.get(part, 0))
    outputs = records.following(sum(argument.is_input for argument in arguments))
    k.emit(ir.Launch(entry, (records.address, outputs.address)))
    return 0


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
