"""A stream's state in the host program. Whoever runs the model supplies only numbered buffers, and counts the runs.

Buffer 0 is the header, buffer 1 a table, and then each slot has two. The table has a record for each slot, twice
over: a run reads one half and writes the other, and the count of runs says which. So a run counts only if it succeeds.
"""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

from ...runtime.abi import WORD_BYTES, Service, StreamField
from ...runtime.signature import Port
from ..ir import dims as d
from ..ir.arithmetic import equal, maximum, minimum, where
from ..ir.control import Inputs
from ..ir.dims import Dim, Shape
from ..ir.dtypes import DType
from ..ir.graph import Node, Value
from ..ir.indexing import replaced
from ..ir.scalars import Expr, lift
from ..ir.state import CAPACITY_STEP, Append, Close, Open, Replace, Slot, StreamInputs
from ..ir.types import TensorType
from ..kernel.ir import Buffer, Return
from .blocks import write_block
from .caches import RaggedRows, append_ragged, spread_rows
from .memory import Place

if TYPE_CHECKING:
    from .host import Host

_HEADER, _TABLE, _FIRST_SLOT = range(3)


class _Field(IntEnum):
    """The words of a record. A cache has its extent in LENGTH; all the other extents start at EXTENTS."""

    SIDE = 0  # Which of the slot's two buffers it is in.
    CAPACITY = 1
    LENGTH = 2
    EXTENTS = 3


def fed_ports(entry: Inputs) -> tuple[Port, ...]:
    """Those that the caller gives."""
    return entry.ports[: len(entry.ports) - len(entry.slots)] if isinstance(entry, StreamInputs) else entry.ports


