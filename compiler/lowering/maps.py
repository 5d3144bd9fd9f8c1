"""The generic lowering of a tensor that is a function of its index."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..ir import dims as d
from ..ir.arithmetic import OPS
from ..ir.dims import Dim, dim
from ..ir.dtypes import DType
from ..ir.indexing import point, strides_of
from ..ir.primitives import Elements
from ..ir.scalars import Computed, Expr, cost_of, find, lift, walk
from ..ir.substitution import Substitution, estimate
from ..ir.terms import Term
from ..kernel.builder import KernelBuilder
from .loops import CACHE_LINE, VIRTUAL_LANES, Assignment, Axis, axes_of, each_item, each_vector, merge, split_last
from .storage import Strided
from .transposing import crossing_axis, write_across, write_by_squares, write_scalars_across

# A value that costs no more than this spends much of its time on its loop.
_CHEAP = 12
_ONE_FUNCTION, _LONG_ROW = 32, 4096
_ROWS_AHEAD = 8
# The longest axes that are better crossed than followed: the last, the one that is read along, and an open one of each.
_SHORT_ROW, _SHORT_SIDE = 3, 8
_SHORT_OPEN_ROW, _SHORT_OPEN_SIDE = 4, 4


def write(k: KernelBuilder, destination: Strided, source: Elements, vectorised: bool = True) -> None:
    index = point(source.shape)
    offset = destination.offset(index)
    axes = in_memory_order(axes_of(index, source.shape), offset)
    whole = Assignment(axes, destination.buffer, offset, source[index])
    if not vectorised:
        job = _merged(whole)
        for counters, mask in each_item(k, job.axes, dim(cost_of(job.value) + 2)):
            job.store(k, counters, mask)
        return
    for job in _with_and_without_broadcasts(k, whole):
        axes, (address, value) = split_last(job.axes, [lift(job.offset), job.value])
        _write_vectors(k, Assignment(axes, job.buffer, offset_in(address), value))


def _merged(job: Assignment) -> Assignment:
    axes, (address, value) = merge(job.axes, [lift(job.offset), job.value])
    return Assignment(axes, job.buffer, offset_in(address), value)


def _with_and_without_broadcasts(k: KernelBuilder, job: Assignment) -> Iterator[Assignment]:
    """Open extents that may be broadcast are most often equal. Where their axes would then merge, the run decides."""
    general = _merged(job)
    if len(general.axes) < 2 or general.axes[-1].extent % VIRTUAL_LANES == 0:
        yield general
        return
    extents = {axis.counter.atom: axis.extent for axis in job.axes}
    equals: dict[Dim, Dim] = {}

    def without_test(monomial: d.Monomial) -> Dim:
        """A broadcast multiplies an index by whether the operand's extent is over 1."""
        along = [extents[atom] for atom in monomial if atom in extents]
        for atom in monomial if len(along) == 1 else ():
            size = 1 - atom.args[0] if isinstance(atom, d.Operation) and atom.kind == "negative" else d.ZERO
            if size.atom and equals.setdefault(size, along[0]) is along[0]:
                return d.product(other.dim for other in monomial if other is not atom)
        return d.polynomial({monomial: 1})

    def unbroadcast(x: Expr) -> Expr | None:
        if x.op != "load" or find("load", x.dims[0]):
            return None
        return x.attr[d.total(without_test(monomial) * n for monomial, n in x.dims[0].terms)]  # type: ignore[no-any-return]

    value = Substitution(rule=unbroadcast).expr(job.value)
    counters = {axis.counter.symbol for axis in job.axes}
    plain = _merged(replace(job, value=Substitution(equals).expr(value)))
    if plain.axes[-1] == general.axes[-1] or any(size.leaves & counters for size in equals):
        yield general
        return
    for are_equal in k.either(d.product(d.equal(*pair) for pair in equals.items())):
        yield plain if are_equal else general


