"""A merge sort in which every element finds its own place, so that no thread waits for another.

At first an element's place is the number of those in its short run that come before it. Then each launch merges eight
runs into one: the place is the sum of eight binary searches. A run keeps no more elements than are wanted.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import equal, where
from ....compiler.ir.dims import Dim, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, const, lift
from ....compiler.kernel.ir import Buffer
from ....compiler.routines.meanings import PartialSort
from ..statements import WARP, GpuBuilder

_FIRST_RUN = 128
_WAY_BITS = 3
_WAYS = 1 << _WAY_BITS
_MOST_BITS = d.MAX_EXTENT.bit_length()

# The letter at a place of the key at a position of a row.
Letter = Callable[[Dim, Dim, Dim], Expr]


def write_sort(k: GpuBuilder, sort: PartialSort, keys: Buffer, result: Buffer) -> None:
    def letter(row: Dim, position: Dim, place: Dim) -> Expr:
        return keys[(row * sort.length + position) * sort.width + place]

    sort_positions(k, sort, letter, result)


def sort_positions(k: GpuBuilder, sort: PartialSort, letter: Letter, result: Buffer) -> None:
    # The bound of an extent that was computed may be beyond any tensor's, and so long a span would overflow.
    longest = min(sort.length.high, d.MAX_EXTENT)
    merges = next(count for count in range(_MOST_BITS) if _FIRST_RUN * _WAYS**count >= longest)
    size = sort.rows * sort.length
    runs = k.scratch("runs", DType.i64, min(merges, 2) * size)
    sorter = _Sorter(k, sort, letter, result)
    sorter.rank(runs)
    with k.loop(0, merges) as number:
        # Spelt so, its bounds show that it is never 0.
        span = k.position((lift(_FIRST_RUN) << _WAY_BITS * number) - 1, dim(1 << _MOST_BITS)) + 1
        with k.branch(d.less(span, sort.length)):
            sorter.merge(span, k.pointer(runs, number % 2 * size), k.pointer(runs, (number + 1) % 2 * size))


@dataclass(frozen=True)
class _Sorter:
    """A run holds positions in order, and starts where the elements that it covers do."""

    k: GpuBuilder
    sort: PartialSort
    letter: Letter
    result: Buffer

    def rank(self, runs: Buffer) -> None:
        k, sort = self.k, self.sort
        with k.teams(sort.rows * sort.length, 1) as (item, _):
            row, position = k.locate(item, [sort.rows, sort.length])
            first = k.bind(position // _FIRST_RUN * _FIRST_RUN)
            place = k.variable(const(0, DType.i32), hint="place")
            with k.loop(first, d.minimum(first + _FIRST_RUN, sort.length)) as other:
                k.assign(place, place.value + self._precedes(row, other, position).cast(DType.i32))
            self._put(runs, dim(_FIRST_RUN), row, first, k.bind(place.value), position)

    def merge(self, span: Dim, runs: Buffer, merged: Buffer) -> None:
        """Eight lanes take an element, and each searches one of the runs."""
        k, sort = self.k, self.sort
        kept = k.bind(d.minimum(span, sort.count), "kept")
        count = k.bind(d.ceildiv(sort.length, span), "runs")
        last_size = d.minimum(kept, sort.length - (count - 1) * span)
        per_row = k.bind((count - 1) * kept + last_size, "elements")
        with k.teams(d.ceildiv(sort.rows * per_row, WARP // _WAYS), WARP) as (warp, lane):
            which, way = k.locate(lane, [WARP // _WAYS, _WAYS])
            # Spare lanes repeat the last element, since the whole warp has to shuffle.
            item = warp * (WARP // _WAYS) + which
            row, number = k.locate(d.minimum(item, sort.rows * per_row - 1), [sort.rows, per_row])
            run, rank = k.locate(number, [count, kept])
            own = k.pointer(runs, row * sort.length)
            position = k.position(own[run * span + rank], sort.length)
            first = k.bind(run // _WAYS * _WAYS * span)
            start = k.bind(first + way * span)
            earlier = self._search(k.pointer(own, start), d.clamp(sort.length - start, 0, kept), row, position)
            place = k.bind(k.across_warp("add", earlier, _WAYS))
            with k.branch(d.equal(way, 0) * d.less(item, sort.rows * per_row)):
                self._put(merged, span * _WAYS, row, first, place, position)

    def _search(self, run: Buffer, size: Dim, row: Dim, position: Dim) -> Expr:
        """How many of a run come before the element at `position`."""
        k = self.k
        low = k.variable(0, hint="low")
        high = k.variable(size, hint="high")
        with k.repeat(_MOST_BITS):
            k.break_if(low.value >= high.value)
            middle = k.bind((low.value + high.value) >> 1)
            precedes = self._precedes(row, k.position(run[middle], self.sort.length), position)
            k.assign(low, where(precedes, middle + 1, low.value))
            k.assign(high, where(precedes, high.value, middle))
        return low.value

    def _precedes(self, row: Dim, a: Dim, b: Dim) -> Expr:
        k = self.k
        precedes = k.variable(lift(a) < b, hint="precedes")
        with k.loop(0, 1) if self.sort.width == 1 else k.repeat(self.sort.width) as place:
            left, right = (k.let(self.letter(row, position, place)) for position in (a, b))
            k.assign(precedes, where(equal(left, right), precedes.value, left < right))
            if self.sort.width != 1:
                k.break_if(~equal(left, right))
        return precedes.value

    def _put(self, runs: Buffer, span: Dim, row: Dim, first: Dim, place: Dim, position: Dim) -> None:
        """The run that spans its whole row is the result."""
        k, sort = self.k, self.sort
        with k.branch(d.less(place, sort.count)):
            for is_last in k.either(d.at_most(sort.length, span)):
                if is_last:
                    k.store(self.result, row * sort.count + place, position)
                else:
                    k.store(runs, row * sort.length + first + place, position)
