"""Rounds a matrix of weights [K, N] to integers, with a scale for each column or for each block of a column.

Given the second moments of the input, the error of each row is made up for by those still to be rounded. This is
GPTQ (Frantar et al., 2022), in the form that needs only one factorisation (LDLQ: Chee et al., 2023).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .algebra import cholesky, matmul, sweep

# So many weights are held as floats at once.
_CHUNK = 1 << 23
# With few levels, clipping a block's largest weight, or leaving room beyond it, often fits the others better.
_STRETCHES = (1.0, 0.94, 0.88, 0.82, 1.06)


@dataclass(frozen=True)
class Grid:
    """Without a `block`, each column has one scale."""

    bits: int
    block: int | None = None
    scale_type: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009

    @property
    def levels(self) -> tuple[int, int]:
        """Bytes leave out -128, as other engines expect."""
        return (-8, 7) if self.bits == 4 else (-127, 127)


@dataclass(frozen=True, eq=False)
class Rounded:
    """`values` are [K, N] in int8 whatever the bits, and `scales` are [blocks, N]."""

    grid: Grid
    values: np.ndarray
    scales: np.ndarray


@dataclass(frozen=True)
class Feedback:
    """The rows in the `order` of their rounding. `gains[i, j]` is the share of row j's error that row i takes on."""

    order: np.ndarray
    gains: np.ndarray

    @staticmethod
    def of(moments: np.ndarray, count: int) -> Feedback:
        """From second moments over `count` inputs. The fewer they are, the less their correlations are believed."""
        damping = 0.01 + 0.1 * len(moments) / count
        squares = np.maximum(moments.diagonal(), 0)
        spread = np.sqrt(squares + 1e-3 * np.median(squares) + 1e-8 * squares.max() + np.finfo(np.float32).tiny)
        # The rows that matter most are rounded first, while many are left to make up for them.
        rising = np.argsort(spread, kind="stable")
        spread = spread[rising]
        correlations = moments[np.ix_(rising, rising)]
        correlations /= spread
        correlations /= spread[:, None]
        np.fill_diagonal(correlations, 1 + damping)
        gains = cholesky(correlations, damping)
        gains *= spread
        gains /= gains.diagonal()[:, None].copy()
        return Feedback(rising[::-1], gains[::-1, ::-1])


def round_weights(
    matrix: np.ndarray, grid: Grid, factors: np.ndarray, importance: np.ndarray, feedback: Feedback | None = None
) -> Rounded:
    """Of `matrix` with its rows multiplied by `factors`. `importance` and `feedback` are of the rows as they were."""
    depth, columns = matrix.shape
    block = grid.block or depth
    rounded = Rounded(grid, np.empty(matrix.shape, np.int8), np.empty((-(-depth // block), columns), grid.scale_type))
    importance = importance / np.square(factors)
    importance = (importance / importance.max())[:, None]
    width = max(_CHUNK // depth, 1)
    for start in range(0, columns, width):
        part = slice(start, start + width)
        weights = matrix[:, part].astype(np.float32, order="C")
        weights *= factors[:, None]
        for number, first in enumerate(range(0, depth, block)):
            rows = slice(first, first + block)
            rounded.scales[number, part] = _best_scales(weights[rows], importance[rows], grid)
            if feedback is None:
                rounded.values[rows, part] = _nearest(weights[rows], rounded.scales[number, part], grid)
        if feedback:
            _round_in_turn(weights, rounded.scales[:, part], grid, factors, feedback, rounded.values[:, part])
    return rounded


def _nearest(weights: np.ndarray, scales: np.ndarray, grid: Grid) -> np.ndarray:
    steps: np.ndarray = weights / np.where(scales == 0, np.inf, scales.astype(np.float32))
    np.rint(steps, out=steps).clip(*grid.levels, out=steps)
    return steps


def _best_scales(block: np.ndarray, importance: np.ndarray, grid: Grid) -> np.ndarray:
    low, high = block.min(0), block.max(0)
    if grid.bits == 8:
        return np.asarray(np.maximum(high, -low) / grid.levels[1])
    # The sign of the scale puts the largest weight on the side that has one more level.
    widest = np.where(high > -low, high, low) / grid.levels[0]
    best, least = widest, np.full_like(widest, np.inf)
    for stretch in _STRETCHES:
        values = _nearest(block, widest * stretch, grid)
        weighted = values * importance
        cross, square = (weighted * block).sum(0), (weighted * values).sum(0)
        # The least-squares scale for these values, and its error less a constant.
        scale = cross / np.where(square == 0, 1, square)
        error = -scale * cross
        best = np.where(error < least, scale, best)
        least = np.minimum(error, least)
    return np.asarray(best)


def _round_in_turn(
    weights: np.ndarray, scales: np.ndarray, grid: Grid, factors: np.ndarray, feedback: Feedback, values: np.ndarray
) -> None:
    order = feedback.order
    steps = scales.astype(np.float32)
    inverses = 1 / np.where(steps == 0, np.inf, steps)
    # A row holds the error that it is to take on, and once it is rounded the error that it leaves.
    errors = np.zeros_like(weights)
    low, high = grid.levels

    def finish(turn: int) -> None:
        row = order[turn]
        block = row // (grid.block or len(order))
        wanted = (weights[row] + errors[turn] * factors[row]) * inverses[block]
        values[row] = nearest = np.minimum(np.maximum(np.rint(wanted), low), high)
        errors[turn] = (weights[row] - nearest * steps[block]) / factors[row]

    def update(done: slice, pending: slice) -> None:
        errors[pending] += matmul(feedback.gains[pending, done], errors[done])

    sweep(range(len(order)), finish, update)