def _write_vectors(k: KernelBuilder, job: Assignment) -> None:
    if len(job.axes) < 2:
        _write_rows(k, job)
        return
    last, read = job.axes[-1], crossing_axis(job.axes, job.value)
    if read and not _is_contiguous(job, last):
        _write_transposed(k, job, read)
    elif last.extent.high <= _SHORT_ROW < job.axes[-2].extent.high:
        write_across(k, job, last)
    elif last.extent.value is None and cost_of(job.value) <= _CHEAP:
        for is_short in k.either(d.at_most(last.extent, _SHORT_OPEN_ROW)):
            if is_short:
                write_scalars_across(k, job, last)
            else:
                _write_rows(k, job)
    else:
        _write_rows(k, job)


def _write_transposed(k: KernelBuilder, job: Assignment, read: Axis) -> None:
    """It is read along one axis and written along another. Squares would be mostly empty if either is short."""
    sides = job.axes[-1], read
    short = min(sides, key=lambda side: side.extent.high)
    if short.extent.high <= _SHORT_SIDE:
        write_across(k, job, short)
        return

    def write_unless_short(candidates: list[Axis]) -> None:
        if not candidates:
            write_by_squares(k, job, read)
            return
        for is_short in k.either(d.at_most(candidates[0].extent, _SHORT_OPEN_SIDE)):
            if is_short:
                write_scalars_across(k, job, candidates[0])
            else:
                write_unless_short(candidates[1:])

    # A product of open extents is that of an image, which is seldom short.
    write_unless_short([side for side in sides if side.extent.atom and cost_of(job.value) <= _CHEAP])


def _write_rows(k: KernelBuilder, job: Assignment) -> None:
    count = _vectors_at_once(job)
    width = count * VIRTUAL_LANES if count > 1 else None
    cost = cost_of(job.value)
    if cost <= _CHEAP and _looks_up_each_lane(job):
        width = 1
    looked_up = _rows_looked_up(job)
    for counters, mask in each_vector(k, job.axes, dim((cost + 2) * count), width):
        for load in looked_up:
            _prefetch_later_row(k, job, load, counters)
        if cost <= _CHEAP and mask == 1:
            _store_unguarded_where_inside(k, job, counters)
        else:
            job.store(k, counters, mask)


def _store_unguarded_where_inside(k: KernelBuilder, job: Assignment, counters: dict[Dim, Dim]) -> None:
    """Most vectors of a padded row lie wholly inside the bounds that it tests, and need no mask."""
    here = Substitution(counters)
    value = here.expr(job.value)
    tests = next(filter(None, (_bounds_tested(guard.args[0]) for guard in find("when", value))), [])
    ends = [Substitution({d.lane(test.width): lane}).dim(test) for test in tests for lane in (0, test.width - 1)]
    for is_inside in k.either(d.product(ends)):
        known = Substitution(dict.fromkeys(tests, 1) if is_inside else {})
        k.store(job.buffer, here.dim(job.offset), known.expr(value))


def _bounds_tested(condition: Expr) -> list[Dim]:
    """The factors of a condition that hold for a whole vector if they hold at its two ends."""
    if condition.op != "index" or len(condition.dims[0].terms) > 1 or find("load", condition):
        return []

    def is_bound(test: d.Atom) -> bool:
        if not isinstance(test, d.Operation) or test.kind != "negative":
            return False
        slope = test.args[0].slope(d.lane(test.width).symbol)
        return slope is not None and slope.width == 1

    return [test.dim for test in condition.dims[0].atoms() if test.width > 1 and is_bound(test)]


def _looks_up_each_lane(job: Assignment) -> bool:
    """A vector of such addresses would only be taken apart again."""
    lookups = (x for load in find("load", job.value) for x in find("load", load.dims[0]))
    return bool(job.axes) and any(job.axes[-1].counter.symbol in x.leaves for x in lookups)


