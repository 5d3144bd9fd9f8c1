"""Finding the elements of a tensor among keys that are known at compile time."""

from __future__ import annotations

import numpy as np

from ..ir import tensors as t
from ..ir.arithmetic import equal, is_nan, where
from ..ir.dims import Index
from ..ir.dtypes import FLOATS, DType
from ..ir.graph import Value
from ..ir.integers import as_dim
from ..ir.primitives import Elements
from ..ir.scalars import Expr, lift
from ..ir.strings import RECORD_BYTES, encoded, string_pool
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .strings import Text
from .tracing import routine

# The 64-bit FNV-1a hash.
_BASIS, _PRIME = 0xCBF29CE484222325, 0x100000001B3


def position_in(keys: np.ndarray, x: Value) -> Value:
    """For each element, the last position of the key that equals it, or else `len(keys)`. NaN equals NaN."""
    if not keys.size:
        return t.full(x.shape, 0, DType.i64)
    return _find_strings(keys, x) if x.dtype is DType.string else _find_numbers(keys, x)


def pick(table: np.ndarray, positions: Value) -> Value:
    """The caller knows that the positions are in range."""
    source = t.constant(table)
    return t.generate(source.dtype, positions.shape, lambda i, data, at: data[(as_dim(at[i]),)], source, positions)


def _find_numbers(keys: np.ndarray, x: Value) -> Value:
    """A binary search with no branches, so that it is vectorised and fused."""
    ordered, from_end = np.unique(keys[::-1], return_index=True)
    positions = len(keys) - 1 - from_end
    of_nan = int(positions[-1]) if x.dtype in FLOATS and np.isnan(ordered[-1]) else len(keys)

    def element(index: Index, source: Elements, sorted_keys: Elements, found: Elements) -> Expr:
        wanted, start, count = source[index], lift(0, DType.i32), len(ordered)
        while count > 1:
            middle = start + count // 2
            start, count = where(sorted_keys[(as_dim(middle),)] <= wanted, middle, start), count - count // 2
        result = where(equal(sorted_keys[(as_dim(start),)], wanted), found[(as_dim(start),)], len(keys))
        return where(is_nan(wanted), of_nan, result) if of_nan < len(keys) else result

    return t.generate(DType.i64, x.shape, element, x, t.constant(ordered, x.dtype), t.constant(positions, DType.i32))


def _hash(data: bytes) -> int:
    state = _BASIS
    for byte in data:
        state = (state ^ byte) * _PRIME % 2**64
    return state ^ state >> 32


def _find_strings(keys: np.ndarray, x: Value) -> Value:
    """In a hash table that is at most half full, with linear probing."""
    size, absent = 2 << len(keys).bit_length(), len(keys)
    slots = [absent] * size
    for key, position in {encoded(key): position for position, key in enumerate(keys)}.items():
        slot = _hash(key) % size
        while slots[slot] != absent:
            slot = (slot + 1) % size
        slots[slot] = position

    def look_up(k: KernelBuilder, source: Buffer, table: Buffer, pool: Buffer, result: Buffer) -> None:
        with k.parallel(x.tensor.size, 60) as i:
            text, state = Text.behind(k, source[i]), k.variable(lift(_BASIS, DType.u64), hint="hash")
            with k.loop(0, text.length) as j:
                k.assign(state, (state.value ^ text.bytes[j].cast(DType.u64)) * _PRIME)
            first = k.bind(((state.value ^ (state.value >> 32)) & size - 1).cast(DType.u32))
            with k.repeat(size) as probe:
                position = k.bind(table[(first + probe) % size])
                k.store(result, i, position)
                k.break_if(equal(lift(position), absent))
                k.break_if(text.equals(Text.behind(k, pool.address(position * RECORD_BYTES))))

    operands = x, t.constant(slots, DType.i32), t.constant(string_pool(keys))
    return routine(look_up, operands, [TensorType(DType.i64, x.shape)])[0]
