"""Products of floats with quantized constants, which are widened as they are used.

A weight less its zero point is exact in float32, and each block's scale applies to its sum.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, const, lift
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.maps import materialise
from .fields import Fields, whole_number
from .k_axes import KAxes
from .microkernel import Lookahead
from .operands import Factors, Operands, PanelProduct, zero_extended
from .panels import COLUMN, STEP, Panel, Panels
from .row_tiles import RowTile, Scaling
from .schedule import Core

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def as_weight_only(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    fields, microkernel = Fields.of(bindings, factors.right), core.microkernel(DType.f32)
    if fields is None or microkernel is None:
        return None
    schedule = core.schedule(microkernel, factors.columns).for_one_row(factors.columns)
    schedule = replace(schedule, kc=None if fields.is_one_block else fields.block)
    per_word, width = fields.per_word, schedule.nr
    count = d.ceildiv(factors.run, per_word)
    words, zero_points = fields.words(width, count), fields.zero_points(width)
    word = words[STEP // per_word * width + COLUMN]
    element = _centred(word, STEP % per_word * fields.bits, fields.bits, zero_points.element)
    sizes = {words: count * width, **zero_points.sizes}
    panels = Panels(element, sizes, d.ceildiv(factors.columns, width), (), (), per_word)
    whole = zero_extended(factors.left, len(factors.left.shape) - 1, per_word)
    left = factors.floats() if whole is factors.left else materialise(bindings.k, whole)
    return _WeightOnly(schedule, left, panels, fields.scales(width))


def _centred(word: Expr, shift: Dim, bits: int, zero: Expr) -> Expr:
    """A field, where it lies, is made the low end of the mantissa of a power of two, which is then taken away."""
    half = shift // 16 * 16
    field = (word >> lift(half, DType.u32)) & (const(2**bits - 1, DType.u32) << lift(shift - half, DType.u32))
    power = lift(_EXPONENT_BIAS + _MANTISSA_BITS - (shift - half), DType.u32) << _MANTISSA_BITS
    raised = (field | power).bitcast(DType.f32)
    if whole_number(zero) is not None and abs(zero.attr) <= 2**bits:
        return raised - (power.bitcast(DType.f32) + zero)
    return raised - power.bitcast(DType.f32) - zero


@dataclass(frozen=True)
class _WeightOnly(Operands):
    scales: Panels

    def for_tile(self, tile: RowTile, k_axes: KAxes, batch: Index) -> PanelProduct:
        def multiply(tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            scales = self.scales.reader(tile.k, number)

            def scaling(block: KAxes, columns: Dim) -> Scaling:
                scale = tile.k.let(scales(block.first.number, columns))
                return lambda row, total: (total, scale)

            tile.multiply(k_axes, panel, staged, self.schedule.nr, ahead, scaling)

        return multiply
