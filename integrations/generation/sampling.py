"""Chooses the next token from its logits."""

from __future__ import annotations

import math

import numpy as np

from ...runtime.errors import Error

# Sorting a whole vocabulary takes longer than a small model's step, and the nucleus is nearly always among these.
_LIKELIEST = 512


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not isinstance(temperature, int | float | np.number) or not 0 <= temperature < math.inf:
            raise Error(f"temperature must be 0, for the likeliest token, or a positive number, not {temperature!r}")
        if not isinstance(top_p, int | float | np.number) or not 0 < top_p <= 1:
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise Error(f"a seed must be an integer that is not negative, not {seed!r}")
        self._temperature = temperature
        self._top_p = top_p
        self._random = np.random.default_rng(seed)

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise Error(f"the model gave a logit of {logits[best]}; it may overflow at this precision")
        if self._temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - float(logits[best])) / self._temperature)
        tokens = np.arange(weights.size) if self._top_p == 1 else _nucleus(weights, self._top_p * weights.sum())
        bounds = weights[tokens].cumsum()
        return int(tokens[bounds[:-1].searchsorted(self._random.random() * bounds[-1], side="right")])


def _nucleus(weights: np.ndarray, mass: float) -> np.ndarray:
    """The fewest tokens whose weights reach `mass`."""
    tokens = np.argpartition(-weights, min(_LIKELIEST, weights.size) - 1)[:_LIKELIEST]
    if weights[tokens].sum() < mass:
        tokens = np.arange(weights.size)
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return tokens[: weights[tokens].cumsum().searchsorted(mass) + 1]
