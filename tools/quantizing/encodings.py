"""Chooses how a site's input becomes bytes, by the error that each candidate would bring to the layers' outputs.

Each channel gets a step of its own, which its weights make up for. A channel with outliers then costs the others
nothing in the input, but its weights grow and take range from theirs (SmoothQuant: Xiao et al., 2022). So the
candidates run from a step for each channel to one for all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .forms import STEP, Encoding, Mode
from .layers import Layer
from .statistics import Ranges

_LEVELS = 255
_ROUNDING_VARIANCE = 1 / 12
# About what is left of the weights' error after its feedback.
_AFTER_FEEDBACK = 0.5
# Under 1 clips the samples' extremes, and over 1 leaves room for larger ones.
_HEADROOMS = (0.7, 0.85, 1.0, 1.25, 1.6)
# The share of the channels whose step is widened for the weights' sake.
_WIDENED_SHARES = (0, 0.25, 0.5, 0.75, 0.9, 1)
# Where the extreme of a sample is clipped, about so many of its values are.
_CLIPPED_TOGETHER = 4
_SAMPLED_COLUMNS = 128
_LEFT_OUT_SHARE = 8


@dataclass(frozen=True)
class Candidate:
    """`error` is the mean square that it adds to a row of the outputs."""

    encoding: Encoding
    error: float


class ErrorModel:
    """Takes the errors of different channels to be independent. `weights` are `Layer.by_channel` of a site's layers."""

    def __init__(self, ranges: Ranges, weights: Sequence[np.ndarray], first: Layer) -> None:
        self._ranges = ranges
        self._first = first
        self._mean = ranges.mean
        self._variance = ranges.variance
        self._gains = np.sum([np.square(x).sum((1, 2), np.float64) for x in weights], 0)
        peaks = np.hstack([np.abs(x).max(1) for x in weights])
        self._peaks = np.ascontiguousarray(peaks[:, :: max(peaks.shape[1] // _SAMPLED_COLUMNS, 1)])
        self._terms = sum(x[0].size for x in weights)
        # The steps at which the errors of the input and of the weights balance, but for a common factor.
        self._balanced = np.sqrt(_floored(np.sqrt(self._variance)) / _floored(np.sqrt(self._gains)))

    def weights_only(self) -> Candidate:
        return Candidate(Encoding(Mode.WEIGHTS), self._weight_error(np.ones_like(self._mean)))

    def static(self) -> Candidate:
        return min(self._static_candidates(), key=lambda candidate: candidate.error)

    def dynamic(self) -> Candidate:
        return min(self._dynamic_candidates(), key=lambda candidate: candidate.error)

    def _weight_error(self, steps: np.ndarray) -> float:
        groups = self._first.groups
        peaks = self._peaks * (steps / steps.max()).astype(np.float32)[:, None]
        weight_steps = peaks.reshape(groups, -1, peaks.shape[1]).max(1) * steps.max() / 127
        inputs = (self._variance / np.square(steps)).reshape(groups, -1).sum(1)
        squares = (np.square(weight_steps).mean(1) * inputs).sum()
        return float(_AFTER_FEEDBACK * _ROUNDING_VARIANCE * self._terms * squares)

    def _static_candidates(self) -> Iterator[Candidate]:
        """Each sample's clipping is judged by a range without the most extreme few, which may be near copies."""
        ranges = self._ranges
        lows, highs = np.sort(ranges.lows, 0).astype(np.float64), np.sort(ranges.highs, 0).astype(np.float64)[::-1]
        unseen = min(max(len(lows) // _LEFT_OUT_SHARE, 1), len(lows) - 1)
        needed = self._fit(lows[0], highs[0], 1, 0)[0]
        weight = min(_CLIPPED_TOGETHER, ranges.count / len(lows)) / ranges.count
        for shape, share, headroom in itertools.product((self._balanced, 1), _WIDENED_SHARES, _HEADROOMS):
            least = shape * np.quantile(needed * headroom / shape, share)
            steps, zeros = self._fit(lows[0], highs[0], headroom, least)
            blind_steps, blind_zeros = self._fit(lows[unseen], highs[unseen], headroom, least)
            under = np.maximum(-blind_zeros * blind_steps - lows, 0)
            over = np.maximum(highs - (_LEVELS - blind_zeros) * blind_steps, 0)
            clipping = weight * (np.square(under) + np.square(over)).sum(0)
            rounding = _ROUNDING_VARIANCE * np.square(steps) * (1 - ranges.zero_share)
            error = float((self._gains * (clipping + rounding)).sum()) + self._weight_error(steps)
            factors = (STEP / steps).astype(np.float32)
            if zeros.min() == zeros.max() and 0 <= zeros[0] <= _LEVELS:
                yield Candidate(Encoding(Mode.STATIC, factors, None, int(zeros[0])), error)
            else:
                yield Candidate(Encoding(Mode.STATIC, factors, (STEP * zeros).astype(np.float32)), error)

    def _fit(
        self, low: np.ndarray, high: np.ndarray, headroom: float, least: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step of each channel, and the whole number of steps at which its 0 lies."""
        if self._first.is_conv or (low.min() >= 0 and self._ranges.zero_share.any()):
            # Padding is 0 in every channel, so they share a zero point. After a Relu that loses nothing.
            below, above = np.maximum(-low, 0), np.maximum(high, 0)
            share = np.median(below / _floored(below + above, 1e-3))
            zero = np.clip(np.rint(_LEVELS * share), 1, _LEVELS - 1) if below.any() else 0
            steps = np.maximum(above / (_LEVELS - zero), below / max(zero, 1))
            return _floored(np.maximum(steps * headroom, least), 1e-3), np.full_like(steps, zero)
        spans = _floored(np.maximum(high - low, 1e-3 * np.abs(self._mean)), 1e-3)
        steps = np.maximum(spans * headroom / _LEVELS, least)
        # Spare room goes to each side of the mean in proportion, so a bounded side gets little.
        below = np.where(high > low, np.clip((self._mean - low) / spans, 0, 1), 0.5)
        return steps, np.rint(_LEVELS * below - self._mean / steps)

    def _dynamic_candidates(self) -> Iterator[Candidate]:
        rows = np.concatenate(self._ranges.rows)
        spread = _floored(np.sqrt(self._variance))
        root = np.sqrt(self._balanced)
        for centre, steps in itertools.product(
            (self._mean, 0),
            (np.ones_like(spread), root, self._balanced, np.sqrt(spread), np.sqrt(self._balanced * spread)),
        ):
            steps = steps / steps.max()
            factors, offsets = (1 / steps).astype(np.float32), (-centre / steps).astype(np.float32)
            row_steps = np.ptp(rows * factors + offsets, 1).astype(np.float64) / _LEVELS
            rounding = _ROUNDING_VARIANCE * np.square(row_steps).mean() * (self._gains * np.square(steps)).sum()
            encoding = Encoding(Mode.DYNAMIC, factors, offsets if offsets.any() else None)
            yield Candidate(encoding, float(rounding) + self._weight_error(steps))


def _floored(sizes: np.ndarray, share: float = 0.1) -> np.ndarray:
    """None is far below their mean, and none is 0."""
    return np.asarray(np.maximum(sizes, share * sizes.mean()) if sizes.any() else np.ones_like(sizes))
