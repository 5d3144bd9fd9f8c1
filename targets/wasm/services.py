"""Where a module's services differ from an object's: its arena grows with the memory, and holds the outputs too."""

from __future__ import annotations

from ...compiler.ir.arithmetic import equal
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL
from ...compiler.lowering.records import Record
from ...runtime.abi import ALIGNMENT, NUMBER_MARK, WORD_BYTES, Service, Status, StreamField, ValueField
from ..bare.blocks import copy_words
from ..bare.procedures import State, refuse_if, return_if
from ..bare.services import Writer, name_of
from .spelling import CLEAR_BYTES, PAGE_BYTES

MEMORY_BYTES = 2**32 - PAGE_BYTES

# Grows the memory to hold the arena as it would be, if it can. The room that there then is decides.
GROWING_ARENA = f"""
define internal i64 @{name_of(Service.ARENA)}(ptr %call, i64 %size) #0 {{
  %start.place = getelementptr i64, ptr %call, i32 {State.START.value}
  %used.place = getelementptr i64, ptr %call, i32 {State.USED.value}
  %room.place = getelementptr i64, ptr %call, i32 {State.ROOM.value}
  %start = load i64, ptr %start.place
  %used = load i64, ptr %used.place
  %top = add i64 %start, %used
  %taken = add i64 %top, %size
  %end = add i64 %taken, {CLEAR_BYTES + ALIGNMENT}
  %last_page = lshr i64 %end, 16
  %wide_pages = add i64 %last_page, 1
  %pages = trunc i64 %wide_pages to i32
  %present = call i32 @llvm.wasm.memory.size.i32(i32 0)
  %missing = sub i32 %pages, %present
  %is_short = icmp sgt i32 %missing, 0
  %is_possible = icmp ult i64 %end, {MEMORY_BYTES}
  %should_grow = and i1 %is_short, %is_possible
  br i1 %should_grow, label %grow, label %take
grow:
  call i32 @llvm.wasm.memory.grow.i32(i32 0, i32 %missing)
  br label %take
take:
  %now = call i32 @llvm.wasm.memory.size.i32(i32 0)
  %wide_now = zext i32 %now to i64
  %bytes = shl i64 %wide_now, 16
  %usable = sub i64 %bytes, {CLEAR_BYTES}
  %room = sub i64 %usable, %start
  store i64 %room, ptr %room.place
  %address = call i64 @service.take(ptr %call, i64 %size)
  ret i64 %address
}}
"""


def _take(k: KernelBuilder, size: Expr) -> Expr:
    used = k.let(CALL[State.USED])
    needed = k.let(used + ((size + ALIGNMENT - 1) & -ALIGNMENT))
    text = f"the run needs at least {NUMBER_MARK} bytes of memory, which WebAssembly does not grant here"
    refuse_if(k, needed > CALL[State.ROOM], Status.OUT_OF_MEMORY, text, CALL[State.START] + needed)
    k.store(CALL, State.USED, needed)
    return CALL[State.START] + used


def _output(k: KernelBuilder, output: Expr, like: Expr, size: Expr) -> Expr:
    result, tensor = Record(k, output), Record(k, like)
    rank = k.bind(tensor[ValueField.RANK])
    data = k.request(Service.ARENA, size)
    place = k.request(Service.ARENA, rank * WORD_BYTES)
    return_if(k, equal(data, 0) | equal(place, 0))
    dims = k.buffer_at(place, DType.i64)
    with k.loop(0, rank) as axis:
        k.store(dims, axis, tensor.extent(axis))
    result.describe({ValueField.RANK: rank, ValueField.DIMS: place, ValueField.DATA: data})
    return data


def _state(k: KernelBuilder, number: Expr, size: Expr) -> Expr:
    """A stream is its header, and then an address and a room for each other buffer.

    One that must grow moves into the arena, from where the loader takes it after the run.
    """
    entry = k.pointer(k.buffer_at(CALL[State.STREAM], DType.i64), len(StreamField) + 2 * (k.bind(number) - 1))
    address = k.variable(CALL[State.STREAM])
    with k.branch(number > 0):
        with k.branch(equal(entry[0], 0) | (size > entry[1])):
            room = k.let((size + ALIGNMENT) & -ALIGNMENT)
            moved = k.request(Service.ARENA, room)
            return_if(k, equal(moved, 0))
            copy_words(k, entry[0], moved, entry[1] / WORD_BYTES)
            k.store(entry, 0, moved)
            k.store(entry, 1, room)
        k.assign(address, entry[0])
    return address.value


STREAMS: dict[str, Writer | None] = {name_of(Service.STATE): _state}
REPLACEMENTS: dict[str, Writer | None] = {
    name_of(Service.ARENA): None,
    "service.take": _take,
    name_of(Service.OUTPUT): _output,
}
