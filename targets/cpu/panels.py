"""The right operand of a product, cut into panels of columns, so that a tile reads it in one stream.

The layout is [batch, panel, depth, width], and the last panel is padded with zeros.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import mul

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, Shape
from ...compiler.ir.indexing import flatten, point, replaced
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, when
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.maps import materialise

_MAX_REPEATS = 16


def as_panels(matrices: np.ndarray, width: int) -> np.ndarray:
    """Of [..., depth, columns]."""
    *batch, depth, columns = matrices.shape
    whole, rest = divmod(columns, width)
    panels = np.zeros((*batch, whole + bool(rest), depth, width), matrices.dtype)
    panels[..., :whole, :, :] = matrices[..., : whole * width].reshape(*batch, depth, whole, width).swapaxes(-2, -3)
    panels[..., whole:, :, :rest] = matrices[..., None, :, whole * width :]
    return without_subnormals(panels)


def without_subnormals(weights: np.ndarray) -> np.ndarray:
    """In place. A subnormal float32 weight is below 1.2e-38, and costs some CPUs a hundred cycles at each use."""
    if weights.dtype == np.float32:
        weights[np.abs(weights) < np.finfo(np.float32).tiny] = 0
    return weights


@dataclass(frozen=True)
class MatrixPanels:
    width: int

    def __call__(self, matrices: np.ndarray) -> np.ndarray:
        return as_panels(matrices, self.width)


@dataclass(frozen=True)
class Panels:
    """A stack of packed matrices. Along each leading axis, `repeats` neighbours share one."""

    buffer: Buffer
    distinct: Shape
    repeats: Shape

    def matrix(self, batch: Index) -> Dim:
        """Axes that `batch` leaves out at the end have only one matrix."""
        numbers = [ZERO if n == 1 else i // r for i, n, r in zip(batch, self.distinct, self.repeats, strict=False)]
        return flatten(numbers, self.distinct[: len(numbers)])


def pack(k: KernelBuilder, matrices: Elements, width: int) -> Panels:
    """`as_panels` at run time, of each matrix that is not just a repeat of its neighbour."""
    *batch, depth, columns = matrices.shape
    repeats = tuple(_repeats(matrices, axis) for axis in range(len(batch)))
    distinct = d.shape_of(1 if r == n else n // r for n, r in zip(batch, repeats, strict=True))

    def element(index: Index) -> Expr:
        *item, panel, row, offset = index
        column = panel * width + offset
        return when(d.less(column, columns), matrices[*map(mul, item, repeats), row, column], 0)

    type = TensorType(matrices.type.dtype, (*distinct, d.ceildiv(columns, width), depth, d.dim(width)))
    return Panels(materialise(k, Elements(type, element)).buffer, distinct, repeats)


def _repeats(x: Elements, axis: int) -> Dim:
    """How many neighbours along the axis are the same: all in a broadcast, a few among grouped heads."""
    index, extent = point(x.shape), x.shape[axis]
    if extent == 1 or index[axis].symbol not in x[index].leaves:
        return extent
    size = extent.value or 0
    for count in (count for count in range(min(size // 2, _MAX_REPEATS), 1, -1) if size % count == 0):
        copy = d.counter("copy", count)
        if copy.symbol not in x[replaced(index, axis, d.counter("original", size // count) * count + copy)].leaves:
            return d.dim(count)
    return d.dim(1)
