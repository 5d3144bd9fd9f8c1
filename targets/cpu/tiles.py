"""The innermost part of a matrix product: a tile of sums that stays in registers.

Each sum is one chain of fused multiply-adds in the order of the depth, whatever the tile's shape.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim, Shape, dim
from ...compiler.ir.indexing import dot, flatten
from ...compiler.ir.scalars import const
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer, Variable
from .machines import Machine

_UNROLL = 4
_MAX_UNROLLED_RUN = 9


@dataclass(frozen=True)
class Depth:
    """Where the terms of a sum lie in the left operand, from the start of a row."""

    extents: Shape
    strides: Shape

    @staticmethod
    def of(extents: Shape, strides: Shape) -> Depth:
        """With axes joined where they are adjacent in memory."""
        axes = [(dim(1), dim(1))]
        for extent, stride in zip(extents, strides, strict=True):
            if axes[-1][0] == 1 or axes[-1][1] == extent * stride:
                axes[-1] = axes[-1][0] * extent, stride
            elif extent != 1:
                axes.append((extent, stride))
        return Depth(*map(tuple, zip(*axes, strict=True)))

    @property
    def size(self) -> Dim:
        return d.product(self.extents)


@dataclass(frozen=True)
class Lookahead:
    """Memory to prefetch meanwhile: from `start`, `pace` elements for every two steps of the depth."""

    start: Buffer
    pace: Dim


def cycles_of_tile(machine: Machine, depth: Dim) -> Dim:
    return depth * (machine.tile_rows * machine.tile_vectors // 2) + 64


def multiply_tile(
    k: KernelBuilder,
    machine: Machine,
    rows: Sequence[Buffer],
    depth: Depth,
    panel: Buffer,
    ahead: Lookahead | None = None,
) -> list[list[Variable]]:
    """The products of the rows with a panel, as vectors for each row."""
    dtype = rows[0].dtype
    lanes, width = machine.lanes(dtype), machine.panel_width(dtype)
    sums = [[k.variable(const(0, dtype), lanes, "sum") for _ in range(machine.tile_vectors)] for _ in rows]
    cursor = ahead and k.variable(ahead.start.address(), hint="ahead")
    for number, (offset, step) in enumerate(_steps(k, depth)):
        if ahead and cursor and number % 2 == 0:
            k.prefetch(k.buffer_at(cursor.value, ahead.start.dtype), 0)
            k.assign(cursor, cursor.value + ahead.pace * ahead.start.dtype.bytes)
        right = [k.let(panel[step * width + start + d.lane(lanes)].cast(dtype)) for start in range(0, width, lanes)]
        for row, totals in zip(rows, sums, strict=True):
            left = k.variable(row[offset], lanes).value
            for column, total in zip(right, totals, strict=True):
                k.assign(total, fma(left, column, total.value))
    return sums


def _steps(k: KernelBuilder, depth: Depth) -> Iterator[tuple[Dim, Dim]]:
    """Unrolled loops over the depth. Yields each term's offset in a row, and its number."""
    *outer, run = depth.extents
    unroll = run.value if run.value and run.value <= _MAX_UNROLLED_RUN else _UNROLL
    with k.nest(outer) as position:

        def at(step: Dim) -> tuple[Dim, Dim]:
            return dot((*position, step), depth.strides), flatten((*position, step), depth.extents)

        with k.loop(0, run // unroll * unroll, unroll) as first:
            yield from (at(first + number) for number in range(unroll))
        if run % unroll != 0:
            with k.loop(run // unroll * unroll, run) as step:
                yield at(step)
