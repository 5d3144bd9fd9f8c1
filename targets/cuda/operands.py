"""The operands of a product, as lines that are contracted along their depth."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, Shape
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.halves import HALVES
from ...compiler.ir.indexing import unflatten
from ...compiler.ir.primitives import Cast, Elements, View
from ...compiler.ir.scalars import Expr, find
from ...compiler.ir.substitution import Substitution, estimate
from ...compiler.lowering.group import Group
from .runs import run_length

# So many 4-bit weights fill a word.
_QUANTIZED_RUN = 8


@dataclass(frozen=True)
class Side:
    """For each batch, `extent` lines of `depth` elements: the rows of the left operand, or the right one's columns.

    `element` gives a compute type, and `dtype` holds every one of them as exactly as the model asks. If it
    `is_quantized`, it decodes them from integers that are packed along the depth.
    """

    extent: Dim
    depth: Dim
    element: Callable[[Index, Dim, Dim], Expr]
    dtype: DType
    is_quantized: bool = False
    bytes: Bytes | None = None

    @staticmethod
    def of(x: Elements, batch_rank: int) -> Side:
        """Of [*batch, line, *depth]."""
        extent, *depths = x.shape[batch_rank:]

        def element(batch: Index, line: Dim, position: Dim) -> Expr:
            return x[*batch[:batch_rank], line, *unflatten(position, depths)]

        return Side(extent, d.product(depths), element, x.type.dtype)

    @property
    def total(self) -> DType:
        """The type of sums."""
        return DType.i32 if self.dtype in (DType.i8, DType.u8) else self.dtype.compute

    @property
    def run_length(self) -> int:
        """How many elements a thread should read at once."""
        return max(run_length(self.dtype), _QUANTIZED_RUN if self.is_quantized else 1)

    def is_quantized_on_the_way(self, batch: Shape) -> bool:
        """Whether its bytes are made from wider elements, which then wait in registers."""
        depth = d.symbol("any_depth")
        loads = find("load", self.element((ZERO,) * len(batch), ZERO, depth))
        return self.dtype.bytes == 1 and any(x.dtype.bytes > 1 and depth.symbol in x.leaves for x in loads)

    def runs_along_depth(self, batch: Shape) -> bool:
        """Whether neighbours in depth are as near in memory as neighbouring lines."""
        if self.extent == 1 or self.depth == 1:
            return self.extent == 1
        line, depth = d.counter("line", self.extent), d.counter("depth", self.depth)
        offsets = [load.dims[0] for load in find("load", self.element((ZERO,) * len(batch), line, depth))]

        def stride(x: Dim) -> float:
            steps = [abs(estimate(_at(offset, x, 1) - _at(offset, x, 0))) for offset in offsets]
            return min(filter(None, steps), default=np.inf)

        return self.is_quantized or stride(depth) <= stride(line)


@dataclass(frozen=True)
class Bytes:
    """A side as 8-bit `values` less a zero point for each line. Those of a constant have their `sums` ready."""

    values: Side
    zero_point: Callable[[Index, Dim], Expr]
    sums: Callable[[Index, Dim], Expr] | None = None


def _at(offset: Dim, counter: Dim, position: int) -> Dim:
    return Substitution({counter: position}).dim(offset)


def narrowest_type(group: Group, anchor: Step, position: int) -> DType:
    """Of an operand: a half-precision type, if it was only widened from that."""
    number, first_step = anchor.operands[position], len(group.operands)
    dtype = group.operands_of(anchor)[position].type.dtype
    while number >= first_step and isinstance((step := group.fused.steps[number - first_step]).primitive, View | Cast):
        (number,) = step.operands
        source = (group.operands[number] if number < first_step else group.fused.steps[number - first_step]).type.dtype
        if source is not step.type.dtype:
            return source if source in HALVES and step.type.dtype is dtype is DType.f32 else dtype
    return dtype
