"""Products of bytes as they are, four to a word.

The instructions know no zero points, so those are taken away afterwards:
sum((a - x) * (b - y)) = sum(a * b) - x * sum(b) - y * sum(a - x).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.dims import ZERO, Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import dot, point
from ....compiler.ir.primitives import Elements
from ....compiler.ir.quantized import Quantized
from ....compiler.ir.scalars import Expr, const, when
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.totals import across
from .k_axes import KAxes
from .microkernel import Lookahead, MicroKernel
from .operands import Factors, Operands, PanelProduct, store_words
from .packing import ConstantView, as_panels, as_words, constant_view
from .panels import Panel, Panels
from .row_tiles import RowTile
from .schedule import Core

_NO_ZERO_POINT = const(0, DType.i32)


def as_bytes(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    """For bytes with one zero point, by one matrix of constant bytes with one for each column."""
    left, right, general = factors.left, factors.right, core.microkernel(DType.i8)
    if general is None or factors.batch or not (isinstance(left, Quantized) and isinstance(right, Quantized)):
        return None
    if not (left.is_bytes_less_one_zero_point() and right.is_bytes_less_one_zero_point(but_for=-1)):
        return None
    if (weights := constant_view(bindings, right.values)) is None:
        return None
    number, view = weights
    if (microkernel := general.for_weights(bindings.operands[number].large_pairs, int(factors.run))) is None:
        return None

    k, schedule = bindings.k, core.schedule(microkernel, factors.columns)
    steps = d.product(factors.taps) * d.round_up(factors.run, microkernel.kr) // 4
    size = (steps + 1) * schedule.nr + microkernel.words_after_panel(steps)
    words = k.packed(number, DType.i32, _BytePanels(view, schedule.nr, microkernel))
    left_zero = zero_point_as(left, microkernel.a, point(left.shape))
    stored = store_words(
        k, factors.padded(flipped(left.values, microkernel.a), left_zero.cast(microkernel.a)), microkernel.kr
    )
    panels = Panels.stored(words, schedule.nr, size, factors.columns)
    return _Bytes(schedule, stored, panels, left_zero, right)


def flipped(values: Elements, dtype: DType) -> Elements:
    """Moved by 128 where their sign is not that of `dtype`."""
    if values.type.dtype is dtype:
        return values
    return Elements(replace(values.type, dtype=dtype), lambda at: (values[at].cast(DType.u8) ^ 0x80).cast(dtype))


def zero_point_as(x: Quantized, dtype: DType, index: Index) -> Expr:
    """Of the `flipped` values."""
    zero_point = x.zero_point[index].cast(DType.i32)
    if x.values.type.dtype is dtype:
        return zero_point
    return zero_point + (128 if dtype is DType.u8 else -128)


@dataclass(frozen=True)
class _BytePanels:
    """In words. A panel is its weights as signed bytes, each column's sum, and whatever the micro-kernel adds."""

    view: ConstantView
    width: int
    microkernel: MicroKernel

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        kr, signed = self.microkernel.kr, constant ^ 0x80 if constant.dtype == np.uint8 else constant
        panels = as_panels(self.view(signed).view(np.int8), self.width, 0)
        panels = np.pad(panels, [(0, 0)] * (panels.ndim - 2) + [(0, -panels.shape[-2] % kr), (0, 0)])
        panels = panels.reshape(len(panels), -1, self.width)
        weights, after_each, after_all = self.microkernel.adapt(panels)
        words = np.ascontiguousarray(as_words(weights, 8, kr)).reshape(len(panels), -1).view(np.int32)
        return np.append(np.hstack([words, panels.sum(1, np.int32), after_each]), after_all)


@dataclass(frozen=True)
class _Bytes(Operands):
    left_zero: Expr
    weights: Quantized

    def _right_zero(self, column: Dim) -> Expr:
        return zero_point_as(self.weights, DType.i8, (*[ZERO] * (len(self.weights.shape) - 1), column))

    def for_tile(self, tile: RowTile, k_axes: KAxes, batch: Index) -> PanelProduct:
        k, width, columns = tile.k, self.schedule.nr, self.weights.shape[-1]
        is_symmetric = self._right_zero(*point((columns,))) is _NO_ZERO_POINT
        row_sums = None if is_symmetric else self._row_sums(tile, k_axes)

        def multiply(tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            tile.multiply(k_axes, panel, staged, width, ahead)
            self.schedule.microkernel.correct(tile, k_axes, self.right, number, staged)
            if self.left_zero is _NO_ZERO_POINT and row_sums is None:
                return
            lane = d.lane(width)
            column = number * width + lane
            shared = k.let(self.left_zero * panel.start[k_axes.size * width + lane])
            zeros = k.let(when(d.less(column, columns), self._right_zero(column), 0)) if row_sums else _NO_ZERO_POINT
            for row in range(len(tile.starts)):
                excess = shared + zeros * row_sums[row] if row_sums else shared
                k.store(staged, row * width + lane, staged[row * width + lane] - excess)

        return multiply

    def _row_sums(self, tile: RowTile, k_axes: KAxes) -> Buffer:
        k, lanes = tile.k, self.schedule.lanes
        rows = [k.buffer_at(start.address(), self.schedule.microkernel.a) for start in tile.starts]
        totals = [k.variable(_NO_ZERO_POINT, lanes) for _ in rows]
        # A run that is one word has no axis of its own.
        *outer, run = k_axes.extents if k_axes.strides[-1] == 1 else (*k_axes.extents, d.dim(1))
        with k.nest(outer) as position:
            for vector in k.vectors(4 * run, lanes):
                for row, total in zip(rows, totals, strict=True):
                    byte = row[4 * dot(position, k_axes.strides[: len(outer)]) + vector.index]
                    k.assign(total, total.value + vector.guard(byte.cast(DType.i32), 0))
        result = k.local("row_sums", DType.i32, len(rows))
        for number, total in enumerate(totals):
            k.store(result, number, across("add", total) - self.left_zero * d.product(self.weights.shape[:-1]))
        return result
