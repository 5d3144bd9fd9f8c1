"""Loop nests over an index space: merged where memory allows, vectorised, and cut into parallel items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..ir import dims as d
from ..ir.dims import Dim, Index, Shape, dim
from ..ir.indexing import contiguous_axis
from ..ir.scalars import Expr, find, walk
from ..ir.substitution import Substitution, estimate
from ..kernel.builder import KernelBuilder, Lanes
from ..kernel.ir import Buffer

# Vectors have this many lanes on every CPU, so that a sum is taken in the same order on all of them.
VIRTUAL_LANES = 16
CACHE_LINE = 64
_CYCLES_PER_ITEM = 2048


@dataclass(frozen=True)
class Axis:
    counter: Dim
    extent: Dim


@dataclass(frozen=True)
class Assignment:
    """At each point of the axes, outermost first, `value` is stored at `offset`."""

    axes: list[Axis]
    buffer: Buffer
    offset: Dim
    value: Expr

    def store(self, k: KernelBuilder, counters: dict[Dim, Dim], mask: Dim) -> None:
        here = Substitution(counters)
        k.store(self.buffer, here.dim(self.offset), here.expr(self.value), mask)

    def without(self, axis: Axis) -> list[Axis]:
        return [other for other in self.axes if other != axis]


def axes_of(index: Index, shape: Shape) -> list[Axis]:
    return [Axis(i, extent) for i, extent in zip(index, shape, strict=True) if i != 0]


def merge(axes: Sequence[Axis], exprs: Sequence[Expr]) -> tuple[list[Axis], list[Expr]]:
    """Joins neighbouring axes wherever the expressions see only the joined position, and rewrites them for that."""
    merged, exprs = list(axes[:1]), list(exprs)
    for inner in axes[1:]:
        outer = merged[-1]
        extent = outer.extent * inner.extent
        joined = d.counter(f"{outer.counter}_{inner.counter}", extent)
        guards = {} if inner.extent % VIRTUAL_LANES == 0 else _joined_guards(exprs, outer, inner, joined)
        split = Substitution({outer.counter: joined // inner.extent, inner.counter: joined % inner.extent} | guards)
        flat = Substitution({outer.counter: d.ZERO, inner.counter: joined} | guards)
        if all(split.expr(x) is flat.expr(x) for x in exprs):
            merged[-1], exprs = Axis(joined, extent), [flat.expr(x) for x in exprs]
        else:
            merged.append(inner)
    return merged, exprs


def _joined_guards(exprs: Sequence[Expr], outer: Axis, inner: Axis, joined: Dim) -> dict[Dim, Dim]:
    """The tests of the outer counter against a bound, such as padding makes, as tests of the joined position."""
    guards = {}
    for test in walk(*exprs):
        if not (isinstance(test, d.Operation) and test.kind == "negative") or inner.counter.symbol in test.leaves:
            continue
        (difference,) = test.args
        slope = difference.slope(outer.counter.symbol)
        if slope == 1:
            guards[test.dim] = d.less(joined, d.clamp(outer.counter - difference, 0, outer.extent) * inner.extent)
        elif slope == -1:
            first = d.clamp(difference + outer.counter + 1, 0, outer.extent)
            guards[test.dim] = d.at_most(first * inner.extent, joined)
    return guards


def split_last(axes: Sequence[Axis], exprs: Sequence[Expr]) -> tuple[list[Axis], list[Expr]]:
    """Splits the last axis where the expressions divide its index, as after a reshape: they would gather each lane."""
    for last in axes[-1:]:
        quotients = (x for x in walk(*exprs) if isinstance(x, d.Operation) and x.kind == "floordiv")
        divisors = [x.args[1] for x in quotients if x.args[0] is last.counter and last.extent % x.args[1] == 0]
        if divisors and estimate(run := min(divisors, key=estimate)) >= VIRTUAL_LANES // 2:
            count = last.extent // run
            outer, inner = d.counter(f"{last.counter}_run", count), d.counter(f"{last.counter}_within", run)
            split = Substitution({last.counter: outer * run + inner})
            return [*axes[:-1], *axes_of((outer, inner), (count, run))], [split.expr(x) for x in exprs]
    return list(axes), list(exprs)


def reading_axis(axes: Sequence[Axis], *exprs: Expr) -> Axis | None:
    """The one along which they read the most adjacent elements."""
    offsets = [load.dims[0] for load in find("load", *exprs)]
    best = contiguous_axis(offsets, tuple(x.counter for x in axes), tuple(x.extent for x in axes))
    return None if best is None else axes[best]


def width_for(extent: Dim) -> int:
    """A short axis gets a short vector."""
    if extent.value is None or extent.value > VIRTUAL_LANES // 2:
        return VIRTUAL_LANES
    return 1 if extent.value < 4 else 1 << (extent.value - 1).bit_length()


def each_item(k: KernelBuilder, axes: Sequence[Axis], cost: Dim) -> Iterator[tuple[dict[Dim, Dim], Dim]]:
    """Like `each_vector`, with one point to an item."""
    with k.parallel(d.product(axis.extent for axis in axes), cost) as item:
        position = k.locate(item, [axis.extent for axis in axes])
        yield {axis.counter: i for axis, i in zip(axes, position, strict=True)}, dim(1)


def each_vector(
    k: KernelBuilder, axes: Sequence[Axis], cost: Dim, width: int | None = None
) -> Iterator[tuple[dict[Dim, Dim], Dim]]:
    """Yields the counters' values and a mask, with vectors along the last axis. `cost` is one vector's cycles.

    An item is a stretch of the last axis or a band of the last two, so that locating it costs little.
    """
    padding = [Axis(d.counter(f"unit{n}", 1), dim(1)) for n in range(2 - len(axes))]
    *outer, rows, columns = *padding, *axes
    width = width or width_for(columns.extent)
    stretch = max(1, _CYCLES_PER_ITEM // max(1, estimate(cost)))
    vectors = d.ceildiv(columns.extent, width)
    band = k.bind(d.maximum(stretch // d.maximum(vectors, 1), 1), "band")
    grid = [axis.extent for axis in outer] + [d.ceildiv(rows.extent, band), d.ceildiv(vectors, stretch)]
    with k.parallel(d.product(grid), cost * band * d.minimum(vectors, stretch)) as item:
        *position, first_row, first_vector = k.locate(item, grid)
        counters = {axis.counter: i for axis, i in zip(outer, position, strict=True)}
        with k.loop(first_row * band, d.minimum((first_row + 1) * band, rows.extent)) as row:
            for lanes in _vectors(k, columns.extent, width, first_vector * stretch, stretch):
                yield counters | {rows.counter: row, columns.counter: lanes.index}, lanes.mask


def _vectors(k: KernelBuilder, extent: Dim, width: int, first: Dim, count: int) -> Iterator[Lanes]:
    """Like `k.vectors`. What is left after wide vectors takes usual ones, since many CPUs mask lane by lane."""
    if width <= VIRTUAL_LANES:
        yield from k.vectors(extent, width, first, count)
        return
    whole = extent // width
    with k.loop(first, d.minimum(whole, first + count)) as vector:
        yield Lanes(vector * width + d.lane(width), dim(1))
    if extent % width != 0:
        with k.branch(d.less(whole, first + count)):
            yield from k.vectors(extent, VIRTUAL_LANES, whole * (width // VIRTUAL_LANES))


def serially(k: KernelBuilder, axes: Sequence[Axis], vectorised: bool) -> Iterator[tuple[dict[Dim, Dim], Dim]]:
    """Like `each_vector`, within one item."""
    plain = axes[:-1] if vectorised else axes
    with k.nest([axis.extent for axis in plain]) as position:
        counters = {axis.counter: i for axis, i in zip(plain, position, strict=True)}
        if not vectorised:
            yield counters, dim(1)
            return
        for lanes in k.vectors(axes[-1].extent, width_for(axes[-1].extent)):
            yield counters | {axes[-1].counter: lanes.index}, lanes.mask
