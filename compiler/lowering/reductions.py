"""The generic lowering of a group with reductions: for each row, every reduction in turn, and then the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir import dims as d
from ..ir.dims import Dim, dim
from ..ir.expansions.elementary import exp_up_to_one
from ..ir.indexing import point
from ..ir.primitives import Reduce, Reduction
from ..ir.scalars import Expr, cost_of, find, identity_of, lift, make, walk, when
from ..ir.substitution import Substitution
from ..kernel.builder import KernelBuilder, Lanes
from ..kernel.columns import MOST_BLOCK, block_of_columns
from ..kernel.ir import Buffer
from .group import Group
from .loops import (
    VIRTUAL_LANES,
    Assignment,
    Axis,
    axes_of,
    each_item,
    each_vector,
    merge,
    reading_axis,
    serially,
    width_for,
)
from .maps import in_memory_order, offset_in
from .totals import Total, across

# A term that the result needs too is kept in the result's memory if it costs this much.
_WORTH_KEEPING = 10
_ELEMENTS_PER_PART = 1 << 13
# Rows that turn out to be no longer than this would leave their vectors half empty.
_SHORT_ROW = 8
_CHEAP_WORK, _WIDE_COLUMNS = 6, 128
# A CPU's prefetcher follows this many rows at once.
_FEW_STREAMS = 8
_ONCE: list[tuple[dict[Dim, Dim], Dim]] = [({}, dim(1))]


@dataclass(frozen=True)
class Stage:
    """`result` stands, in later terms and in the stored value, for the combination of `term` over the row."""

    combiner: str
    term: Expr
    result: Expr

    @property
    def identity(self) -> Expr:
        return identity_of(self.combiner, self.term.dtype)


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

    @property
    def length(self) -> Dim:
        return d.product(axis.extent for axis in self.inner)

    @property
    def work(self) -> int:
        """For each element of a row."""
        return sum(cost_of(stage.term) for stage in self.stages) + cost_of(self.value) * self.stores_elements

    @property
    def passes(self) -> list[list[Stage]]:
        """Stages that need nothing of each other share one walk over the row."""
        passes: list[list[Stage]] = []
        for stage in self.stages:
            if passes and all(earlier.result.leaves.isdisjoint(stage.term.leaves) for earlier in passes[-1]):
                passes[-1].append(stage)
            else:
                passes.append([stage])
        return passes


def lower_reductions(group: Group, vectorised: bool) -> None:
    k, nest = group.k, nest_of(group)
    along = reading_axis(nest.inner + nest.rows, *(stage.term for stage in nest.stages))
    along_rows = bool(nest.rows) and (along not in nest.inner or width_for(along.extent) == 1)
    nest = _with_cheaper_exponentials(merged(nest, along))
    if not vectorised:
        _row_by_row(k, nest, vectorised=False)
    elif along_rows:
        for is_wide in k.either(_is_wide(nest) if group.fused.anchor is None else dim(0)):
            (_by_blocks_of_columns if is_wide else _across_rows)(k, nest)
    elif _is_one_long_row(nest):
        _long_row(k, nest)
    else:
        may_be_short = nest.rows and len(nest.inner) == 1 and nest.length.atom
        for is_short in k.either(d.at_most(nest.length, _SHORT_ROW) if may_be_short else dim(0)):
            if is_short:
                _across_rows(k, nest)
            else:
                _row_by_row(k, nest, vectorised=True)


def _with_cheaper_exponentials(nest: Nest) -> Nest:
    """A term less the maximum of its row, as in softmax, is never positive."""
    below_peak = {stage.term - stage.result for stage in nest.stages if stage.combiner == "max"}
    cheaper = Substitution(rule=lambda x: exp_up_to_one(*x.args) if x.op == "exp" and x.args[0] in below_peak else None)
    stages = [replace(stage, term=cheaper.expr(stage.term)) for stage in nest.stages]
    return replace(nest, stages=stages, value=cheaper.expr(nest.value))


def _row_by_row(k: KernelBuilder, nest: Nest, vectorised: bool) -> None:
    for counters, mask in each_item(k, nest.rows, nest.length * nest.work // VIRTUAL_LANES + 32):
        lower_row(k, nest, counters, mask, inner_vectors=vectorised and bool(nest.inner))


def _across_rows(k: KernelBuilder, nest: Nest) -> None:
    """With a row in each lane."""
    for counters, mask in each_vector(k, nest.rows, nest.length * nest.work + 8):
        lower_row(k, nest, counters, mask, inner_vectors=False)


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
    width = width_for(nest.inner[-1].extent) if inner_vectors else row_width
    kept = nest.stages[-1] if _is_worth_keeping(nest.stages[-1].term, nest) else None
    later = [stage for stages in nest.passes[1:] for stage in stages]
    costly = next((stage for stage in reversed(later) if cost_of(stage.term) >= _WORTH_KEEPING), None)
    for stages in nest.passes:
        terms = [prepared(stage.term) for stage in stages]
        totals = [Total(k, stage.combiner, stage.term.dtype, width) for stage in stages]
        for counters, mask in serially(k, nest.inner, inner_vectors):
            here = Substitution(counters)
            for stage, term, total in zip(stages, terms, totals, strict=True):
                element = k.let(when(mask * row_mask, here.expr(term), stage.identity))
                if stage is kept:
                    k.store(nest.buffer, here.dim(offset), element, mask * row_mask)
                if stage is costly and inner_vectors and mask == 1:
                    _prefetch_next_row(k, here.expr(term), nest.length)
                total.include(element)
        for stage, total in zip(stages, totals, strict=True):
            lanes = total.finish()
            known[stage.result] = k.let(across(stage.combiner, lanes)) if inner_vectors else lanes.value
    if kept:
        value = Substitution(rule={kept.term: nest.buffer[nest.offset]}.get).expr(value)

    value = prepared(value)
    for counters, mask in serially(k, nest.inner, inner_vectors) if nest.stores_elements else _ONCE:
        here = Substitution(counters)
        k.store(nest.buffer, here.dim(offset), here.expr(value), mask * row_mask)


def _prefetch_next_row(k: KernelBuilder, term: Expr, length: Dim) -> None:
    """Memory is idle during a costly pass, and would then hold up the cheap one that starts the next row."""
    lane = d.lane(term.width)
    for load in find("load", term):
        if term.width > 1 and load.dims[0].slope(lane.symbol) == 1:
            k.prefetch(load.attr, load.dims[0] - lane + length)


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


def _is_wide(nest: Nest) -> Dim:
    """Whether a cheap walk down a vector of columns would take long strides, and wait on memory at each."""
    if len(nest.passes) > 1 or nest.stores_elements or nest.work > _CHEAP_WORK or nest.length.high <= _FEW_STREAMS:
        return dim(0)
    return d.at_most(_WIDE_COLUMNS, nest.rows[-1].extent)


def _by_blocks_of_columns(k: KernelBuilder, nest: Nest) -> None:
    """Adds whole stretches of memory to totals that stay in the first cache. Each total takes its terms in order."""
    *outer, columns = nest.rows
    vectors = d.ceildiv(columns.extent, VIRTUAL_LANES)
    size = block_of_columns(k, vectors, d.product(axis.extent for axis in outer))
    blocks = Axis(d.counter("block", d.ceildiv(vectors, size)), d.ceildiv(vectors, size))
    for row, _ in each_item(k, [*outer, blocks], nest.length * size * (nest.work + 2)):
        first = k.bind(row[blocks.counter] * size)
        totals = {stage: k.local("totals", stage.term.dtype, MOST_BLOCK * VIRTUAL_LANES) for stage in nest.stages}
        with k.loop(0, size) as vector:
            for stage, total in totals.items():
                k.store(total, vector * VIRTUAL_LANES + d.lane(VIRTUAL_LANES), stage.identity)
        for counters, _ in serially(k, nest.inner, vectorised=False):
            for lanes in k.vectors(columns.extent, VIRTUAL_LANES, first, size):
                here, place = Substitution(row | counters | {columns.counter: lanes.index}), _within(lanes, first)
                for stage, total in totals.items():
                    term = lanes.guard(here.expr(stage.term), stage.identity)
                    k.store(total, place, term.apply(stage.combiner, term, total[place]))
        for lanes in k.vectors(columns.extent, VIRTUAL_LANES, first, size):
            results = {stage.result: total[_within(lanes, first)] for stage, total in totals.items()}
            here = Substitution(row | {columns.counter: lanes.index}, results.get)
            k.store(nest.buffer, here.dim(nest.offset), here.expr(nest.value), lanes.mask)


def _within(lanes: Lanes, first_vector: Dim) -> Dim:
    return lanes.index - first_vector * VIRTUAL_LANES


def _is_one_long_row(nest: Nest) -> bool:
    return not nest.rows and len(nest.inner) == 1 and nest.length.high > 4 * _ELEMENTS_PER_PART


def _long_row(k: KernelBuilder, nest: Nest) -> None:
    """With no rows to share out, the threads reduce parts of a fixed length."""
    (axis,), vectors = nest.inner, _ELEMENTS_PER_PART // VIRTUAL_LANES
    count = d.ceildiv(axis.extent, _ELEMENTS_PER_PART)
    known: dict[Expr, Expr] = {}

    def prepared(x: Expr) -> Expr:
        return hoist(k, Substitution(rule=known.get).expr(x), nest.inner, dim(1))

    for stages in nest.passes:
        terms = [prepared(stage.term) for stage in stages]
        parts = [k.scratch("parts", term.dtype, count) for term in terms]
        with k.parallel(count, vectors * cost_of(*terms)) as part:
            totals = [Total(k, stage.combiner, stage.term.dtype, VIRTUAL_LANES) for stage in stages]
            for lanes in k.vectors(axis.extent, VIRTUAL_LANES, part * vectors, vectors):
                for stage, term, total in zip(stages, terms, totals, strict=True):
                    element = Substitution({axis.counter: lanes.index}).expr(term)
                    total.include(k.let(lanes.guard(element, stage.identity)))
            for stage, total, results in zip(stages, totals, parts, strict=True):
                k.store(results, part, across(stage.combiner, total.finish()))
        for stage, results in zip(stages, parts, strict=True):
            total = Total(k, stage.combiner, stage.term.dtype, width_for(count))
            for lanes in k.vectors(count, width_for(count)):
                total.include(k.let(lanes.guard(results[lanes.index], stage.identity)))
            known[stage.result] = k.let(across(stage.combiner, total.finish()))
    job = Assignment(nest.inner, nest.buffer, nest.offset, prepared(nest.value))
    for counters, mask in each_vector(k, job.axes, dim(cost_of(job.value) + 2)) if nest.stores_elements else _ONCE:
        job.store(k, counters, mask)
