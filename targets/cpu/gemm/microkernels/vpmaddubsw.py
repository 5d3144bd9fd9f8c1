"""AVX2's product of bytes, kept exact.

The instruction adds two neighbouring products in 16 bits, and saturates if their weights are both large and of one
sign. The weights are known, so each panel takes K in an order that gives large ones harmless neighbours. Of a
pair that still offends, one weight is split off and added apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .....compiler.ir import dims as d
from .....compiler.ir.dims import Dim
from .....compiler.ir.dtypes import DType
from .....compiler.ir.indexing import unflatten
from .....compiler.ir.scalars import Expr, make
from .....compiler.kernel.builder import KernelBuilder
from .....compiler.kernel.ir import Buffer
from ....llvm.dots import Instruction, reinterpreted
from ....llvm.instructions import binary
from ....llvm.text import Body, Operand, literal, type_name
from ..k_axes import KAxes, KStep
from ..microkernel import Lookahead, MicroKernel
from ..panels import Panel, Panels
from ..row_tiles import RowTile
from .fma import tiles_of

_LANES, _WIDTH = 8, 16
# Two bytes of 255 by weights that sum to this still fit.
_SAFE_SUM = 128
# Terms change places among this many neighbours, which can be paired in 105 ways.
_NEIGHBOURS = 8
# A correction is its step, its first column, and one vector of weights.
_CORRECTION = 2 + _LANES


def _pairs(body: Body, unsigned: Operand, signed: Operand) -> Operand:
    a, b = reinterpreted(body, unsigned, DType.u8), reinterpreted(body, signed, DType.i8)
    return Operand(body.intrinsic("x86.avx2.pmadd.ub.sw", type_name(DType.i16, 16), a, b), DType.i16, 16)


def _add_halves(body: Body, halves: Operand) -> Operand:
    shorts, ones = reinterpreted(body, halves, DType.i16), literal(1, DType.i16, 16)
    return Operand(body.intrinsic("x86.avx2.pmadd.wd", type_name(DType.i32, _LANES), shorts, ones), DType.i32, _LANES)


def _multiply(body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
    return binary(body, "add", total, _add_halves(body, _pairs(body, left, right)))


def _multiply_swapped(body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
    return _multiply(body, right, left, total)


def _multiply_in_halves(body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
    halves = binary(body, "add", reinterpreted(body, total, DType.i16), _pairs(body, right, left))
    return reinterpreted(body, halves, DType.i32)


def _shuffle(body: Body, x: Operand, order: Operand) -> Operand:
    """The bytes of `x` that those of `order` select, within each 16."""
    source = reinterpreted(body, x, DType.u8)
    result = body.intrinsic("x86.avx2.pshuf.b", source.type, source, reinterpreted(body, order, DType.u8))
    return reinterpreted(body, Operand(result, DType.u8, source.width), x.dtype)


_VPSHUFB = Instruction("vpshufb", _shuffle)
_VPMADDWD = Instruction("vpmaddwd", _add_halves)


@dataclass(frozen=True)
class _Vpmaddubsw(MicroKernel):
    """If it `reorders`, the selectors of the shuffles follow each panel and its sums."""

    reorders: bool = False

    def for_weights(self, large_pairs: float, run: int) -> MicroKernel | None:
        reorders = large_pairs > 0.002 and run % (4 * _LANES) == 0
        # Beyond this, widening the bytes is cheaper. An image's three channels make only one whole pair.
        most = 0.05 if run < 4 or reorders else 0.01
        return replace(self, reorders=reorders) if large_pairs <= most else None

    def adapt(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        terms = weights.reshape(-1, _WIDTH)
        order = _best_order(terms) if self.reorders else np.arange(len(terms))
        safe = terms.take(order, 0)
        pair, column = np.nonzero(np.abs(safe[::2].astype(np.int16) + safe[1::2]) > _SAFE_SUM)
        safe[2 * pair + 1, column] = 0
        selectors = (order % 16).astype(np.uint8).reshape(len(weights), -1).view(np.int32)
        corrections = _corrections(weights, order[2 * pair + 1], column)
        return safe.reshape(weights.shape), selectors if self.reorders else selectors[:, :0], corrections

    def words_after_panel(self, steps: Dim) -> Dim:
        return steps if self.reorders else d.ZERO

    def walk(
        self, k: KernelBuilder, rows: Sequence[Buffer], block: KAxes, panel: Panel
    ) -> Iterator[tuple[Sequence[Buffer], list[KStep]]]:
        """Shuffles a vector of each row into the panel's order just before its use: one instruction in fifty."""
        if not self.reorders:
            yield from super().walk(k, rows, block, panel)
            return
        copies, lane = [k.local("reordered", DType.i32, _LANES) for _ in rows], d.lane(_LANES)
        selectors = k.pointer(panel.start, (block.size + 1) * _WIDTH)
        for first, *_ in block.by_words(k, _LANES):
            order = k.let(selectors[first.number + lane])
            for row, copy in zip(rows, copies, strict=True):
                k.store(copy, lane, make("instruction", DType.i32, (row[first.offset + lane], order), attr=_VPSHUFB))
            with k.loop(0, _LANES) as step:
                yield copies, [KStep(step, first.number + step)]

    def correct(self, tile: RowTile, k_axes: KAxes, panels: Panels, number: Dim, result: Buffer) -> None:
        """Adds the weights that were split off. They follow the panels."""
        k, lane = tile.k, d.lane(_LANES)
        ((words, size),) = panels.sizes.items()
        starts = k.pointer(words, panels.count * size)
        with k.loop(k.bind(starts[number]), k.bind(starts[number + 1])) as which:
            correction = k.pointer(starts, panels.count + 1 + which * _CORRECTION)
            step = k_axes.at(*unflatten(k.position(correction[0].cast(DType.i64), k_axes.size), k_axes.extents))
            columns = k.pointer(result, k.bind(correction[1]))
            weights = k.let(correction[2 + lane])
            for row, start in enumerate(tile.starts):
                place = row * _WIDTH + lane
                k.store(columns, place, self.add(columns[place], start[step.offset], weights))


