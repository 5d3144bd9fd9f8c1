"""Finding the elements of a tensor among keys that are known at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..ir import tensors as t
from ..ir.arithmetic import equal, is_nan, minimum, where
from ..ir.dims import Index, shape_of
from ..ir.dtypes import FLOATS, DType
from ..ir.evaluation import evaluate
from ..ir.graph import Value
from ..ir.indexing import point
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
# Those of SplitMix64.
_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MAX_ROUNDS = 200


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
    """In a cuckoo hash table, where a key lies in one of two slots. With no branches, it is vectorised and fused."""
    with np.errstate(all="ignore"):
        numbers = keys.astype(x.dtype.numpy).astype(x.dtype.compute.numpy)
    absent = len(keys)
    words = _for_each(numbers, _word)
    table, seed = _cuckoo_table(words)

    def element(index: Index, source: Elements, slots: Elements, known: Elements) -> Expr:
        word = _word(source[index])
        candidates = (slots[(as_dim(slot),)] for slot in _slots_of(word, seed, len(table)))
        first, second = (where(equal(known[(as_dim(at),)], word), at, absent) for at in candidates)
        return minimum(first, second)

    return t.generate(DType.i64, x.shape, element, x, t.constant(table), t.constant(np.append(words, words[0])))


def _word(x: Expr) -> Expr:
    """Equal for equal numbers, and for all NaNs."""
    if x.dtype in FLOATS:
        x = where(is_nan(x), math.nan, x + 0.0).bitcast(DType[f"u{8 * x.dtype.bytes}"])
    return x.cast(DType.u64)


def _slots_of(word: Expr, seed: int, size: int) -> tuple[Expr, Expr]:
    mixed = (word ^ seed) * _MIXERS[0]
    mixed = (mixed ^ (mixed >> 32)) * _MIXERS[1]
    return (mixed >> 32).cast(DType.u32) & (size - 1), (mixed ^ (mixed >> 23)).cast(DType.u32) & (size - 1)


def _for_each(array: np.ndarray, function: Callable[[Expr], Expr]) -> np.ndarray:
    """What the kernel would compute."""
    type = TensorType(DType.of(array.dtype), shape_of(array.shape))
    return evaluate(function(Elements.operand(0, type)[point(type.shape)]), type.shape, [array])


def _cuckoo_table(words: np.ndarray) -> tuple[np.ndarray, int]:
    """The last position of each distinct word, in one of its slots; and the seed with which that worked."""
    distinct, from_end = np.unique(words[::-1], return_index=True)
    size = 1 << (len(distinct) * 9 // 4).bit_length()
    seed = 0
    while (owners := _settle(distinct, seed, size)) is None:
        seed += 1
    return np.append(len(words) - 1 - from_end, len(words)).astype(np.int32)[owners], seed


def _settle(words: np.ndarray, seed: int, size: int) -> np.ndarray | None:
    """The number of the word in each slot, or -1. In each round, all the homeless try their other slot at once."""
    first = _for_each(words, lambda word: _slots_of(word, seed, size)[0])
    second = _for_each(words, lambda word: _slots_of(word, seed, size)[1])
    owners, homeless, slots = np.full(size, -1), np.arange(len(words)), first.copy()
    for _ in range(_MAX_ROUNDS):
        wanted, winners = np.unique(slots[homeless], return_index=True)
        evicted = owners[wanted]
        owners[wanted] = homeless[winners]
        homeless = np.concatenate([np.delete(homeless, winners), evicted[evicted >= 0]])
        if not homeless.size:
            return owners
        slots[homeless] ^= first[homeless] ^ second[homeless]
    return None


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
