"""The innermost loop of a product: a tile of sums that stays in registers.

Each sum is one chain in the order of K, so the shape of a tile never changes a bit.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import fma
from ....compiler.ir.dims import Dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, const, make, pick
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer, Variable
from ...llvm.dots import Instruction
from .k_axes import KAxes, KStep
from .panels import Panel, Panels

if TYPE_CHECKING:
    from .row_tiles import RowTile


class TileShape(NamedTuple):
    mr: int
    vectors: int


@dataclass(frozen=True)
class Lookahead:
    """Memory to prefetch meanwhile: from `address`, `pace` bytes for each step along K."""

    address: Expr
    pace: Dim


@dataclass(frozen=True)
class MicroKernel:
    """Multiplies rows of `a` by columns of `b`. Narrow terms travel in 32-bit words, and `kr` of a column lie together.

    The first of `tiles` is the fastest, and the others are for where it would be mostly padding. Without an
    `instruction`, a step is a multiply-add. `rate` is its speed over that of float32. With `by_lane`, a factor may be
    one lane of a register, in place of a broadcast. Its sums may overflow if `b` uses more than `exact_bits`, or if
    they have more than `exact_terms`.

    The methods serve any instruction that works on vectors; one that does not replaces them.
    """

    a: DType
    b: DType
    accumulator: DType
    tiles: tuple[TileShape, ...]
    instruction: Instruction | None = None
    kr: int = 1
    rate: float = 1
    unroll: int = 12
    by_lane: bool = False
    exact_bits: int = 32
    exact_terms: float = math.inf

    def add(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.instruction is None:
            return fma(left, right, total)
        return make("instruction", total.dtype, (left, right, total), attr=self.instruction)

    def sums(
        self, k: KernelBuilder, rows: Sequence[Buffer], block: KAxes, panel: Panel, columns: Sequence[Dim],
        ahead: Lookahead | None,
    ) -> list[list[Expr]]:  # fmt: skip
        """For each row, its products with each vector of `columns`."""
        lanes = columns[0].width
        sums = [[k.variable(const(0, self.accumulator), lanes, "sum") for _ in columns] for _ in rows]
        prefetcher = Prefetcher(k, ahead, block)
        is_low = 2 * len(rows) <= self.tiles[0].mr
        interval = panel.steps_per_word * (1 if is_low else 2)
        for sources, steps in self.walk(k, rows, block, panel):
            lefts = _left_words(k, sources, [step.offset for step in steps], lanes if self.by_lane else 1)
            for number, (step, words) in enumerate(zip(steps, lefts, strict=True)):
                if number % interval == 0:
                    prefetcher.advance(min(interval, len(steps) - number))
                self._step(k, sums, words, [panel.read(step.number, vector) for vector in columns])
        return [[total.value for total in totals] for totals in sums]

    def _step(self, k: KernelBuilder, sums: list[list[Variable]], lefts: list[Expr], rights: list[Expr]) -> None:
        """Each operand is loaded where it is first needed, and the side that is held has the fewer registers."""
        load = functools.cache(lambda x: k.variable(x, sums[0][0].width).value)
        places = list(itertools.product(range(len(lefts)), range(len(rights))))
        if self.by_lane:
            places.sort(key=lambda place: place[1])
        else:
            rights = [k.let(right) for right in rights]
        for row, column in places:
            total = sums[row][column]
            k.assign(total, self.add(total.value, load(lefts[row]), load(rights[column])))

    def walk(
        self, k: KernelBuilder, rows: Sequence[Buffer], block: KAxes, panel: Panel
    ) -> Iterator[tuple[Sequence[Buffer], list[KStep]]]:
        """The loops along K: for each body, the rows to read and its steps."""
        if panel.steps_per_word > 1:
            return ((rows, steps) for steps in block.by_words(k, panel.steps_per_word))
        # A low tile waits on its sums or on memory, so unrolling it would only cost compile time.
        is_low = len(rows) < min(self.tiles[0].mr - 1, 5)
        return ((rows, steps) for steps in block.steps(k, 1 if is_low else self.unroll))

    # For an instruction that cannot take every constant byte as it is.

    def for_weights(self, large_pairs: float, run: int) -> MicroKernel | None:
        """The variant that suits weights of which `Operand` says this, with `run` terms in a run; or None."""
        return self

    def adapt(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From [panel, K, NR]: the weights to store, words to follow each panel, and words to follow all."""
        return weights, np.zeros((len(weights), 0), np.int32), np.zeros(0, np.int32)

    def words_after_panel(self, steps: Dim) -> Dim:
        return d.ZERO

    def correct(self, tile: RowTile, k_axes: KAxes, panels: Panels, number: Dim, result: Buffer) -> None:
        """Makes up for what `adapt` changed."""


class Prefetcher:
    def __init__(self, k: KernelBuilder, ahead: Lookahead | None, block: KAxes) -> None:
        self._k = k
        self._pace = ahead.pace if ahead else d.ZERO
        self._cursor = k.variable(ahead.address + block.first.number * self._pace, hint="ahead") if ahead else None

    def advance(self, steps: int) -> None:
        if self._cursor is not None:
            # Stepping from the buffer, which LLVM cannot see through, keeps it to one register.
            line = self._k.buffer_at(self._cursor.value, DType.u8)
            self._k.prefetch(line, 0)
            self._k.assign(self._cursor, line.address() + self._pace * steps)


def _left_words(k: KernelBuilder, rows: Sequence[Buffer], offsets: list[Dim], lanes: int) -> Iterator[list[Expr]]:
    """The rows' words at each offset. Where `lanes` of them are adjacent, they are the lanes of one load."""
    while offsets:
        first, *rest = offsets
        if lanes > 1 and rest[: lanes - 1] == [first + lane for lane in range(1, lanes)]:
            vectors = [k.let(row[first + d.lane(lanes)]) for row in rows]
            yield from ([pick([lane], vector) for vector in vectors] for lane in range(lanes))
            offsets = offsets[lanes:]
        else:
            yield [row[first] for row in rows]
            offsets = rest
