"""Products of floats as scaled 16-bit integers, which x86 multiplies twice as fast."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index, Shape
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, when
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.storage import Strided
from ....runtime.precision import Precision
from .k_axes import KAxes
from .microkernel import Lookahead, MicroKernel
from .operands import Factors, Operands, PanelProduct, zero_extended
from .packing import as_panels, constant_view
from .panels import Panel, Panels
from .row_tiles import BlockScales, RowTile, Scaling
from .rows import convert_rows
from .scaling import Blocks, scale_row, scaled_panel
from .schedule import Core, Schedule

# With a shorter run or fewer columns, scaling a row costs what its products save.
_MIN_RUN, _MIN_COLUMNS, _MIN_WEIGHTS_OF_A_RUN = 32, 16, 48 * 64
_MIN_RATE = 1.5


def scaled_schedule(core: Core, precision: Precision, blocks: Blocks, columns: Dim | None) -> Schedule | None:
    """If that is allowed, and faster on this CPU."""
    if precision is Precision.HIGHEST or (microkernel := fast_pairs(core)) is None:
        return None
    return replace(core.schedule(microkernel, columns), kc=blocks.words.high)


def fast_pairs(core: Core) -> MicroKernel | None:
    """The one for int16, if it is well ahead of float32."""
    microkernel = core.microkernel(DType.i16)
    return microkernel if microkernel and microkernel.rate > _MIN_RATE else None


def pays(run: Dim, columns: Dim) -> bool:
    """`columns` counts every use of a term."""
    return run.low >= _MIN_RUN and columns.low >= _MIN_COLUMNS and (run * columns).low >= _MIN_WEIGHTS_OF_A_RUN


def as_scaled(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    """For constant weights."""
    blocks, taps = Blocks.of(factors.run), d.product(factors.taps)
    schedule = scaled_schedule(core, factors.precision, blocks, factors.columns)
    if schedule is None or factors.accumulator is not DType.f32 or not pays(factors.run, taps * factors.columns):
        return None
    if (weights := constant_view(bindings, factors.right)) is None:
        return None
    k, (number, view) = bindings.k, weights
    words = k.packed(number, DType.i32, ScaledPanels(view, schedule.nr, len(factors.batch)))
    right = Panels.stored(words, schedule.nr, taps * blocks.row_words * schedule.nr, factors.columns, factors.batch)

    rows = factors.padded_with_zeros()
    stored = Strided.narrow_behind(rows)
    # Where one group holds every panel, a tile's rows are read only once, and can be scaled on their way.
    is_read_once = k.is_in_parallel or (right.count * right.bytes).high <= core.cache_bytes // 4
    if taps == 1 and is_read_once and stored and stored.strides[-1] == 1:
        return _ScaledByTile(schedule, stored, right, blocks)

    def convert(read: Callable[[Dim], Expr], row: Buffer) -> None:
        scale_row(k, read, blocks, row)

    whole = zero_extended(rows, len(rows.shape) - 1, int(blocks.terms))
    return _Scaled(schedule, convert_rows(k, whole, blocks.row_words, convert), right, blocks)


@dataclass(frozen=True)
class ScaledPanels:
    matrices: Callable[[np.ndarray], np.ndarray]
    width: int
    batch_rank: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        panels = as_panels(self.matrices(constant), self.width, self.batch_rank)
        return np.stack([scaled_panel(panel) for panel in panels.reshape(-1, *panels.shape[self.batch_rank + 1 :])])


def scales_of(k: KernelBuilder, k_axes: KAxes, panel: Panel, width: int) -> BlockScales:
    """The column's applies first: the row's may be near either end of the range of floats."""

    def scaling(block: KAxes, columns: Dim) -> Scaling:
        scale = k.let(panel.start[(k_axes.size + block.ordinal) * width + columns].bitcast(DType.f32))
        end = block.first.offset + k_axes.extents[-1]
        return lambda row, total: (total.cast(DType.f32) * scale, row[end].bitcast(DType.f32))

    return scaling


def floats_of(row: Buffer, run: Dim) -> Callable[[Dim], Expr]:
    """Reads a row, and the zeros that fill its last block."""
    if run == Blocks.of(run).terms:
        return lambda term: row[term].cast(DType.f32)
    return lambda term: when(d.less(term, run), row[term].cast(DType.f32), 0)


@dataclass(frozen=True)
class _Scaled(Operands):
    blocks: Blocks

    @property
    def result(self) -> DType:
        return DType.f32

    def k_axes(self, taps: Shape = (), strides: Shape = ()) -> KAxes:
        return self.blocks.k_axes(taps, strides)

    def for_tile(self, tile: RowTile, k_axes: KAxes, batch: Index) -> PanelProduct:
        starts, width = self._rows_of(tile), self.schedule.nr

        def multiply(tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            replace(tile, starts=starts).multiply(
                k_axes, panel, staged, width, ahead, scales_of(tile.k, k_axes, panel, width)
            )

        return multiply

    def _rows_of(self, tile: RowTile) -> list[Buffer]:
        return tile.starts


@dataclass(frozen=True)
class _ScaledByTile(_Scaled):
    """The left operand is still floats."""

    def _rows_of(self, tile: RowTile) -> list[Buffer]:
        k, most, pitch = tile.k, len(tile.starts), self.blocks.row_words
        copy = k.private("scaled", DType.i32, most * pitch)
        for number, source in tile.each_row():
            scale_row(k, floats_of(source, self.left.type.shape[-1]), self.blocks, k.pointer(copy, number * pitch))
        return [k.pointer(copy, d.minimum(number, tile.height - 1) * pitch) for number in range(most)]
