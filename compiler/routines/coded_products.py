"""Products with weights that stay packed as codes of a few bits, and are widened in registers.

A code is masked where it lies in its word, which multiplies it by a power of two; the other operand is divided by
that beforehand. Codes are summed a block at a time, and each block's zero point and scale apply to its sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.arithmetic import fma
from ..ir.builder import append
from ..ir.dims import Dim, Index
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.indexing import unflatten
from ..ir.primitives import Elements
from ..ir.scalars import Expr, const, when
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Variable
from .tiles import PANEL, row_tiles
from .tracing import LANES, Routine

_BAND = 64
_PREFETCHED_WORDS = 512


def multiply_packed(a: Value, codes: np.ndarray, bits: int, scales: np.ndarray, zero_points: np.ndarray) -> Value:
    """[rows, columns] from float32 [rows, depth].

    `codes` are bytes [columns, blocks, any], with the first code in the lowest bits. `scales` are [columns, blocks],
    and so are `zero_points`, unless they are one number.
    """
    columns, blocks, block_bytes = codes.shape
    shared_zero = float(zero_points.item()) if zero_points.size == 1 else None
    product = _Product(a.shape[0], columns, blocks, block_bytes // 4, bits, shared_zero)
    # The last code of a word is shifted down instead, since its top bit would be a sign.
    factors = np.tile([*(0.5 ** (bits * n) for n in range(product.per_word - 1)), 1], product.words)

    def padded(index: Index, x: Elements) -> Expr:
        position = index[1] * product.block_size + index[2]
        return when(d.less(position, a.shape[1]), x[index[0], position], 0)

    by_block = t.generate(DType.f32, (product.rows, blocks, product.block_size), padded, a)
    rights = np.ascontiguousarray(codes).view("<u4"), scales, np.atleast_2d(zero_points)
    operands = [by_block * t.constant(factors, DType.f32), t.reduce("add", by_block, [2])]
    operands += (t.constant(_as_panels(x)) for x in rights)
    return append(_routine(product, tuple(x.dtype for x in operands)), *operands).output


def _as_panels(by_column: np.ndarray) -> np.ndarray:
    """[panels, any, PANEL] from [columns, any]."""
    padded = np.pad(by_column.reshape(len(by_column), -1), [(0, -len(by_column) % PANEL), (0, 0)])
    return padded.reshape(-1, PANEL, padded.shape[1]).swapaxes(1, 2)


@dataclass(frozen=True)
class _Product:
    """All that the kernel depends on. A block of one column has `words` words."""

    rows: Dim
    columns: int
    blocks: int
    words: int
    bits: int
    shared_zero: float | None

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def block_size(self) -> int:
        return self.words * self.per_word

    def code(self, word: Expr, number: int) -> Expr:
        is_last = number == self.per_word - 1
        field = word >> (32 - self.bits) if is_last else word & ((2**self.bits - 1) << (self.bits * number))
        return field.cast(DType.i32).cast(DType.f32)


@lru_cache(maxsize=32)
def _routine(p: _Product, dtypes: tuple[DType, ...]) -> Routine:
    """Cached, so that the layers of a model share their code."""
    k = KernelBuilder("coded_matmul")
    left, left_sums, right, scales, zeros = (k.parameter("in", dtype) for dtype in dtypes)
    result, lane = k.parameter("out", DType.f32), d.lane(LANES)

    def tile(panel: Dim, rows: Sequence[Dim], vectors: Sequence[Dim]) -> None:
        def accumulators() -> list[list[Variable]]:
            return [[k.variable(const(0, DType.f32), LANES, "sum") for _ in rows] for _ in vectors]

        totals, starts = accumulators(), [k.pointer(left, row * p.blocks * p.block_size) for row in rows]
        with k.loop(0, p.blocks) as block:
            sums, number = accumulators(), panel * p.blocks + block
            with k.loop(0, p.words) as position:
                for vector, partial in zip(vectors, sums, strict=True):
                    offset = (number * p.words + position) * PANEL + vector
                    k.prefetch(right, offset - lane + _PREFETCHED_WORDS)
                    word = k.let(right[offset])
                    for field in range(p.per_word):
                        weight = k.let(p.code(word, field))
                        step = (block * p.words + position) * p.per_word + field
                        for start, part in zip(starts, partial, strict=True):
                            k.assign(part, fma(start[step], weight, part.value))
            for vector, partial, whole in zip(vectors, sums, totals, strict=True):
                at = number * PANEL + vector
                scale = k.let(scales[at].cast(DType.f32))
                zero = zeros[at].cast(DType.f32) if p.shared_zero is None else const(p.shared_zero, DType.f32)
                shift = k.let(-zero)
                for row, part, total in zip(rows, partial, whole, strict=True):
                    k.assign(total, fma(fma(shift, left_sums[row * p.blocks + block], part.value), scale, total.value))
        for vector, whole in zip(vectors, totals, strict=True):
            column = panel * PANEL + vector
            for row, total in zip(rows, whole, strict=True):
                mask = d.less(column, p.columns) if p.columns % PANEL else 1
                k.store(result, row * p.columns + column, total.value, mask)

    grid = [d.ceildiv(p.rows, _BAND), d.ceildiv(p.columns, PANEL)]
    with k.parallel(d.product(grid), d.minimum(p.rows, _BAND) * p.blocks * p.block_size * PANEL // 16) as item:
        band, panel = (k.bind(i) for i in unflatten(item, grid))
        for rows, vectors in row_tiles(k, band * _BAND, d.minimum((band + 1) * _BAND, p.rows), PANEL, p.rows):
            tile(panel, rows, vectors)
    return Routine(k.finish(), (TensorType(DType.f32, (p.rows, d.dim(p.columns))),))
