"""Arm's matrix instructions: a register holds the sums of two rows by two columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .....compiler.ir import dims as d
from .....compiler.ir.dims import Dim
from .....compiler.ir.dtypes import DType
from .....compiler.ir.scalars import Expr, const, pick
from .....compiler.kernel.builder import KernelBuilder
from .....compiler.kernel.ir import Buffer
from ....llvm.dots import intrinsic
from ..k_axes import KAxes
from ..microkernel import Lookahead, MicroKernel, Prefetcher
from ..panels import Panel
from .neon import AARCH64_INTEGER_TILES

# Of two neighbouring registers, the lanes that belong to the first row and to the second.
_LANES_OF_ROWS = (0, 1, 4, 5), (2, 3, 6, 7)


@dataclass(frozen=True)
class _Mmla(MicroKernel):
    """It takes two steps at once, so a panel has each column's two words side by side."""

    def sums(
        self, k: KernelBuilder, rows: Sequence[Buffer], block: KAxes, panel: Panel, columns: Sequence[Dim],
        ahead: Lookahead | None,
    ) -> list[list[Expr]]:  # fmt: skip
        couples = list(zip(rows[::2], [*rows[1::2], rows[-1]], strict=False))
        sums = [[k.variable(const(0, self.accumulator), 4, "sum") for _ in range(2 * len(columns))] for _ in couples]
        prefetcher, first_column = Prefetcher(k, ahead, block), columns[0] - d.lane(4)
        for step, _ in block.by_words(k, 2):
            prefetcher.advance(2)
            lefts = [k.let(pick(range(4), *(row[step.offset + d.lane(2)] for row in couple))) for couple in couples]
            for number, totals in enumerate(zip(*sums, strict=True)):
                right = k.let(panel.read(step.number, 2 * first_column + 4 * number + d.lane(4)))
                for total, left in zip(totals, lefts, strict=True):
                    k.assign(total, self.add(total.value, left, right))
        by_row = [
            [pick(lanes, a.value, b.value) for a, b in zip(totals[::2], totals[1::2], strict=True)]
            for totals in sums
            for lanes in _LANES_OF_ROWS
        ]
        return by_row[: len(rows)]


USMMLA = _Mmla(
    DType.u8, DType.i8, DType.i32, AARCH64_INTEGER_TILES,
    intrinsic("usmmla", "aarch64.neon.usmmla.v4i32.v16i8", DType.u8, DType.i8), kr=8, rate=8,
)  # fmt: skip
BFMMLA = _Mmla(
    DType.bf16, DType.bf16, DType.f32, AARCH64_INTEGER_TILES,
    intrinsic("bfmmla", "aarch64.neon.bfmmla", DType.bf16, DType.bf16), kr=4, rate=3,
)  # fmt: skip
