"""The types of the graph's values."""

from __future__ import annotations

from dataclasses import dataclass

from .dims import Dim, Shape, product
from .dtypes import DType


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def bytes(self) -> Dim:
        return self.size * self.dtype.bytes

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


ItemShape = tuple[int | None, ...]


@dataclass(frozen=True)
class SequenceType:
    """Items carry their shapes at run time; `shapes` has one pattern for each rank that they may have.

    In a pattern, None is an extent that varies. An empty sequence has no pattern, and `shapes` is None
    when nothing is known.
    """

    dtype: DType
    shapes: tuple[ItemShape, ...] | None

    @staticmethod
    def holding(item: TensorType) -> SequenceType:
        return SequenceType(item.dtype, (tuple(extent.value for extent in item.shape),))

    def join(self, other: SequenceType) -> SequenceType:
        """The type of a sequence that may have the items of both."""
        if self.shapes is None or other.shapes is None:
            return SequenceType(self.dtype, None)
        by_rank: dict[int, ItemShape] = {}
        for shape in self.shapes + other.shapes:
            seen = by_rank.get(len(shape), shape)
            by_rank[len(shape)] = tuple(a if a == b else None for a, b in zip(seen, shape, strict=True))
        return SequenceType(self.dtype, tuple(by_rank[rank] for rank in sorted(by_rank)))

    def __str__(self) -> str:
        if self.shapes is None:
            return f"sequence<{self.dtype}>"
        patterns = ("[" + ", ".join("?" if n is None else str(n) for n in shape) + "]" for shape in self.shapes)
        return f"sequence<{self.dtype}{'|'.join(patterns) or ', empty'}>"


Type = TensorType | SequenceType
