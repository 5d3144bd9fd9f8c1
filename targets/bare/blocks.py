"""Counted blocks inside the arena, and the sequences that are made of them."""

from __future__ import annotations

from enum import IntEnum

from ...compiler.ir.arithmetic import equal, maximum, where
from ...compiler.ir.dims import MAX_EXTENT
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr, lift
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL, Buffer
from ...compiler.lowering.records import Record
from ...runtime.abi import ALIGNMENT, WORD_BYTES, Kind, Service, ValueField
from .procedures import State, return_if

BLOCK_HEADER_BYTES = ALIGNMENT


class _Block(IntEnum):
    """The words before a block. It has a reference on the block HELD, and on those of its ITEMS if it is a sequence.

    NEXT links the free list, and the blocks that are about to join it.
    """

    BYTES = -1
    REFERENCES = -2
    NEXT = -3
    HELD = -4
    ITEMS = -5


def allocate(k: KernelBuilder, size: Expr) -> Expr:
    """Takes a free block of just this size, or else more of the arena."""
    link = k.variable(CALL.address(State.FREE_LIST))
    block = k.variable(0)
    with k.repeat(MAX_EXTENT):
        holder = k.buffer_at(link.value, DType.i64)
        k.assign(block, holder[0])
        k.break_if(equal(block.value, 0))
        free = k.buffer_at(block.value, DType.i64)
        with k.branch(equal(free[_Block.BYTES], size)):
            k.store(holder, 0, free[_Block.NEXT])
            k.emit(ir.Break())
        k.assign(link, free.address(_Block.NEXT))
    with k.branch(equal(block.value, 0)):
        start = k.request(Service.ARENA, size + BLOCK_HEADER_BYTES)
        return_if(k, equal(start, 0))
        k.assign(block, start + BLOCK_HEADER_BYTES)
    header = k.buffer_at(block.value, DType.i64)
    k.store(header, _Block.BYTES, size)
    k.store(header, _Block.REFERENCES, 1)
    k.store(header, _Block.HELD, 0)
    k.store(header, _Block.ITEMS, 0)
    return block.value


def retain(k: KernelBuilder, block: Expr) -> Expr:
    return_if(k, equal(block, 0))
    header = k.buffer_at(block, DType.i64)
    k.store(header, _Block.REFERENCES, header[_Block.REFERENCES] + 1)
    return block


def release(k: KernelBuilder, block: Expr) -> int:
    """By a list of the blocks that have died, since a recursion would leave the stack without a bound."""
    dead = k.variable(0)

    def drop(other: Expr) -> None:
        header = k.buffer_at(other, DType.i64)
        with k.branch(~equal(header.address(), 0)):
            k.store(header, _Block.REFERENCES, header[_Block.REFERENCES] - 1)
            with k.branch(equal(header[_Block.REFERENCES], 0)):
                k.store(header, _Block.NEXT, dead.value)
                k.assign(dead, header.address())

    drop(block)
    with k.repeat(MAX_EXTENT):
        k.break_if(equal(dead.value, 0))
        header = k.buffer_at(dead.value, DType.i64)
        k.assign(dead, header[_Block.NEXT])
        drop(header[_Block.HELD])
        with k.loop(0, k.bind(header[_Block.ITEMS])) as position:
            drop(Record(k, header.address()).following(1 + position)[ValueField.OWNER])
        k.store(header, _Block.NEXT, CALL[State.FREE_LIST])
        k.store(CALL, State.FREE_LIST, header.address())
    return 0


def _new_block(k: KernelBuilder, size: Expr) -> Buffer:
    block = k.request(Service.ALLOCATE, power_of_two_from(size))
    return_if(k, equal(block, 0))
    return k.buffer_at(block, DType.i64)


def copy_words(k: KernelBuilder, source: Expr, target: Expr, count: Expr | int) -> None:
    old, new = k.buffer_at(source, DType.i64), k.buffer_at(target, DType.i64)
    with k.loop(0, k.bind(lift(count))) as word:
        k.store(new, word, old[word])


def splice(k: KernelBuilder, source: Expr, owner: Expr, position: Expr, erase: Expr, item: Expr) -> Expr:
    """As the runtime's abi.h has it. A sequence's items follow its own record."""
    old = Record(k, source)
    words = len(ValueField)
    count = k.variable(0)
    dtype = k.variable(0)
    is_private = k.variable(lift(False, DType.bool))
    with k.branch(~equal(source, 0)):
        k.assign(count, old[ValueField.RANK])
        k.assign(dtype, old[ValueField.DTYPE])
    room = k.let((count.value + 2) * words * WORD_BYTES)
    with k.branch(~equal(owner, 0) & equal(owner, source)):
        header = k.buffer_at(owner, DType.i64)
        k.assign(is_private, equal(header[_Block.REFERENCES], 1) & (header[_Block.BYTES] >= room))

    # Only a sequence that nothing else sees is changed where it is, which makes appending in a loop linear.
    block = k.variable(owner)
    new = Record(k, block.value)
    with k.branch(~is_private.value):
        k.assign(block, _new_block(k, room).address())
        with k.loop(0, k.bind(count.value)) as number:
            copy_words(k, old.item(number).address, new.following(1 + number).address, words)
            k.request(Service.RETAIN, old.item(number)[ValueField.OWNER])
        k.request(Service.RELEASE, owner)

    place = new.following(1 + k.bind(position))
    with k.loop(0, k.bind(erase)) as number:
        k.request(Service.RELEASE, place.following(number)[ValueField.OWNER])
    inserted = k.let((~equal(item, 0)).cast(DType.i64))
    later = k.bind(count.value - position - erase)
    with k.loop(0, later) as step:
        moved = k.bind(where(inserted > erase, lift(later - 1 - step), lift(step)))
        before = place.following(k.bind(erase) + moved)
        after = place.following(k.bind(inserted) + moved)
        copy_words(k, before.address, after.address, words)

    with k.branch(~equal(item, 0)):
        copy_words(k, item, place.address, words)
        dims = _new_block(k, place[ValueField.RANK] * WORD_BYTES)
        copy_words(k, place[ValueField.DIMS], dims.address(), place[ValueField.RANK])
        k.store(dims, _Block.HELD, k.request(Service.RETAIN, place[ValueField.OWNER]))
        place[ValueField.DIMS] = place[ValueField.OWNER] = dims.address()
        k.assign(dtype, place[ValueField.DTYPE])
    total = k.let(count.value + inserted - erase)
    k.store(k.buffer_at(block.value, DType.i64), _Block.ITEMS, total)
    fields = {ValueField.DTYPE: dtype.value, ValueField.RANK: total, ValueField.DATA: new.following(1).address}
    new.describe({ValueField.KIND: Kind.SEQUENCE, ValueField.OWNER: block.value, **fields})
    return block.value


def power_of_two_from(size: Expr) -> Expr:
    smeared = maximum(size, 1) - 1
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> shift)
    return smeared + 1
