"""The matmul template."""

from __future__ import annotations

from ...compiler.ir.dims import ZERO
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import point
from ...compiler.ir.primitives import Elements, MatMul
from ...compiler.ir.scalars import find
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .gemm.driver import Gemm, write_gemm
from .gemm.formats import prepare
from .gemm.operands import Factors
from .machines import Machine

# With fewer columns than this, vectors along K do better than a panel that is mostly padding.
MIN_COLUMNS = 3


def lower_matmul(group: Group, anchor: Step, machine: Machine) -> bool:
    (a, b), dtype = group.factors_of(anchor), anchor.type.dtype.compute
    assert isinstance(anchor.primitive, MatMul)
    if dtype.bytes < 4 or not machine.microkernel(dtype) or b.shape[-1].high < MIN_COLUMNS:
        return False
    if 0 in (*a.shape, *b.shape) or reads_data_once(group, a, b):
        return False

    def floats() -> Strided:
        return Strided.behind(a.widened(dtype)) or materialise(group.k, a.widened(dtype))

    operands = prepare(group, machine, Factors(a, b, dtype, anchor.primitive.precision, floats))
    # Leading axes along which the right operand does not change, from the last back, count as rows.
    batch_rank = max((axis + 1 for axis, extent in enumerate(operands.right.distinct) if extent != 1), default=0)
    gemm = Gemm(
        operands,
        batch=a.shape[:batch_rank],
        rows=a.shape[batch_rank:-1],
        k_axes=operands.k_axes(),
        columns=b.shape[-1],
        row_start=lambda batch, row: operands.left.offset((*batch, *row, ZERO)),
        index=lambda batch, row, column: (*batch, *row, column),
    )
    write_gemm(group, gemm)
    return True


def reads_data_once(group: Group, a: Elements, b: Elements) -> bool:
    """Whether the right operand would be packed in each run, only for one row to meet each of its matrices.

    An open count of rows always takes the tiles, so that the bits of a row do not depend on its batch.
    """
    index = point(b.shape)
    if all(group.constant_behind(load.attr) is not None for load in find("load", b[index])):
        return False
    varying = [axis for axis, i in enumerate(index[:-2]) if i != 0 and i.symbol in b[index].leaves]
    return all(extent == 1 for axis, extent in enumerate(a.shape[:-1]) if axis not in varying)
