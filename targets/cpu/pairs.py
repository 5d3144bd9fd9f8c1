"""Integer products on pairs: two 16-bit terms travel in a 32-bit element, and one instruction multiplies both.

Codes of 8 bits less their zero points fit in 16, so the sums are exact; nothing saturates.
"""

from __future__ import annotations

from dataclasses import replace

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import replaced, strides_of
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, when
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .codes import magnitude

_LARGEST = 2**15 - 1


def fit_pairs(*operands: Elements) -> bool:
    return all(x.type.dtype is DType.i32 and magnitude(x) <= _LARGEST for x in operands)


def _evened(x: Elements, axis: int) -> Elements:
    type = replace(x.type, shape=replaced(x.shape, axis, d.round_up(x.shape[axis], 2)))
    return Elements(type, lambda index: when(d.less(index[axis], x.shape[axis]), x[index], 0))


def paired(x: Elements, axis: int) -> Elements:
    even = _evened(x, axis)

    def element(index: Index) -> Expr:
        low, high = (even[replaced(index, axis, 2 * index[axis] + half)] for half in (0, 1))
        return (low & 0xFFFF) | (high << 16)

    return Elements(replace(x.type, shape=replaced(x.shape, axis, even.shape[axis] // 2)), element)


def store_paired(k: KernelBuilder, x: Elements, axis: int) -> Strided:
    """`paired(x, axis)` in scratch, with that axis innermost."""
    even = _evened(x, axis)
    halves = materialise(k, Elements(replace(even.type, dtype=DType.i16), even.__getitem__), axis)
    type = paired(x, axis).type
    return Strided(k.buffer_at(halves.buffer.address(), DType.i32), type, strides_of(type.shape, axis))
