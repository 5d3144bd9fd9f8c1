"""What stands in for the runtime's table: the same services, over one piece of the caller's memory."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping

from ...compiler.ir.arithmetic import equal, where
from ...compiler.ir.dtypes import DType
from ...compiler.ir.integers import as_dim
from ...compiler.ir.scalars import Expr, lift
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL, Buffer
from ...compiler.lowering.records import Record
from ...runtime.abi import ALIGNMENT, NUMBER_MARK, Service, Status, ValueField
from ...runtime.errors import ModelError
from ..llvm.functions import Procedure
from . import blocks
from .procedures import State, procedure, refuse_if, return_if

MESSAGE_BYTES = 256
_LONGEST_NUMBER = 21


def _message(k: KernelBuilder, text: Expr, a: Expr, b: Expr, c: Expr, d: Expr) -> int:
    return_if(k, equal(CALL[State.MESSAGE], 0))
    source, message = k.buffer_at(text, DType.u8), k.buffer_at(CALL[State.MESSAGE], DType.u8)
    numbers, length = [k.variable(number) for number in (a, b, c, d)], k.variable(0)
    with k.repeat(MESSAGE_BYTES) as position:
        k.break_if(equal(source[position], 0) | (length.value >= MESSAGE_BYTES - _LONGEST_NUMBER))
        for is_number in k.either(equal(source[position], ord(NUMBER_MARK))):
            if is_number:
                _append_number(k, message, length, numbers[0].value)
                for number, following in itertools.pairwise(numbers):
                    k.assign(number, following.value)
            else:
                _append(k, message, length, source[position])
    _append(k, message, length, ord("\0"))
    return 0


def _append(k: KernelBuilder, message: Buffer, length: ir.Variable, letter: Expr | int) -> None:
    k.store(k.buffer_at(message.address() + length.value, DType.u8), 0, letter)
    k.assign(length, length.value + 1)


def _append_number(k: KernelBuilder, message: Buffer, length: ir.Variable, number: Expr) -> None:
    with k.branch(number < 0):
        _append(k, message, length, ord("-"))
    rest, unit = k.variable(abs(number).cast(DType.u64)), k.variable(lift(10**18, DType.u64))
    size = k.let(rest.value)
    with k.repeat(19):
        digit = k.let(rest.value / unit.value)
        with k.branch((size >= unit.value) | equal(unit.value, 1)):
            _append(k, message, length, digit + ord("0"))
        k.assign(rest, rest.value - digit * unit.value)
        k.assign(unit, unit.value / 10)


def _arena(k: KernelBuilder, size: Expr) -> Expr:
    used = k.let(CALL[State.USED])
    needed = k.let(used + ((size + ALIGNMENT - 1) & -ALIGNMENT))
    text = f"the arena is too small: the run needs at least {NUMBER_MARK} bytes"
    refuse_if(k, needed > CALL[State.ROOM], Status.OUT_OF_MEMORY, text, needed + ALIGNMENT)
    k.store(CALL, State.USED, needed)
    return CALL[State.START] + used


def _output(k: KernelBuilder, output: Expr, like: Expr, size: Expr) -> Expr:
    """The dims go where the output's point, if they do, even when the buffer is too small for them."""
    offer, tensor = Record(k, output), Record(k, like)
    rank = k.bind(as_dim(where(equal(offer[ValueField.DIMS], 0), 0, tensor[ValueField.RANK])))
    dims, extents = (k.buffer_at(record[ValueField.DIMS], DType.i64) for record in (offer, tensor))
    with k.loop(0, rank) as axis:
        k.store(dims, axis, extents[axis])
    text = f"an output needs {NUMBER_MARK} bytes, but its buffer holds {NUMBER_MARK}"
    capacity = offer[ValueField.CAPACITY]
    refuse_if(k, size > capacity, Status.BUFFER_TOO_SMALL, text, size, capacity)
    return offer[ValueField.DATA]


Writer = Callable[..., Expr | int]
_WRITERS: dict[Service, Writer] = {
    Service.ARENA: _arena,
    Service.ALLOCATE: blocks.allocate,
    Service.RETAIN: blocks.retain,
    Service.RELEASE: blocks.release,
    Service.OUTPUT: _output,
    Service.SPLICE: blocks.splice,
    Service.POLL: lambda k: 0,  # Nothing can cancel it.
    Service.BLAME: lambda k, origin: 0,
}
_ALWAYS = {Service.PARALLEL, Service.FAIL, Service.ARENA}
_FOR_SEQUENCES = {Service.ALLOCATE, Service.RETAIN, Service.RELEASE}


def name_of(service: Service) -> str:
    return f"service.{service.name.lower()}"


def needed_by(entry: ir.Kernel) -> list[Service]:
    kernels = {entry, *(s.kernel for s in ir.statements(entry.body) if isinstance(s, ir.Launch))}
    requested = {s.service for kernel in kernels for s in ir.statements(kernel.body) if isinstance(s, ir.Request)}
    if not requested <= {*_ALWAYS, *_WRITERS, Service.STATE}:
        raise ModelError("the model uses strings, which need the runtime; compile a .kiln")
    return sorted(_ALWAYS | requested | (_FOR_SEQUENCES if Service.SPLICE in requested else set()))


def procedures(needed: Iterable[Service], replacements: Mapping[str, Writer | None] | None = None) -> list[Procedure]:
    """But for the two in `calls.py`. The `replacements` are by name, and None leaves one out."""
    writers = {name_of(service): _WRITERS.get(service) for service in needed} | {"service.message": _message}
    return [
        procedure(name, len(inspect.signature(write).parameters) - 1, write)
        for name, write in {**writers, **(replacements or {})}.items()
        if write
    ]
