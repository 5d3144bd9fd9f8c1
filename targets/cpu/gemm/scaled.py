"""Products of floats as scaled 16-bit numbers: int16 on x86, and at medium precision float16 on Arm."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index, Shape
from ....compiler.ir.dtypes import DType
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....runtime.precision import Precision
from .k_axes import KAxes
from .microkernel import Lookahead
from .operands import Factors, Operands, PanelProduct, zero_extended
from .packing import as_panels, constant_view
from .panels import Panel, Panels
from .row_tiles import BlockScales, RowTile, Scaling
from .rows import convert_rows, convert_tile, rows_read_once
from .scaling import Blocks, Float16, Int16, scale_row, scaled_panel
from .schedule import Core, Schedule

# With a shorter run or fewer columns, scaling a row costs what its products save.
_MIN_RUN, _MIN_COLUMNS, _MIN_WEIGHTS_OF_A_RUN = 32, 16, 48 * 64
_MIN_RATE = 1.5
_ALLOWED = {Precision.HIGHEST: [], Precision.HIGH: [Int16()], Precision.MEDIUM: [Int16(), Float16()]}


def fast_encoding(core: Core, precision: Precision) -> Int16 | None:
    """One that is allowed, and well ahead of float32 on this CPU."""
    rates = {microkernel.b: microkernel.rate for microkernel in core.microkernels}
    return next((encoding for encoding in _ALLOWED[precision] if rates.get(encoding.dtype, 0) > _MIN_RATE), None)


def scaled_schedule(core: Core, blocks: Blocks, columns: Dim | None) -> Schedule:
    microkernel = core.microkernel(blocks.encoding.dtype)
    assert microkernel
    return replace(core.schedule(microkernel, columns), kc=blocks.words.high)


def as_scaled(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    """For constant weights."""
    encoding, taps = fast_encoding(core, factors.precision), d.product(factors.taps)
    run, uses = factors.run.low, (taps * factors.columns).low
    if encoding is None or run < _MIN_RUN or uses < _MIN_COLUMNS or run * uses < _MIN_WEIGHTS_OF_A_RUN:
        return None
    if factors.accumulator is not DType.f32 or (weights := constant_view(bindings, factors.right)) is None:
        return None
    k, (number, view), blocks = bindings.k, weights, Blocks.of(factors.run, encoding)
    schedule = scaled_schedule(core, blocks, factors.columns)
    words = k.packed(number, DType.i32, ScaledPanels(view, schedule.nr, len(factors.batch), encoding))
    right = Panels.stored(words, schedule.nr, taps * blocks.row_words * schedule.nr, factors.columns, factors.batch)
    if stored := rows_read_once(k, core, factors, right):
        return _ScaledByTile(schedule, stored, right, blocks)
    rows = zero_extended(factors.padded_with_zeros(), len(factors.left.shape) - 1, int(blocks.terms))
    left = convert_rows(k, rows, blocks.row_words, functools.partial(scale_row, k, blocks))
    return _Scaled(schedule, left, right, blocks)


@dataclass(frozen=True)
class ScaledPanels:
    matrices: Callable[[np.ndarray], np.ndarray]
    width: int
    batch_rank: int
    encoding: Int16

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        panels = as_panels(self.matrices(constant), self.width, self.batch_rank)
        each = panels.reshape(-1, *panels.shape[self.batch_rank + 1 :])
        return np.stack([scaled_panel(panel, self.encoding) for panel in each])


def scales_of(k: KernelBuilder, k_axes: KAxes, panel: Buffer, width: int, encoding: Int16) -> BlockScales:
    """The column's applies first: the row's may be near either end of the range of floats."""

    def scaling(block: KAxes, columns: Dim) -> Scaling:
        scale = k.let(panel[(k_axes.size + block.ordinal) * width + columns].bitcast(DType.f32))
        end = block.first.offset + k_axes.extents[-1]
        return lambda row, total: (encoding.value_of(total) * scale, row[end].bitcast(DType.f32))

    return scaling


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
            scales = scales_of(tile.k, k_axes, panel.start, width, self.blocks.encoding)
            replace(tile, starts=starts).multiply(k_axes, panel, staged, width, ahead, scales)

        return multiply

    def _rows_of(self, tile: RowTile) -> list[Buffer]:
        return tile.starts


@dataclass(frozen=True)
class _ScaledByTile(_Scaled):
    """The left operand is still floats."""

    def _rows_of(self, tile: RowTile) -> list[Buffer]:
        convert = functools.partial(scale_row, tile.k, self.blocks)
        return convert_tile(tile, self.left.type.shape[-1], self.blocks.terms, self.blocks.row_words, convert)
