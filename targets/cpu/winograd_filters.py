"""Filters as Winograd's convolution reads them, made at compile time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .gemm.packing import as_panels, as_words, without_subnormals
from .toom_cook import TAPS, WHOLE_F4, ToomCook


def _planes(filters: np.ndarray, scheme: ToomCook, exact: type, stored: type) -> np.ndarray:
    """A matrix of channels by features for each position of a patch."""
    both_axes: np.ndarray = np.kron(scheme.filter_matrix, scheme.filter_matrix).astype(exact)
    taps: np.ndarray = filters.transpose(2, 3, 1, 0).reshape(TAPS * TAPS, -1).astype(exact)
    with np.errstate(all="ignore"):
        # Not by BLAS, whose last bits depend on the host.
        planes = [np.einsum("t,tw->w", row[row != 0], taps[row != 0]).astype(stored) for row in both_axes]
    return np.reshape(planes, (-1, *filters.shape[1::-1]))


@dataclass(frozen=True)
class TransformedFilters:
    scheme: ToomCook
    width: int

    def __call__(self, filters: np.ndarray) -> np.ndarray:
        return without_subnormals(as_panels(_planes(filters, self.scheme, np.float64, np.float32), self.width, 1))


@dataclass(frozen=True)
class PairedFilters:
    """Of bytes. A word holds two neighbouring channels."""

    width: int

    def __call__(self, filters: np.ndarray) -> np.ndarray:
        planes = _planes(filters, WHOLE_F4, np.int16, np.int16)
        return as_panels(as_words(planes, 16, 2), self.width, 1)
