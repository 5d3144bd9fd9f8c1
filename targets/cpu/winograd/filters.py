"""Filters as Winograd's convolution reads them, made at compile time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..gemm.packing import ConstantView
from .toom_cook import TAPS, ToomCook

# The transforms of data, filters and results together multiply a magnitude by less than this.
_GAIN = 2.0**16


@dataclass(frozen=True)
class TransformedFilters:
    """From [3, 3, channels, features], a matrix for each position of a patch."""

    view: ConstantView
    scheme: ToomCook

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        filters = self.view(constant)
        dtype = np.int16 if filters.dtype == np.int8 else np.float32
        exact = np.int16 if filters.dtype == np.int8 else np.float64
        both_axes: np.ndarray = np.kron(self.scheme.filter_matrix, self.scheme.filter_matrix).astype(exact)
        taps: np.ndarray = filters.reshape(TAPS * TAPS, -1).astype(exact)
        with np.errstate(all="ignore"):
            # Not by BLAS, whose last bits depend on the host.
            planes = [np.einsum("t,tw->w", row[row != 0], taps[row != 0]).astype(dtype) for row in both_axes]
        return np.reshape(planes, (-1, *filters.shape[2:]))


@dataclass(frozen=True)
class OverflowLimit:
    """The bits of a magnitude below which no data overflows in the transforms. It is 0 if a weight is not finite."""

    channels: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            largest = np.maximum(np.abs(constant).max().astype(np.float32), 1)
            limit = np.finfo(np.float32).max / np.float32(_GAIN * self.channels) / largest
        return np.nan_to_num([limit]).astype(np.float32).view(np.int32)
