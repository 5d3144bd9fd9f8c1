"""The matmul template."""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index, Shape, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import flatten, point
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr
from ...compiler.ir.types import TensorType
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .machines import Machine
from .panels import MatrixPanels, pack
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
    width, distinct = machine.panel_width(dtype), _distinct_matrices(b)
    if (number := group.constant(anchor, 1)) is not None:
        panels = k.packed(number, b.type.dtype, MatrixPanels(width))
    else:
        panels = pack(k, Elements(TensorType(b.type.dtype, distinct + b.shape[-2:]), b.__getitem__), width)
    # Leading axes along which the right operand does not change, from the last back, count as rows.
    split = max((axis + 1 for axis, extent in enumerate(distinct) if extent != 1), default=0)

    def matrix(batch: Index) -> Dim:
        return flatten([dim(0) if n == 1 else i for i, n in zip(batch, distinct, strict=False)], distinct[:split])

    def store(batch: Index, row: Index, column: Dim, value: Expr, mask: Dim) -> None:
        group.store((*batch, *row, column), value, mask)

    product = Product(
        batch=a.shape[:split],
        rows=a.shape[split:-1],
        depth=Depth.of(a.shape[-1:], left.strides[-1:]),
        columns=b.shape[-1],
        left=left.buffer,
        row_start=lambda batch, row: left.offset((*batch, *row, dim(0))),
        panels=panels,
        matrix=matrix,
        store=store,
    )
    multiply(k, machine, product)
    return True


def _distinct_matrices(b: Elements) -> Shape:
    """The leading extents, with 1 for each axis that is only a broadcast."""
    index = point(b.shape)
    used = b[index].leaves
    return d.shape_of(n if i != 0 and i.symbol in used else 1 for i, n in zip(index[:-2], b.shape, strict=False))
