"""Products with few rows or few columns, which read their large operand once, where it lies.

Packing it for the GEMM would cost more than multiplying. The run chooses by its sizes, and an open count of rows
never changes the bits of a row: few rows take their terms in the GEMM's own order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import ZERO, Dim, DimLike, Index, Shape, dim
from ...compiler.ir.dtypes import FLOATS, DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import contiguous_axis, flatten, point, unflatten
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, const, find, lift, when
from ...compiler.ir.substitution import Substitution
from ...compiler.kernel.builder import KernelBuilder, Lanes
from ...compiler.kernel.ir import THREADS, Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import CACHE_LINE, VIRTUAL_LANES
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.reductions import lower_reductions
from ...compiler.lowering.storage import Strided
from ...compiler.lowering.totals import across
from ...compiler.lowering.transposing import turned
from .gemm.formats import plain_schedule
from .machines import Machine
from .matmul import MIN_COLUMNS, lower_matmul

_FEW_COLUMNS, _FEW_ROWS = 4, 16
# So many rows are still few for a matrix that overflows the cache.
_SEVERAL_ROWS, _LARGE_MATRIX = 48, 1 << 17
_DOT_BLOCK, _DOTS_AT_ONCE, _DOTS_PER_ITEM = 4096, 4, 32
_STEPS_AT_ONCE = 8
# The multiply-adds of one vector of columns wait on one another.
_TURNED_AT_ONCE = 2
# The sums of an item stay in the first cache.
_MOST_SUMS, _LEAST_VECTORS = 4096, 4


@dataclass(frozen=True)
class _Product:
    """[*batch, M, K] by [*batch, K, N]. `store` takes an index into the result, its value and a mask."""

    k: KernelBuilder
    a: Elements
    b: Elements
    dtype: DType
    store: Callable[[Index, Expr, DimLike], None]

    @property
    def batch(self) -> Shape:
        return self.b.shape[:-2]

    @property
    def rows(self) -> Dim:
        return self.a.shape[-2]

    @property
    def depth(self) -> Dim:
        return self.a.shape[-1]

    @property
    def columns(self) -> Dim:
        return self.b.shape[-1]

    def transposed(self) -> _Product:
        def store(index: Index, value: Expr, mask: DimLike) -> None:
            self.store(_swapped(index), value, mask)

        a, b = (x.viewed(replace(x.type, shape=_swapped(x.shape)), _swapped) for x in (self.b, self.a))
        return _Product(self.k, a, b, self.dtype, store)


def _swapped(index: Index) -> Index:
    return *index[:-2], index[-1], index[-2]


def _lies_by_columns(matrices: Elements) -> bool:
    index = point(matrices.shape)
    offsets = [load.dims[0] for load in find("load", matrices[index])]
    return contiguous_axis(offsets, index, matrices.shape) == len(index) - 2


def lower_thin_product(group: Group, anchor: Step, machine: Machine) -> bool:
    (a, b), dtype = group.operands_of(anchor), anchor.type.dtype.compute
    if dtype not in FLOATS or not machine.microkernel(dtype) or 0 in (*a.shape, *b.shape):
        return False
    batch_rank = len(b.shape) - 2
    leading = a.shape[batch_rank:-1]

    def unfolded(index: Index) -> Index:
        return *index[:-2], *unflatten(index[-2], leading), index[-1]

    def store(index: Index, value: Expr, mask: DimLike) -> None:
        group.store(unfolded(index), value, mask)

    matrices = a.viewed(replace(a.type, shape=(*b.shape[:-2], d.product(leading), a.shape[-1])), unfolded)
    is_fed = any(group.constant_behind(load.attr) is None for load in find("load", b[point(b.shape)]))
    ways = [way for way in _ways(_Product(group.k, matrices, b, dtype, store), is_fed, machine) if way[0] != 0]
    if ways:
        _write_first(group, anchor, machine, ways)
    return bool(ways)


_Way = tuple[Dim, Callable[[], None]]


def _ways(product: _Product, is_fed: bool, machine: Machine) -> Iterator[_Way]:
    """Each after its condition."""
    rows, depth, columns = product.rows, product.depth, product.columns
    if _lies_by_columns(product.a):
        by_few_columns = functools.partial(_write_few_rows, product.transposed(), machine)
    else:
        by_few_columns = functools.partial(_write_dots, product)
    if columns.high < MIN_COLUMNS:
        if depth.high > (VIRTUAL_LANES if is_fed else _DOT_BLOCK):
            yield dim(1), by_few_columns
        return
    if not is_fed:
        return
    if rows.high <= _FEW_COLUMNS and rows.value and _lies_by_columns(product.b) and depth.high >= VIRTUAL_LANES:
        yield dim(1), functools.partial(_write_dots, product.transposed())
    yield d.at_most(columns, _FEW_COLUMNS) * d.at_most(VIRTUAL_LANES, depth), by_few_columns
    most_rows = d.choose(d.at_most(_LARGE_MATRIX, depth * columns), _SEVERAL_ROWS, _FEW_ROWS)
    yield d.at_most(rows, most_rows), functools.partial(_write_few_rows, product, machine)


def _write_first(group: Group, anchor: Step, machine: Machine, ways: list[_Way]) -> None:
    if not ways:
        if not lower_matmul(group, anchor, machine):
            lower_reductions(group, vectorised=True)
        return
    (condition, write), *others = ways
    for holds in group.k.alternatives(condition):
        if holds:
            write()
        else:
            _write_first(group, anchor, machine, others)


@dataclass(frozen=True)
class _Part:
    """The `count` terms from the `first`, for one matrix of the batch."""

    number: Dim
    matrix: Index
    first: Dim
    count: Dim


class _SplitK:
    """Blocks of K are items of their own, and their sums are added in order afterwards."""

    def __init__(self, product: _Product, block: int | None) -> None:
        self._product = product
        self._block = product.depth if block is None else dim(block)
        self.count = dim(1) if block is None else d.maximum(d.ceildiv(product.depth, block), 1)
        self.longest = d.minimum(product.depth, self._block)
        self._is_split = d.less(1, self.count)
        self._shape = (*product.batch, self.count, product.rows, product.columns)
        if self._is_split != 0:
            self._sums = product.k.scratch("sums", product.dtype, self._is_split * d.product(self._shape))

    def items(self, count: Dim, cycles: Dim) -> Iterator[tuple[_Part, Dim]]:
        """Each part has `count` items."""
        k, grid = self._product.k, [*self._product.batch, self.count, count]
        with k.parallel(d.product(grid), cycles) as item:
            *matrix, number, which = k.locate(item, grid)
            first = number * self._block
            yield (
                _Part(number, tuple(matrix), first, k.bind(d.clamp(self._product.depth - first, 0, self._block))),
                which,
            )
        if self._is_split != 0:
            with k.branch(self._is_split):
                self._add_up()

    def store(self, part: _Part, row: Dim, columns: Lanes, value: Expr) -> None:
        k = self._product.k
        for is_split in k.either(self._is_split):
            if is_split:
                offset = flatten((*part.matrix, part.number, row, columns.index), self._shape)
                k.store(self._sums, offset, value, columns.mask)
            else:
                self._product.store((*part.matrix, row, columns.index), value, columns.mask)

    def _add_up(self) -> None:
        product, k = self._product, self._product.k
        grid = [*product.batch, product.rows, d.ceildiv(product.columns, VIRTUAL_LANES)]
        with k.parallel(d.product(grid), self.count * 4 + 16) as item:
            *matrix, row, vector = k.locate(item, grid)
            for columns in k.vectors(product.columns, VIRTUAL_LANES, vector, 1):

                def of_block(number: Dim, columns: Lanes = columns) -> Expr:
                    return columns.guard(self._sums[flatten((*matrix, number, row, columns.index), self._shape)], 0)

                total = k.variable(of_block(ZERO), columns.index.width, "total")
                with k.loop(1, self.count) as number:
                    k.assign(total, total.value + of_block(number))
                product.store((*matrix, row, columns.index), total.value, columns.mask)


def _write_dots(product: _Product) -> None:
    """For few columns: vectors along K, for several rows at once."""
    k, a, rows, columns = product.k, product.a, product.rows, product.columns
    split = _SplitK(product, _DOT_BLOCK)
    cycles = d.minimum(rows, _DOTS_PER_ITEM) * columns * (split.longest // 4 + 16)
    for part, band in split.items(d.ceildiv(rows, _DOTS_PER_ITEM), cycles):
        copy = k.private("columns", product.dtype, columns * split.longest)
        _copy_columns(product, part, copy)
        end = k.bind(d.minimum((band + 1) * _DOTS_PER_ITEM, rows))
        at_once = min(_DOTS_AT_ONCE, rows.high)
        with k.loop(band * _DOTS_PER_ITEM, end, at_once) as top, k.loop(0, columns) as column:
            # Beyond the last row, it is repeated.
            lines = [k.position(lift(d.minimum(top + number, end - 1)), rows) for number in range(at_once)]
            totals = [k.variable(const(0, product.dtype), VIRTUAL_LANES, "total") for _ in lines]
            for terms in k.vectors(part.count, VIRTUAL_LANES):
                right = k.let(terms.guard(copy[column * part.count + terms.index], 0))
                for line, total in zip(lines, totals, strict=True):
                    left = terms.guard(a[*part.matrix, line, part.first + terms.index], 0)
                    k.assign(total, fma(left, right, total.value))
            dots = k.local("dots", product.dtype, at_once)
            for number, total in enumerate(totals):
                k.store(dots, number, across("add", total))
            with k.loop(top, d.minimum(top + at_once, end)) as row:
                split.store(part, row, Lanes(column, dim(1)), dots[row - top])


def _copy_columns(product: _Product, part: _Part, copy: Buffer) -> None:
    """One after the other. A lone column turns out to be contiguous."""
    k, columns = product.k, product.columns
    for is_alone in k.either(d.equal(columns, 1) if columns.atom else ZERO):
        here = Substitution({columns: 1} if is_alone else {})
        with k.loop(0, here.dim(columns)) as column:
            for terms in k.vectors(part.count, VIRTUAL_LANES):
                value = here.expr(product.b[*part.matrix, part.first + terms.index, column])
                k.store(copy, column * part.count + terms.index, value, terms.mask)


def _write_few_rows(product: _Product, machine: Machine) -> None:
    """Vectors along the columns. A few steps of the right operand stay in registers while every row meets them."""
    k, rows, columns = product.k, product.rows, product.columns
    schedule = plain_schedule(machine, product.dtype)
    lanes, is_turned = schedule.lanes, _lies_by_columns(product.b)
    left = Strided.behind(product.a) or materialise(k, product.a)
    split = _SplitK(product, schedule.steps_per_block(product.depth))
    vectors = d.ceildiv(columns, lanes)
    if is_turned:
        group = dim(_TURNED_AT_ONCE)
    else:
        shares = d.ceildiv(THREADS, d.maximum(d.product(product.batch) * split.count, 1))
        fitting = _MOST_SUMS // lanes // d.maximum(rows, 1)
        wanted = d.maximum(d.minimum(d.ceildiv(vectors, shares), fitting), _LEAST_VECTORS)
        group = k.bind(d.clamp(vectors, 1, wanted), "group")
    for part, which in split.items(d.ceildiv(vectors, group), group * (split.longest * (rows + 4) + rows * 8)):
        sums = _Sums(product, left, part, k.private("sums", product.dtype, rows * group * lanes), lanes)
        first = k.bind(which * group)
        with k.loop(0, rows * group) as vector:
            k.store(sums.buffer, vector * lanes + d.lane(lanes), 0)
        (sums.add_turned if is_turned else sums.add)(first, group)
        for some in k.vectors(columns, lanes, first, group):
            with k.loop(0, rows) as row:
                split.store(part, row, some, sums.buffer[sums.place(some.index // lanes - first, row)])


@dataclass(frozen=True)
class _Sums:
    """Those of one item: for each vector of its columns, one for each row."""

    product: _Product
    left: Strided
    part: _Part
    buffer: Buffer
    lanes: int

    def place(self, vector: Dim, row: Dim) -> Dim:
        return (vector * self.product.rows + row) * self.lanes + d.lane(self.lanes)

    def add(self, first: Dim, count: Dim) -> None:
        k, b = self.product.k, self.product.b
        for step, run in self._runs(_STEPS_AT_ONCE):
            for vector in k.vectors(self.product.columns, self.lanes, first, count):
                rights = [k.let(vector.guard(b[*self.part.matrix, step + n, vector.index], 0)) for n in range(run)]
                self._accumulate(vector.index // self.lanes - first, step, rights)

    def add_turned(self, first: Dim, count: Dim) -> None:
        """For columns that lie along K. Beyond the last column, it is repeated."""
        k, b, lanes, columns = self.product.k, self.product.b, self.lanes, self.product.columns
        matrix, stored, width = self.part.matrix, Strided.behind(b), int(count) * lanes
        lines = [k.position(lift(d.minimum(first * lanes + number, columns - 1)), columns) for number in range(width)]
        for step, run in self._runs(lanes):
            if run == 1:
                with k.loop(0, count) as vector:
                    column = (first + vector) * lanes + d.lane(lanes)
                    self._accumulate(vector, step, [k.let(when(d.less(column, columns), b[*matrix, step, column], 0))])
                continue
            if stored:  # So many short streams defeat the CPU's own prefetcher.
                following = stored.offset((*matrix, ZERO, (first + count) * lanes)) + step * width
                for line in range(0, lanes * width, CACHE_LINE // stored.buffer.dtype.bytes):
                    k.prefetch(stored.buffer, following + line)
            for top in range(0, width, lanes):
                square = [k.let(b[*matrix, step + d.lane(lanes), line]) for line in lines[top : top + lanes]]
                self._accumulate(dim(top // lanes), step, turned(k, square))

    def _runs(self, length: int) -> Iterator[tuple[Dim, int]]:
        """Loops over runs of steps of that length, and then over the rest one by one."""
        k, first, count = self.product.k, self.part.first, self.part.count
        with k.loop(0, count // length) as number:
            yield first + number * length, length
        with k.loop(count // length * length, count) as step:
            yield first + step, 1

    def _accumulate(self, vector: Dim, step: Dim, rights: list[Expr]) -> None:
        k = self.product.k
        with k.loop(0, self.product.rows) as row:
            total = self.buffer[self.place(vector, row)]
            for number, right in enumerate(rights):
                total = fma(self.left.elements[*self.part.matrix, row, step + number], right, total)
            k.store(self.buffer, self.place(vector, row), total)