# The instruction's constant and its intermediate take the registers of one row.
VPMADDUBSW = _Vpmaddubsw(
    DType.u8, DType.i8, DType.i32, tiles_of((5, 2)), Instruction("vpmaddubsw", _multiply), kr=4, rate=2.7, unroll=1
)

# Signed activations by unsigned weights, which cannot saturate while those are narrow.
VPMADDUBSW_OF_FIELDS = MicroKernel(
    DType.i8, DType.u8, DType.i32, tiles_of((5, 2)), Instruction("vpmaddubsw", _multiply_swapped),
    kr=4, rate=2.7, unroll=1, exact_bits=7,
)  # fmt: skip


@dataclass(frozen=True)
class _InHalves(MicroKernel):
    """A sum stays two halves of 16 bits until its block ends, which spares each step one of its two multiplications."""

    def sums(
        self, k: KernelBuilder, rows: Sequence[Buffer], block: KAxes, panel: Panel, columns: Sequence[Dim],
        ahead: Lookahead | None,
    ) -> list[list[Expr]]:  # fmt: skip
        halves = super().sums(k, rows, block, panel, columns, ahead)
        return [[make("instruction", DType.i32, (total,), attr=_VPMADDWD) for total in row] for row in halves]


# A half takes 16 terms, of 127 by 15 at most.
VPMADDUBSW_OF_NIBBLES = _InHalves(
    DType.i8, DType.u8, DType.i32, tiles_of((6, 2)), Instruction("vpmaddubsw", _multiply_in_halves),
    kr=4, rate=4, unroll=1, exact_bits=4, exact_terms=32,
)  # fmt: skip


def _pairings(terms: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if not terms:
        yield ()
    for partner in terms[1:]:
        for rest in _pairings(tuple(term for term in terms[1:] if term != partner)):
            yield terms[0], partner, *rest


def _best_order(weights: np.ndarray) -> np.ndarray:
    """Of the rows of [terms, columns]."""
    orders = np.array(list(_pairings(tuple(range(_NEIGHBOURS)))))
    terms = weights.reshape(-1, _NEIGHBOURS, _WIDTH).transpose(1, 2, 0).astype(np.int16, order="C")
    offences = {
        (first, second): (np.abs(terms[first] + terms[second]) > _SAFE_SUM).any(0).view(np.uint8)
        for first, second in itertools.combinations(range(_NEIGHBOURS), 2)
    }
    least, best = np.full(terms.shape[-1], _NEIGHBOURS, np.uint8), np.zeros(terms.shape[-1], np.uint8)
    for number, order in enumerate(orders):
        count = sum(offences[first, second] for first, second in order.reshape(-1, 2))
        best[count < least] = number
        least = np.minimum(least, count)
    return np.ravel(orders[best] + _NEIGHBOURS * np.arange(len(best))[:, None])


def _corrections(weights: np.ndarray, term: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Where each panel's start, and then all. One has only odd terms or only even ones, so it cannot offend."""
    panels, terms, _ = weights.shape
    # Weights that agree on all of these share a correction.
    places = np.column_stack([term // 4, column // _LANES * _LANES, term % 2])
    distinct, which = np.unique(places, axis=0, return_inverse=True)
    vectors = np.zeros((len(distinct), _LANES, 4), np.int8)
    vectors[which.ravel(), column % _LANES, term % 4] = weights.reshape(-1, _WIDTH)[term, column]
    panel, step = np.divmod(distinct[:, 0], terms // 4)
    records = np.column_stack([step, distinct[:, 1], vectors.view(np.int32)[..., 0]])
    return np.concatenate([np.searchsorted(panel, range(panels + 1)), records.ravel()], dtype=np.int32)
