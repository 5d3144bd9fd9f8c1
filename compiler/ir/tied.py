"""Weights that serve both as an embedding table and, transposed, in a matmul."""

from __future__ import annotations

from dataclasses import dataclass

from .primitives import Transpose


@dataclass(frozen=True)
class Tied(Transpose):
    """Of a constant that a matmul multiplies by. A target may read it from what it packed for that matmul."""
