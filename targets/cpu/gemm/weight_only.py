"""Products of floats with quantized constants, which stay packed in words and are widened as they are used.

A weight less its zero point is exact in float32, and each block's scale applies to its sum.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index, dim
from ....compiler.ir.dtypes import SIGNED, DType
from ....compiler.ir.indexing import point, replaced
from ....compiler.ir.primitives import Elements
from ....compiler.ir.quantized import Quantized
from ....compiler.ir.scalars import Expr, const, lift
from ....compiler.ir.substitution import Substitution
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.maps import materialise
from .k_axes import KAxes
from .microkernel import Lookahead
from .operands import Factors, Operands, PanelProduct, zero_extended
from .packing import ConstantView, as_panels, constant_view
from .panels import COLUMN, STEP, Panel, Panels, panels_of
from .row_tiles import RowTile
from .schedule import Core

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def as_weight_only(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    right, microkernel = factors.right, core.microkernel(DType.f32)
    if not isinstance(right, Quantized) or right.scale is None or len(right.shape) > 2 or microkernel is None:
        return None
    bits, weights = right.values.type.dtype.bits, constant_view(bindings, right.values)
    block = right.block_along(0)
    if bits > 8 or weights is None or block is None or (block < int(factors.run) and block % (32 // bits)):
        return None

    (number, view), per_word = weights, 32 // bits
    block += -block % per_word
    schedule = core.schedule(microkernel, factors.columns).for_one_row(factors.columns)
    is_one_block = block >= int(factors.run)
    schedule = replace(schedule, kc=None if is_one_block else block)
    is_signed = right.values.type.dtype in SIGNED
    words = bindings.k.packed(number, DType.u32, _FieldPanels(view, bits, is_signed, schedule.nr))
    zero_point = _by_blocks(bindings, right.zero_point, block, schedule.nr)
    zero = zero_point.element + 2 ** (bits - 1) if is_signed else zero_point.element
    element = _centred(words[STEP // per_word * schedule.nr + COLUMN], STEP % per_word * bits, bits, zero)
    sizes = {words: d.ceildiv(factors.run, per_word) * schedule.nr, **zero_point.sizes}
    panels = Panels(element, sizes, d.ceildiv(factors.columns, schedule.nr), (), (), per_word)
    whole = zero_extended(factors.left, len(factors.left.shape) - 1, per_word)
    left = factors.floats() if whole is factors.left else materialise(bindings.k, whole)
    return _WeightOnly(schedule, left, panels, _by_blocks(bindings, right.scale, block, schedule.nr))


def _by_blocks(bindings: Bindings, parameter: Elements, block: int, width: int) -> Panels:
    """In float32. It is stored once for each block, and read at any step."""
    type = replace(parameter.type, shape=replaced(parameter.shape, 0, d.ceildiv(parameter.shape[0], block)))
    sampled = parameter.viewed(type, lambda at: (at[0] * block, at[1]))
    index = point(type.shape)
    if not any(i != 0 and i.symbol in sampled[index].leaves for i in index):
        return Panels(sampled[index].cast(DType.f32), {}, dim(0), (), ())
    panels = panels_of(bindings, sampled, width)
    number = d.ZERO if type.shape[0] == 1 else STEP // block
    return replace(panels, element=Substitution({STEP: number}).expr(panels.element).cast(DType.f32))


def _centred(word: Expr, shift: Dim, bits: int, zero: Expr) -> Expr:
    """A field, where it lies, is made the low end of the mantissa of a power of two, which is then taken away."""
    half = shift // 16 * 16
    field = (word >> lift(half, DType.u32)) & (const(2**bits - 1, DType.u32) << lift(shift - half, DType.u32))
    power = lift(_EXPONENT_BIAS + _MANTISSA_BITS - (shift - half), DType.u32) << _MANTISSA_BITS
    raised = (field | power).bitcast(DType.f32)
    if zero.op == "const" and float(zero.attr).is_integer() and abs(zero.attr) <= 2**bits:
        return raised - (power.bitcast(DType.f32) + zero)
    return raised - power.bitcast(DType.f32) - zero


@dataclass(frozen=True)
class _FieldPanels:
    """The fields are unsigned, so signed ones move up by half their range."""

    view: ConstantView
    bits: int
    is_signed: bool
    width: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        panels = as_panels(self.view.words(constant, self.bits), self.width, 0)
        if self.is_signed:
            panels ^= np.uint32(sum(1 << sign for sign in range(self.bits - 1, 32, self.bits)))
        return panels


@dataclass(frozen=True)
class _WeightOnly(Operands):
    scales: Panels

    def for_tile(self, tile: RowTile, k_axes: KAxes, batch: Index) -> PanelProduct:
        def multiply(tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            scales = self.scales.panel(tile.k, (), number) if self.scales.sizes else Panel(self.scales.element, staged)

            def scale(block: KAxes, row: Buffer, columns: Dim) -> list[Expr]:
                return [scales.read(block.first.number, columns)]

            tile.multiply(k_axes, panel, staged, self.schedule.nr, ahead, scale)

        return multiply
