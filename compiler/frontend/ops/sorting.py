"""TopK and Unique."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, maximum, where
from ...ir.builder import check
from ...ir.dims import Dim, DimLike
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.scalars import Expr, lift
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from ..registry import operator
from .axes import regroup
from .gathers import gather, gather_elements, non_zero
from .heaps import Heap, packed, position_in, require_packable, sort_keys
from .operands import axis_in
from .scans import running
from .scatters import scatter_flat


def first_in_order(keys: Value, count: Dim) -> Value:
    """The positions of the `count` least of [..., length, width] keys, least first, in O(length log count).

    Keys compare as words of `width` letters do, and the earlier of two equal ones comes first.
    """
    *leading, length, width = keys.shape
    is_packed = width == 1 and keys.dtype is DType.i32
    require_packable(length)

    def select(k: KernelBuilder, all_keys: Buffer, result: Buffer) -> None:
        with k.parallel(d.product(leading), length * 4 + count * 100) as row, k.branch(d.less(0, count)):
            letters, chosen = k.pointer(all_keys, row * length * width), k.pointer(result, row * count)

            def item(position: Dim) -> Expr:
                return packed(letters[position], position) if is_packed else lift(position)

            heap = Heap(k, chosen, Expr.__gt__ if is_packed else functools.partial(_follows, k, letters, width))
            with k.loop(0, count) as position:
                k.store(chosen, position, item(position))
            heap.build(count)
            with k.loop(count, length) as position, k.branch(heap.is_above(chosen[0], item(position))):
                heap.sink(item(position), count)
            with k.loop(0, count) as step:
                k.store(chosen, count - 1 - step, position_in(heap.pop(count - step)))

    return routine(select, [keys], [TensorType(DType.i64, (*leading, count))])[0]


def _follows(k: KernelBuilder, letters: Buffer, width: Dim, a: Expr, b: Expr) -> Expr:
    def pair(place: DimLike) -> Iterator[Expr]:
        return (k.let(letters[position_in(item) * width + place]) for item in (a, b))

    if width == 1:
        left, right = pair(0)
        return where(equal(left, right), a > b, left > right)
    follows = k.variable(a > b)
    with k.repeat(width) as place:
        left, right = pair(place)
        k.assign(follows, where(equal(left, right), follows.value, left > right))
        k.break_if(~equal(left, right))
    return follows.value


@operator("TopK")
def top_k(x: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Value]:
    del sorted  # Sorted is one of the orders that it allows.
    axis, count = axis_in(axis, x.rank), t.dim_of(k)
    check(d.within(count, x.shape[axis] + 1), "it cannot take {} of {} elements", count, x.shape[axis])
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    keys = sort_keys(t.unsqueeze(t.transpose(x, order), [x.rank]), descending=bool(largest))
    positions = t.transpose(first_in_order(keys, d.maximum(count, 0)), map(order.index, range(x.rank)))
    return [gather_elements(x, positions, axis=axis), positions]


def _take(x: Value, positions: Value) -> Value:
    return gather(x, positions, axis=0)


def _argsort(keys: Value) -> Value:
    return first_in_order(keys, keys.shape[0])


@operator("Unique")
def unique(x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    x, axis = (t.reshape(x, [x.tensor.size]), 0) if axis is None else (x, axis_in(axis, x.rank))
    length, width = x.shape[axis], d.product(replaced(x.shape, axis))
    keys = regroup(t.transpose(sort_keys(x), [axis, *range(axis), *range(axis + 1, x.rank)]), (length, width))
    order, ranks = _argsort(keys), t.iota([length], 0)
    differs = ~equal(_take(keys, order), _take(keys, _take(order, maximum(ranks - 1, 0))))
    begins_run = t.squeeze(t.reduce("max", differs, [1]), [1]) | equal(ranks, 0)
    starts = t.squeeze(non_zero(begins_run), [0])
    (count,) = starts.shape
    firsts = _take(order, starts)
    sizes = t.narrow(t.concat([starts, t.from_scalars([length], [1])], 0), 0, 1, count) - starts
    runs = running(t.cast(begins_run, DType.i64), 0, Expr.__add__, 0) - 1
    if not sorted:
        by_appearance = _argsort(t.unsqueeze(firsts, [1]))
        firsts, sizes = _take(firsts, by_appearance), _take(sizes, by_appearance)
        runs = _take(scatter_flat(by_appearance, by_appearance, t.iota([count], 0)), runs)
    return [gather(x, firsts, axis=axis), firsts, scatter_flat(runs, order, runs), sizes]
