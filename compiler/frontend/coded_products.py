"""Products with weights that stay packed as codes of a few bits, and are widened in registers.

A code is masked where it lies in its word, which multiplies it by a power of two; the other operand is divided by
that beforehand. Codes are summed a block at a time, and each block's zero point and scale apply to its sum.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.arithmetic import fma
from ..ir.dims import Dim, Index
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.indexing import unflatten
from ..ir.primitives import Elements
from ..ir.routines import routine
from ..ir.scalars import Expr, const, when
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .tiles import LANES, PANEL, row_tiles

_BAND = 64
_AHEAD = 512


def multiply_codes(a: Value, codes: np.ndarray, bits: int, scales: np.ndarray, zero_points: np.ndarray) -> Value:
    """[rows, columns] from float32 [rows, depth].

    `codes` are bytes [columns, blocks, any], with the first code in the lowest bits. `scales` are [columns, blocks],
    and so are `zero_points`, unless they are one number.
    """
    (columns, blocks, block_bytes), rows, per_word = codes.shape, a.shape[0], 32 // bits
    words, size = block_bytes // 4, block_bytes * 8 // bits
    # The last code of a word is shifted down instead, since its top bit would be a sign.
    factors = np.tile([*(0.5 ** (bits * n) for n in range(per_word - 1)), 1], words)

    def padded(index: Index, x: Elements) -> Expr:
        position = index[1] * size + index[2]
        return when(d.less(position, a.shape[1]), x[index[0], position], 0)

    by_block = t.generate(DType.f32, (rows, blocks, size), padded, a)
    lefts = by_block * t.constant(factors, DType.f32), t.reduce("add", by_block, [2])
    is_shared = zero_points.size == 1
    rights = np.ascontiguousarray(codes).view("<u4"), scales, zero_points.reshape(1, 1) if is_shared else zero_points

    def coded_matmul(
        k: KernelBuilder, left: Buffer, left_sums: Buffer, right: Buffer, scale: Buffer, zero: Buffer, result: Buffer
    ) -> None:
        def code(word: Expr, number: int) -> Expr:
            is_last = number == per_word - 1
            field = word >> 32 - bits if is_last else word & (1 << bits) - 1 << bits * number
            return k.let(field.cast(DType.i32).cast(DType.f32))

        def tile(panel: Dim, tile_rows: Sequence[Dim], offsets: Sequence[Dim]) -> None:
            totals = [[k.variable(const(0, DType.f32), LANES, "total") for _ in tile_rows] for _ in offsets]
            starts = [k.pointer(left, row * blocks * size) for row in tile_rows]
            with k.loop(0, blocks) as block:
                sums = [[k.variable(const(0, DType.f32), LANES, "sum") for _ in tile_rows] for _ in offsets]
                with k.loop(0, words) as position:
                    line = ((panel * blocks + block) * words + position) * PANEL
                    for offset, partial in zip(offsets, sums, strict=True):
                        k.prefetch(right, line + offset - d.lane(LANES) + _AHEAD)
                        word = k.let(right[line + offset])
                        for number in range(per_word):
                            weight, step = code(word, number), block * size + position * per_word + number
                            for start, total in zip(starts, partial, strict=True):
                                k.assign(total, fma(start[step], weight, total.value))
                for offset, partial, whole in zip(offsets, sums, totals, strict=True):
                    at = (panel * blocks + block) * PANEL + offset
                    factor = k.let(scale[at].cast(DType.f32))
                    shift = k.let(-(const(zero_points.item(), DType.f32) if is_shared else zero[at].cast(DType.f32)))
                    for row, part, total in zip(tile_rows, partial, whole, strict=True):
                        k.assign(
                            total, fma(fma(shift, left_sums[row * blocks + block], part.value), factor, total.value)
                        )
            for offset, whole in zip(offsets, totals, strict=True):
                column = panel * PANEL + offset
                for row, total in zip(tile_rows, whole, strict=True):
                    k.store(
                        result, row * columns + column, total.value, d.less(column, columns) if columns % PANEL else 1
                    )

        grid = [d.ceildiv(rows, _BAND), d.ceildiv(columns, PANEL)]
        with k.parallel(d.product(grid), d.minimum(rows, _BAND) * blocks * size * PANEL // 16) as item:
            band, panel = (k.bind(i) for i in unflatten(item, grid))
            for tile_rows, offsets in row_tiles(k, band * _BAND, d.minimum((band + 1) * _BAND, rows), PANEL, rows):
                tile(panel, tile_rows, offsets)

    result = TensorType(DType.f32, (rows, d.dim(columns)))
    return routine(coded_matmul, [*lefts, *(t.constant(_as_panels(x)) for x in rights)], [result])[0]


def _as_panels(by_column: np.ndarray) -> np.ndarray:
    """[panels, any, PANEL] from [columns, any]."""
    padded = np.pad(by_column.reshape(len(by_column), -1), [(0, -len(by_column) % PANEL), (0, 0)])
    return padded.reshape(-1, PANEL, padded.shape[1]).swapaxes(1, 2)
