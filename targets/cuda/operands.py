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
from ...compiler.ir.indexing import flatten
from ...compiler.ir.primitives import Cast, View
from ...compiler.ir.scalars import Expr, find
from ...compiler.ir.substitution import Substitution, estimate
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from .runs import run_length


@dataclass(frozen=True)
class Side:
    """For each batch, `extent` lines of `depth` elements: the rows of the left operand, or the right one's columns.

    `element` gives the compute type of `dtype`, which holds every one of them exactly.
    """

    extent: Dim
    depth: Dim
    element: Callable[[Index, Dim, Dim], Expr]
    dtype: DType

    def runs_along_depth(self, batch: Shape) -> bool:
        """Whether neighbours in depth are as near in memory as neighbouring lines."""
        if self.extent == 1 or self.depth == 1:
            return self.extent == 1
        line, depth = d.counter("line", self.extent), d.counter("depth", self.depth)
        offsets = [load.dims[0] for load in find("load", self.element((ZERO,) * len(batch), line, depth))]

        def stride(x: Dim) -> float:
            steps = [abs(estimate(_at(offset, x, 1) - _at(offset, x, 0))) for offset in offsets]
            return min(filter(None, steps), default=np.inf)

        return stride(depth) <= stride(line)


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


@dataclass(frozen=True)
class Lines:
    """Packs a constant as lines of `dtype`, padded with zeros to whole runs.

    The last `depth_axes` of `order` make up a line.
    """

    order: tuple[int, ...]
    depth_axes: int
    dtype: DType

    def __call__(self, array: np.ndarray) -> np.ndarray:
        moved = array.transpose(self.order)
        lines = moved.reshape(-1, int(np.prod(moved.shape[-self.depth_axes :])))
        packed = np.zeros((len(lines), lines.shape[1] + -lines.shape[1] % run_length(self.dtype)), self.dtype.numpy)
        packed[:, : lines.shape[1]] = lines
        return packed


def packed_side(buffer: Buffer, batch: Shape, extent: Dim, depth: Dim) -> Side:
    """Of a constant that `Lines` has packed. `batch` has the first extents of the product's."""
    pitch = d.round_up(depth, run_length(buffer.dtype))

    def element(index: Index, line: Dim, position: Dim) -> Expr:
        offset = (flatten(index[: len(batch)], batch) * extent + line) * pitch + position
        return buffer[offset].cast(buffer.dtype.compute)

    return Side(extent, pitch, element, buffer.dtype)
