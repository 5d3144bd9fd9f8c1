"""Reading and making strings in a kernel. `ir.strings` says how they are stored."""

from __future__ import annotations

from dataclasses import dataclass

from ...runtime.abi import Service
from ..ir import dims as d
from ..ir.arithmetic import equal, where
from ..ir.dims import Dim, DimLike
from ..ir.dtypes import DType
from ..ir.integers import as_dim
from ..ir.scalars import Expr, Message, lift, when
from ..ir.strings import RECORD_BYTES
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer

_REPLACEMENT = 0xFFFD


@dataclass(frozen=True)
class Text:
    k: KernelBuilder
    bytes: Buffer
    length: Dim

    @staticmethod
    def behind(k: KernelBuilder, handle: Expr) -> Text:
        address = k.let(handle.cast(DType.i64))
        record = k.buffer_at(address, DType.i64)
        offset, length = (when(equal(address, 0), lift(0), record[field]) for field in (0, 1))
        return Text(k, k.buffer_at(address + offset, DType.u8), count_of(k, length))

    def part(self, start: Dim, end: Dim) -> Text:
        return Text(self.k, self.k.pointer(self.bytes, start), count_of(self.k, lift(end - start)))

    def compare(self, other: Text) -> Expr:
        """Negative, zero or positive, in the order of the code points."""
        k = self.k
        order = k.variable(lift(self.length - other.length), hint="order")
        with k.repeat(d.minimum(self.length, other.length)) as i:
            difference = k.let(self.bytes[i].cast(DType.i64) - other.bytes[i].cast(DType.i64))
            with k.branch(~equal(difference, 0)):
                k.assign(order, difference)
                k.break_if(d.dim(1))
        return order.value

    def equals(self, other: Text) -> Expr:
        same = self.k.variable(lift(False, DType.bool), hint="same")
        with self.k.branch(d.equal(self.length, other.length)):
            self.k.assign(same, equal(self.compare(other), 0))
        return same.value

    def copy_to(self, target: Buffer, start: DimLike = 0) -> None:
        with self.k.loop(0, self.length) as i:
            self.k.store(target, start + i, self.bytes[i])

    def character(self, position: Dim) -> tuple[Expr, Dim]:
        """The code point that starts at a position before the end, and how many bytes it takes."""
        k = self.k
        code, size = k.variable(self.bytes[position].cast(DType.i64), hint="code"), k.variable(1, hint="size")
        with k.branch(code.value >= 0x80):
            wanted = k.bind(where(code.value < 0xE0, lift(2), where(code.value < 0xF0, lift(3), 4)))
            for is_whole in k.either((code.value >= 0xC0) & d.at_most(position + wanted, self.length)):
                k.assign(code, code.value & (lift(0x7F) >> wanted) if is_whole else _REPLACEMENT)
                if is_whole:
                    k.assign(size, wanted)
                    with k.loop(1, wanted) as i:
                        k.assign(code, (code.value << 6) | (self.bytes[position + i] & 0x3F).cast(DType.i64))
        return code.value, k.bind(size.value)

    def characters(self) -> Expr:
        count = self.k.variable(0, hint="characters")
        with self.k.loop(0, self.length) as i:
            self.k.assign(count, count.value + (~equal(self.bytes[i] & 0xC0, 0x80)).cast(DType.i64))
        return count.value


def count_of(k: KernelBuilder, value: Expr) -> Dim:
    return k.bind(d.clamp(as_dim(value), 0, d.MAX_EXTENT))


def total_length(k: KernelBuilder, handles: Buffer, count: Dim) -> Expr:
    total = k.variable(0, hint="total")
    with k.loop(0, count) as i:
        k.assign(total, total.value + Text.behind(k, handles[i]).length)
    return total.value


def put_character(k: KernelBuilder, target: Buffer, position: Dim, code: Expr) -> Dim:
    """Writes UTF-8, and returns how many bytes."""
    size = k.bind(sum((code >= limit).cast(DType.i64) for limit in (0x80, 0x800, 0x10000)) + lift(1))
    marker = where(code < 0x80, lift(0), lift(0xF00) >> size)
    k.store(target, position, marker | (code >> 6 * (size - 1)))
    with k.loop(1, size) as i:
        k.store(target, position + i, ((code >> 6 * (size - 1 - i)) & 0x3F) | 0x80)
    return size


class NewStrings:
    """Room for `count` strings, and for `size` bytes of their own."""

    def __init__(self, k: KernelBuilder, count: DimLike, size: Expr | DimLike = 0) -> None:
        block = k.request(Service.ALLOCATE, lift(count * RECORD_BYTES) + size)
        k.require(~equal(block, 0), Message("out of memory"))
        self._k, self._record = k, k.variable(block, hint="record")
        self._free = k.variable(block + count * RECORD_BYTES, hint="free")

    def refer_to(self, text: Text) -> Expr:
        """A handle for bytes that lie elsewhere."""
        k = self._k
        handle = k.let(self._record.value)
        record = k.buffer_at(handle, DType.i64)
        k.store(record, 0, text.bytes.address() - handle)
        k.store(record, 1, text.length)
        k.assign(self._record, handle + RECORD_BYTES)
        return handle

    def begin(self) -> Buffer:
        """Where the bytes of the next string go."""
        return self._k.buffer_at(self._free.value, DType.u8)

    def finish(self, length: Expr | Dim) -> Expr:
        handle = self.refer_to(Text(self._k, self.begin(), self._k.bind(length)))
        self._k.assign(self._free, self._free.value + length)
        return handle
