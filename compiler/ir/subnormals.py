"""Subnormal weights, which matmuls and convolutions take for 0."""

from __future__ import annotations

import numpy as np


def is_subnormal(weights: np.ndarray) -> np.ndarray:
    """Below 1.2e-38 but not 0. The narrower types have none so small, and float64 keeps its own."""
    if weights.dtype.name not in ("float32", "bfloat16"):
        return np.zeros((), bool)
    doubled = weights.view(f"u{weights.itemsize}") << 1  # Without the sign.
    return np.asarray(doubled - 1 < (1 << 8 * weights.itemsize - 8) - 1)
