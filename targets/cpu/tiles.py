"""The innermost part of a matrix product: a tile of sums that stays in registers.

Each sum is one chain of fused multiply-adds in the order of the depth, whatever the tile's shape.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim, Shape, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import dot, flatten
from ...compiler.ir.scalars import Expr, const, make, pick
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer, Variable
from .machines import Machine
from .panels import Panel

_UNROLL = 4
_MAX_UNROLLED_STEPS = 12
_MAX_ROWS = 8  # Each takes a register for its address.


@dataclass(frozen=True)
class Depth:
    """Where the terms of a sum lie in the left operand, from the start of a row. An element holds `terms` of them."""

    extents: Shape
    strides: Shape
    terms: int = 1

    @staticmethod
    def of(extents: Shape, strides: Shape, terms: int = 1) -> Depth:
        """With axes joined where they are adjacent in memory."""
        axes = [(dim(1), dim(1))]
        for extent, stride in zip(extents, strides, strict=True):
            if axes[-1][0] == 1 or axes[-1][1] == extent * stride:
                axes[-1] = axes[-1][0] * extent, stride
            elif extent != 1:
                axes.append((extent, stride))
        return Depth(tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes), terms)

    @property
    def size(self) -> Dim:
        return d.product(self.extents)

    def add(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.terms == 1:
            return fma(left, right, total)
        return total + make("pair_dot" if self.terms == 2 else "quad_dot", DType.i32, (left, right))


@dataclass(frozen=True)
class Lookahead:
    """Memory to prefetch meanwhile: from `address`, `pace` bytes for each step of the depth."""

    address: Expr
    pace: Dim


def tiled_for(machine: Machine, columns: Dim, dtype: DType) -> Machine:
    """With the same number of sums in another shape, where that spares much padding."""
    if columns.value is None:
        return machine
    sums, most_rows = machine.tile_rows * machine.tile_vectors, max(machine.tile_rows, _MAX_ROWS)
    others = [replace(machine, tile_rows=min(sums // n, most_rows), tile_vectors=n) for n in (1, 2, 3)]

    def cost(choice: Machine) -> float:
        return int(d.round_up(columns, choice.panel_width(dtype))) * (
            1 if choice is machine else 1.6 if choice.tile_vectors == 1 else 1.1
        )

    return min([machine, *others], key=cost)


def cycles_of_tile(machine: Machine, depth: Dim) -> Dim:
    return depth * (machine.tile_rows * machine.tile_vectors // 2) + 64


def multiply_tile(
    k: KernelBuilder, machine: Machine, rows: Sequence[Buffer], depth: Depth, panel: Panel, ahead: Lookahead | None
) -> list[list[Variable]]:
    """The products of the rows with a panel, as vectors for each row."""
    dtype = rows[0].dtype
    lanes, width = machine.lanes(dtype), machine.panel_width(dtype)
    sums = [[k.variable(const(0, dtype), lanes, "sum") for _ in range(machine.tile_vectors)] for _ in rows]
    cursor = k.variable(ahead.address, hint="ahead") if ahead else None
    interval = 1 if 2 * len(rows) <= machine.tile_rows else 2
    # A low tile waits on its sums or on memory, so unrolling it would only cost compile time. Of unrolled
    # integer products, LLVM would reorder the sums and run out of registers.
    is_rolled = len(rows) < machine.tile_rows - 1 or depth.terms > 1
    for steps in _unrolled(
        k, depth, 1 if is_rolled else _UNROLL if machine.multiplies_by_lane else _MAX_UNROLLED_STEPS
    ):
        terms = _terms(k, rows, [offset for offset, _ in steps], lanes if machine.multiplies_by_lane else 1)
        for number, ((_, step), lefts) in enumerate(zip(steps, terms, strict=True)):
            if ahead and cursor and number % interval == 0:
                # Stepping from the buffer, which LLVM cannot see through, keeps it to one register.
                k.prefetch(line := k.buffer_at(cursor.value, DType.u8), 0)
                k.assign(cursor, line.address() + ahead.pace * min(interval, len(steps) - number))
            columns = [panel.read(step, start + d.lane(lanes)) for start in range(0, width, lanes)]
            # Each operand is loaded where it is first needed, and the side that is held has the fewer registers.
            load = functools.cache(lambda x: k.variable(x, lanes).value)
            places = list(itertools.product(range(len(rows)), range(len(columns))))
            if machine.multiplies_by_lane:
                places.sort(key=lambda place: place[1])
            else:
                columns = [k.let(column) for column in columns]
            for row, column in places:
                total, left, right = sums[row][column], load(lefts[row]), load(columns[column])
                k.assign(total, depth.add(total.value, left, right))
    return sums


def _terms(k: KernelBuilder, rows: Sequence[Buffer], offsets: list[Dim], lanes: int) -> Iterator[list[Expr]]:
    """The rows' elements at each offset. Where `lanes` of them are adjacent, they are the lanes of one load."""
    while offsets:
        first, *rest = offsets
        if lanes > 1 and rest[: lanes - 1] == [first + lane for lane in range(1, lanes)]:
            vectors = [k.let(row[first + d.lane(lanes)]) for row in rows]
            yield from ([pick(vector, lane) for vector in vectors] for lane in range(lanes))
            offsets = offsets[lanes:]
        else:
            yield [row[first] for row in rows]
            offsets = rest


def _unrolled(k: KernelBuilder, depth: Depth, most_steps: int) -> Iterator[list[tuple[Dim, Dim]]]:
    """Loops over the depth. Yields the steps of each body: a term's offset in a row, and its number."""
    extents = depth.extents

    def at(*index: Dim | int) -> tuple[Dim, Dim]:
        return dot(index, depth.strides), flatten(index, extents)

    if most_steps == 1:
        with k.nest(extents) as position:
            yield [at(*position)]
        return
    split = next(n for n in range(len(extents) + 1) if 0 < (d.product(extents[n:]).value or 0) <= most_steps)
    if split < len(extents):
        with k.nest(extents[:split]) as position:
            yield [at(*position, *inner) for inner in itertools.product(*(range(int(n)) for n in extents[split:]))]
        return
    *outer, run = extents
    with k.nest(outer) as position:
        with k.loop(0, run // _UNROLL) as block:
            yield [at(*position, block * _UNROLL + number) for number in range(_UNROLL)]
        if run % _UNROLL != 0:
            with k.loop(run // _UNROLL * _UNROLL, run) as step:
                yield [at(*position, step)]
