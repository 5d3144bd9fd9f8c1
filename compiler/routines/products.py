"""Matrix products inside routines.

Such a routine is traced twice: at once with the plain loops here, which define it for every target, and again with
the tiles of a target that has them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..ir.arithmetic import fma
from ..ir.dims import Dim, Index
from ..ir.graph import Value
from ..ir.indexing import flatten
from ..ir.primitives import Elements
from ..ir.scalars import Expr, const
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder, Lanes
from ..kernel.ir import Buffer
from .meanings import Meaning
from .tracing import LANES, routine


class Matrices(Protocol):
    """An operand [*batch, K, N], cut into panels of `nr` columns. They are best met by `mr` rows at a time."""

    mr: int
    nr: int

    def multiply(
        self, batch: Index, panel: Dim, count: Dim, row: Callable[[Dim], Buffer]
    ) -> Iterator[tuple[Dim, Lanes, Expr]]:
        """`row` finds one of `count` dense rows from its number. Yields that number, some columns, and their sums."""


Pack = Callable[[Elements], Matrices]


def dense(buffer: Buffer, type: TensorType) -> Elements:
    return Elements(type, lambda index: buffer[flatten(index, type.shape)])


@dataclass(frozen=True)
class Multiplying(Meaning):
    """`write(k, pack, *operands, *results)`, where `pack` makes `Matrices` of operands, outside any parallel loop.

    It takes their elements, which may be computed, as quantized weights are.
    """

    write: Callable[..., None]


def routine_with_products(
    meaning: Multiplying, operands: Sequence[Value], results: Sequence[TensorType]
) -> list[Value]:
    @functools.wraps(meaning.write)
    def plainly(k: KernelBuilder, *buffers: Buffer) -> None:
        meaning.write(k, functools.partial(_PlainMatrices, k), *buffers)

    return routine(plainly, operands, results, meaning)


@dataclass
class _PlainMatrices:
    k: KernelBuilder
    matrices: Elements
    mr: int = 1
    nr: int = LANES

    def multiply(
        self, batch: Index, panel: Dim, count: Dim, row: Callable[[Dim], Buffer]
    ) -> Iterator[tuple[Dim, Lanes, Expr]]:
        k, dtype = self.k, self.matrices.type.dtype.compute
        with k.loop(0, count) as number:
            left = row(number)
            for columns in k.vectors(self.matrices.shape[-1], self.nr, panel, 1):
                total = k.variable(const(0, dtype), columns.index.width, "sum")
                with k.loop(0, self.matrices.shape[-2]) as step:
                    right = self.matrices[*batch, step, columns.index]
                    k.assign(total, fma(left[step], columns.guard(right, 0), total.value))
                yield number, columns, total.value
