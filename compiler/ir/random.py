"""Random tensors. Each takes a key from the call's stream, and hashes it with the position of each element.

So the numbers depend neither on the order in which they are computed nor on the number of threads.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable

from .builder import append, fresh_word
from .control import Draw
from .dims import DimLike, Index, shape_of
from .dtypes import DType
from .graph import Value
from .indexing import flatten
from .scalars import Expr, lift
from .tensors import generate


def _split_mix(state: Expr, position: Expr) -> Expr:
    """The output of the SplitMix64 generator that comes `position` steps after `state`."""
    x = state.cast(DType.u64) + (position.cast(DType.u64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def stream_key(seed: Expr, counter: Expr) -> Expr:
    return _split_mix(_split_mix(seed, lift(0)), counter).cast(DType.i64)


def uniform(shape: Iterable[DimLike], dtype: DType = DType.f32, seed: float | None = None) -> Value:
    """Fresh numbers in [0, 1), of float32 or float64, each time that it runs. `seed` is an operator's attribute."""
    extents, key, bits = shape_of(shape), fresh_word("key"), {DType.f32: 24, DType.f64: 53}[dtype]
    append(Draw((key.symbol,), None if seed is None else struct.unpack("<q", struct.pack("<d", seed))[0]))

    def element(index: Index) -> Expr:
        whole = _split_mix(lift(key), lift(flatten(index, extents))) >> 64 - bits
        return whole.cast(DType[f"i{dtype.bits}"]).cast(dtype) * 2.0**-bits

    return generate(dtype, extents, element)
