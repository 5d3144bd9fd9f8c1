"""Writes a tensor whose source is contiguous along another axis, by squares that are turned in registers."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import dims as d
from ..ir.dims import Dim
from ..ir.indexing import contiguous_axis
from ..ir.scalars import Expr, cost_of, find, pick
from ..ir.substitution import Substitution
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .loops import VIRTUAL_LANES, Axis

_SIDE = VIRTUAL_LANES
_SQUARES_PER_ITEM = 16
_CYCLES_OF_TURNING = 100


def crossing_axis(axes: Sequence[Axis], value: Expr) -> Axis | None:
    """The axis along which `value` reads, unless that is the last, or the squares would be mostly empty."""
    offsets = [load.dims[0] for load in find("load", value)]
    best = contiguous_axis(offsets, tuple(x.counter for x in axes), tuple(x.extent for x in axes))
    if best is None or best == len(axes) - 1 or min(axes[best].extent.high, axes[-1].extent.high) < _SIDE:
        return None
    return axes[best]


def write_by_squares(
    k: KernelBuilder, buffer: Buffer, offset: Dim, value: Expr, axes: Sequence[Axis], rows: Axis
) -> None:
    """Reads vectors along `rows`, and stores vectors along the last of `axes`."""
    *outer, columns = (axis for axis in axes if axis != rows)
    lane, squares = d.lane(_SIDE), d.ceildiv(columns.extent, _SIDE)
    grid = [*(axis.extent for axis in outer), d.ceildiv(squares, _SQUARES_PER_ITEM), d.ceildiv(rows.extent, _SIDE)]
    cycles = d.minimum(squares, _SQUARES_PER_ITEM) * (_SIDE * cost_of(value) + _CYCLES_OF_TURNING)
    with k.parallel(d.product(grid), cycles) as item:
        *position, stretch, band = k.locate(item, grid)
        counters = {axis.counter: i for axis, i in zip(outer, position, strict=True)}
        square = k.local("square", value.dtype, _SIDE * _SIDE)
        with k.loop(stretch * _SQUARES_PER_ITEM, d.minimum((stretch + 1) * _SQUARES_PER_ITEM, squares)) as which:
            for lanes in k.vectors(rows.extent, _SIDE, band, 1):
                with k.loop(which * _SIDE, d.minimum((which + 1) * _SIDE, columns.extent)) as column:
                    here = Substitution(counters | {rows.counter: lanes.index, columns.counter: column})
                    k.store(square, (column - which * _SIDE) * _SIDE + lane, lanes.guard(here.expr(value), 0))
            _turn(k, square)
            for lanes in k.vectors(columns.extent, _SIDE, which, 1):
                with k.loop(band * _SIDE, d.minimum((band + 1) * _SIDE, rows.extent)) as row:
                    here = Substitution(counters | {rows.counter: row, columns.counter: lanes.index})
                    k.store(buffer, here.dim(offset), square[(row - band * _SIDE) * _SIDE + lane], lanes.mask)


def _turn(k: KernelBuilder, square: Buffer) -> None:
    """Transposes in place. Each riffle of the two halves moves one bit of the row's number into the column's."""
    lane, half = d.lane(_SIDE), _SIDE // 2
    riffles = [[side * _SIDE + first + n for n in range(half) for side in (0, 1)] for first in (0, half)]
    lines = [k.let(square[row * _SIDE + lane]) for row in range(_SIDE)]
    for _ in range(half.bit_length()):
        lines = [k.let(pick(order, a, b)) for a, b in zip(lines[:half], lines[half:], strict=True) for order in riffles]
    for row, line in enumerate(lines):
        k.store(square, row * _SIDE + lane, line)
