"""Cortex-M's products of signed bytes. Both instructions work along K, so each sum is a scalar in a core register.

A row is bytes. A step of a panel is `kr` bytes for each column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .....compiler.ir import dims as d
from .....compiler.ir.dims import Dim
from .....compiler.ir.dtypes import DType
from .....compiler.ir.scalars import Expr, const, make, pick
from .....compiler.kernel.builder import KernelBuilder
from .....compiler.kernel.ir import Buffer
from ....llvm.dots import Instruction
from ....llvm.instructions import lane_of
from ....llvm.text import Body, Operand, literal
from ..k_axes import KAxes
from ..microkernel import Lookahead, MicroKernel
from ..panels import Panel
from .fma import multiply_adds, tiles_of


def _on_words(name: str) -> Instruction:
    return Instruction(name, lambda body, *words: Operand(body.intrinsic(f"arm.{name}", "i32", *words), DType.i32))


def _fenced(body: Body, x: Operand) -> Operand:
    return body.value(f'call i32 asm sideeffect "", "=r,0"({x})', DType.i32)


_SXTB16 = _on_words("sxtb16")
# Nothing moves across it. LLVM would start the next step's loads early, and run out of registers.
_FENCE = Instruction("fence", _fenced)


def _halves(k: KernelBuilder, word: Expr) -> list[Expr]:
    """Its even bytes and its odd bytes, each pair widened to two 16-bit terms. The rotation is free."""
    bits = k.let(word).bitcast(DType.u32)
    rotated = bits >> 8 | bits << 24
    return [k.let(make("instruction", DType.i32, (x,), attr=_SXTB16)) for x in (bits, rotated)]


@dataclass(frozen=True)
class _Smlad(MicroKernel):
    def sums(
        self, k: KernelBuilder, rows: Sequence[Buffer], block: KAxes, panel: Panel, columns: Sequence[Dim],
        ahead: Lookahead | None,
    ) -> list[list[Expr]]:  # fmt: skip
        sums = [[k.variable(const(0, DType.i32), hint="sum") for _ in columns] for _ in rows]
        left_words = [k.buffer_at(row.address(), DType.i32) for row in rows]
        panel_words = k.buffer_at(panel.start.address(), DType.i32)
        for steps in block.steps(k, self.unroll):
            right_words = k.pointer(panel_words, steps[0].number * len(columns))
            for position, step in enumerate(steps):
                lefts = [_halves(k, row[step.number]) for row in left_words]
                for number, column in enumerate(columns):
                    rights = _halves(k, right_words[position * len(columns) + column])
                    for totals, halves in zip(sums, lefts, strict=True):
                        for left, right in zip(halves, rights, strict=True):
                            k.assign(totals[number], self.add(totals[number].value, left, right))
                        k.assign(totals[number], make("instruction", DType.i32, (totals[number].value,), attr=_FENCE))
        return [[total.value for total in totals] for totals in sums]


def _vmladava(body: Body, left: Operand, right: Operand, totals: Operand) -> Operand:
    is_unsigned = subtracts = exchanges = literal(0, DType.i32)
    total = lane_of(body, totals, literal(0))
    name = body.intrinsic("arm.mve.vmldava.v16i8", "i32", is_unsigned, subtracts, exchanges, total, left, right)
    return Operand(name, DType.i32)


@dataclass(frozen=True)
class _Vmladava(MicroKernel):
    def sums(
        self, k: KernelBuilder, rows: Sequence[Buffer], block: KAxes, panel: Panel, columns: Sequence[Dim],
        ahead: Lookahead | None,
    ) -> list[list[Expr]]:  # fmt: skip
        sums = [[k.variable(const(0, DType.i32), hint="sum") for _ in columns] for _ in rows]
        lane = d.lane(self.kr)
        for steps in block.steps(k, self.unroll):
            for step in steps:
                lefts = [k.let(row[step.offset + lane]) for row in rows]
                for number, column in enumerate(columns):
                    right = k.let(panel.read(step.number, column * self.kr + lane))
                    for totals, left in zip(sums, lefts, strict=True):
                        k.assign(totals[number], pick([0], self.add(totals[number].value, left, right)))
        return [[total.value for total in totals] for totals in sums]


def _plain(rows: int, vectors: int) -> tuple[MicroKernel, ...]:
    """Flash is dear, so they are unrolled little."""
    return tuple(replace(x, unroll=4) for x in multiply_adds(tiles_of((rows, vectors), (1, 4))))


# The second tile is for a single row.
_TILES = tiles_of((2, 2), (1, 4))
_SMLAD = _Smlad(DType.i8, DType.i8, DType.i32, _TILES, _on_words("smlad"), kr=4, rate=2, unroll=4)
_VMLADAVA = _Vmladava(
    DType.i8, DType.i8, DType.i32, _TILES, Instruction("vmladava.s8", _vmladava), kr=16, rate=4, unroll=4
)

DSP = (*_plain(2, 4), _SMLAD)
HELIUM = (*_plain(2, 2), _VMLADAVA)
