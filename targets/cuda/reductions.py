"""Reductions, softmax and norms. A team of threads shares each row, and combines its parts with warp shuffles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim
from ...compiler.ir.indexing import contiguous_axis
from ...compiler.ir.scalars import Expr, find
from ...compiler.ir.substitution import Substitution, estimate
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import Axis
from ...compiler.lowering.reductions import Nest, Stage, hoist, lower_reductions, merged, nest_of
from .statements import WARP, GpuBuilder

_BLOCK = 256
# From these lengths on, a row gets a warp, and a block.
_FOR_A_WARP, _FOR_A_BLOCK = 16, 512
# With this many rows side by side in memory, a thread for each is coalesced.
_ENOUGH_ROWS = 1024
# Rows are cut into parts, at the cost of more launches, if few threads would take many steps over many elements.
_FEW_THREADS, _MANY_STEPS, _MANY_ELEMENTS = 1 << 14, 24, 1 << 15
_WANTED_THREADS, _FEWEST_STEPS_IN_A_PART = 1 << 16, 4


def lower_rows(k: GpuBuilder, group: Group) -> None:
    nest = nest_of(group)
    offsets = [load.dims[0] for load in find("load", *(stage.term for stage in nest.stages))]
    axes = nest.inner + nest.rows
    best = contiguous_axis(offsets, tuple(x.counter for x in axes), tuple(x.extent for x in axes))
    along = None if best is None else axes[best]
    are_side_by_side = along in nest.rows
    nest = merged(nest, along)
    rows, team = _size(nest.rows), _team_size(nest, are_side_by_side)
    are_few = d.at_most(rows * team, _FEW_THREADS)
    are_long = d.at_most(_MANY_STEPS * team, nest.length) * d.at_most(_MANY_ELEMENTS, rows * nest.length)
    for is_cut in k.alternatives(are_few * are_long):
        if is_cut:
            _Parts(k, nest, team=1 if are_side_by_side else WARP).lower()
        elif team == 1:
            lower_reductions(group, vectorised=False)
        else:
            _by_teams(k, nest, team)


def _team_size(nest: Nest, are_side_by_side: bool) -> int:
    """How many threads share a whole row."""
    length = estimate(nest.length)
    suits_one = estimate(_size(nest.rows)) >= _ENOUGH_ROWS or length < 4 * _FOR_A_WARP
    if nest.length.high < _FOR_A_WARP or (are_side_by_side and suits_one):
        return 1
    return _BLOCK if length >= _FOR_A_BLOCK or not nest.rows else WARP


def _size(axes: list[Axis]) -> Dim:
    return d.product(axis.extent for axis in axes)


def _counters(k: GpuBuilder, axes: list[Axis], position: Dim) -> dict[Dim, Dim]:
    index = k.locate(position, [axis.extent for axis in axes])
    return {axis.counter: i for axis, i in zip(axes, index, strict=True)}


def _combined(k: GpuBuilder, stage: Stage, term: Callable[[Dim], Expr], first: Dim, end: Dim, member: Dim) -> Expr:
    """Of the terms from `first` to `end`. Every member of the team gets it."""
    team = member.high + 1
    total = k.variable(stage.identity, hint="total")
    with k.loop(first + member, end, team) as position:
        k.assign(total, total.value.apply(stage.combiner, term(position), total.value))
    if team <= WARP:
        return k.across_warp(stage.combiner, total.value, team)
    return k.across_block(stage.combiner, total.value, member, stage.identity)


class _Row:
    """One row of a nest, and the results of its stages so far."""

    def __init__(self, k: GpuBuilder, nest: Nest, number: Dim) -> None:
        self._k, self._nest, self._here = k, nest, Substitution(_counters(k, nest.rows, number))
        self.results: dict[Expr, Expr] = {}

    def _prepared(self, x: Expr) -> Expr:
        return hoist(self._k, self._here.expr(Substitution(rule=self.results.get).expr(x)), self._nest.inner, d.dim(1))

    def _at(self, position: Dim) -> Substitution:
        return Substitution(_counters(self._k, self._nest.inner, position))

    def reduce(self, stage: Stage, first: Dim, end: Dim, member: Dim) -> Expr:
        term = self._prepared(stage.term)
        return _combined(self._k, stage, lambda position: self._at(position).expr(term), first, end, member)

    def store(self, first: Dim, end: Dim, member: Dim) -> None:
        """Its elements from `first` to `end`, or its one value."""
        k, nest = self._k, self._nest
        offset, value = self._here.dim(nest.offset), self._prepared(nest.value)
        if not nest.stores_elements:
            k.store(nest.buffer, offset, value, d.equal(member, 0))
            return
        with k.loop(first + member, end, member.high + 1) as position:
            element = self._at(position)
            k.store(nest.buffer, element.dim(offset), element.expr(value))


def _by_teams(k: GpuBuilder, nest: Nest, team: int) -> None:
    rows = _size(nest.rows)
    with k.grid(d.ceildiv(rows, _BLOCK // team), _BLOCK) as (block, thread):
        which, member = k.locate(thread, [_BLOCK // team, team])
        with k.branch(d.less(number := block * (_BLOCK // team) + which, rows)):
            row = _Row(k, nest, number)
            for stage in nest.stages:
                row.results[stage.result] = row.reduce(stage, d.ZERO, nest.length, member)
            row.store(d.ZERO, nest.length, member)


class _Parts:
    """In each pass over long rows, one launch reduces their parts, and the next combines those in a fixed order.

    A part's `team` is a warp along its row; or one thread, where neighbours in memory are in different rows.
    """

    def __init__(self, k: GpuBuilder, nest: Nest, team: int) -> None:
        self._k, self._nest, self._team, self._rows = k, nest, team, _size(nest.rows)
        room = _WANTED_THREADS // (d.maximum(self._rows, 1) * team)
        self._count = k.bind(d.maximum(d.minimum(room, nest.length // (team * _FEWEST_STEPS_IN_A_PART)), 1), "parts")
        self._span = k.bind(d.round_up(d.ceildiv(nest.length, self._count), team), "span")
        self._totals: dict[Stage, Buffer] = {}

    def lower(self) -> None:
        for stages in self._nest.passes:
            self._combine(self._reduce(stages))
        if self._nest.stores_elements:
            with self._each() as (row, _, first, end, member):
                row.store(first, end, member)

    def _row(self, number: Dim) -> _Row:
        row = _Row(self._k, self._nest, number)
        row.results |= {stage.result: self._k.let(totals[number]) for stage, totals in self._totals.items()}
        return row

    @contextmanager
    def _each(self) -> Iterator[tuple[_Row, Dim, Dim, Dim, Dim]]:
        """Yields a part's row, its place among all the parts, its bounds, and the member of its team."""
        k, order = self._k, -1 if self._team == 1 else 1
        with k.teams(self._rows * self._count, self._team) as (item, member):
            number, part = k.locate(item, [self._rows, self._count][::order])[::order]
            first, end = (k.bind(d.minimum(x * self._span, self._nest.length)) for x in (part, part + 1))
            yield self._row(number), number * self._count + part, first, end, member

    def _reduce(self, stages: list[Stage]) -> dict[Stage, Buffer]:
        parts = {stage: self._k.scratch("parts", stage.term.dtype, self._rows * self._count) for stage in stages}
        with self._each() as (row, place, first, end, member):
            for stage, results in parts.items():
                self._k.store(results, place, row.reduce(stage, first, end, member), d.equal(member, 0))
        return parts

    def _combine(self, parts: dict[Stage, Buffer]) -> None:
        k, nest = self._k, self._nest
        finishes = nest.stages[-1] in parts and not nest.stores_elements
        totals = {} if finishes else {stage: k.scratch("totals", stage.term.dtype, self._rows) for stage in parts}
        with k.teams(self._rows, WARP) as (number, lane):
            row, first = self._row(number), number * self._count
            for stage, results in parts.items():
                row.results[stage.result] = _combined(k, stage, results.__getitem__, first, first + self._count, lane)
            for stage, results in totals.items():
                k.store(results, number, row.results[stage.result], d.equal(lane, 0))
            if finishes:
                row.store(d.ZERO, nest.length, lane)
        self._totals |= totals
