"""Weights of 2 or 4 bits, kept as files store them: several fields to a byte, the first in its lowest bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .dims import Dim, Index
from .dtypes import DType
from .indexing import flatten
from .primitives import Elements, Mapping
from .scalars import Expr, lift
from .types import TensorType


def field_at(byte: Callable[[Dim], Expr], position: Dim, bits: int) -> Expr:
    """Of a run of bytes, as an unsigned byte."""
    per_byte = 8 // bits
    return (byte(position // per_byte) >> lift(position % per_byte * bits, DType.u8)) & ((1 << bits) - 1)


def unpack_fields(packed: np.ndarray, bits: int) -> np.ndarray:
    """`field_at` every position of the last axis."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


class Unpacked(Elements):
    """Each element is the field at some `position` of a vector of bytes."""

    def __init__(self, type: TensorType, packed: Elements, position: Callable[[Index], Dim]) -> None:
        super().__init__(type, self._field)
        self.packed, self.position = packed, position

    def _field(self, index: Index) -> Expr:
        dtype = self.type.dtype
        return field_at(lambda at: self.packed[(at,)], self.position(index), dtype.bits).bitcast(dtype)

    def viewed(self, type: TensorType, source: Callable[[Index], Index]) -> Unpacked:
        return Unpacked(type, self.packed, lambda index: self.position(source(index)))


@dataclass(frozen=True)
class Unpack(Mapping):
    """The tensor whose elements fill a vector of bytes in row-major order.

    A small one is folded. A large one is not, since that would inflate it.
    """

    type: TensorType

    def infer(self, packed: TensorType) -> tuple[TensorType]:
        return (self.type,)

    def of(self, *operands: Elements) -> Unpacked:
        return Unpacked(self.type, operands[0], lambda index: flatten(index, self.type.shape))
