"""How far one output is from its reference, in numbers and in decisions."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...runtime.precision import Precision
from ..values import as_maps, outline, portable
from .decisions import LARGEST, VALUE, Decisions, count, of_reals

_USUAL_RTOL = 5e-4
# Engines round the intermediates of the narrow types at different places.
_NARROW_RTOLS = {"bfloat16": 1e-1, "float16": 2e-2}
# High has the digits of float16, and medium those of bfloat16. An output's worst element is off by about five times
# its L2 error, which in a sensitive model is ten times the usual 5e-4 and 5e-3.
_PRECISION_RTOLS: dict[str, float] = {Precision.HIGH: 3e-2, Precision.MEDIUM: 3e-1}
# Engines compute a small probability as 1 - p or by a fitted curve, so it is good only to about this.
_PROBABILITY_ATOL = 2.5e-7
# Masks are -1e4, -1e9 or the lowest float, with a score added.
_MASKED_BELOW = -9e3
# A table of this shape may have a unit for each column, as a detector's has pixels beside a confidence.
_MOST_COLUMNS, _LEAST_ROWS = 8, 8


@dataclass(frozen=True)
class Tolerance:
    """A number passes within `atol + rtol * max(|expected|, typical)`, so that a sum that cancels to nearly 0 does.

    Without `max_changes`, no decision may change; but the largest entry of what is not known to be scores may move.
    """

    rtol: float = _USUAL_RTOL
    atol: float | None = None
    threshold: float | None = None
    max_changes: int | None = None


def usual_rtol(types: Collection[str], precision: str) -> float:
    """For a model with weights or outputs of these types."""
    of_types = (rtol for name, rtol in _NARROW_RTOLS.items() if name in types)
    return max([_PRECISION_RTOLS.get(precision, _USUAL_RTOL), *of_types])


@dataclass(frozen=True)
class Difference:
    """`error` is the least rtol at which it would pass. `worst` has the index and both values of its worst element."""

    error: float = 0
    absolute: float = 0
    worst: dict[str, Any] | None = None
    decisions: list[Decisions] = field(default_factory=list)
    misfit: str | None = None

    @property
    def severity(self) -> float:
        """Like `error`, but an integer or a text that differs counts as wholly wrong."""
        return max(self.error, *(x.kind == VALUE and x.changed > 0 for x in self.decisions), 0)

    def passes(self, tolerance: Tolerance) -> bool:
        counted = (x for x in self.decisions if x.kind != LARGEST or tolerance.max_changes is not None)
        return self.error <= tolerance.rtol and all(x.changed <= (tolerance.max_changes or 0) for x in counted)


def compare(actual: Any, expected: Any, tolerance: Tolerance, name: str = "", is_saved: bool = False) -> Difference:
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
        parts = [compare(a, b, tolerance, name, is_saved) for a, b in zip(actual, expected, strict=True)]
        return max(parts, key=lambda part: (not part.passes(tolerance), part.severity), default=Difference())
    return _compare_arrays(actual, np.asarray(expected), tolerance, name, is_saved)


def _compare_arrays(
    actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, name: str, is_saved: bool
) -> Difference:
    if is_saved and np.squeeze(actual).shape == np.squeeze(expected).shape:
        expected = expected.reshape(actual.shape)
    ours, theirs = portable(actual), portable(expected)
    if theirs.dtype.kind == "S":
        theirs = np.strings.decode(theirs, "utf-8", "replace")
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    is_alike = actual.dtype == expected.dtype or kinds == {"U"} or (is_saved and kinds <= {*"biuf"})
    if actual.shape != expected.shape or not is_alike:
        return _misfit(f"is {outline(actual)}", outline(expected))
    if ours.dtype.kind == "f":
        return _compare_reals(ours, theirs, tolerance, name)
    return _compare_values(ours, theirs, tolerance)


def _by_text(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in row.items()}


def _misfit(ours: str, theirs: str) -> Difference:
    return Difference(math.inf, math.inf, misfit=f"{ours}, but the reference has {theirs}")


def _worst(actual: np.ndarray, expected: np.ndarray, scores: np.ndarray) -> dict[str, Any] | None:
    if not scores.any():
        return None
    index = np.unravel_index(scores.argmax(), scores.shape)
    return {"index": list(map(int, index)), "actual": actual[index].item(), "expected": expected[index].item()}


def _compare_values(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Difference:
    gaps = changed = np.asarray(actual != expected)
    if actual.dtype.kind != "U":
        gaps = np.asarray(np.abs(actual.astype(np.float64) - expected))
        changed = changed & ~(gaps <= tolerance.atol) if tolerance.atol else changed
    worst = _worst(actual, expected, changed)
    return Difference(0, float(gaps.max(initial=0)), worst, [count(VALUE, changed)])


def _compare_reals(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, name: str) -> Difference:
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    magnitudes = np.where(np.isfinite(theirs), np.abs(theirs), 0)
    are_fractions = not np.any((theirs < -_PROBABILITY_ATOL) | (theirs > 1 + _PROBABILITY_ATOL))
    # Where every number is far below a probability's rounding, they are something else, and it would pass any.
    is_tiny = 0 < magnitudes.max(initial=0) < _PROBABILITY_ATOL / 100
    atol = _PROBABILITY_ATOL * (are_fractions and not is_tiny) if tolerance.atol is None else tolerance.atol
    with np.errstate(all="ignore"):
        are_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        gaps = np.where(are_same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
        errors = np.maximum(gaps - atol, 0) / np.maximum(magnitudes, _typical(theirs))
        decisions = list(of_reals(name, ours, theirs, tolerance.threshold, are_fractions))
    worst = _worst(actual, expected, errors if errors.any() else gaps)
    return Difference(float(errors.max(initial=0)), float(gaps.max(initial=0)), worst, decisions)


def _typical(values: np.ndarray) -> float | np.ndarray:
    """The median of the nonzero magnitudes that are not masked; or, for each column of a table, its own if less."""

    def median(part: np.ndarray, default: float) -> float:
        telling = part[np.isfinite(part) & (part != 0) & (part > _MASKED_BELOW)]
        return float(np.median(np.abs(telling))) if telling.size else default

    whole, width = median(values, 1), values.shape[-1] if values.ndim > 1 else 1
    if not 1 < width <= _MOST_COLUMNS or values.size < width * _LEAST_ROWS:
        return whole
    return np.array([min(median(values[..., column], whole), whole) for column in range(width)])
