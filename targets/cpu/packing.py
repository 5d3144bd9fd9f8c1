"""Cutting constants into panels, at compile time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...compiler.ir.subnormals import is_subnormal


def as_panels(matrices: np.ndarray, width: int, split: int) -> np.ndarray:
    """From [*batch, *depth, columns], where the batch has `split` axes, to [*batch, panel, *depth, width]."""
    *outer, columns = matrices.shape
    whole, rest = divmod(columns, width)
    panels = np.zeros((*outer[:split], whole + bool(rest), *outer[split:], width), matrices.dtype)
    by_row = np.moveaxis(panels, split, -2)
    by_row[..., :whole, :] = matrices[..., : whole * width].reshape(*outer, whole, width)
    by_row[..., whole:, :rest] = matrices[..., None, whole * width :]
    return panels


def without_subnormals(weights: np.ndarray) -> np.ndarray:
    """In place. A subnormal weight costs some CPUs a hundred cycles at each use."""
    weights[is_subnormal(weights)] = 0
    return weights


@dataclass(frozen=True)
class StridedPanels:
    """The panels of a strided view of the flattened constant. Where the view leaves it, a guard hides the value."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    split: int
    width: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        bits = constant.view(f"u{constant.itemsize}")
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        before = max(-self.start - sum(min(reach, 0) for reach in reaches), 0)
        after = max(self.start + sum(max(reach, 0) for reach in reaches) + 1 - math.prod(bits.shape), 0)
        flat = np.pad(bits.reshape(-1), (before, after)) if before or after else np.ascontiguousarray(bits).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        view = np.ndarray(self.shape, flat.dtype, flat, (before + self.start) * flat.itemsize, strides)
        return without_subnormals(as_panels(view, self.width, self.split).view(constant.dtype))
