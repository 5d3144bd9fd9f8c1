"""What stands in for the runtime's table: the same services, over one piece of the caller's memory."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from enum import IntEnum, auto

from ...compiler.ir.arithmetic import equal, where
from ...compiler.ir.dims import MAX_EXTENT
from ...compiler.ir.dtypes import DType
from ...compiler.ir.integers import as_dim
from ...compiler.ir.scalars import Expr, lift, make
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL, Buffer
from ...compiler.lowering.records import Record
from ...runtime.abi import ALIGNMENT, NUMBER_MARK, NUMBERS_PER_MESSAGE, CallField, Service, Status, ValueField
from ..llvm.functions import Procedure

MESSAGE_BYTES = 256
BLOCK_HEADER_BYTES = ALIGNMENT
_LONGEST_NUMBER = 21


class State(IntEnum):
    """The words that follow those of the `kiln_call`. Memory is handed out upwards from START, and USED so far."""

    START = len(CallField)
    ROOM = auto()
    USED = auto()
    SPARES = auto()
    MESSAGE = auto()


class _Block(IntEnum):
    """The words before a block. NEXT links the spare ones."""

    BYTES = -1
    REFERENCES = -2
    NEXT = -3


def procedure(name: str, count: int, write: Callable[..., Expr | int]) -> Procedure:
    """`write` takes a builder and `count` words, and returns the result of reaching its end. A return gives 0."""
    k = KernelBuilder(name)
    parameters = tuple(ir.Variable(f"word{number}", DType.i64) for number in range(count))
    result = lift(write(k, *(parameter.value for parameter in parameters)))
    return Procedure(name, parameters, k.finish().body, result)


def refuse_if(k: KernelBuilder, condition: Expr, status: Status, text: str, *numbers: Expr) -> None:
    with k.branch(condition):
        padding = [lift(0)] * (NUMBERS_PER_MESSAGE - len(numbers))
        k.request(Service.FAIL, status, make("text", DType.i64, attr=text), *numbers, *padding)
        k.emit(ir.Return())


def _return_if(k: KernelBuilder, condition: Expr) -> None:
    with k.branch(condition):
        k.emit(ir.Return())


def _fail(k: KernelBuilder, status: Expr, text: Expr, a: Expr, b: Expr, c: Expr, d: Expr) -> int:
    _return_if(k, ~equal(CALL[CallField.STATUS], Status.OK))
    k.store(CALL, CallField.STATUS, status)
    _return_if(k, equal(CALL[State.MESSAGE], 0))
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


def _allocate(k: KernelBuilder, size: Expr) -> Expr:
    """Takes a spare block of just this size, or else more of the arena."""
    link, block = k.variable(CALL.address(State.SPARES)), k.variable(0)
    with k.repeat(MAX_EXTENT):
        holder = k.buffer_at(link.value, DType.i64)
        k.assign(block, holder[0])
        k.break_if(equal(block.value, 0))
        spare = k.buffer_at(block.value, DType.i64)
        with k.branch(equal(spare[_Block.BYTES], size)):
            k.store(holder, 0, spare[_Block.NEXT])
            k.emit(ir.Break())
        k.assign(link, spare.address(_Block.NEXT))
    with k.branch(equal(block.value, 0)):
        start = k.request(Service.ARENA, size + BLOCK_HEADER_BYTES)
        _return_if(k, equal(start, 0))
        k.assign(block, start + BLOCK_HEADER_BYTES)
    header = k.buffer_at(block.value, DType.i64)
    k.store(header, _Block.BYTES, size)
    k.store(header, _Block.REFERENCES, 1)
    return block.value


def _count_reference(k: KernelBuilder, block: Expr, change: int) -> Buffer:
    _return_if(k, equal(block, 0))
    header = k.buffer_at(block, DType.i64)
    k.store(header, _Block.REFERENCES, header[_Block.REFERENCES] + change)
    return header


def _retain(k: KernelBuilder, block: Expr) -> Expr:
    _count_reference(k, block, 1)
    return block


def _release(k: KernelBuilder, block: Expr) -> int:
    header = _count_reference(k, block, -1)
    with k.branch(equal(header[_Block.REFERENCES], 0)):
        k.store(header, _Block.NEXT, CALL[State.SPARES])
        k.store(CALL, State.SPARES, block)
    return 0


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


_WRITERS: dict[Service, Callable[..., Expr | int]] = {
    Service.FAIL: _fail,
    Service.ARENA: _arena,
    Service.ALLOCATE: _allocate,
    Service.RETAIN: _retain,
    Service.RELEASE: _release,
    Service.OUTPUT: _output,
    Service.POLL: lambda k: 0,  # Nothing can cancel it.
    Service.BLAME: lambda k, origin: 0,
}
SERVED = {Service.PARALLEL, *_WRITERS}

# Kernels cannot call through a pointer, so this one is written in LLVM's own language.
SERIAL_LOOP = """
define internal i64 @service.parallel(ptr %call, i64 %task, i64 %closure, i64 %count, i64 %cost) #0 {
  %function = inttoptr i64 %task to ptr
  call void %function(ptr %call, i64 %closure, i64 0, i64 %count, i64 0)
  ret i64 0
}
"""


def name_of(service: Service) -> str:
    return f"service.{service.name.lower()}"


def services() -> list[Procedure]:
    return [
        procedure(name_of(service), len(inspect.signature(write).parameters) - 1, write)
        for service, write in _WRITERS.items()
    ]
