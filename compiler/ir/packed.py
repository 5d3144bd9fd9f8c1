"""Weights of 2 or 4 bits, kept as files store them."""

from __future__ import annotations

from dataclasses import dataclass

from .dims import Index
from .dtypes import DType
from .indexing import flatten
from .primitives import Elements, Mapping
from .scalars import Expr, lift
from .types import TensorType


@dataclass(frozen=True)
class Unpack(Mapping):
    """The tensor whose elements fill a vector of bytes in row-major order, from the low bits of each.

    A small one is folded. A large one is not, since that would inflate it.
    """

    type: TensorType

    def infer(self, packed: TensorType) -> tuple[TensorType]:
        return (self.type,)

    def element(self, index: Index, packed: Elements) -> Expr:
        position, bits = flatten(index, self.type.shape), self.type.dtype.bits
        byte = packed[(position // (8 // bits),)]
        return ((byte >> lift(position % (8 // bits) * bits, DType.u8)) & (1 << bits) - 1).bitcast(self.type.dtype)
