"""Cuts the rows of a product into tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import fma, where
from ....compiler.ir.dims import Dim, DimLike, Index, Shape
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import unflatten
from ....compiler.ir.scalars import Expr, lift, walk
from ....compiler.ir.substitution import estimate
from ....compiler.ir.terms import Term
from ....compiler.kernel.builder import KernelBuilder, Lanes
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.loops import VIRTUAL_LANES
from .k_axes import KAxes
from .microkernel import Lookahead
from .panels import Panel
from .schedule import Schedule

# From the start of a row and its sums: two floats, whose product is the block's share of the result.
Scaling = Callable[[Buffer, Expr], tuple[Expr, Expr]]
# The one for a block of K and a vector of the panel's columns.
BlockScales = Callable[[KAxes, Dim], Scaling]


def even_parts(k: KernelBuilder, total: Dim, most: DimLike) -> tuple[Dim, Dim]:
    """The number and the size of the parts, when none may be over `most` or empty."""
    count = k.bind(d.ceildiv(total, d.maximum(most, 1)), "parts")
    return count, k.bind(d.maximum(d.ceildiv(total, d.maximum(count, 1)), 1), "part")


def divides(row: Dim, *terms: Term) -> bool:
    """Whether the terms need a row's number split into its index: in dense memory, that cancels."""
    return any(isinstance(x, d.Operation) and x.kind == "floordiv" and row.symbol in x.leaves for x in walk(*terms))


