"""The matmul template."""

from __future__ import annotations

from ...compiler.ir.dims import ZERO
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import point
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Dot, find
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .machines import Machine
from .pairs import fit_pairs, paired, store_paired
from .panels import panels_of
from .products import Product, multiply
from .quads import Quads
from .tiles import Depth, tiled_for

TILED_TYPES = (DType.f32, DType.f64, DType.i32)
# With fewer columns than this, vectors along the depth do better than a panel that is mostly padding.
_MIN_COLUMNS = 3


def lower_matmul(group: Group, anchor: Step, machine: Machine) -> bool:
    (a, b), dtype = group.operands_of(anchor), anchor.type.dtype.compute
    if dtype not in TILED_TYPES or b.shape[-1].high < _MIN_COLUMNS or 0 in (*a.shape, *b.shape):
        return False
    if _reads_data_once(group, a, b):
        return False
    _by_tiles(group, a, b, dtype, tiled_for(machine, b.shape[-1], dtype))
    return True


def _reads_data_once(group: Group, a: Elements, b: Elements) -> bool:
    """Whether the right operand would be packed in each run, only for one row to meet each of its matrices.

    An open count of rows always takes the tiles, so that the bits of a row do not depend on its batch.
    """
    index = point(b.shape)
    if all(group.constant_behind(load.attr) is not None for load in find("load", b[index])):
        return False
    varying = [axis for axis, i in enumerate(index[:-2]) if i != 0 and i.symbol in b[index].leaves]
    return all(extent == 1 for axis, extent in enumerate(a.shape[:-1]) if axis not in varying)


def _by_tiles(group: Group, a: Elements, b: Elements, dtype: DType, machine: Machine) -> None:
    k, last = group.k, len(a.shape) - 1
    if quads := Quads.of(group, machine, a, b) if len(b.shape) == 2 else None:
        dot, left, right, machine = machine.byte_dot, quads.stored(quads.codes, last), quads.right, quads.machine
    elif fit_pairs(a, b):
        dot, left = Dot.PAIRS, store_paired(k, a, last)
        right = panels_of(group, paired(b, len(b.shape) - 2), machine.panel_width(dtype))
    else:
        dot, left = None, Strided.behind(a) or materialise(k, a)
        right = panels_of(group, b, machine.panel_width(dtype))
    # Leading axes along which the right operand does not change, from the last back, count as rows.
    split = max((axis + 1 for axis, extent in enumerate(right.distinct) if extent != 1), default=0)
    product = Product(
        batch=a.shape[:split],
        rows=a.shape[split:-1],
        depth=Depth.of(left.type.shape[-1:], left.strides[-1:], dot),
        columns=b.shape[-1],
        left=left.buffer,
        row_start=lambda batch, row: left.offset((*batch, *row, ZERO)),
        right=right,
        index=lambda batch, row, column: (*batch, *row, column),
        multiplier=quads.multiplier if quads else None,
    )
    multiply(group, machine, product)
