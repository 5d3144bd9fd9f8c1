"""Running sums and products along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, exp, log1p, maximum, where
from ...ir.dims import DimLike
from ...ir.graph import Value
from ...ir.scalars import Expr, const
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import LANES, routine
from ..registry import operator
from .axes import Axes, around


def running(
    x: Value, axis: DimLike, combine: Callable[[Expr, Expr], Expr], identity: float,
    exclusive: int = 0, reverse: int = 0,
) -> Value:  # fmt: skip
    """Combines in order, in the compute type, with vectors across the axes that follow."""
    outer, length, inner = around(x.shape, Axes([axis], x.rank).positions[0])
    start, width = const(identity, x.dtype.compute), 1 if inner == 1 else LANES

    def scan(k: KernelBuilder, source: Buffer, result: Buffer) -> None:
        vectors = d.ceildiv(inner, width)
        with k.parallel(outer * vectors, length * 4 + 8) as item:
            row, vector = k.bind(item // vectors), k.bind(item % vectors)
            for lanes in k.vectors(inner, width, vector, 1):
                total = k.variable(start, width, "total")
                with k.loop(0, length) as step:
                    offset = (row * length + (length - 1 - step if reverse else step)) * inner + lanes.index
                    before = k.let(total.value)
                    k.assign(total, combine(before, lanes.guard(source[offset].cast(start.dtype), start)))
                    k.store(result, offset, before if exclusive else total.value, lanes.mask)

    return routine(scan, [x], [x.tensor])[0]


@operator("CumSum")
def cumulative_sum(x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return running(x, t.dim_of(axis), Expr.__add__, 0, exclusive, reverse)


@operator("CumProd")
def cumulative_product(x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return running(x, t.dim_of(axis), Expr.__mul__, 1, exclusive, reverse)


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Value, *, axis: int) -> Value:
    def add(a: Expr, b: Expr) -> Expr:
        # The difference of two equal infinities would be NaN.
        return maximum(a, b) + log1p(exp(where(equal(a, b), 0, -abs(a - b))))

    return running(x, axis, add, -math.inf)
