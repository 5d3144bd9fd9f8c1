"""The patches that Winograd's transforms would spoil, which are convolved directly.

A transform's rounding error is relative to the largest value in the patch. A fill value such as -1e9, a NaN or an
infinity would therefore reach outputs whose windows do not hold it. Every window holds one of the four pixels in the
patch's centre, so all is well if each of those has a channel that is nearly as large as anything in the patch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import maximum
from ....compiler.ir.dims import Dim, Shape, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, const
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.totals import across
from ..gemm.cached_rows import FloatRows, ScaledRows
from ..gemm.packing import ConstantView
from ..gemm.row_tiles import RowTile
from ..gemm.scaling import magnitude
from .filters import OverflowLimit
from .toom_cook import TAPS, ToomCook

# The channels at a row and a column of a patch.
Pixels = Callable[[Dim, Dim], Buffer]

_MANTISSA_BITS = 23
# How many bits of an output's accuracy a larger neighbour may cost.
_BITS_OF_FLOATS, _BITS_OF_SCALED = 6, 4


@dataclass(frozen=True)
class Outliers:
    k: KernelBuilder
    rows: FloatRows
    scheme: ToomCook
    filters: Buffer
    limit: Buffer

    @staticmethod
    def of(k: KernelBuilder, operand: int, view: ConstantView, rows: FloatRows, scheme: ToomCook) -> Outliers:
        filters = k.packed(operand, rows.schedule.microkernel.accumulator, rows.packing(view, 0))
        return Outliers(k, rows, scheme, filters, k.packed(operand, DType.i32, OverflowLimit(int(rows.run))))

    def is_among(self, pixels: Pixels, peak: Expr, outputs: Shape) -> Expr:
        """`peak` is the patch's largest `magnitude`. At the image's edge, it has fewer `outputs` than the scheme."""
        k, lanes, centre = self.k, self.rows.schedule.lanes, self.scheme.inputs // 2 - 1
        bits = _BITS_OF_SCALED if isinstance(self.rows, ScaledRows) else _BITS_OF_FLOATS
        is_outlier = k.variable(peak >= self.limit[0], hint="outlier")
        # With fewer outputs, one pixel lies in every window; it is chosen so as not to be padding.
        with k.nest([d.choose(d.less(centre + 1, count), 2, 1) for count in outputs]) as offsets:
            pixel = pixels(*(d.minimum(centre, count) + i for count, i in zip(outputs, offsets, strict=True)))
            peaks = k.variable(const(0, DType.i32), lanes, "peak")
            for vector in k.vectors(self.rows.run, lanes):
                k.assign(peaks, maximum(magnitude(vector.guard(pixel[vector.index].cast(DType.f32), 0)), peaks.value))
            k.assign(is_outlier, is_outlier.value | (peak - (bits << _MANTISSA_BITS) > across("max", peaks)))
        return is_outlier.value

    def gather(self, pixels: Pixels, patch: Buffer) -> None:
        """Copies a patch, as the micro-kernel reads it."""
        k, side, channels = self.k, self.scheme.inputs, self.rows.run
        floats = k.buffer_at(patch.address(), DType.f32)
        with k.nest([side, side]) as (row, column):
            pixel = pixels(row, column)
            for vector in k.vectors(channels, self.rows.schedule.lanes):
                k.store(floats, (row * side + column) * channels + vector.index, pixel[vector.index], vector.mask)
        self.rows.convert(k, patch, side * side, channels)

    def convolve(self, patch: Buffer, row: Dim, panel: Dim, result: Buffer, pitch: Dim) -> None:
        """One row of the patch's outputs, `pitch` apart, for one panel of features."""
        k, side, count, channels = self.k, self.scheme.inputs, self.scheme.outputs, self.rows.run
        starts = [k.pointer(patch, (row * side + column) * channels) for column in range(count)]
        tile = RowTile(k, self.rows.schedule, d.ZERO, dim(count), starts, [count])
        k_axes = self.rows.k_axes(d.shape_of([TAPS, TAPS]), (side * channels, channels))
        self.rows.multiply(
            tile, k_axes, k.pointer(self.filters, panel * TAPS * TAPS * self.rows.panel_words), result, pitch
        )
