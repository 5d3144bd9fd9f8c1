"""TopK and Unique."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, where
from ...ir.builder import check
from ...ir.dims import Dim, DimLike, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, const, identity_of, lift, make, when
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.meanings import PartialSort
from ...routines.radix_sort import radix_sort
from ...routines.tracing import LANES, routine
from ..registry import operator
from .axes import regroup
from .gathers import gather, gather_elements, non_zero
from .heaps import Heap, packed, position_in, require_packable, sort_keys
from .operands import axis_in
from .scans import running
from .scatters import scatter_flat

# Counting the keys that come before each takes quadratic time, but whole vectors and no branches.
_MAX_RANKED, _RANKED_PER_RESULT = 192, 16
# A radix sort beats a heap once this share of a row is wanted, unless the keys are long words.
_RADIX_SHARE, _MAX_RADIX_WIDTH = 32, 8


def first_in_order(keys: Value, count: Dim) -> Value:
    """The positions of the `count` least of [..., length, width] keys, least first.

    Keys compare as words of `width` letters do, and the earlier of two equal ones comes first.
    """
    *leading, length, width = keys.shape
    require_packable(length)
    sort = PartialSort(d.product(leading), length, width, count)
    by_ranks = d.at_most(length, d.minimum(count * _RANKED_PER_RESULT, _MAX_RANKED)) if width == 1 else d.ZERO
    by_digits = (
        d.less(_MAX_RANKED, count) * d.at_most(length, count * _RADIX_SHARE) * d.at_most(width, _MAX_RADIX_WIDTH)
    )

    def select(k: KernelBuilder, all_keys: Buffer, result: Buffer) -> None:
        for is_radix in k.alternatives(by_digits):
            if is_radix:
                radix_sort(k, sort, all_keys, result)
                continue
            with k.parallel(sort.rows, length + count * 100) as row, k.branch(d.less(0, count)):
                letters, chosen = k.pointer(all_keys, row * length * width), k.pointer(result, row * count)
                for is_short in k.either(by_ranks):
                    (_select_by_ranks if is_short else _select_by_heap)(k, sort, letters, chosen)

    return routine(select, [keys], [TensorType(DType.i64, (*leading, count))], sort)[0]


def _select_by_ranks(k: KernelBuilder, sort: PartialSort, keys: Buffer, chosen: Buffer) -> None:
    lane = d.lane(LANES)
    ranks, order = k.local("ranks", DType.i32, LANES), k.local("order", DType.i32, _MAX_RANKED)
    with k.loop(0, sort.length, LANES) as first:
        own = k.let(when(d.less(first + lane, sort.length), keys[first + lane], 0))
        positions, rank = k.let(lift(first + lane, DType.i32)), k.variable(const(0, DType.i32), LANES, "rank")
        with k.loop(0, sort.length) as other:
            precedes = (keys[other] < own) | (equal(keys[other], own) & (positions > other))
            k.assign(rank, rank.value + precedes.cast(DType.i32))
        k.store(ranks, lane, rank.value)
        with k.loop(first, d.minimum(first + LANES, sort.length)) as position:
            k.store(order, as_dim(ranks[position - first]), position)
    with k.loop(0, sort.count) as place:
        k.store(chosen, place, order[place])


def _select_by_heap(k: KernelBuilder, sort: PartialSort, letters: Buffer, chosen: Buffer) -> None:
    length, width, count = sort.length, sort.width, sort.count
    is_packed = width == 1 and letters.dtype is DType.i32

    def item(position: Dim) -> Expr:
        return packed(letters[position], position) if is_packed else lift(position)

    heap = Heap(k, chosen, Expr.__gt__ if is_packed else functools.partial(_follows, k, letters, width))
    with k.loop(0, count) as position:
        k.store(chosen, position, item(position))
    heap.build(count)
    with k.loop(count, length, LANES) as first:
        # Most vectors hold no key that is less than the greatest so far.
        may_enter = const(True, DType.bool)
        if width == 1:
            lanes = first + d.lane(LANES)
            keys = k.let(when(d.less(lanes, length), letters[lanes], identity_of("min", letters.dtype)))
            may_enter = make("across", keys.dtype, (keys,), attr="min") < letters[position_in(chosen[0])]
        with (
            k.branch(may_enter),
            k.loop(first, d.minimum(first + LANES, length)) as position,
            k.branch(heap.is_above(chosen[0], item(position))),
        ):
            heap.sink(item(position), count)
    with k.loop(0, count) as step:
        k.store(chosen, count - 1 - step, position_in(heap.pop(count - step)))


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


def _differs_from_previous(index: Index, keys: Elements) -> Expr:
    rank, place = index
    return when(d.less(0, rank), ~equal(keys[index], keys[rank - 1, place]), True)


@operator("Unique")
def unique(x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    x, axis = (t.reshape(x, [x.tensor.size]), 0) if axis is None else (x, axis_in(axis, x.rank))
    length, width = x.shape[axis], d.product(replaced(x.shape, axis))
    keys = regroup(t.transpose(sort_keys(x), [axis, *range(axis), *range(axis + 1, x.rank)]), (length, width))
    order, ranks = _argsort(keys), t.iota([length], 0)
    differs = t.generate(DType.bool, keys.shape, _differs_from_previous, _take(keys, order))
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
