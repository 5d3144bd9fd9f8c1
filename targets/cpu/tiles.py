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
from ...compiler.ir.scalars import Dot, Expr, add_dot, const, pick
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer, Variable
from .machines import Machine
from .panels import Panel

_UNROLL = 4
_MAX_UNROLLED_STEPS = 12
_MAX_ROWS = 8

# The rows to read, and for each step a term's offset in a row, and its number.
Body = tuple[Sequence[Buffer], list[tuple[Dim, Dim]]]


@dataclass(frozen=True)
class Depth:
    """Where the terms of a sum lie in a row of the left operand. With a `dot`, an element holds several."""

    extents: Shape
    strides: Shape
    dot: Dot | None = None

    @staticmethod
    def of(extents: Shape, strides: Shape, dot: Dot | None = None) -> Depth:
        """With axes joined where they are adjacent in memory."""
        axes = [(dim(1), dim(1))]
        for extent, stride in zip(extents, strides, strict=True):
            if axes[-1][0] == 1 or axes[-1][1] == extent * stride:
                axes[-1] = axes[-1][0] * extent, stride
            elif extent != 1:
                axes.append((extent, stride))
        return Depth(tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes), dot)

    @property
    def size(self) -> Dim:
        return d.product(self.extents)

    def add(self, total: Expr, left: Expr, right: Expr) -> Expr:
        return add_dot(self.dot, left, right, total) if self.dot else fma(left, right, total)

    def walk(self, k: KernelBuilder, rows: Sequence[Buffer], most_steps: int) -> Iterator[Body]:
        """Loops over it, with up to `most_steps` in one body."""
        return ((rows, steps) for steps in _unrolled(k, self, most_steps))


@dataclass(frozen=True)
class Lookahead:
    """Memory to prefetch meanwhile: from `address`, `pace` bytes for each step of the depth."""

    address: Expr
    pace: Dim


def tiled_for(machine: Machine, columns: Dim, dtype: DType) -> Machine:
    """With the same number of sums in another shape, where that spares much padding."""
    if dtype is DType.i32 and machine.multiplies_by_lane and not machine.byte_dot:
        machine = replace(machine, tile_rows=4)  # Parting the pairs takes registers.
    if columns.value is None:
        return machine

    def rows(vectors: int) -> int:
        # Each row takes a register for its address, and x86 has few. An integer product waits in one of its own.
        most = max(machine.tile_rows, _MAX_ROWS - (vectors > 1 and not machine.multiplies_by_lane))
        return min(machine.tile_rows * machine.tile_vectors // vectors, most) - (dtype is DType.i32 and vectors == 3)

    def cost(choice: Machine) -> float:
        slowdown = 1 if choice is machine else 1.6 if choice.tile_vectors == 1 else 1.1
        return int(d.round_up(columns, choice.panel_width(dtype))) * slowdown

    return min([machine, *(replace(machine, tile_rows=rows(n), tile_vectors=n) for n in (1, 2, 3))], key=cost)


def cycles_of_tile(machine: Machine, depth: Dim) -> Dim:
    return depth * (machine.tile_rows * machine.tile_vectors // 2) + 64


def multiply_tile(
    k: KernelBuilder, machine: Machine, rows: Sequence[Buffer], depth: Depth, panel: Panel, ahead: Lookahead | None
) -> list[list[Variable]]:
    """The products of the rows with a panel, as vectors for each row."""
    if depth.dot is Dot.OCTETS:
        return _multiply_octets(k, machine, rows, depth, panel, ahead)
    dtype = rows[0].dtype
    lanes, width = machine.lanes(dtype), machine.panel_width(dtype)
    sums = [[k.variable(const(0, dtype), lanes, "sum") for _ in range(machine.tile_vectors)] for _ in rows]
    cursor = k.variable(ahead.address, hint="ahead") if ahead else None
    interval = 1 if 2 * len(rows) <= machine.tile_rows else 2
    # A low tile waits on its sums or on memory, so unrolling it would only cost compile time. Where a dot
    # takes several instructions, LLVM would reorder them and run out of registers.
    is_rolled = len(rows) < machine.tile_rows - 1 or depth.dot in (Dot.PAIRS, Dot.SMALL_QUADS)
    most_steps = 1 if is_rolled else _UNROLL if machine.multiplies_by_lane else _MAX_UNROLLED_STEPS
    for sources, steps in depth.walk(k, rows, most_steps):
        terms = _terms(k, sources, [offset for offset, _ in steps], lanes if machine.multiplies_by_lane else 1)
        for number, ((_, step), lefts) in enumerate(zip(steps, terms, strict=True)):
            if ahead and cursor and number % interval == 0:
                _look_ahead(k, cursor, ahead.pace * min(interval, len(steps) - number))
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


def _multiply_octets(
    k: KernelBuilder, machine: Machine, rows: Sequence[Buffer], depth: Depth, panel: Panel, ahead: Lookahead | None
) -> list[list[Variable]]:
    """A register holds the sums of two rows by two columns. A panel has each column's two words side by side."""
    couples = list(zip(rows[::2], [*rows[1::2], rows[-1]], strict=False))
    sums = [[k.variable(const(0, DType.i32), 4, "sum") for _ in range(2 * machine.tile_vectors)] for _ in couples]
    cursor = k.variable(ahead.address, hint="ahead") if ahead else None
    with k.nest((*depth.extents[:-1], depth.extents[-1] // 2)) as (*outer, octet):
        offset, step = dot((*outer, 2 * octet), depth.strides), flatten((*outer, 2 * octet), depth.extents)
        if ahead and cursor:
            _look_ahead(k, cursor, 2 * ahead.pace)
        lefts = [k.let(pick(range(4), *(row[offset + d.lane(2)] for row in couple))) for couple in couples]
        for number, totals in enumerate(zip(*sums, strict=True)):
            right = k.let(panel.read(step, 4 * number + d.lane(4)))
            for total, left in zip(totals, lefts, strict=True):
                k.assign(total, depth.add(total.value, left, right))
    return [
        [k.variable(pick(lanes, a.value, b.value)) for a, b in zip(totals[::2], totals[1::2], strict=True)]
        for totals, lanes in itertools.islice(itertools.product(sums, [(0, 1, 4, 5), (2, 3, 6, 7)]), len(rows))
    ]


def _look_ahead(k: KernelBuilder, cursor: Variable, pace: Dim) -> None:
    # Stepping from the buffer, which LLVM cannot see through, keeps it to one register.
    k.prefetch(line := k.buffer_at(cursor.value, DType.u8), 0)
    k.assign(cursor, line.address() + pace)


def _terms(k: KernelBuilder, rows: Sequence[Buffer], offsets: list[Dim], lanes: int) -> Iterator[list[Expr]]:
    """The rows' elements at each offset. Where `lanes` of them are adjacent, they are the lanes of one load."""
    while offsets:
        first, *rest = offsets
        if lanes > 1 and rest[: lanes - 1] == [first + lane for lane in range(1, lanes)]:
            vectors = [k.let(row[first + d.lane(lanes)]) for row in rows]
            yield from ([pick([lane], vector) for vector in vectors] for lane in range(lanes))
            offsets = offsets[lanes:]
        else:
            yield [row[first] for row in rows]
            offsets = rest


def _unrolled(k: KernelBuilder, depth: Depth, most_steps: int) -> Iterator[list[tuple[Dim, Dim]]]:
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
