"""Products of floats as bfloat16, at medium precision. It needs no scales, and activations may be stored so already."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index, Shape, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.storage import Strided
from ....runtime.precision import Precision
from .k_axes import KAxes
from .microkernel import Lookahead
from .operands import Factors, Operands, PanelProduct, store_words
from .packing import ConstantView, as_panels, as_words, constant_view
from .panels import Panel, Panels
from .row_tiles import RowTile
from .rows import convert_tile, rows_read_once
from .scaled import fast_encoding
from .schedule import Core

# From here on the scales of int16 cost next to nothing, and it is ten times as accurate.
_LONG_RUN, _MANY_WEIGHTS_OF_A_RUN = 128, 1 << 16
_LANES = 32


def as_bfloats(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    """For constant weights."""
    microkernel = core.microkernel(DType.bf16)
    if microkernel is None or factors.precision is not Precision.MEDIUM or factors.accumulator is not DType.f32:
        return None
    if factors.run.high < microkernel.kr or (weights := constant_view(bindings, factors.right)) is None:
        return None
    stored, taps = Strided.narrow_behind(factors.left), d.product(factors.taps)
    is_narrow = stored is not None and stored.buffer.dtype is DType.bf16
    is_large = factors.run.low >= _LONG_RUN and (factors.run * taps * factors.columns).low >= _MANY_WEIGHTS_OF_A_RUN
    if is_large and not is_narrow and fast_encoding(core, Precision.HIGH):
        return None

    k, (number, view), schedule = bindings.k, weights, core.schedule(microkernel, factors.columns)
    words = d.round_up(factors.run, microkernel.kr) // 2
    packed = k.packed(number, DType.i32, _BfloatPanels(view, schedule.nr, len(factors.batch), microkernel.kr))
    right = Panels.stored(packed, schedule.nr, taps * words * schedule.nr, factors.columns, factors.batch)
    if not is_narrow and (stored := rows_read_once(k, core, factors, right)):
        return _RoundedByTile(schedule, stored, right, words)
    rows = factors.padded_with_zeros()
    narrow = Elements(replace(rows.type, dtype=DType.bf16), rows.__getitem__)
    return Operands(schedule, store_words(k, narrow, microkernel.kr), right)


@dataclass(frozen=True)
class _BfloatPanels:
    view: ConstantView
    width: int
    batch_rank: int
    kr: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        bits = self.view(constant.astype(DType.bf16.numpy, copy=False)).view(np.uint16)
        return np.ascontiguousarray(as_words(as_panels(bits, self.width, self.batch_rank), 16, self.kr)).view(np.int32)


@dataclass(frozen=True)
class _RoundedByTile(Operands):
    """The left operand is still float32."""

    words: Dim

    def k_axes(self, taps: Shape = (), strides: Shape = ()) -> KAxes:
        return KAxes((self.words,), (dim(1),))

    def for_tile(self, tile: RowTile, k_axes: KAxes, batch: Index) -> PanelProduct:
        k = tile.k

        def convert(read: Callable[[Dim], Expr], row: Buffer) -> None:
            halves = k.buffer_at(row.address(), DType.bf16)
            for lanes in k.vectors(2 * self.words, _LANES):
                k.store(halves, lanes.index, read(lanes.index), lanes.mask)

        starts = convert_tile(tile, self.left.type.shape[-1], 2 * self.words, self.words, convert)

        def multiply(tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            replace(tile, starts=starts).multiply(k_axes, panel, staged, self.schedule.nr, ahead)

        return multiply
