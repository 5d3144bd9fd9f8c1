"""How far one output is from its reference, in numbers and in decisions."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..data.values import as_maps, outline, portable

# Engines round the intermediates of the narrow types at different places.
_USUAL_RTOL, _NARROW_RTOLS = 5e-4, {"bfloat16": 1e-1, "float16": 2e-2}
_USUAL_THRESHOLD = 0.5
# Engines compute a small probability as 1 - p or by a fitted curve, so it is good only to about this.
_PROBABILITY_ATOL = 2.5e-7
_SUM_SLACK = 1e-2


@dataclass(frozen=True)
class Tolerance:
    """A number passes within `atol + rtol * max(|expected|, typical)`, where typical is the median nonzero magnitude.

    The median lets a sum that cancels to nearly 0 pass, and is not moved by a mask of -1e9 as the largest would be.
    """

    rtol: float = _USUAL_RTOL
    atol: float | None = None
    threshold: float | None = None
    max_changes: int = 0


def usual_rtol(types: Collection[str]) -> float:
    """For a model with weights or outputs of these types."""
    return next((rtol for name, rtol in _NARROW_RTOLS.items() if name in types), _USUAL_RTOL)


@dataclass(frozen=True)
class Decisions:
    """`kind` is "top class", "side of T", or "value" for integers and texts. `first` is the index of a changed one."""

    kind: str
    changed: int
    total: int
    first: list[int] | None


@dataclass(frozen=True)
class Difference:
    """`error` is the least rtol at which it would pass. `worst` has the index and both values of its worst element."""

    error: float = 0
    absolute: float = 0
    worst: dict[str, Any] | None = None
    decisions: list[Decisions] = field(default_factory=list)
    misfit: str | None = None

    @property
    def changes(self) -> int:
        return max((decisions.changed for decisions in self.decisions), default=0)

    @property
    def severity(self) -> float:
        """Like `error`, but an integer or a text that differs counts as wholly wrong."""
        return max(self.error, *(x.kind == "value" and x.changed > 0 for x in self.decisions), 0)

    def passes(self, tolerance: Tolerance) -> bool:
        return self.error <= tolerance.rtol and self.changes <= tolerance.max_changes


def compare(actual: Any, expected: Any, tolerance: Tolerance, is_saved: bool = False) -> Difference:
    """What a user saved may have another type, and more or fewer axes of extent 1."""
    if rows := as_maps(actual):
        if (theirs := as_maps(expected)) and any(_by_text(row).keys() != _by_text(rows[0]).keys() for row in theirs):
            return _misfit(f"has the keys {[*rows[0]]}", f"{[*theirs[0]]}")
        actual = np.array([[*row.values()] for row in rows])
        expected = np.array([[_by_text(row)[str(key)] for key in rows[0]] for row in theirs]) if theirs else expected
        is_saved = True
    if actual is None or expected is None:
        return Difference() if actual is expected else _misfit(f"is {outline(actual)}", outline(expected))
    if isinstance(actual, list):
        if not isinstance(expected, list) or len(actual) != len(expected):
            return _misfit(f"is {outline(actual)}", outline(expected))
        parts = [compare(a, b, tolerance, is_saved) for a, b in zip(actual, expected, strict=True)]
        return max(parts, key=lambda part: (not part.passes(tolerance), part.severity), default=Difference())

    expected = np.asarray(expected)
    if is_saved and np.squeeze(actual).shape == np.squeeze(expected).shape:
        expected = expected.reshape(actual.shape)
    are_texts = [array.dtype.kind in "OUS" for array in (actual, expected)]
    is_alike = actual.dtype == expected.dtype or all(are_texts) or (is_saved and not any(are_texts))
    if actual.shape != expected.shape or not is_alike:
        return _misfit(f"is {outline(actual)}", outline(expected))
    is_real = "float" in actual.dtype.name
    return (_compare_reals if is_real else _compare_values)(portable(actual), portable(expected), tolerance)


def _by_text(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in row.items()}


def _misfit(ours: str, theirs: str) -> Difference:
    return Difference(math.inf, math.inf, misfit=f"{ours}, but the reference has {theirs}")


def _worst(actual: np.ndarray, expected: np.ndarray, scores: np.ndarray) -> dict[str, Any] | None:
    if not scores.any():
        return None
    index = np.unravel_index(scores.argmax(), scores.shape)
    return {"index": list(map(int, index)), "actual": actual[index].item(), "expected": expected[index].item()}


def _decisions(kind: str, changed: np.ndarray) -> Decisions:
    count = int(np.count_nonzero(changed))
    first = list(map(int, np.unravel_index(changed.argmax(), changed.shape))) if count else None
    return Decisions(kind, count, changed.size, first)


def _compare_values(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Difference:
    gaps = changed = np.asarray(actual != expected.astype(str) if actual.dtype.kind == "U" else actual != expected)
    if actual.dtype.kind != "U":
        gaps = np.asarray(np.abs(actual.astype(np.float64) - expected))
        changed = changed & ~(gaps <= tolerance.atol) if tolerance.atol else changed
    worst = _worst(actual, expected, changed)
    return Difference(0, float(gaps.max(initial=0)), worst, [_decisions("value", changed)])


def _compare_reals(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Difference:
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    magnitudes = np.where(np.isfinite(theirs), np.abs(theirs), 0)
    nonzero = magnitudes[magnitudes > 0]
    are_scores = not np.any((theirs < -_PROBABILITY_ATOL) | (theirs > 1 + _PROBABILITY_ATOL))
    # Where every number is far below a probability's rounding, they are something else, and it would pass any.
    is_tiny = 0 < magnitudes.max(initial=0) < _PROBABILITY_ATOL / 100
    atol = _PROBABILITY_ATOL * (are_scores and not is_tiny) if tolerance.atol is None else tolerance.atol
    with np.errstate(all="ignore"):
        are_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        gaps = np.where(are_same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
        errors = np.maximum(gaps - atol, 0) / np.maximum(magnitudes, np.median(nonzero) if nonzero.size else 1)
        decisions = list(_real_decisions(ours, theirs, tolerance.threshold, are_scores))
    worst = _worst(actual, expected, errors if errors.any() else gaps)
    return Difference(float(errors.max(initial=0)), float(gaps.max(initial=0)), worst, decisions)


def _real_decisions(
    ours: np.ndarray, theirs: np.ndarray, threshold: float | None, are_scores: bool
) -> Iterator[Decisions]:
    """Classes lie along the axis on which probabilities sum to 1, or else along the last of two or three."""
    if not theirs.size:
        return
    axes = [axis for axis in (theirs.ndim - 1, 1) if 0 <= axis < theirs.ndim and theirs.shape[axis] > 1]
    summing = [axis for axis in axes if are_scores and np.allclose(theirs.sum(axis), 1, 0, _SUM_SLACK)]
    if summing or (theirs.ndim in (2, 3) and theirs.shape[-1] > 1):
        axis = summing[0] if summing else -1
        yield _decisions("top class", np.asarray(ours.argmax(axis) != theirs.argmax(axis)))
    if threshold is not None or (are_scores and not summing):
        threshold = _USUAL_THRESHOLD if threshold is None else threshold
        # A score exactly on it is on neither side, since some programs test with > and others with >=.
        changed = ((ours > threshold) != (theirs > threshold)) | ((ours < threshold) != (theirs < threshold))
        yield _decisions(f"side of {threshold:g}", np.asarray(changed))
