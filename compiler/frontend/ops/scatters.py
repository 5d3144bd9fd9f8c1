"""Operators that write updates over a copy of their data. Updates to one place are applied in order."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, message, refusal
from ...ir.dims import Dim, Index, Shape
from ...ir.dtypes import FLOATS, INTEGERS, SIGNED, DType
from ...ir.graph import Value
from ...ir.indexing import flatten, replaced
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, fault, lift, when
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.meanings import OrderedScatter
from ...routines.tracing import LANES
from ...routines.updates import updated
from ..registry import operator
from .gathers import check_element_indices
from .operands import axis_in, if_in_range, position_of, require_one_of, require_rank, require_same_type, require_shape
from .remainders import modulo

_ON_TRUTHS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
# Threads share out the columns of the updates, which can never collide.
_COLUMNS_PER_ITEM = 256


def _scatter(data: Value, offsets: Value, updates: Value, grid: Shape, reduction: str, by_rows: bool) -> Value:
    """The updates are [groups, rows, columns], and only those of one group and column may collide.

    `offsets` says where in the data each of them goes or, `by_rows`, where each row of them starts.
    """
    require_one_of("reduction", reduction, ("none", "mean", *_ON_TRUTHS))
    require_same_type(data, updates)
    if reduction == "mean":
        return _mean(lambda old, new: _scatter(old, offsets, new, grid, "add", by_rows), data, updates)
    if reduction != "none" and data.dtype not in (*FLOATS, *INTEGERS, DType.bool):
        raise refusal(f"reduction={reduction!r} needs numbers")
    groups, rows, columns = grid
    combiner = _ON_TRUTHS.get(reduction, reduction) if data.dtype is DType.bool else reduction

    def scatter(k: KernelBuilder, places: Buffer, news: Buffer, result: Buffer) -> None:
        def update(place: Dim, position: Dim, mask: d.DimLike = 1) -> None:
            value = news[position]
            if combiner != "none":
                value = value.apply(combiner, *(x.cast(x.dtype.compute) for x in (result[place], value)))
            k.store(result, place, value, mask)

        blocks, vectors = d.ceildiv(columns, _COLUMNS_PER_ITEM), _COLUMNS_PER_ITEM // LANES
        cost = rows * (d.minimum(columns, _COLUMNS_PER_ITEM) // (LANES // 2 if by_rows else 1) + 4)
        with k.parallel(groups * blocks, cost) as item:
            group, block = k.bind(item // blocks), k.bind(item % blocks)
            with k.loop(group * rows, (group + 1) * rows) as row:
                if by_rows:
                    start = k.bind(places[row])
                    for lanes in k.vectors(columns, LANES, block * vectors, vectors):
                        update(start + lanes.index, row * columns + lanes.index, lanes.mask)
                else:
                    first = block * _COLUMNS_PER_ITEM
                    with k.loop(first, d.minimum(first + _COLUMNS_PER_ITEM, columns)) as column:
                        update(k.bind(places[row * columns + column]), row * columns + column)

    meaning = OrderedScatter(data.tensor.size, groups, rows, columns, combiner, by_rows)
    return updated(data, scatter, [offsets, updates], meaning)


def _mean(add: Callable[[Value, Value], Value], data: Value, updates: Value) -> Value:
    """Exact for integers, whose sums are taken in two halves so that they cannot overflow."""

    def sums(part: Callable[[Value], Value]) -> Value:
        return add(part(data), part(updates))

    counts = sums(lambda x: t.full(x.shape, 1, DType.i64))
    if data.dtype in FLOATS:
        return t.cast(sums(lambda x: t.cast(x, DType.f64)) / t.cast(counts, DType.f64), data.dtype)
    if data.dtype not in INTEGERS:
        raise refusal("reduction='mean' needs numbers")
    wide = DType.i64 if data.dtype in SIGNED else DType.u64
    high = sums(lambda x: t.cast(t.cast(x, wide) >> 32, DType.i64))
    low = sums(lambda x: t.cast(x, DType.i64) & 0xFFFFFFFF)
    carry = modulo(high, counts)
    return t.cast((((high - carry) / counts) << 32) + ((carry << 32) + low) / counts, data.dtype)


def scatter_flat(data: Value, offsets: Value, updates: Value) -> Value:
    """Each offset has been checked to lie within the flattened data."""
    return _scatter(data, offsets, updates, d.shape_of([1, updates.tensor.size, 1]), "none", by_rows=False)


@operator("Scatter", "ScatterElements")
def scatter_elements(data: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none") -> Value:
    axis = axis_in(axis, data.rank)
    check_element_indices(data, indices, axis)
    shape, extent = require_shape(updates, indices.shape, "its updates").shape, data.shape[axis]

    def offset(index: Index, chosen: Elements) -> Expr:
        place = replaced(index, axis, position_of(chosen[index], extent))
        return if_in_range(chosen[index], extent, lift(flatten(place, data.shape)))

    offsets = t.generate(DType.i64, indices.shape, offset, indices)
    grid = d.product(shape[:axis]), shape[axis], d.product(shape[axis + 1 :])
    return _scatter(data, offsets, updates, grid, reduction, by_rows=False)


@operator("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    require_rank(indices, 1, what="its indices")
    depth = data.rank + indices.rank - 1 - updates.rank
    if not 0 <= depth <= data.rank:
        raise refusal(f"updates of rank {updates.rank} do not fit its data and its indices")
    t.agree(indices.shape[-1], d.dim(depth), "the last extent of its indices and the number of axes that they index")
    outer, indexed, rest = indices.shape[:-1], data.shape[:depth], data.shape[depth:]
    require_shape(updates, outer + rest, "its updates")

    def offset(index: Index, chosen: Elements) -> Expr:
        pairs = [(chosen[*index, number], extent) for number, extent in enumerate(indexed)]
        result = lift(flatten([position_of(*pair) for pair in pairs], indexed) * d.product(rest))
        for which, extent in pairs:
            result = if_in_range(which, extent, result)
        return result

    grid = d.shape_of([1, d.product(outer), d.product(rest)])
    return _scatter(data, t.generate(DType.i64, outer, offset, indices), updates, grid, reduction, by_rows=True)


@operator("TensorScatter")
def tensor_scatter(cache: Value, update: Value, starts: Value | None = None, *, mode: str, axis: int) -> Value:
    require_one_of("mode", mode, ("linear", "circular"))
    require_rank(update, cache.rank, cache.rank, "its update")
    require_same_type(cache, update)
    if (axis := axis_in(axis, cache.rank)) == 0:
        raise refusal("its axis cannot be the batch axis")
    length, capacity = update.shape[axis], cache.shape[axis]
    require_shape(update, replaced(cache.shape, axis, length), "its update")
    check(d.at_most(length, capacity), "an update of {} does not fit in a cache of {}", length, capacity)
    starts = t.full(cache.shape[:1], 0, DType.i64) if starts is None else starts
    require_shape(starts, cache.shape[:1], "its write indices")

    def offset(index: Index, first: Elements) -> Expr:
        start = as_dim(first[index[:1]])
        position = (start + index[axis]) % capacity if mode == "circular" else start + index[axis]
        result = lift(flatten((*index[:axis], position), cache.shape[: axis + 1]) * columns)
        if mode == "circular":
            return result
        error = message("an update at {} does not fit in a cache of {}", start, capacity)
        return when(d.within(start, capacity - length + 1), result, fault(result.dtype, error))

    columns = d.product(cache.shape[axis + 1 :])
    offsets = t.generate(DType.i64, (*cache.shape[:axis], length), offset, starts)
    return _scatter(cache, offsets, update, (d.product(cache.shape[:axis]), length, columns), "none", by_rows=True)
