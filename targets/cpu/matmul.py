"""The matmul template."""

from __future__ import annotations

from ...compiler.ir.dims import dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .machines import Machine
from .panels import MatrixPanels, Panels, pack
from .products import Product, multiply
from .tiles import Depth

TILED_TYPES = (DType.f32, DType.f64, DType.i32)
# With fewer columns than this, vectors along the depth do better than a panel that is mostly padding.
_MIN_COLUMNS = 3


def lower_matmul(group: Group, anchor: Step, machine: Machine) -> bool:
    k, (a, b), dtype = group.k, group.operands_of(anchor), anchor.type.dtype.compute
    if dtype not in TILED_TYPES or b.shape[-1].high < _MIN_COLUMNS or 0 in (*a.shape, *b.shape):
        return False
    left = Strided.behind(a) or materialise(k, a)
    width = machine.panel_width(dtype)
    if (number := group.constant(anchor, 1)) is not None:
        right = Panels(
            k.packed(number, b.type.dtype, MatrixPanels(width)), b.shape[:-2], (dim(1),) * (len(b.shape) - 2)
        )
    else:
        right = pack(k, b, width)
    # Leading axes along which the right operand does not change, from the last back, count as rows.
    split = max((axis + 1 for axis, extent in enumerate(right.distinct) if extent != 1), default=0)

    product = Product(
        batch=a.shape[:split],
        rows=a.shape[split:-1],
        depth=Depth.of(a.shape[-1:], left.strides[-1:]),
        columns=b.shape[-1],
        left=left.buffer,
        row_start=lambda batch, row: left.offset((*batch, *row, dim(0))),
        panels=right.buffer,
        matrix=right.matrix,
        index=lambda batch, row, column: (*batch, *row, column),
    )
    multiply(group, machine, product)
    return True
