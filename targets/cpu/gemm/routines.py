"""Gives the routines that hold products, such as an RNN's time loop, the tiles of a CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr
from ....compiler.kernel.builder import KernelBuilder, Lanes
from ....compiler.kernel.ir import Buffer, Kernel
from ....compiler.lowering.group import Bindings, Operand
from ....compiler.routines.products import Multiplying
from ....compiler.routines.tracing import Routine
from .formats import plain_schedule
from .k_axes import KAxes
from .panels import panels_of
from .row_tiles import RowTile
from .schedule import Core


def with_tiles(routine: Routine, operands: tuple[Operand, ...], core: Core) -> Kernel:
    assert isinstance(routine.meaning, Multiplying)
    bindings = Bindings(KernelBuilder(routine.kernel.name), operands)
    sources = [source.buffer for source in bindings.sources]
    results = [bindings.k.parameter("out", type.dtype) for type in routine.types]
    routine.meaning.write(bindings.k, lambda matrices: _TiledMatrices(bindings, core, matrices), *sources, *results)
    return bindings.k.finish()


class _TiledMatrices:
    def __init__(self, bindings: Bindings, core: Core, matrices: Elements) -> None:
        *_, steps, self._columns = matrices.shape
        self._k, self._dtype = bindings.k, matrices.type.dtype.compute
        self._schedule = plain_schedule(core, self._dtype, self._columns).for_one_row(self._columns)
        self._panels = panels_of(bindings, matrices, self._schedule.nr)
        self._k_axes = KAxes((steps,), (d.dim(1),))
        self.mr, self.nr = self._schedule.mr, self._schedule.nr

    def multiply(
        self, batch: Index, panel: Dim, count: Dim, row: Callable[[Dim], Buffer]
    ) -> Iterator[tuple[Dim, Lanes, Expr]]:
        k, tallest = self._k, max(min(self.mr, count.high), 1)
        staged = k.local("staged", self._dtype, self.mr * self.nr)
        with k.loop(0, count, self.mr) as first:
            height = k.bind(d.clamp(count - first, 1, self.mr))
            starts = [row(k.bind(first + d.minimum(number, height - 1))) for number in range(tallest)]
            heights = [height.value] if height.value else sorted({1, math.ceil(tallest / 2), tallest})
            tile = RowTile(k, self._schedule, first, height, starts, heights)
            tile.multiply(self._k_axes, self._panels.panel(k, batch, panel), staged, self.nr)
            for number, columns, value in tile.results(staged, panel, self._columns):
                yield first + number, columns, value
