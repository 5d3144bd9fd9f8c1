"""The right operand of a product, cut into panels of columns, so that a tile reads it in one stream.

The layout is [batch, panel, depth, width], and the last panel is padded with zeros.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Index
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, when
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.maps import materialise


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


def pack(k: KernelBuilder, matrices: Elements, width: int) -> Buffer:
    """`as_panels` at run time."""
    *batch, depth, columns = matrices.shape

    def element(index: Index) -> Expr:
        *item, panel, row, offset = index
        column = panel * width + offset
        return when(d.less(column, columns), matrices[*item, row, column], 0)

    type = TensorType(matrices.type.dtype, (*batch, d.ceildiv(columns, width), depth, d.dim(width)))
    return materialise(k, Elements(type, element)).buffer
