"""The types of the graph's values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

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
class Patterned:
    """Of tensors that carry their shapes at run time; `shapes` has one pattern for each rank that they may have.

    In a pattern, None is an extent that varies. `shapes` is empty when there are no tensors, and None
    when nothing is known.
    """

    dtype: DType
    shapes: tuple[ItemShape, ...] | None

    @classmethod
    def holding(cls, item: TensorType) -> Self:
        return cls(item.dtype, (tuple(extent.value for extent in item.shape),))

    def join(self, other: Patterned) -> Self:
        """The type that admits the tensors of both."""
        if self.shapes is None or other.shapes is None:
            return replace(self, shapes=None)
        by_rank: dict[int, ItemShape] = {}
        for shape in self.shapes + other.shapes:
            seen = by_rank.get(len(shape), shape)
            by_rank[len(shape)] = tuple(a if a == b else None for a, b in zip(seen, shape, strict=True))
        return replace(self, shapes=tuple(by_rank[rank] for rank in sorted(by_rank)))

    def __str__(self) -> str:
        if self.shapes is None:
            return str(self.dtype)
        patterns = ("[" + ", ".join("?" if n is None else str(n) for n in shape) + "]" for shape in self.shapes)
        return f"{self.dtype}{'|'.join(patterns) or ', empty'}"


class SequenceType(Patterned):
    def __str__(self) -> str:
        return f"sequence<{super().__str__()}>"


class UnrankedType(Patterned):
    """A tensor whose rank depends on the run. It has to be given one before anything can compute with it."""


@dataclass(frozen=True)
class OptionalType:
    content: SequenceType | UnrankedType

    @property
    def dtype(self) -> DType:
        return self.content.dtype

    def __str__(self) -> str:
        return f"optional<{self.content}>"


@dataclass(frozen=True)
class MapType:
    """With `per_row`, a sequence of maps that share their keys, which a model can only give as an output."""

    key: DType
    dtype: DType
    per_row: bool = False

    def __str__(self) -> str:
        return f"map{'s' * self.per_row}<{self.key}, {self.dtype}>"


# At run time each of these is a `kiln_value`.
BoxType = SequenceType | UnrankedType | OptionalType | MapType
Type = TensorType | BoxType