class State:
    """Binds the extents of the state, after those of the other inputs. Caches have the first slots."""

    def __init__(self, host: Host, entry: StreamInputs) -> None:
        self._host = host
        self._k = k = host.k
        self._entry = entry
        self._caches = sum(slot.axis is not None for slot in entry.slots)
        self._width = _Field.EXTENTS + max(len(slot.initial) for slot in entry.slots)
        self._in_place: set[tuple[Slot, Value]] = set()

        half = self._width * len(entry.slots)
        self._header = self._words(_HEADER, len(StreamField))
        table = self._words(_TABLE, 2 * half)
        self._is_new = k.let(equal(self._header[StreamField.RUNS], 0))
        self._parity = k.bind(self._header[StreamField.RUNS] & 1)
        self._now = k.pointer(table, self._parity * half)
        self._next = k.pointer(table, (1 - self._parity) * half)
        with k.branch(self._is_new):
            self._begin(half)
        self._apply_truncation()
        with k.loop(0, half) as word:
            k.store(self._next, word, self._now[word])
        self._bind_extents()

    def _begin(self, words: int) -> None:
        with self._k.loop(0, words) as word:
            self._k.store(self._now, word, 0)
        for slot in self._entry.slots:
            for axis, extent in enumerate(slot.initial):
                if extent and isinstance(self._port(slot).dims[axis], str):  # type: ignore[index]
                    value = extent if isinstance(extent, int) else extent.dim
                    self._k.store(self._now, self._extent_word(slot, axis), value)

    def _apply_truncation(self) -> None:
        with self._k.loop(0, self._caches) as number:
            word = number * self._width + _Field.LENGTH
            self._k.store(self._now, word, minimum(self._now[word], self._header[StreamField.LENGTH + self._parity]))

    def _bind_extents(self) -> None:
        words = [
            self._extent_word(slot, axis)
            for slot in self._entry.slots
            for axis, declared in enumerate(self._port(slot).dims or ())
            if isinstance(declared, str)
        ]
        symbols = self._entry.symbols[len(self._entry.symbols) - len(words) :]
        for symbol, word in zip(symbols, words, strict=True):
            self._host.let(symbol, self._now[word])

    def _port(self, slot: Slot) -> Port:
        return self._entry.ports[slot.number - len(self._entry.slots)]

    def _word(self, slot: Slot, field: int) -> int:
        return slot.number * self._width + field

    def _extent_word(self, slot: Slot, axis: int) -> int:
        return self._word(slot, _Field.LENGTH if axis == slot.axis else _Field.EXTENTS + axis)

    def _words(self, number: int, count: int) -> Buffer:
        address = self._k.request(Service.STATE, number, count * WORD_BYTES)
        self._leave_if_null(address)
        return self._k.buffer_at(address, DType.i64)

    def _leave_if_null(self, address: Expr) -> None:
        with self._k.branch(equal(address, 0)):
            self._k.emit(Return())

    def _slot_buffer(self, slot: Slot, records: Buffer, type: TensorType) -> Expr:
        self._host.memory.require_sane(type.shape)
        # Its bounds tell an object file which buffers to make room for.
        side = self._k.position(records[self._word(slot, _Field.SIDE)], d.dim(2)) if slot.is_replaced else d.ZERO
        address = self._host.device.state(self._k, _FIRST_SLOT + 2 * slot.number + side, type.bytes)
        self._leave_if_null(address)
        return address

    def lower(self, node: Node) -> None:
        match node.primitive:
            case Open(slot, type, None):
                address = self._slot_buffer(slot, self._now, type)
                with self._k.branch(self._is_new):
                    write_block(self._host, type.dtype, None, address, d.dim(1), type.size, type.size)
                self._host.places[node.output] = Place(address)
            case Open() as primitive:
                self._host.places[node.output] = Place(self._open_cache(primitive))
            case Append(slot, length):
                self._append(slot, length, *node.inputs)
                self._host.places[node.output] = self._host.place(node.inputs[0])
            case Replace(slot) if (slot, node.inputs[0]) not in self._in_place:
                x = node.inputs[0]
                address, capacity = self._other_side(slot, x.tensor)
                rows, columns = _as_matrix(x.shape, slot.axis or 0)
                pitch = columns if slot.axis is None else capacity * d.product(x.shape[slot.axis + 1 :])
                write_block(self._host, x.dtype, self._host.place(x).address, address, rows, columns, pitch)
            case Close():
                self._close()

    def place_for(self, value: Value) -> Place | None:
        """Where to compute a value that replaces a slot, so that it need not be copied there."""
        for user in value.uses:
            if isinstance(user.primitive, Replace) and user.primitive.is_only:
                self._in_place.add((user.primitive.slot, value))
                return Place(self._other_side(user.primitive.slot, value.tensor)[0])
        return None

    def _open_cache(self, primitive: Open) -> Expr:
        k, slot, type = self._k, primitive.slot, primitive.type
        assert slot.axis is not None and primitive.capacity and primitive.needed is not None
        word = self._word(slot, _Field.CAPACITY)
        old = k.let(self._now[word])
        self._host.let(primitive.capacity, where(old < primitive.needed, lift(_roomy(primitive.needed, slot)), old))
        address = self._slot_buffer(slot, self._now, type)
        with k.branch(old < primitive.capacity.dim):
            position_bytes = d.product(type.shape[slot.axis + 1 :]) * type.dtype.bytes
            used = self._now[self._word(slot, _Field.LENGTH)] * position_bytes
            pitches = old * position_bytes, lift(primitive.capacity.dim * position_bytes)
            spread_rows(self._host, address, d.product(type.shape[: slot.axis]), used, *pitches)
            # The contents have moved, whatever becomes of this run.
            for records in (self._now, self._next):
                k.store(records, word, primitive.capacity.dim)
        return address

    def _append(self, slot: Slot, length: Dim, buffer: Value, new: Value, starts: Value | None = None) -> None:
        k, host, dtype = self._k, self._host, buffer.dtype
        assert slot.axis is not None
        rows, columns = _as_matrix(new.shape, slot.axis)
        step, pitch = buffer.strides[slot.axis], _as_matrix(buffer.shape, slot.axis)[1]
        source, target = host.place(new).address, host.place(buffer).address
        k.store(self._next, self._word(slot, _Field.LENGTH), length + new.shape[slot.axis])
        if starts is None:
            write_block(host, dtype, source, target + length * step * dtype.bytes, rows, columns, pitch)
            return
        heads, end = d.product(new.shape[1 : slot.axis]), length * step + columns
        layout = RaggedRows(rows, heads, columns, pitch, step, end)
        append_ragged(host, dtype, source, host.place(starts).address, target, layout)

    def _other_side(self, slot: Slot, type: TensorType) -> tuple[Expr, Dim]:
        """Describes the next contents of a slot. Returns where they go, and the capacity that a cache has there."""
        k, side = self._k, self._word(slot, _Field.SIDE)
        k.store(self._next, side, 1 - self._now[side])
        for axis, extent in enumerate(type.shape):
            if isinstance(self._port(slot).dims[axis], str):  # type: ignore[index]
                k.store(self._next, self._extent_word(slot, axis), extent)
        capacity = d.ZERO
        if slot.axis is not None:
            capacity = k.bind(d.round_up(type.shape[slot.axis], CAPACITY_STEP), "capacity")
            k.store(self._next, self._word(slot, _Field.CAPACITY), capacity)
            type = TensorType(type.dtype, replaced(type.shape, slot.axis, capacity))
        return self._slot_buffer(slot, self._next, type), capacity

    def _close(self) -> None:
        k = self._k
        longest = k.variable(0)
        shortest = k.variable(d.MAX_EXTENT)
        with k.loop(0, self._caches) as number:
            length = self._next[number * self._width + _Field.LENGTH]
            k.assign(longest, maximum(longest.value, length))
            k.assign(shortest, minimum(shortest.value, length))
        k.store(self._header, StreamField.LENGTH + 1 - self._parity, longest.value)
        can_truncate = equal(longest.value, shortest.value) if self._entry.can_truncate else lift(0)
        k.store(self._header, StreamField.CAN_TRUNCATE + 1 - self._parity, can_truncate)


def _as_matrix(shape: Shape, axis: int) -> tuple[Dim, Dim]:
    return d.product(shape[:axis]), d.product(shape[axis:])


def _roomy(needed: Dim, slot: Slot) -> Dim:
    """Half as much again, so that growing costs each position a constant time."""
    return d.round_up(d.minimum(needed + needed // 2, slot.most), CAPACITY_STEP)
