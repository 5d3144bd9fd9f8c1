"""DynamicTimeWarping, with which Whisper's exports align words with the sound."""

from __future__ import annotations

import math

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, where
from ...ir.builder import check
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.scalars import const, lift
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from ..registry import operator
from .contrib import MICROSOFT, require_reals
from .operands import require_rank

# Where the cheapest path to a cell comes from.
_DIAGONAL, _ABOVE, _LEFT = range(3)


@operator("DynamicTimeWarping", domain=MICROSOFT)
def dynamic_time_warping(costs: Value) -> Value:
    """The rows and the columns of the cheapest path from corner to corner. In a tie it comes from the left."""
    require_reals(costs)
    require_rank(costs, 2, 3)
    rows, columns = costs.shape[-2:]
    check(d.less(0, rows * columns), "its matrix cannot be empty")
    longest = rows + columns
    infinity = const(math.inf, DType.f32)

    def warp(k: KernelBuilder, cells: Buffer, backwards: Buffer, length: Buffer) -> None:
        totals = k.scratch("totals", DType.f32, columns)
        moves = k.scratch("moves", DType.u8, rows * columns)
        with k.loop(0, columns) as column:
            k.store(totals, column, infinity)
        with k.loop(0, rows) as row:
            diagonal = k.variable(where(lift(d.equal(row, 0), DType.bool), 0, infinity))
            left = k.variable(infinity)
            with k.loop(0, columns) as column:
                above = k.let(totals[column])
                is_diagonal = k.let((diagonal.value < above) & (diagonal.value < left.value))
                is_above = k.let((above < diagonal.value) & (above < left.value))
                move = where(is_diagonal, _DIAGONAL, where(is_above, lift(_ABOVE), _LEFT))
                k.store(moves, row * columns + column, move)
                least = where(is_diagonal, diagonal.value, where(is_above, above, left.value))
                k.assign(left, least + cells[row * columns + column])
                k.assign(diagonal, above)
                k.store(totals, column, left.value)

        at_row, at_column = k.variable(rows - 1), k.variable(columns - 1)
        with k.repeat(longest) as step:
            row, column = k.bind(at_row.value), k.bind(at_column.value)
            k.store(backwards, step, row)
            k.store(backwards, longest + step, column)
            k.store(length, 0, step + 1)
            k.break_if(d.equal(row + column, 0))
            move = k.let(moves[row * columns + column])
            goes_up = (at_row.value > 0) & (equal(at_column.value, 0) | ~equal(move, _LEFT))
            goes_left = (at_column.value > 0) & (equal(at_row.value, 0) | ~equal(move, _ABOVE))
            next_row = k.let(where(goes_up, at_row.value - 1, at_row.value))
            k.assign(at_column, where(goes_left, at_column.value - 1, at_column.value))
            k.assign(at_row, next_row)

    matrix = t.cast(t.reshape(costs, (rows, columns)), DType.f32)
    types = [TensorType(DType.i32, (d.dim(2), longest)), TensorType(DType.i64, ())]
    backwards, length = routine(warp, [matrix], types)
    return t.flip(t.narrow(backwards, 1, 0, t.extent_from(length, "path")), [1])
