"""Quantized constants of 8 bits or fewer, which stay packed in words as their panels are read."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, dim
from ....compiler.ir.dtypes import SIGNED, DType
from ....compiler.ir.indexing import point, replaced
from ....compiler.ir.primitives import Elements
from ....compiler.ir.quantized import Quantized
from ....compiler.ir.scalars import Expr
from ....compiler.ir.substitution import Substitution
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from .packing import ConstantView, as_panels, constant_view
from .panels import STEP, Panels, panels_of


@dataclass(frozen=True)
class Fields:
    """A matrix [K, N], in which `block` terms of a column share a scale and a zero point. They fill whole words."""

    bindings: Bindings
    operand: int
    view: ConstantView
    weights: Quantized
    block: int

    @staticmethod
    def of(bindings: Bindings, weights: Elements) -> Fields | None:
        if not isinstance(weights, Quantized) or weights.scale is None or len(weights.shape) > 2:
            return None
        bits, block = weights.values.type.dtype.bits, weights.block_along(0)
        if bits > 8 or block is None or (stored := constant_view(bindings, weights.values)) is None:
            return None
        per_word = 32 // bits
        if block < int(weights.shape[0]) and block % per_word:
            return None
        return Fields(bindings, *stored, weights, block + -block % per_word)

    @property
    def bits(self) -> int:
        return self.weights.values.type.dtype.bits

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def is_one_block(self) -> bool:
        return self.block >= int(self.weights.shape[0])

    def words(self, width: int, count: Dim, signed: bool = False, dtype: DType = DType.u32) -> Buffer:
        """Panels with `count` words for each column, whose fields are `signed` or not."""
        packing = _FieldPanels(self.view, self.bits, self._offset(signed) != 0, width, int(count))
        return self.bindings.k.packed(self.operand, dtype, packing)

    def zero_points(self, width: int, signed: bool = False) -> Panels:
        """Of those fields."""
        panels = self._by_blocks(self.weights.zero_point, width)
        return replace(panels, element=panels.element + self._offset(signed)) if self._offset(signed) else panels

    def scales(self, width: int) -> Panels:
        assert self.weights.scale
        return self._by_blocks(self.weights.scale, width)

    def _offset(self, signed: bool) -> int:
        if signed == (self.weights.values.type.dtype in SIGNED):
            return 0
        return -(1 << self.bits - 1) if signed else 1 << self.bits - 1

    def _by_blocks(self, parameter: Elements, width: int) -> Panels:
        """In float32. It is stored once for each block, and read at any term."""
        type = replace(parameter.type, shape=replaced(parameter.shape, 0, d.ceildiv(parameter.shape[0], self.block)))
        sampled = parameter.viewed(type, lambda at: (at[0] * self.block, at[1]))
        index = point(type.shape)
        if not any(i != 0 and i.symbol in sampled[index].leaves for i in index):
            return Panels(sampled[index].cast(DType.f32), {}, dim(0), (), ())
        panels = panels_of(self.bindings, sampled, width)
        number = d.ZERO if type.shape[0] == 1 else STEP // self.block
        return replace(panels, element=Substitution({STEP: number}).expr(panels.element).cast(DType.f32))


def whole_number(x: Expr) -> int | None:
    """If it is a constant one, of a field's size."""
    return int(x.attr) if x.op == "const" and float(x.attr).is_integer() and abs(x.attr) <= 256 else None


@dataclass(frozen=True)
class _FieldPanels:
    """Flipping a field's top bit moves it by half its range."""

    view: ConstantView
    bits: int
    flips: bool
    width: int
    count: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        panels = as_panels(self.view.words(constant, self.bits), self.width, 0)
        if self.flips:
            panels ^= np.uint32(sum(1 << sign for sign in range(self.bits - 1, 32, self.bits)))
        missing = self.count - panels.shape[1]
        return np.pad(panels, [(0, 0), (0, missing), (0, 0)]) if missing else panels
