"""A binary heap in a kernel's memory, and keys by which any numbers sort as integers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import is_nan, where
from ...ir.builder import check
from ...ir.dims import Dim, DimLike, Index
from ...ir.dtypes import FLOATS, DType, value_range
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, lift
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer

_INDEX_BITS = 32


def sort_keys(x: Value, descending: bool = False) -> Value:
    """Of int32 or int64, in the order of `x`. Zeros are equal, and so are NaNs, which are the greatest."""
    dtype = DType.i64 if x.dtype.bytes == 8 else DType.i32
    least, most = value_range(dtype)

    def element(index: Index, data: Elements) -> Expr:
        value = data[index]
        if x.dtype in FLOATS:
            bits = (value + 0.0).bitcast(dtype)
            key = where(is_nan(value), most, where(bits < 0, bits ^ most, bits))
        else:
            key = value.cast(dtype) ^ least if x.dtype in (DType.u32, DType.u64) else value.cast(dtype)
        return ~key if descending else key

    return t.generate(dtype, x.shape, element, x)


def require_packable(length: Dim) -> None:
    check(d.less(length, 1 << _INDEX_BITS), "an axis of {} elements is too long to sort", length)


def packed(key: Expr, position: Dim) -> Expr:
    """One integer that sorts by a 32-bit key, and then by position."""
    return (key.cast(DType.i64) << _INDEX_BITS) | position


def position_in(item: Expr) -> Dim:
    return as_dim(item.cast(DType.u32))


@dataclass(frozen=True)
class Heap:
    """No item is above its parent. `is_above` may emit statements."""

    k: KernelBuilder
    items: Buffer
    is_above: Callable[[Expr, Expr], Expr]

    def build(self, size: Dim) -> None:
        with self.k.loop(0, size // 2) as step:
            root = self.k.bind(size // 2 - 1 - step)
            self.sink(self.items[root], size, root)

    def sink(self, item: Expr, size: Dim, root: DimLike = 0) -> None:
        """Puts `item` in place of the one at `root`, and restores the order below it."""
        k, items = self.k, self.items
        item, hole = k.let(item), k.variable(d.dim(root), hint="hole")
        with k.repeat(_INDEX_BITS + 1):
            left = k.bind(hole.value * 2 + 1)
            k.break_if(d.at_most(size, left))
            right = k.bind(d.minimum(left + 1, size - 1))
            first, second = k.let(items[left]), k.let(items[right])
            goes_right = k.let(self.is_above(second, first))
            child = k.let(where(goes_right, second, first))
            k.break_if(~self.is_above(child, item))
            k.store(items, as_dim(hole.value), child)
            k.assign(hole, where(goes_right, lift(right), left))
        k.store(items, as_dim(hole.value), item)

    def pop(self, size: Dim) -> Expr:
        top = self.k.let(self.items[0])
        self.sink(self.items[size - 1], size - 1)
        return top
