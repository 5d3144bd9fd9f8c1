"""Cuts the rows of a product into tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import where
from ...compiler.ir.dims import Dim, DimLike, Index, Shape
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import unflatten
from ...compiler.ir.scalars import lift, walk
from ...compiler.ir.substitution import estimate
from ...compiler.ir.terms import Term
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from .machines import Machine
from .panels import Panel
from .tiles import Depth, Lookahead, multiply_tile

# Stores a tile's product with a panel, which comes after its number.
PanelProduct = Callable[[Dim, Panel, Buffer, Lookahead], None]


def even_parts(k: KernelBuilder, total: Dim, most: DimLike) -> tuple[Dim, Dim]:
    """The number and the size of the parts, when none may be over `most` or empty."""
    count = k.bind(d.ceildiv(total, d.maximum(most, 1)), "parts")
    return count, k.bind(d.maximum(d.ceildiv(total, d.maximum(count, 1)), 1), "part")


def divides(row: Dim, *terms: Term) -> bool:
    """Whether the terms need a row's number split into its index: in dense memory, that cancels."""
    return any(isinstance(x, d.Operation) and x.kind == "floordiv" and row.symbol in x.leaves for x in walk(*terms))


class RowTiles:
    """Heights differ by 1 at most, since a low tile waits on its own sums."""

    def __init__(self, k: KernelBuilder, machine: Machine, shape: Shape) -> None:
        self._shape, rows = shape, d.product(shape)
        self._k, self._machine, self._heights = k, machine, _heights(machine.tile_rows, rows)
        self.count = k.bind(d.ceildiv(rows, machine.tile_rows), "tiles")
        self._low = k.bind(rows // d.maximum(self.count, 1))
        self._taller = k.bind(rows - self._low * self.count)

    def first_row(self, tile: Dim) -> Dim:
        return self._k.bind(d.maximum(tile * self._low + d.minimum(tile, self._taller), 0), "row")

    def tile(self, number: Dim, left: Buffer, row_start: Callable[[Index], Dim]) -> Tile:
        """`row_start` gives a row's offset in `left` from its index."""
        k, first = self._k, self.first_row(number)
        height = k.bind(d.maximum(self._low + d.less(number, self._taller), 1), "height")
        general = d.symbol("any_row")
        if divides(general, row_start(unflatten(general, self._shape))):
            indices = list(self._counted(first, height))
        else:
            indices = [
                unflatten(k.bind(first + d.minimum(n, height - 1)), self._shape) for n in range(self._heights[-1])
            ]
        starts = [k.pointer(left, row_start(index)) for index in indices]
        return Tile(k, self._machine, first, height, starts, self._heights)

    def indices(self, tile: Tile) -> list[Index]:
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
class Tile:
    """There is code for each of `heights`. One that is too tall repeats the last row."""

    k: KernelBuilder
    machine: Machine
    first: Dim
    height: Dim
    starts: list[Buffer]
    heights: list[int]

    def alone(self) -> Tile:
        """With code for the case that it is the only one."""
        if self.height.value is not None:
            return self
        full = self.heights[-1]
        return replace(self, heights=sorted({1, -(-full // 2), full}) if len(self.heights) > 2 else [full])

    def among_several(self) -> Tile:
        return replace(self, heights=[height for height in self.heights if 2 * height >= self.heights[-1]])

    def multiply(
        self, depth: Depth, panel: Panel, result: Buffer, pitch: DimLike, ahead: Lookahead | None = None
    ) -> None:
        """Stores the product with a panel. Up to a whole tile's rows of `result` are overwritten."""
        for count in self._by_height(self.heights):
            sums = multiply_tile(self.k, self.machine, self.starts[:count], depth, panel, ahead)
            for row, totals in enumerate(sums):
                for column, total in enumerate(totals):
                    self.k.store(result, row * pitch + column * total.width + d.lane(total.width), total.value)

    def _by_height(self, choices: list[int]) -> Iterator[int]:
        """Branches to the least of `choices` that is enough."""
        *lower, tallest = choices
        for needs_tallest in self.k.either(d.less(lower[-1], self.height)) if lower else [True]:
            yield from [tallest] if needs_tallest else self._by_height(lower)


def _heights(full: int, rows: Dim) -> list[int]:
    """The tiles worth having code for, in rising order."""
    if rows.value:
        tiles = -(-rows.value // full)
        return sorted({rows.value // tiles, -(-rows.value // tiles)})
    least = max(estimate(rows, typical=1), 1)
    if least % full == 0 and estimate(rows, typical=5) % full == 0:
        return [full]
    return [full // 3, 2 * full // 3, full - 1, full] if least < (full - 1) * (full - 2) else [full - 1, full]
