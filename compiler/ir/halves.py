"""Half precision, which is a way of storing numbers. Arithmetic on them is in float32."""

from __future__ import annotations

from dataclasses import dataclass

from .dims import Index
from .dtypes import DType
from .primitives import Cast, Elements
from .scalars import Expr

HALVES = frozenset({DType.f16, DType.bf16})


@dataclass(frozen=True)
class Demote(Cast):
    """Gives a result the half-precision type that ONNX prescribes. Unlike a Cast, it rounds only if it is stored."""

    def element(self, index: Index, x: Elements) -> Expr:
        return x[index].cast(self.dtype.compute)


@dataclass(frozen=True)
class Narrow(Cast):
    """Rounds a float32 activation on its way to memory, at medium precision, for a target that gains by it."""
