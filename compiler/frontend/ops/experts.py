"""Products in which each row chooses its weights, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import message
from ...ir.dims import Dim, Shape
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.primitives import Elements
from ...ir.scalars import Message
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.products import Multiplying, Pack, dense, routine_with_products
from ..registry import operator
from .gathers import gather
from .operands import require_rank, require_same_type, require_shape


@dataclass(frozen=True)
class Experts:
    """A matrix for each group, as a `shape` of [groups, K, N]. `decode` makes them from the `stored` tensors."""

    shape: Shape
    stored: Sequence[Value]
    decode: Callable[..., Elements] = lambda matrices: matrices
    bias: Value | None = None


@operator("GroupedMatMul")
def grouped_matmul(x: Value, weights: Value, choices: Value, bias: Value | None = None, *, transB: int) -> Value:
    require_rank(x, 2, 2)
    require_rank(weights, 3, 3, "its weights")
    require_rank(choices, 2, 2, "group_indices")
    require_same_type(x, weights, bias)
    weights = t.swap_last_axes(weights) if transB else weights
    return t.cast(multiply_by_chosen(x, Experts(weights.shape, [weights], bias=bias), choices), x.dtype)


def multiply_by_chosen(x: Value, experts: Experts, choices: Value) -> Value:
    """[rows, choices, N], in the compute type.

    Sorts the choices by group, so that each group's weights are read once, and only if it was chosen.
    """
    groups, depth, columns = experts.shape
    x = require_shape(x, (choices.shape[0], depth), "its input")
    count, dtype = choices.tensor.size, x.dtype.compute
    per_row = choices.shape[1]
    no_such_group = message("there is no group {} among its {}", 0, groups)
    decode = experts.decode
    stored_types = [part.tensor for part in experts.stored]

    def grouped(k: KernelBuilder, pack: Pack, left: Buffer, chosen: Buffer, *buffers: Buffer) -> None:
        *stored, result = buffers
        starts, order = _sort(k, chosen, count, groups, no_such_group)
        matrices = pack(decode(*map(dense, stored, stored_types)))
        grid = [groups, d.ceildiv(columns, matrices.nr)]
        with k.parallel(d.product(grid), d.ceildiv(count * depth * matrices.nr, 16 * d.maximum(groups, 1))) as item:
            group, panel = k.locate(item, grid)
            uses = k.pointer(order, k.bind(starts[group]))
            size = k.position(starts[group + 1] - starts[group], count + 1)

            def row(number: Dim) -> Buffer:
                return k.pointer(left, k.bind(uses[number]) // per_row * depth)

            for number, vector, total in matrices.multiply((group,), panel, size, row):
                k.store(result, k.bind(uses[number]) * columns + vector.index, total, vector.mask)

    operands = [t.cast(x, dtype), choices, *experts.stored]
    (result,) = routine_with_products(Multiplying(grouped), operands, [TensorType(dtype, (*choices.shape, columns))])
    if experts.bias is None:
        return result
    return result + t.cast(gather(require_shape(experts.bias, (groups, columns), "its bias"), choices, axis=0), dtype)


def _sort(k: KernelBuilder, chosen: Buffer, count: Dim, groups: Dim, error: Message) -> tuple[Buffer, Buffer]:
    """By counting. Returns where each group starts in the order, and the order."""
    starts, order = k.scratch("starts", DType.i64, groups + 2), k.scratch("order", DType.i64, count)
    with k.loop(0, groups + 2) as group:
        k.store(starts, group, 0)
    with k.loop(0, count) as use:
        group = k.bind(chosen[use])
        k.require(d.within(group, groups), Message(error.text, (group, groups)))
        k.store(starts, group + 2, starts[group + 2] + 1)
    with k.loop(1, groups + 2) as group:
        k.store(starts, group, starts[group] + starts[group - 1])
    # Each group's cursor is one slot up, and so ends as the start of the next.
    with k.loop(0, count) as use:
        group = k.bind(chosen[use])
        k.store(order, k.bind(starts[group + 1]), use)
        k.store(starts, group + 1, starts[group + 1] + 1)
    return starts, order