def _rows_looked_up(job: Assignment) -> list[Expr]:
    """The loads whose row is found by a number that may be read for any row."""
    if len(job.axes) < 2:
        return []
    row, column = (axis.counter.symbol for axis in job.axes[-2:])
    unguarded = set(_unguarded(job.value))

    def is_looked_up(offset: Dim) -> bool:
        numbers = set(find("load", offset))
        return offset.slope(column) == 1 and any(row in x.leaves for x in numbers) and numbers <= unguarded

    return [load for load in find("load", job.value) if is_looked_up(load.dims[0]) and not find("fault", load)]


def _unguarded(value: Expr) -> Iterator[Term]:
    """What is evaluated whichever way each `when` goes."""
    sides = Substitution(rule=lambda x: x.args[0].cast(x.dtype) if x.op == "when" else None)
    return walk(sides.expr(value))


def _prefetch_later_row(k: KernelBuilder, job: Assignment, load: Expr, counters: dict[Dim, Dim]) -> None:
    """The CPU cannot guess where it lies."""
    rows, columns = job.axes[-2:]
    later = d.minimum(counters[rows.counter] + _ROWS_AHEAD, rows.extent - 1)
    width = counters[columns.counter].width
    first = counters[columns.counter] - d.lane(width)
    start = k.bind(Substitution(counters | {rows.counter: later, columns.counter: first}).dim(load.dims[0]))
    for place in range(0, width, CACHE_LINE // load.dtype.bytes):
        k.prefetch(load.attr, start + place)


def _vectors_at_once(job: Assignment) -> int:
    """Several, where narrow elements would leave a register half empty, where each row is looked up first, or
    where a function such as tanh is one long chain of steps that wait on one another.
    """
    if not job.axes:
        return 1
    last = job.axes[-1]
    counter = last.counter.symbol
    varying = [x for x in walk(job.value) if isinstance(x, Expr) and counter in x.leaves]
    offsets = [load.dims[0] for load in varying if load.op == "load"]
    cost = sum(OPS[x.op].cost for x in varying if x.op in OPS)
    if cost > _ONE_FUNCTION or not _is_contiguous(job, last) or any(x.op == "index" for x in varying):
        return 1
    if cost > _CHEAP:
        return 2 if last.extent.high >= _LONG_ROW else 1
    is_looked_up = any(isinstance(atom, Computed) and find("load", atom) for x in offsets for atom in x.atoms())
    widest = max(x.bytes for x in (job.buffer.dtype, *(x.dtype for x in varying)))
    count = 4 if is_looked_up else max(DType.f32.bytes // widest, 1)
    return count if last.extent.high >= count * VIRTUAL_LANES else 1


def _is_contiguous(job: Assignment, axis: Axis) -> bool:
    """Whether a vector along the axis takes one access for each operand."""
    offsets = [job.offset, *(load.dims[0] for load in find("load", job.value))]
    slopes = (offset.slope(axis.counter.symbol) for offset in offsets)
    return all(slope is not None and slope.low >= 0 and slope.high <= 1 for slope in slopes)


def materialise(
    k: KernelBuilder, source: Elements, innermost: int | None = None, dtype: DType | None = None
) -> Strided:
    """A dense copy in scratch, by default in the compute type. This is where a template's prologue runs."""
    buffer = k.scratch("copy", dtype or source.type.dtype.compute, source.type.size)
    copy = Strided(buffer, source.type, strides_of(source.shape, innermost))
    write(k, copy, source)
    return copy


def in_memory_order(axes: list[Axis], offset: Dim) -> list[Axis]:
    """Outermost first. Axes that the offset is not linear in, or that tie, keep their order."""

    def stride(axis: Axis) -> float:
        slope = offset.slope(axis.counter.symbol)
        return float("inf") if slope is None else abs(estimate(slope))

    return sorted(axes, key=stride, reverse=True)


def offset_in(address: Expr) -> Dim:
    """The inverse of `lift`, by which an offset goes through `merge` with the values."""
    return address.dims[0] if address.dims else dim(int(address.attr))
