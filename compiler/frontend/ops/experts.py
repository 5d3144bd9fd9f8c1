"""Products in which each row chooses its weights, as in a mixture of experts."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import message
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import unflatten
from ...ir.scalars import Expr
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tiles import PANEL, multiply, padded_to, row_tiles
from ...routines.tracing import routine
from ..registry import operator
from .gathers import gather
from .operands import require_rank, require_same_type, require_shape


@operator("GroupedMatMul")
def grouped_matmul(x: Value, weights: Value, choices: Value, bias: Value | None = None, *, transB: int) -> Value:
    """Sorts the choices by group, so that each group's weights are read once, and only if it was chosen."""
    require_rank(x, 2, 2)
    require_rank(weights, 3, 3, "its weights")
    require_rank(choices, 2, 2, "group_indices")
    require_same_type(x, weights, bias)
    weights = t.swap_last_axes(weights) if transB else weights
    groups, depth, columns = weights.shape
    x = require_shape(x, (choices.shape[0], depth), "its input")
    count, panels, dtype = choices.tensor.size, d.ceildiv(columns, PANEL), x.dtype.compute
    packed = t.transpose(t.reshape(padded_to(weights, 2, PANEL), (groups, depth, panels, PANEL)), [0, 2, 1, 3])

    def grouped(k: KernelBuilder, left: Buffer, right: Buffer, chosen: Buffer, result: Buffer) -> None:
        starts, order = _sort(k, chosen, count, groups)
        grid = [groups, panels]
        with k.parallel(d.product(grid), d.ceildiv(count, d.maximum(groups, 1)) * depth * PANEL // 16) as item:
            group, panel = (k.bind(i) for i in unflatten(item, grid))
            matrix = k.pointer(right, item * depth * PANEL)

            def weight(position: Dim, column: Dim) -> Expr:
                return matrix[position * PANEL + column].cast(dtype)

            for places, vectors in row_tiles(k, k.bind(starts[group]), k.bind(starts[group + 1]), PANEL, count):
                uses = [k.bind(order[place]) for place in places]
                rows = [k.pointer(left, use // choices.shape[1] * depth) for use in uses]
                for number, offset, total in multiply(k, rows, vectors, depth, weight):
                    column = panel * PANEL + offset
                    k.store(result, uses[number] * columns + column, total, d.less(column, columns))

    (result,) = routine(grouped, [t.cast(x, dtype), packed, choices], [TensorType(dtype, (*choices.shape, columns))])
    if bias is not None:
        result += t.cast(gather(require_shape(bias, (groups, columns), "its bias"), choices, axis=0), dtype)
    return t.cast(result, x.dtype)


def _sort(k: KernelBuilder, chosen: Buffer, count: Dim, groups: Dim) -> tuple[Buffer, Buffer]:
    """By counting. Returns where each group starts in the order, and the order."""
    starts, order = k.scratch("starts", DType.i64, groups + 2), k.scratch("order", DType.i64, count)
    with k.loop(0, groups + 2) as group:
        k.store(starts, group, 0)
    with k.loop(0, count) as use:
        group = k.bind(chosen[use])
        k.require(d.within(group, groups), message("there is no group {} among its {}", group, groups))
        k.store(starts, group + 2, starts[group + 2] + 1)
    with k.loop(1, groups + 2) as group:
        k.store(starts, group, starts[group] + starts[group - 1])
    # Each group's cursor is one slot up, and so ends as the start of the next.
    with k.loop(0, count) as use:
        group = k.bind(chosen[use])
        k.store(order, k.bind(starts[group + 1]), use)
        k.store(starts, group + 1, starts[group + 1] + 1)
    return starts, order
