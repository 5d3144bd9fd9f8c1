"""Sets a quantized model's outputs and speed beside its source's."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.errors import InputError
from ...runtime.model import Model
from ...runtime.signature import dtype_named
from ..checking import decisions
from ..clock import time_calls
from ..values import flattened
from .samples import Feeds

Outputs = Mapping[str, np.ndarray]
_TURNS, _TURN_SECONDS = 5, 0.03


@dataclass(frozen=True)
class Changed:
    output: str
    kind: str
    changed: int
    total: int


@dataclass(frozen=True)
class Verdict:
    """`errors` are relative L2 errors, by float output. `bound` is the worst with a standard error added to it."""

    errors: dict[str, float]
    bound: float
    decisions: list[Changed]

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0)


def outputs_of(model: Model, samples: Iterable[Feeds]) -> Iterator[Outputs]:
    for sample in samples:
        model.seed(0)
        try:
            yield dict(flattened(model.run(sample)))
        except InputError as error:
            raise InputError(f"a sample does not fit the model: {error}") from None


def is_real(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" or array.dtype == dtype_named("bfloat16")


def judge(results: Iterable[Outputs], references: Iterable[Outputs]) -> Verdict:
    squares: dict[str, list[tuple[float, float]]] = {}
    counts: dict[tuple[str, str], np.ndarray] = {}
    for result, reference in zip(results, references, strict=True):
        for name, theirs in reference.items():
            ours = result.get(name)
            if ours is not None and ours.shape != theirs.shape:
                ours = None
            if is_real(theirs):
                squares.setdefault(name, []).append(_squares(ours, theirs))
            for found in () if ours is None else _decisions(name, ours, theirs):
                counts[name, found.kind] = counts.get((name, found.kind), 0) + np.array([found.changed, found.total])
    estimates = {name: _estimate(*np.array(pairs).T) for name, pairs in squares.items()}
    return Verdict(
        {name: error for name, (error, _) in estimates.items()},
        max((bound for _, bound in estimates.values()), default=0),
        [Changed(name, kind, int(changed), int(total)) for (name, kind), (changed, total) in counts.items()],
    )


def _squares(ours: np.ndarray | None, theirs: np.ndarray) -> tuple[float, float]:
    """Of the error and of the reference. A result of another shape counts as one that is all wrong."""
    is_finite = np.isfinite(theirs)
    exact = theirs[is_finite].astype(np.float32)
    size = float(np.square(exact, dtype=np.float64).sum())
    if ours is None:
        return size, size
    error = float(np.square(ours[is_finite].astype(np.float32) - exact, dtype=np.float64).sum())
    return math.inf if math.isnan(error) else error, size


def _estimate(errors: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    if not errors.any():
        return 0, 0
    if not sizes.any() or np.isinf(errors).any():
        return math.inf, math.inf
    ratio = errors.sum() / sizes.sum()
    scatter = np.square(errors - ratio * sizes).sum() * len(errors) / max(len(errors) - 1, 1)
    return math.sqrt(ratio), math.sqrt(ratio + math.sqrt(scatter) / sizes.sum())


def _decisions(name: str, ours: np.ndarray, theirs: np.ndarray) -> Iterator[decisions.Decisions]:
    if not is_real(theirs):
        yield decisions.count(decisions.VALUE, ours != theirs)
        return
    are_fractions = bool(np.all((theirs >= 0) & (theirs <= 1)))
    found = decisions.of_reals(name, ours.astype(np.float32), theirs.astype(np.float32), None, are_fractions)
    yield from (x for x in found if x.kind != decisions.LARGEST)


def best_seconds(models: Sequence[Model], sample: Feeds) -> list[float]:
    """The quickest run of each. They take turns, so that noise hits them alike."""
    calls = [functools.partial(model.run, sample) for model in models]
    turns = [[min(time_calls(call, _TURN_SECONDS)) for call in calls] for _ in range(_TURNS)]
    return [min(times) for times in zip(*turns, strict=True)]
