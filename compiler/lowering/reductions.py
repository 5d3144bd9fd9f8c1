"""The generic lowering of a group with reductions: for each row, every reduction in turn, and then the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir import dims as d
from ..ir.dims import Dim, dim
from ..ir.indexing import contiguous_axis, point
from ..ir.primitives import Reduce, Reduction
from ..ir.scalars import Expr, cost_of, find, identity_of, lift, make, walk, when
from ..ir.substitution import Substitution
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .group import Group
from .loops import VIRTUAL_LANES, Axis, axes_of, each_item, each_vector, merge, serially, width_for
from .maps import in_memory_order, offset_in
from .totals import Total, across

# A term that the result needs too is kept in the result's memory if it costs this much.
_WORTH_KEEPING = 10
_ELEMENTS_PER_PART = 1 << 13
# A cheap walk down a vector of columns waits on memory and on its own total, so a wide matrix takes several at once.
_CHEAP_WORK, _WIDE_COLUMNS, _VECTORS_OF_COLUMNS = 4, 256, 4


@dataclass(frozen=True)
class Stage:
    """`result` stands, in later terms and in the stored value, for the combination of `term` over the row."""

    combiner: str
    term: Expr
    result: Expr


@dataclass(frozen=True)
class Nest:
    rows: list[Axis]
    inner: list[Axis]
    stages: list[Stage]
    buffer: Buffer
    offset: Dim
    value: Expr

    @property
    def stores_elements(self) -> bool:
        """Rather than one value for each row."""
        return any(axis.counter.symbol in self.offset.leaves for axis in self.inner)


def lower_reductions(group: Group, vectorised: bool) -> None:
    k, nest = group.k, nest_of(group)
    offsets = [load.dims[0] for load in find("load", *(stage.term for stage in nest.stages))]
    axes = nest.inner + nest.rows
    best = contiguous_axis(offsets, tuple(x.counter for x in axes), tuple(x.extent for x in axes))
    along = None if best is None else axes[best]
    along_rows = bool(nest.rows) and (along not in nest.inner or width_for(along.extent) == 1)
    nest = merged(nest, along)

    work = sum(cost_of(stage.term) for stage in nest.stages) + cost_of(nest.value) * nest.stores_elements
    length = d.product(axis.extent for axis in nest.inner)
    if vectorised and along_rows:
        is_wide = work <= _CHEAP_WORK and (nest.rows[-1].extent.value or 0) >= _WIDE_COLUMNS
        for counters, mask in each_vector(k, nest.rows, length * work + 8, _VECTORS_OF_COLUMNS if is_wide else 1):
            lower_row(k, nest, counters, mask, inner_vectors=False)
    elif vectorised and _is_one_long_row(nest):
        _long_row(k, nest, work)
    else:
        for counters, mask in each_item(k, nest.rows, length * work // VIRTUAL_LANES + 32):
            lower_row(k, nest, counters, mask, inner_vectors=vectorised and bool(nest.inner))


def nest_of(group: Group) -> Nest:
    stages, inner = [], []
    element = point(group.fused.domain)
    for step in group.fused.reductions:
        primitive, operands = step.primitive, group.operands_of(step)
        assert isinstance(primitive, Reduction)
        extents = primitive.extents(*(operand.type for operand in operands))
        if isinstance(primitive, Reduce):
            index = tuple(element[axis] for axis in primitive.axes)
        else:
            index = point(extents, "r")
        stages.append(Stage(primitive.combiner, primitive.term(element, index, *operands), group.results[step]))
        inner = axes_of(index, extents)
    rows = [axis for axis in axes_of(element, group.fused.domain) if axis not in inner]
    rows = [Axis(*copy) for copy in group.fused.copies] + in_memory_order(rows, group.offset)
    return Nest(rows, inner, stages, group.destination.buffer, group.offset, group.value)


def merged(nest: Nest, along: Axis | None) -> Nest:
    exprs = [lift(nest.offset), nest.value, *(stage.term for stage in nest.stages)]
    rows, exprs = merge(sorted(nest.rows, key=lambda axis: axis == along), exprs)
    inner, (address, value, *terms) = merge(sorted(nest.inner, key=lambda axis: axis == along), exprs)
    stages = [replace(stage, term=term) for stage, term in zip(nest.stages, terms, strict=True)]
    return Nest(rows, inner, stages, nest.buffer, offset_in(address), value)


def lower_row(k: KernelBuilder, nest: Nest, row: dict[Dim, Dim], row_mask: Dim, inner_vectors: bool) -> None:
    known: dict[Expr, Expr] = {}
    row_width = max((i.width for i in row.values()), default=1)

    def prepared(x: Expr) -> Expr:
        return hoist(k, Substitution(row).expr(Substitution(rule=known.get).expr(x)), nest.inner, row_mask)

    offset, value = Substitution(row).dim(nest.offset), nest.value
    for stage in nest.stages:
        term, identity = prepared(stage.term), identity_of(stage.combiner, stage.term.dtype)
        total = Total(k, stage.combiner, term.dtype, width_for(nest.inner[-1].extent) if inner_vectors else row_width)
        keeps = stage is nest.stages[-1] and _is_worth_keeping(stage.term, nest)
        for counters, mask in serially(k, nest.inner, inner_vectors):
            here = Substitution(counters)
            element = k.let(when(mask * row_mask, here.expr(term), identity))
            if keeps:
                k.store(nest.buffer, here.dim(offset), element, mask * row_mask)
            total.include(element)
        if keeps:
            value = Substitution(rule={stage.term: nest.buffer[nest.offset]}.get).expr(value)
        known[stage.result] = k.let(across(stage.combiner, total.finish())) if inner_vectors else total.finish().value

    value = prepared(value)
    for counters, mask in serially(k, nest.inner, inner_vectors) if nest.stores_elements else [({}, dim(1))]:
        here = Substitution(counters)
        k.store(nest.buffer, here.dim(offset), here.expr(value), mask * row_mask)


def _is_worth_keeping(term: Expr, nest: Nest) -> bool:
    fits = nest.stores_elements and term.dtype is nest.buffer.dtype
    return fits and cost_of(term) >= _WORTH_KEEPING and term in walk(nest.value)


def hoist(k: KernelBuilder, root: Expr, axes: Sequence[Axis], mask: Dim) -> Expr:
    """Computes here what does not change along `axes`, unless a `when` guards it."""
    counters = {axis.counter.symbol for axis in axes}
    done: dict[Expr, Expr] = {}

    def visit(x: Expr) -> Expr:
        if x not in done and x.args:
            if counters.isdisjoint(x.leaves):
                done[x] = k.let(when(mask, x, 0))
            elif x.op != "when":
                done[x] = make(x.op, x.dtype, tuple(map(visit, x.args)), x.dims, x.attr)
        return done.get(x, x)

    return visit(root) if counters else root


def _is_one_long_row(nest: Nest) -> bool:
    is_long = len(nest.inner) == 1 and nest.inner[0].extent.high > 4 * _ELEMENTS_PER_PART
    return is_long and not nest.rows and len(nest.stages) == 1 and not nest.stores_elements


def _long_row(k: KernelBuilder, nest: Nest, work: int) -> None:
    """With no rows to share out, the threads reduce parts of a fixed length."""
    (stage,), (axis,) = nest.stages, nest.inner
    identity, vectors = identity_of(stage.combiner, stage.term.dtype), _ELEMENTS_PER_PART // VIRTUAL_LANES
    count = d.ceildiv(axis.extent, _ELEMENTS_PER_PART)
    parts = k.scratch("parts", stage.term.dtype, count)
    with k.parallel(count, vectors * work) as part:
        total = Total(k, stage.combiner, stage.term.dtype, VIRTUAL_LANES)
        for lanes in k.vectors(axis.extent, VIRTUAL_LANES, part * vectors, vectors):
            total.include(k.let(lanes.guard(Substitution({axis.counter: lanes.index}).expr(stage.term), identity)))
        k.store(parts, part, across(stage.combiner, total.finish()))
    each = Axis(d.counter("part", count), count)
    lower_row(k, replace(nest, inner=[each], stages=[replace(stage, term=parts[each.counter])]), {}, dim(1), True)
