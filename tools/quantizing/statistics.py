"""What is remembered of the inputs of layers, as the samples pass."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...compiler.frontend.ordering import describe
from ...runtime.errors import InputError
from .algebra import matmul
from .layers import Layer
from .rounding import Feedback

# Over all the samples.
_MOMENT_ROWS, _KEPT_ROWS = 8192, 512
_ROWS_IN_A_PRODUCT = 512


def input_of(layer: Layer, x: np.ndarray) -> np.ndarray:
    """In float32, with the channels last."""
    x = np.asarray(np.moveaxis(x, 1, -1) if layer.is_conv else np.atleast_2d(x), np.float32)
    if not np.isfinite(x).all():
        raise InputError(f"a sample brings infinity or NaN to {describe(layer.node)}; remove that sample")
    return x


def _some(count: int, wanted: int, seed: int) -> np.ndarray:
    """So many positions. The stream of a `RandomState` is the same in every version of NumPy."""
    return np.arange(count) if count <= wanted else np.random.RandomState(seed).permutation(count)[:wanted]


class Ranges:
    """By channel: the extremes of each sample, and the means of the values, their squares and their being 0."""

    def __init__(self, samples: int) -> None:
        self._quota = -(-_KEPT_ROWS // samples)
        self.lows: list[np.ndarray] = []
        self.highs: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []
        self.count = 0
        self._sums = np.zeros((3, 1))

    def add(self, x: np.ndarray) -> None:
        rows = x.reshape(-1, x.shape[-1])
        if not len(rows):
            return
        self.rows.append(rows[_some(len(rows), self._quota, len(self.rows))])
        self.lows.append(rows.min(0))
        self.highs.append(rows.max(0))
        self._sums = self._sums + [part.sum(0, np.float64) for part in (rows, np.square(rows), rows == 0)]
        self.count += len(rows)

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self._sums[0] / self.count)

    @property
    def variance(self) -> np.ndarray:
        return np.asarray(np.maximum(self._sums[1] / self.count - np.square(self.mean), 0))

    @property
    def zero_share(self) -> np.ndarray:
        return np.asarray(self._sums[2] / self.count)


class Moments:
    """The first and second moments of the rows that meet a layer's weights: for a convolution, of its patches."""

    def __init__(self, layer: Layer, samples: int) -> None:
        self._layer = layer
        self._quota = -(-_MOMENT_ROWS // samples)
        self._pending: list[np.ndarray] = []
        depth = layer.weights.shape[0]
        self._sum = np.zeros(depth)
        self._products = np.zeros((depth, depth), np.float32)
        self.count = 0

    def add(self, x: np.ndarray) -> None:
        if not x.size:
            return
        positions = x.shape[:-1]
        chosen = np.unravel_index(_some(math.prod(positions), self._quota, self.count), positions)
        rows = (self._patches(x) if self._layer.is_conv else x)[chosen].reshape(-1, len(self._sum))
        self._sum += rows.sum(0, np.float64)
        self.count += len(rows)
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= _ROWS_IN_A_PRODUCT:
            self._multiply()

    def _patches(self, x: np.ndarray) -> np.ndarray:
        """One for each position. Strides and the exact padding make little difference to statistics."""
        dilations = self._layer.attribute("dilations", [1] * len(self._layer.kernel))
        reaches = [(size - 1) * gap for size, gap in zip(self._layer.kernel, dilations, strict=True)]
        is_padded = any(self._layer.attribute("pads", ())) or b"SAME" in self._layer.attribute("auto_pad", b"")
        margins = [(0, 0), *((reach // 2, reach - reach // 2) for reach in reaches), (0, 0)]
        padded = np.pad(x, margins, "constant" if is_padded else "reflect") if any(reaches) else x
        windows = sliding_window_view(padded, [reach + 1 for reach in reaches], range(1, x.ndim - 1))  # type: ignore[call-overload]
        return np.asarray(windows[..., *(slice(None, None, gap) for gap in dilations)])

    def _multiply(self) -> None:
        if self._pending:
            rows = np.concatenate(self._pending)
            self._products += matmul(rows.T, rows)
            self._pending.clear()

    @property
    def mean(self) -> np.ndarray:
        return (self._sum / self.count).astype(np.float32)

    @cached_property
    def second(self) -> np.ndarray:
        """Once every sample has been added."""
        self._multiply()
        self._products /= self.count
        return self._products

    @cached_property
    def centred_feedback(self) -> Feedback:
        """For a layer whose bias will make up for the mean. A little of the mean stays, in case other data shift it."""
        return Feedback.of(self.second - 0.99 * np.outer(self.mean, self.mean), self.count)
