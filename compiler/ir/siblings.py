"""Products that share their left operand, and so are computed as one."""

from __future__ import annotations

from dataclasses import dataclass

from .primitives import Slice


@dataclass(frozen=True)
class Share(Slice):
    """The columns of such a product that one of the original products would have given."""
