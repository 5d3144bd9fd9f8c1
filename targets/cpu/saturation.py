"""Keeps AVX2's products of bytes exact.

Its instruction adds two neighbouring products in 16 bits, and saturates if their weights are both large and of one
sign. The weights are known, so each panel takes the depth in an order that gives large ones harmless neighbours. Of a
pair that still offends, one weight is split off and added apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import dot, flatten, unflatten
from ...compiler.ir.scalars import make
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from .panels import Panels
from .rows import Tile
from .tiles import Body, Depth

_LANES, _WIDTH = 8, 16
# Two bytes of 255 by weights that sum to this still fit.
_SAFE_SUM = 128
# Terms change places among this many neighbours, which can be paired in 105 ways.
_NEIGHBOURS = 8
# A correction is its step, its first column, and one vector of weights.
_CORRECTION = 2 + _LANES


def is_worth_reordering(large_pairs: float, run: int) -> bool:
    return large_pairs > 0.002 and run % (4 * _LANES) == 0


def is_worth_correcting(large_pairs: float, run: int) -> bool:
    """Beyond this, widening the bytes is cheaper. An image's three channels make only one whole pair."""
    return large_pairs <= (0.05 if run < 4 or is_worth_reordering(large_pairs, run) else 0.01)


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
        best[count < least], least = number, np.minimum(least, count)
    return np.ravel(orders[best] + _NEIGHBOURS * np.arange(len(best))[:, None])


def made_safe(weights: np.ndarray, may_reorder: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From [panel, depth, column]: the safe weights, each panel's words for `Reordered`, and those for `correct`."""
    terms = weights.reshape(-1, _WIDTH)
    order = _best_order(terms) if may_reorder else np.arange(len(terms))
    safe = terms.take(order, 0)
    pair, column = np.nonzero(np.abs(safe[::2].astype(np.int16) + safe[1::2]) > _SAFE_SUM)
    safe[2 * pair + 1, column] = 0
    selectors = (order % 16).astype(np.uint8).reshape(len(weights), -1).view(np.int32)
    corrections = _corrections(weights, order[2 * pair + 1], column)
    return safe.reshape(weights.shape), selectors if may_reorder else selectors[:, :0], corrections


def _corrections(weights: np.ndarray, term: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Where each panel's start, and then all. One has only odd terms or only even ones, so it cannot offend."""
    panels, depth, _ = weights.shape
    keys, which = np.unique((term // 4 * 2 + column // _LANES) * 2 + term % 2, return_inverse=True)
    vectors = np.zeros((len(keys), _LANES, 4), np.int8)
    vectors[which, column % _LANES, term % 4] = weights.reshape(-1, _WIDTH)[term, column]
    panel, step = np.divmod(keys // 4, depth // 4)
    records = np.column_stack([step, keys // 2 % 2 * _LANES, vectors.view(np.int32)[..., 0]])
    return np.concatenate([np.searchsorted(panel, range(panels + 1)), records.ravel()], dtype=np.int32)


@dataclass(frozen=True, kw_only=True)
class Reordered(Depth):
    """Shuffles a vector of each row into a panel's order just before its use: one instruction in fifty."""

    selectors: Buffer

    def walk(self, k: KernelBuilder, rows: Sequence[Buffer], most_steps: int) -> Iterator[Body]:
        copies, lane = [k.local("reordered", DType.i32, _LANES) for _ in rows], d.lane(_LANES)
        with k.nest((*self.extents[:-1], self.extents[-1] // _LANES)) as (*outer, vector):
            position = (*outer, vector * _LANES)
            offset, first = dot(position, self.strides), flatten(position, self.extents)
            order = k.let(self.selectors[first + lane])
            for row, copy in zip(rows, copies, strict=True):
                k.store(copy, lane, make("permute", DType.i32, (row[offset + lane], order)))
            with k.loop(0, _LANES) as step:
                yield copies, [(step, first + step)]


def correct(tile: Tile, depth: Depth, panels: Panels, number: Dim, staged: Buffer) -> None:
    """Adds the weights that were split off. They follow the panels."""
    k, lane, ((words, size),) = tile.k, d.lane(_LANES), panels.sizes.items()
    starts = k.pointer(words, panels.count * size)
    with k.loop(k.bind(starts[number]), k.bind(starts[number + 1])) as which:
        correction = k.pointer(starts, panels.count + 1 + which * _CORRECTION)
        offset = dot(unflatten(k.position(correction[0].cast(DType.i64), depth.size), depth.extents), depth.strides)
        columns, weights = k.pointer(staged, k.bind(correction[1])), k.let(correction[2 + lane])
        for row, start in enumerate(tile.starts):
            k.store(columns, row * _WIDTH + lane, depth.add(columns[row * _WIDTH + lane], start[offset], weights))
