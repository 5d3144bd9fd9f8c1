"""Reductions, softmax and norms. A team of threads shares each row, and combines its parts with warp shuffles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.indexing import contiguous_axis
from ...compiler.ir.scalars import Expr, find, identity_of
from ...compiler.ir.substitution import Substitution, estimate
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import Axis
from ...compiler.lowering.reductions import Nest, hoist, lower_reductions, merged, nest_of
from .statements import WARP, GpuBuilder

_BLOCK = 256
# From these lengths on, a row gets a warp, a block, and (if it is the only one) many blocks.
_FOR_A_WARP, _FOR_A_BLOCK, _FOR_A_GRID = 16, 512, 1 << 15
_MOST_PARTS = 256
# With this many rows side by side in memory, a thread for each is coalesced and keeps a GPU busy.
_ENOUGH_ROWS = 1024


def lower_rows(k: GpuBuilder, group: Group) -> None:
    nest = nest_of(group)
    offsets = [load.dims[0] for load in find("load", *(stage.term for stage in nest.stages))]
    axes = nest.inner + nest.rows
    best = contiguous_axis(offsets, tuple(x.counter for x in axes), tuple(x.extent for x in axes))
    along = None if best is None else axes[best]
    length, rows = _size(nest.inner), _size(nest.rows)
    are_side_by_side = along in nest.rows and (estimate(rows) >= _ENOUGH_ROWS or estimate(length) < 4 * _FOR_A_WARP)
    if length.high < _FOR_A_WARP or are_side_by_side:
        lower_reductions(group, vectorised=False)
        return
    nest = merged(nest, along)
    if not nest.rows and length.high >= _FOR_A_GRID and len(nest.stages) == 1 and not nest.stores_elements:
        nest = _in_parts(k, nest)
    team = _BLOCK if estimate(_size(nest.inner)) >= _FOR_A_BLOCK or not nest.rows else WARP
    with k.grid(d.ceildiv(rows, _BLOCK // team), _BLOCK) as (block, thread):
        which, member = k.locate(thread, [_BLOCK // team, team])
        with k.branch(d.less(row := block * (_BLOCK // team) + which, rows)):
            _row(k, nest, _counters(nest.rows, k.locate(row, [axis.extent for axis in nest.rows])), member)


def _size(axes: list[Axis]) -> Dim:
    return d.product(axis.extent for axis in axes)


def _counters(axes: list[Axis], index: Index) -> dict[Dim, Dim]:
    return {axis.counter: i for axis, i in zip(axes, index, strict=True)}


@contextmanager
def _share(k: GpuBuilder, axes: list[Axis], first: Dim, step: int) -> Iterator[Substitution]:
    with k.loop(first, _size(axes), step) as position:
        yield Substitution(_counters(axes, k.locate(position, [axis.extent for axis in axes])))


def _combined(k: GpuBuilder, axes: list[Axis], combiner: str, term: Expr, member: Dim, first: Dim, step: int) -> Expr:
    identity = identity_of(combiner, term.dtype)
    total = k.variable(identity, hint="total")
    with _share(k, axes, first, step) as here:
        k.assign(total, term.apply(combiner, here.expr(term), total.value))
    if member.high < WARP:
        return k.across_warp(combiner, total.value)
    return k.across_block(combiner, total.value, member, identity)


def _row(k: GpuBuilder, nest: Nest, row: dict[Dim, Dim], member: Dim) -> None:
    known: dict[Expr, Expr] = {}
    team = member.high + 1

    def prepared(x: Expr) -> Expr:
        return hoist(k, Substitution(row).expr(Substitution(rule=known.get).expr(x)), nest.inner, d.dim(1))

    for stage in nest.stages:
        known[stage.result] = _combined(k, nest.inner, stage.combiner, prepared(stage.term), member, member, team)
    offset, value = Substitution(row).dim(nest.offset), prepared(nest.value)
    if not nest.stores_elements:
        k.store(nest.buffer, offset, value, d.equal(member, 0))
        return
    with _share(k, nest.inner, member, team) as here:
        k.store(nest.buffer, here.dim(offset), here.expr(value))


def _in_parts(k: GpuBuilder, nest: Nest) -> Nest:
    """Has many blocks reduce a part of the one row each, and returns the reduction that remains."""
    (stage,) = nest.stages
    count = d.minimum(d.ceildiv(_size(nest.inner), _BLOCK), _MOST_PARTS)
    parts = k.scratch("parts", stage.term.dtype, _MOST_PARTS)
    with k.grid(count, _BLOCK) as (block, thread):
        total = _combined(
            k, nest.inner, stage.combiner, stage.term, thread, block * _BLOCK + thread, _MOST_PARTS * _BLOCK
        )
        k.store(parts, block, total, d.equal(thread, 0))
    each = Axis(d.counter("part", count), count)
    return replace(nest, inner=[each], stages=[replace(stage, term=parts[each.counter])])
