"""Products that are bound by reading one operand. A team of threads shares out the depth, a wide load at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma, where
from ...compiler.ir.dims import Dim, Index, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr, const, lift
from .operands import Side
from .runs import Run
from .statements import GpuBuilder

_WHOLE = dim(0), dim(1)


def line_products(
    k: GpuBuilder,
    left: Side,
    right: Side,
    batch: Index,
    rows: Sequence[Dim],
    columns: Sequence[Dim],
    member: Dim,
    team: int,
    split: tuple[Dim, Dim] = _WHOLE,
) -> list[list[Expr]]:
    """Of each of the `rows` with each of the `columns`. Every member of the team gets them all.

    `split` has the number of the part of the depth to take, and how many parts there are.
    """
    dtype = left.total
    length = max(left.run_length, right.run_length)
    totals = [[k.variable(const(0, dtype), hint="total") for _ in columns] for _ in rows]
    part, parts = split
    first, end = (d.ceildiv(left.depth, length) * x // parts for x in (part, part + 1))
    with k.loop(first + member, end, team) as number:
        lefts, rights = (
            [Run(k, partial(side.element, batch, x), number * length, length, side.depth, dim(1)) for x in lines]
            for side, lines in ((left, rows), (right, columns))
        )
        for run in (*lefts, *rights):
            run.fetch(dtype)
        with k.loop(0, length) as i:
            for a, row_totals in zip(lefts, totals, strict=True):
                for b, total in zip(rights, row_totals, strict=True):
                    k.assign(total, fma(a.at(i).cast(dtype), b.at(i).cast(dtype), total.value))
    return [[k.across_warp("add", total.value, team) for total in row_totals] for row_totals in totals]


def own_item(items: Sequence[Expr], member: Dim) -> Expr:
    """`items[member]`, so that members finish different results side by side."""
    own = items[0]
    for number, item in enumerate(items[1:], 1):
        own = where(lift(d.equal(member, number), DType.bool), item, own)
    return own
