"""What a program would decide from an output, and how often it would decide otherwise from the reference's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

VALUE, TOP_CLASS, LARGEST = "value", "top class", "largest entry"
_USUAL_THRESHOLD, _SUM_SLACK = 0.5, 1e-2
# Nothing in their numbers tells logits from a hidden state.
_SCORES = re.compile("logit|score|prob|class|pred", re.IGNORECASE)
_STATES = re.compile("hidden|state|embed|feat|pool|encod|latent", re.IGNORECASE)


@dataclass(frozen=True)
class Decisions:
    """`kind` is one of those above, or "side of T". `first` is the index of a changed one."""

    kind: str
    changed: int
    total: int
    first: list[int] | None


def count(kind: str, changed: np.ndarray) -> Decisions:
    changed = np.asarray(changed)
    first = list(map(int, np.unravel_index(changed.argmax(), changed.shape))) if changed.any() else None
    return Decisions(kind, int(np.count_nonzero(changed)), changed.size, first)


def of_reals(
    name: str, ours: np.ndarray, theirs: np.ndarray, threshold: float | None, are_fractions: bool
) -> Iterator[Decisions]:
    """Classes lie along the axis on which probabilities sum to 1, or else along the last of two or three."""
    if not theirs.size:
        return
    axes = [axis for axis in (theirs.ndim - 1, 1) if 0 <= axis < theirs.ndim and theirs.shape[axis] > 1]
    summing = [axis for axis in axes if are_fractions and np.allclose(theirs.sum(axis), 1, 0, _SUM_SLACK)]
    if summing:
        yield count(TOP_CLASS, ours.argmax(summing[0]) != theirs.argmax(summing[0]))
    elif theirs.ndim in (2, 3) and theirs.shape[-1] > 1:
        are_classes = _SCORES.search(name) or (theirs.ndim == 2 and not _STATES.search(name))
        yield count(TOP_CLASS if are_classes else LARGEST, ours.argmax(-1) != theirs.argmax(-1))
    if threshold is not None or (are_fractions and not summing):
        threshold = _USUAL_THRESHOLD if threshold is None else threshold
        # A score exactly on it is on neither side, since some programs test with > and others with >=.
        changed = ((ours > threshold) != (theirs > threshold)) | ((ours < threshold) != (theirs < threshold))
        yield count(f"side of {threshold:g}", changed)