class RowTiles:
    """Heights differ by 1 at most, since a low tile waits on its own sums."""

    def __init__(self, k: KernelBuilder, schedule: Schedule, shape: Shape) -> None:
        self._k, self._schedule, self._shape = k, schedule, shape
        rows = d.product(shape)
        self._heights = _heights(schedule.mr, rows)
        self.count = k.bind(d.ceildiv(rows, schedule.mr), "tiles")
        self._low = k.bind(rows // d.maximum(self.count, 1))
        self._taller = k.bind(rows - self._low * self.count)

    def first_row(self, tile: Dim) -> Dim:
        return self._k.bind(d.maximum(tile * self._low + d.minimum(tile, self._taller), 0), "row")

    def tile(self, number: Dim, left: Buffer, row_start: Callable[[Index], Dim]) -> RowTile:
        """`row_start` gives a row's offset in `left` from its index."""
        k, first = self._k, self.first_row(number)
        height = k.bind(d.maximum(self._low + d.less(number, self._taller), 1), "height")
        general = d.symbol("any_row")
        if divides(general, row_start(unflatten(general, self._shape))):
            indices = list(self._counted(first, height))
        else:
            rows = [k.bind(first + d.minimum(row, height - 1)) for row in range(self._heights[-1])]
            indices = [unflatten(row, self._shape) for row in rows]
        starts = [k.pointer(left, row_start(index)) for index in indices]
        return RowTile(k, self._schedule, first, height, starts, self._heights)

    def indices(self, tile: RowTile) -> list[Index]:
        return list(self._counted(tile.first, tile.height))

    def _counted(self, first: Dim, height: Dim) -> Iterator[Index]:
        """Each row's index from the one before, since a division for each would cost a short tile dearly."""
        k, index = self._k, [self._k.bind(i) for i in unflatten(first, self._shape)]
        yield tuple(index)
        for row in range(1, self._heights[-1]):
            carry = d.less(row, height)
            for axis, extent in reversed([(axis, n) for axis, n in enumerate(self._shape) if n != 1]):
                stepped = index[axis] + carry
                carry = d.equal(stepped, extent) if axis else d.ZERO
                index[axis] = k.position(where(lift(carry, DType.bool), lift(0), lift(stepped)), extent)
            yield tuple(index)


@dataclass(frozen=True)
class RowTile:
    """There is code for each of `heights`. One that is too tall repeats the last row."""

    k: KernelBuilder
    schedule: Schedule
    first: Dim
    height: Dim
    starts: list[Buffer]
    heights: list[int]

    def alone(self) -> RowTile:
        """With code for the case that it is the only one."""
        if self.height.value is not None:
            return self
        full = self.heights[-1]
        return replace(self, heights=sorted({1, math.ceil(full / 2), full}) if len(self.heights) > 2 else [full])

    def among_several(self) -> RowTile:
        return replace(self, heights=[height for height in self.heights if 2 * height >= self.heights[-1]])

    def multiply(
        self, k_axes: KAxes, panel: Panel, result: Buffer, pitch: DimLike, ahead: Lookahead | None = None,
        scales: BlockScales | None = None,
    ) -> None:  # fmt: skip
        """Stores the product with a panel. Up to a whole tile's rows of `result` are overwritten."""
        k, schedule, lanes = self.k, self.schedule, self.schedule.lanes
        steps_per_block = schedule.steps_per_block(k_axes.size)
        if steps_per_block and steps_per_block < k_axes.size.high:
            result = k.pointer(result, 0)  # Or LLVM would try to keep it in registers, and spill it.
        for height in self._by_height(self.heights):
            rows, width = self.starts[:height], schedule.vectors_for(height) * lanes
            with k.loop(0, schedule.nr, width) as first_column:
                columns = [first_column + start + d.lane(lanes) for start in range(0, width, lanes)]
                for block in k_axes.blocks(k, steps_per_block):
                    sums = schedule.microkernel.sums(k, rows, block, panel, columns, ahead)
                    for is_first in k.either(d.equal(block.ordinal, 0)):
                        for column, totals in zip(columns, zip(*sums, strict=True), strict=True):
                            scaling = scales(block, column) if scales else None
                            for row, total in enumerate(totals):
                                earlier = None if is_first else result[row * pitch + column]
                                k.store(result, row * pitch + column, _added(total, rows[row], scaling, earlier))

    def each_row(self) -> Iterator[tuple[Dim, Buffer]]:
        """A loop over the rows, with each one's number and start."""
        k, table = self.k, self.k.local("starts", DType.i64, len(self.starts))
        for number, start in enumerate(self.starts):
            k.store(table, number, start.address())
        with k.loop(0, self.height) as row:
            yield row, k.buffer_at(table[row], self.starts[0].dtype)

    def results(self, staged: Buffer, panel: Dim, columns: Dim) -> Iterator[tuple[Dim, Lanes, Expr]]:
        """Each row and vector of columns of a product. As a loop, an epilogue is written once with every register."""
        width = self.schedule.nr
        lanes = math.gcd(width, VIRTUAL_LANES)
        for vector in self.k.vectors(columns, lanes, panel * (width // lanes), width // lanes):
            with self.k.loop(0, self.height) as row:
                yield row, vector, staged[(row - panel) * width + vector.index]

    def _by_height(self, choices: list[int]) -> Iterator[int]:
        """Branches to the least of `choices` that is enough."""
        *lower, tallest = choices
        for needs_tallest in self.k.either(d.less(lower[-1], self.height)) if lower else [True]:
            yield from [tallest] if needs_tallest else self._by_height(lower)


def _added(total: Expr, row: Buffer, scaling: Scaling | None, earlier: Expr | None) -> Expr:
    if scaling is None:
        return total if earlier is None else earlier + total
    value, factor = scaling(row, total)
    return value * factor if earlier is None else fma(value, factor, earlier)


def _heights(full: int, rows: Dim) -> list[int]:
    """The tiles worth having code for, in rising order."""
    if rows.value:
        tiles = math.ceil(rows.value / full)
        return sorted({rows.value // tiles, math.ceil(rows.value / tiles)})
    least = max(estimate(rows, typical=1), 1)
    if least % full == 0 and estimate(rows, typical=5) % full == 0:
        return [full]
    # From this many rows on, every tile is full or lacks one row.
    always_tall = (full - 1) * (full - 2)
    heights = {full - 1, full} if least >= always_tall else {full // 3, 2 * full // 3, full - 1, full}
    return sorted(heights - {0})
