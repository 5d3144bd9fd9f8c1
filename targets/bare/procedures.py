"""What the functions that stand in for the runtime have in common: the words of a call, and how to fail it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum, auto

from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr, lift, make
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL
from ...runtime.abi import ALIGNMENT, NUMBERS_PER_MESSAGE, CallField, Service, Status
from ..llvm.functions import Procedure


class State(IntEnum):
    """The words that follow those of the `kiln_call`. Memory is handed out upwards from START, and USED so far."""

    START = len(CallField)
    ROOM = auto()
    USED = auto()
    FREE_LIST = auto()
    MESSAGE = auto()
    POOL = auto()
    STREAM = auto()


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


def return_if(k: KernelBuilder, condition: Expr) -> None:
    with k.branch(condition):
        k.emit(ir.Return())


def begin_call(k: KernelBuilder, arena: Expr, arena_bytes: Expr, fields: Mapping[int, Expr | int]) -> None:
    """Fills in the call, but for its table. What `fields` leaves out is 0."""
    padding = -arena & (ALIGNMENT - 1)
    words = {**fields, State.START: arena + padding, State.ROOM: arena_bytes - padding}
    for field in (*CallField, *State):
        if field is not CallField.TABLE:
            k.store(CALL, field, words.get(field, 0))
