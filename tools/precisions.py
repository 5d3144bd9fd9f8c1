"""What a lower precision costs: how far its outputs lie from those of float32."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..runtime import format
from ..runtime.model import Model
from .values import flattened, portable


def is_same_program(first: Model, second: Model) -> bool:
    """A precision is only a permission, so it may change nothing."""
    pairs = (
        pair
        for tag in (b"CODE", b"WGHT")
        for pair in zip(format.sections(first._file, tag), format.sections(second._file, tag), strict=True)
    )
    return all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pairs)


def outputs_of(model: Model, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Every precision draws the same random numbers."""
    model.seed(0)
    return {name: portable(array) for name, array in flattened(model.run(feeds))}


def deviation(outputs: Mapping[str, np.ndarray], exact: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The largest relative L2 error of a float output, and how many integers, booleans and texts changed."""
    if {name: x.shape for name, x in outputs.items()} != {name: x.shape for name, x in exact.items()}:
        return {"relative_error": math.inf, "changed_values": None}
    errors = [_relative_l2(x, exact[name]) for name, x in outputs.items() if x.dtype.kind == "f"]
    changes = [np.count_nonzero(x != exact[name]) for name, x in outputs.items() if x.dtype.kind != "f"]
    return {"relative_error": max(errors, default=0.0), "changed_values": int(sum(changes))}


def _relative_l2(actual: np.ndarray, exact: np.ndarray) -> float:
    is_finite = np.isfinite(exact)
    if not np.array_equal(actual[~is_finite], exact[~is_finite], equal_nan=True):
        return math.inf
    wanted = exact[is_finite].astype(np.float64)
    gap = float(np.linalg.norm(actual[is_finite] - wanted))
    size = float(np.linalg.norm(wanted))
    if gap == 0:
        return 0.0
    return gap / size if size and math.isfinite(gap) else math.inf
