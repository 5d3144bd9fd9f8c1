"""Prefix scans, and the compaction that is one.

A line is cut into segments, and a team of threads takes each. One launch finds the segments' totals. In the next, a
team combines the totals before its own, and scans its segment from there. The order depends on the shape alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import where
from ....compiler.ir.dims import Dim, dim
from ....compiler.ir.dtypes import FLOATS, DType
from ....compiler.ir.indexing import unflatten
from ....compiler.ir.scalars import Expr, const, lift, when
from ....compiler.ir.substitution import estimate
from ....compiler.kernel.ir import Buffer
from ....compiler.routines.meanings import Compaction, PrefixScan
from ..statements import WARP, GpuBuilder

_WANTED_THREADS = 1 << 17
_SHORT_LINE = 16
# Each thread of a team reads at least so many elements, and at most so many totals.
_FEWEST_ELEMENTS, _MOST_TOTALS = 8, 128

Read = Callable[[Dim], Expr]
# Takes an element's offset, and the combinations without it and with it.
Write = Callable[[Dim, Expr, Expr], None]


def write_scan(k: GpuBuilder, scan: PrefixScan, source: Buffer, result: Buffer) -> None:
    def write(offset: Dim, before: Expr, after: Expr) -> None:
        k.store(result, offset, before if scan.exclusive else after)

    _scan(k, scan, lambda offset: source[offset].cast(scan.identity.dtype), write)


def write_compaction(k: GpuBuilder, compaction: Compaction, flags: Buffer, result: Buffer) -> None:
    def write(offset: Dim, before: Expr, after: Expr) -> None:
        with k.branch(before < after):
            column = k.position(before, compaction.count)
            for axis, i in enumerate(unflatten(offset, compaction.shape)):
                k.store(result, axis * compaction.count + column, i)

    scan = PrefixScan(dim(1), d.product(compaction.shape), dim(1), Expr.__add__, const(0, DType.i64), True, False)
    _scan(k, scan, lambda offset: flags[offset].cast(DType.i64), write)


def _scan(k: GpuBuilder, scan: PrefixScan, read: Read, write: Write) -> None:
    # Regrouped, a product of floats could overflow where it does not in order, and turn a zero into a NaN.
    is_serial = scan.length.high <= _SHORT_LINE or (scan.identity.dtype in FLOATS and scan.identity.attr == 1)
    team = 1 if is_serial or estimate(scan.inner) >= WARP else WARP
    lines = scan.outer * scan.inner
    room = _WANTED_THREADS // (d.maximum(lines, 1) * team)
    most = d.minimum(room, scan.length // (team * _FEWEST_ELEMENTS), team * _MOST_TOTALS)
    segments = _Segments(k, scan, read, team, dim(1) if is_serial else k.bind(d.maximum(most, 1), "segments"))
    totals = None if segments.count == 1 else k.scratch("totals", scan.identity.dtype, lines * segments.count)
    if totals is not None:
        with k.branch(d.less(1, segments.count)), segments.each() as segment:
            total = segments.combined(segment, segment.first, segment.end, lambda at: segments.element(segment, at))
            k.store(totals, segments.slot(segment, segment.number), total, d.equal(segment.member, 0))
    with segments.each() as segment:
        start = scan.identity
        if totals is not None:
            start = segments.combined(segment, d.ZERO, segment.number, lambda at: totals[segments.slot(segment, at)])
        segments.rescan(segment, start, write)


@dataclass(frozen=True)
class _Segment:
    """As one member of its team sees it."""

    row: Dim
    column: Dim
    number: Dim
    first: Dim
    end: Dim
    member: Dim


@dataclass(frozen=True)
class _Segments:
    """A `team` is a warp along the line; or one thread, where neighbours in memory are in different lines."""

    k: GpuBuilder
    scan: PrefixScan
    read: Read
    team: int
    count: Dim

    @contextmanager
    def each(self) -> Iterator[_Segment]:
        k, scan = self.k, self.scan
        grid = [scan.outer, self.count, scan.inner]
        with k.teams(d.product(grid), self.team) as (item, member):
            row, number, column = k.locate(item, grid)
            span = d.round_up(d.ceildiv(scan.length, self.count), self.team)
            first, end = (k.bind(d.minimum(part * span, scan.length)) for part in (number, number + 1))
            yield _Segment(row, column, number, first, end, member)

    def slot(self, segment: _Segment, number: Dim) -> Dim:
        return (segment.row * self.count + number) * self.scan.inner + segment.column

    def _offset(self, segment: _Segment, step: Dim) -> Dim:
        position = self.scan.length - 1 - step if self.scan.reverse else step
        return (segment.row * self.scan.length + position) * self.scan.inner + segment.column

    def element(self, segment: _Segment, step: Dim) -> Expr:
        return self.read(self._offset(segment, step))

    def combined(self, segment: _Segment, first: Dim, end: Dim, term: Read) -> Expr:
        total = self.k.variable(self.scan.identity, hint="total")
        with self.k.loop(first + segment.member, end, self.team) as position:
            self.k.assign(total, self.scan.combine(total.value, term(position)))
        return self._across_team(segment, total.value)[1]

    def rescan(self, segment: _Segment, start: Expr, write: Write) -> None:
        k, scan = self.k, self.scan
        carry = k.variable(start, hint="carry")
        with k.loop(segment.first, segment.end, self.team) as first:
            step = first + segment.member
            is_inside = dim(1) if self.team == 1 else d.less(step, segment.end)
            value = k.let(when(is_inside, self.element(segment, step), scan.identity))
            earlier, total = self._across_team(segment, value)
            before = k.let(carry.value if self.team == 1 else scan.combine(carry.value, earlier))
            with k.branch(is_inside):
                write(k.bind(self._offset(segment, step)), before, k.let(scan.combine(before, value)))
            k.assign(carry, scan.combine(carry.value, total))

    def _across_team(self, segment: _Segment, value: Expr) -> tuple[Expr, Expr]:
        """The combination of the earlier members' values, and that of all."""
        k, combine = self.k, self.scan.combine
        earlier = k.variable(self.scan.identity, hint="earlier")
        total = k.variable(value, hint="total")
        for distance in (1 << power for power in range(self.team.bit_length() - 1)):
            other = k.shuffle(total.value, distance)
            is_upper = lift(d.equal(segment.member // distance % 2, 1), DType.bool)
            k.assign(earlier, where(is_upper, combine(other, earlier.value), earlier.value))
            k.assign(total, combine(total.value, other))
        return earlier.value, total.value
