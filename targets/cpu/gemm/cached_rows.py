"""Products whose rows a template computes itself, and multiplies while they are in cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....compiler.ir.dims import Dim, DimLike, Shape, dim
from ....compiler.ir.dtypes import DType
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer, Packing
from .k_axes import KAxes
from .microkernel import Lookahead
from .packing import PairedPanels, WidenedPanels
from .panels import Panel
from .row_tiles import RowTile
from .rows import floats_of
from .scaled import ScaledPanels, scales_of
from .scaling import Blocks, Int16, scale_row
from .schedule import Schedule

# Makes [*batch, *taps, run, N] of a constant.
Matrices = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class FloatRows:
    """Each row is a `run` of float32, which the micro-kernel reads as it is."""

    schedule: Schedule
    run: Dim

    @property
    def pitch(self) -> Dim:
        """The words that a row takes as it is written."""
        return self.run

    @property
    def panel_words(self) -> Dim:
        """For one run."""
        return self.pitch * self.schedule.nr

    def packing(self, matrices: Matrices, batch_rank: int) -> Packing:
        return WidenedPanels(matrices, self.schedule.nr, batch_rank)

    def k_axes(self, taps: Shape = (), strides: Shape = ()) -> KAxes:
        return KAxes.of((*taps, self.pitch), (*strides, dim(1)))

    def convert(self, k: KernelBuilder, first: Buffer, count: DimLike, stride: Dim) -> None:
        """Makes so many rows ready, in place."""

    def multiply(
        self, tile: RowTile, k_axes: KAxes, panel: Buffer, result: Buffer, pitch: Dim, ahead: Lookahead | None = None
    ) -> None:
        tile.multiply(k_axes, Panel.stored(panel, self.schedule.nr), result, pitch, ahead)


@dataclass(frozen=True)
class PairedRows(FloatRows):
    """Of int16, whose sums are exact."""

    @property
    def pitch(self) -> Dim:
        return self.run // 2

    def packing(self, matrices: Matrices, batch_rank: int) -> Packing:
        return PairedPanels(matrices, self.schedule.nr, batch_rank)


@dataclass(frozen=True)
class ScaledRows(FloatRows):
    """Of float32, which becomes scaled int16."""

    @property
    def panel_words(self) -> Dim:
        return Blocks.of(self.run).row_words * self.schedule.nr

    def packing(self, matrices: Matrices, batch_rank: int) -> Packing:
        return ScaledPanels(matrices, self.schedule.nr, batch_rank, Int16())

    def k_axes(self, taps: Shape = (), strides: Shape = ()) -> KAxes:
        return Blocks.of(self.run).k_axes(taps, strides)

    def convert(self, k: KernelBuilder, first: Buffer, count: DimLike, stride: Dim) -> None:
        blocks = Blocks.of(self.run)
        with k.loop(0, count) as number:
            row = k.buffer_at(first.address(number * stride), DType.f32)
            scale_row(k, blocks, floats_of(row, self.run, blocks.terms), k.buffer_at(row.address(), DType.i32))

    def multiply(
        self, tile: RowTile, k_axes: KAxes, panel: Buffer, result: Buffer, pitch: Dim, ahead: Lookahead | None = None
    ) -> None:
        scales = scales_of(tile.k, k_axes, panel, self.schedule.nr, Int16())
        tile.multiply(k_axes, Panel.stored(panel, self.schedule.nr), result, pitch, ahead, scales)
