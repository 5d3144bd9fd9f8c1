"""MurmurHash3, in its 32-bit form, of the little-endian bytes of each element."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import refusal
from ...ir.dims import DimLike, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.primitives import Elements
from ...ir.scalars import Expr, const, lift, when
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.strings import Text
from ...routines.tracing import routine
from ..registry import operator
from .contrib import MICROSOFT

_WORD = DType.u32


def _rotated(word: Expr, bits: int) -> Expr:
    return (word << bits) | (word >> 32 - bits)


def _scrambled(word: Expr) -> Expr:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def _absorb(state: Expr, word: Expr) -> Expr:
    return _rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64


def _finish(state: Expr, length: DimLike) -> Expr:
    state ^= lift(d.dim(length), _WORD)
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)


def _hash_numbers(x: Value, seed: Expr) -> Value:
    def element(index: Index, numbers: Elements) -> Expr:
        bits, state = numbers[index].bitcast(DType[f"u{x.dtype.bits}"]), seed
        for shift in range(0, x.dtype.bits, 32):
            state = _absorb(state, (bits >> shift).cast(_WORD))
        return _finish(state, x.dtype.bytes)

    return t.generate(_WORD, x.shape, element, x)


def _hash_strings(x: Value, seed: Expr) -> Value:
    def murmur_hash(k: KernelBuilder, handles: Buffer, result: Buffer) -> None:
        with k.parallel(x.tensor.size, 40) as item:
            text = Text.behind(k, handles[item])

            def word(number: d.Dim) -> Expr:
                """With zeros beyond the end."""
                total = const(0, _WORD)
                for byte in range(4):
                    position = 4 * number + byte
                    total |= when(d.less(position, text.length), text.bytes[position], 0).cast(_WORD) << 8 * byte
                return total

            state = k.variable(seed, hint="hash")
            with k.loop(0, text.length // 4) as number:
                k.assign(state, _absorb(state.value, word(number)))
            k.store(result, item, _finish(state.value ^ _scrambled(word(text.length // 4)), text.length))

    return routine(murmur_hash, [x], [TensorType(_WORD, x.shape)])[0]


@operator("MurmurHash3", domain=MICROSOFT, for_strings=True)
def murmur_hash(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    if x.dtype is not DType.string and x.dtype.bits < 32:
        raise refusal(f"it hashes strings and numbers of 32 or 64 bits, not {x.dtype.numpy}")
    hashes = (_hash_strings if x.dtype is DType.string else _hash_numbers)(x, const(seed % 2**32, _WORD))
    return hashes if positive else t.cast(hashes, DType.i32)
