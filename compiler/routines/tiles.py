"""Tiles for the matrix products inside imperative kernels, which are traced before any machine is known.

Each sum is one chain of fused multiply-adds in the order of the depth, so a tile's shape never changes a bit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.arithmetic import fma
from ..ir.dims import Dim
from ..ir.folding import known
from ..ir.graph import Value
from ..ir.indexing import replaced
from ..ir.scalars import Expr, const
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .tracing import LANES

# A tile is this many rows by one vector, or one row by about this many vectors: a panel.
TILE = 4
PANEL = TILE * LANES
_UNROLL = 4


def padded_to(x: Value, axis: int, multiple: int) -> Value:
    """With zeros after the end of an axis."""
    shape = replaced(x.shape, axis, -x.shape[axis] % multiple)
    # Folding never inflates a constant, so constant weights need their padding spelt out.
    is_spelt = known(x) is not None
    zeros = t.constant(np.zeros([*map(int, shape)]), x.dtype) if is_spelt else t.full(shape, 0, x.dtype)
    return t.concat([x, zeros], axis)


def row_tiles(k: KernelBuilder, first: Dim, end: Dim, width: int, most: Dim) -> Iterator[tuple[list[Dim], list[Dim]]]:
    """Covers the rows from `first` to `end`, which are at `most` so many. Yields a tile's rows and its vectors."""
    rest, lane = first, d.lane(LANES)
    if most.high >= TILE - 1:
        # A tile that lacks one row repeats its last, which costs less than reading the weights for each.
        rest = k.bind(d.minimum(end + 1 - (end + 1 - first) % TILE, end))
        with k.loop(0, width, LANES) as column, k.loop(first, rest, TILE) as row:
            last = k.bind(d.minimum(row + TILE, end) - 1)
            yield [*(row + number for number in range(TILE - 1)), last], [column + lane]
    with k.loop(rest, end) as row:
        yield [row], [column + lane for column in range(0, width, LANES)]


def multiply(
    k: KernelBuilder, rows: Sequence[Buffer], columns: Sequence[Dim], depth: Dim, right: Callable[[Dim, Dim], Expr]
) -> Iterator[tuple[int, Dim, Expr]]:
    """Yields each sum, after its row's number and its columns. `right` takes a position in the depth and columns."""
    sums = [[k.variable(const(0, row.dtype), LANES, "sum") for _ in columns] for row in rows]
    for position in _unrolled(k, depth):
        vectors = [k.let(right(position, column)) for column in columns]
        for row, totals in zip(rows, sums, strict=True):
            element = k.let(row[position])
            for vector, total in zip(vectors, totals, strict=True):
                k.assign(total, fma(element, vector, total.value))
    for number, totals in enumerate(sums):
        yield from ((number, column, total.value) for column, total in zip(columns, totals, strict=True))


def _unrolled(k: KernelBuilder, count: Dim) -> Iterator[Dim]:
    whole = count // _UNROLL * _UNROLL
    with k.loop(0, whole, _UNROLL) as first:
        yield from (first + number for number in range(_UNROLL))
    with k.loop(whole, count) as last:
        yield last
