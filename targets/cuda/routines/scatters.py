"""Scatters, in which updates to one place apply in order. No result depends on how threads are scheduled."""

from __future__ import annotations

from dataclasses import dataclass

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import equal
from ....compiler.ir.dims import Dim, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, identity_of, lift
from ....compiler.kernel.ir import Buffer
from ....compiler.routines.meanings import OrderedScatter, PartialSort
from ..statements import WARP, AtomicMax, GpuBuilder
from .sorts import sort_positions

_FEW_ROWS = 16
# So many updates to one place are combined by one thread; more are shared out.
_CHUNK = 256


def write_scatter(k: GpuBuilder, scatter: OrderedScatter, offsets: Buffer, updates: Buffer, result: Buffer) -> None:
    """Into a result that holds the data already."""
    scatterer = _Scatterer(k, scatter, offsets, updates, result)
    # An offset that was out of range is 0 by now, and empty data lacks even that.
    with k.branch(d.less(0, scatter.size)):
        if scatter.rows.high <= _FEW_ROWS:
            scatterer.in_order()
        elif scatter.combiner == "none":
            scatterer.by_last_writers()
        else:
            scatterer.by_sorting()


@dataclass(frozen=True)
class _Scatterer:
    k: GpuBuilder
    scatter: OrderedScatter
    offsets: Buffer
    updates: Buffer
    result: Buffer

    @property
    def _grid(self) -> list[Dim]:
        return [self.scatter.groups, self.scatter.rows, self.scatter.columns]

    @property
    def _offset_columns(self) -> Dim:
        return dim(1) if self.scatter.by_rows else self.scatter.columns

    def offset(self, group: Dim, row: Dim, column: Dim) -> Expr:
        number = group * self.scatter.rows + row
        return self.offsets[number if self.scatter.by_rows else number * self.scatter.columns + column]

    def _place(self, offset: Expr, column: Dim) -> Dim:
        return self.k.position(offset + column if self.scatter.by_rows else offset, self.scatter.size)

    def update(self, group: Dim, row: Dim, column: Dim) -> Expr:
        return self.updates[(group * self.scatter.rows + row) * self.scatter.columns + column]

    def applied(self, old: Expr, new: Expr) -> Expr:
        if self.scatter.combiner == "none":
            return new
        return new.apply(self.scatter.combiner, *(x.cast(x.dtype.compute) for x in (old, new))).cast(old.dtype)

    def in_order(self) -> None:
        k, scatter = self.k, self.scatter
        with k.teams(scatter.groups * scatter.columns, 1) as (item, _):
            group, column = k.locate(item, [scatter.groups, scatter.columns])
            with k.loop(0, scatter.rows) as row:
                place = self._place(self.offset(group, row, column), column)
                k.store(self.result, place, self.applied(self.result[place], self.update(group, row, column)))

    def by_last_writers(self) -> None:
        """Each place that is written finds the last row that writes it. The others' entries are never touched."""
        k, scatter = self.k, self.scatter
        width = d.maximum(scatter.columns, 1) if scatter.by_rows else dim(1)
        writers = k.scratch("writers", DType.i64, scatter.size // width)
        grid = [scatter.groups, scatter.rows, self._offset_columns * d.less(0, scatter.columns)]

        def slot(offset: Expr) -> Dim:
            return k.position(offset, scatter.size) // width

        with k.teams(d.product(grid), 1) as (item, _):
            k.store(writers, slot(self.offsets[item]), 0)
        with k.teams(d.product(grid), 1) as (item, _):
            k.emit(AtomicMax(writers.address(slot(self.offsets[item])), lift(k.locate(item, grid)[1])))
        with k.teams(d.product(self._grid), 1) as (item, _):
            group, row, column = k.locate(item, self._grid)
            offset = k.let(self.offset(group, row, column))
            with k.branch(equal(writers[slot(offset)], row)):
                k.store(self.result, self._place(offset, column), self.updates[item])

    def by_sorting(self) -> None:
        """Sorted by their offsets, the updates to one place are neighbours. The first of them applies them all."""
        k, scatter = self.k, self.scatter
        lines = [scatter.groups, self._offset_columns]
        order = k.scratch("order", DType.i64, d.product(lines) * scatter.rows)

        def letter(line: Dim, row: Dim, _: Dim) -> Expr:
            group, column = k.locate(line, lines)
            return self.offset(group, row, column)

        sort_positions(k, PartialSort(d.product(lines), scatter.rows, dim(1), scatter.rows), letter, order)
        chunks = [scatter.groups, d.ceildiv(scatter.rows, _CHUNK), scatter.columns]
        parts = k.scratch("parts", self.result.dtype, d.product(chunks))
        # Regrouped, a product could overflow where it does not in order.
        has_parts = scatter.rows.high > _CHUNK and scatter.combiner != "mul"
        if has_parts:
            with k.teams(d.product(chunks), WARP) as (item, lane):
                group, chunk, column = k.locate(item, chunks)
                line, first = self._line(order, group, column), chunk * _CHUNK
                # A place takes only the chunks that follow a whole one of its own.
                with k.branch(equal(line.offset(d.maximum(first - _CHUNK, 0)), line.offset(first))):
                    k.store(parts, item, line.part(first, lane), d.equal(lane, 0))
        with k.teams(d.product(self._grid), 1) as (item, _):
            group, first, column = k.locate(item, self._grid)
            line = self._line(order, group, column)
            offset = line.offset(first)
            with k.branch(lift(d.equal(first, 0), DType.bool) | ~equal(line.offset(d.maximum(first - 1, 0)), offset)):
                place = self._place(offset, column)
                shared_from = k.bind(d.ceildiv(first, _CHUNK) + 1)
                end = d.minimum(shared_from * _CHUNK, scatter.rows) if has_parts else scatter.rows
                total = k.variable(line.fold(self.result[place], offset, first, end), hint="total")
                with k.repeat(d.maximum(chunks[1] - shared_from, 0) if has_parts else 0) as step:
                    chunk = shared_from + step
                    k.break_if(~equal(line.offset(chunk * _CHUNK), offset))
                    part = parts[(group * chunks[1] + chunk) * scatter.columns + column]
                    k.assign(total, self.applied(total.value, part))
                k.store(self.result, place, total.value)

    def _line(self, order: Buffer, group: Dim, column: Dim) -> _SortedLine:
        number = group if self.scatter.by_rows else group * self.scatter.columns + column
        return _SortedLine(self, self.k.pointer(order, number * self.scatter.rows), group, column)


@dataclass(frozen=True)
class _SortedLine:
    """The updates of one group and column, by their rank among its offsets."""

    scatterer: _Scatterer
    rows: Buffer
    group: Dim
    column: Dim

    def _row(self, rank: Dim) -> Dim:
        return self.scatterer.k.position(self.rows[rank], self.scatterer.scatter.rows)

    def offset(self, rank: Dim) -> Expr:
        return self.scatterer.k.let(self.scatterer.offset(self.group, self._row(rank), self.column))

    def update(self, rank: Dim) -> Expr:
        return self.scatterer.update(self.group, self._row(rank), self.column)

    def fold(self, start: Expr, offset: Expr, first: Dim, end: Dim) -> Expr:
        """Applies those from `first` on that have this offset."""
        k = self.scatterer.k
        total = k.variable(start, hint="total")
        with k.repeat(d.maximum(end - first, 0)) as step:
            k.break_if(~equal(self.offset(first + step), offset))
            k.assign(total, self.scatterer.applied(total.value, self.update(first + step)))
        return total.value

    def part(self, first: Dim, lane: Dim) -> Expr:
        """A warp combines those in the chunk from `first` that have the offset of its first."""
        k, scatter = self.scatterer.k, self.scatterer.scatter
        offset, dtype = self.offset(first), self.scatterer.result.dtype
        total = k.variable(identity_of(scatter.combiner, dtype.compute), hint="total")
        end = d.minimum(first + _CHUNK, scatter.rows)
        with k.loop(first + lane, end, WARP) as rank, k.branch(equal(self.offset(rank), offset)):
            k.assign(total, total.value.apply(scatter.combiner, total.value, self.update(rank).cast(dtype.compute)))
        return k.across_warp(scatter.combiner, total.value).cast(dtype)
