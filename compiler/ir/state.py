"""State that a stream keeps from one run to the next.

A run only adds to what the stream holds: it appends beyond a cache's length, or writes a second buffer. So no
order among these primitives and the readers of the old state matters, and a run that fails has changed nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from .control import If, Inputs
from .dims import Dim, Index, Symbol, less, maximum, within
from .graph import Primitive
from .indexing import replaced
from .integers import as_dim
from .primitives import Elements, Mapping
from .scalars import Expr, when
from .types import TensorType

# A capacity is a multiple of this, so that the rows of a cache move in whole vectors.
CAPACITY_STEP = 16


@dataclass(frozen=True)
class Slot:
    """One tensor of the state. It grows along `axis`, if it has one, and never beyond `most` positions.

    `initial` has its extents in a new stream: numbers, or extents of the other inputs.
    """

    number: int
    initial: tuple[int | Symbol, ...]
    axis: int | None
    most: int
    is_replaced: bool


@dataclass(frozen=True)
class StreamInputs(Inputs):
    """The last ports are the `slots`. The stream gives their extents, and `Open` gives their contents.

    With `can_truncate`, no state depends on the positions that the caches hold, apart from the caches themselves.
    """

    slots: tuple[Slot, ...]
    can_truncate: bool


@dataclass(frozen=True)
class StatefulIf(If):
    """Its branches write state, so it is kept even if it has no results."""

    has_effect: ClassVar[bool] = True


@dataclass(frozen=True)
class StateOperation(Primitive):
    pass


@dataclass(frozen=True)
class Open(StateOperation):
    """A slot's buffer. That of a cache has room for `needed` positions, and binds its `capacity`."""

    slot: Slot
    type: TensorType
    capacity: Symbol | None = None
    needed: Dim | None = None

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return () if self.capacity is None else (self.capacity,)

    def infer(self) -> tuple[TensorType]:
        return (self.type,)


@dataclass(frozen=True)
class Append(StateOperation):
    """A cache's buffer, with new positions written in place after its first `length`.

    A third operand has an earlier start for each item of a batch, whose new positions are then followed by zeros.
    """

    has_effect: ClassVar[bool] = True
    slot: Slot
    length: Dim

    def infer(self, buffer: TensorType, new: TensorType, *starts: TensorType) -> tuple[TensorType]:
        return (buffer,)


@dataclass(frozen=True)
class Replace(StateOperation):
    """Its operand is the slot's next contents. With `is_only`, nothing else in the model writes that slot."""

    has_effect: ClassVar[bool] = True
    slot: Slot
    is_only: bool

    def infer(self, x: TensorType) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Close(StateOperation):
    """After the last write: records how long the stream will be."""

    has_effect: ClassVar[bool] = True

    def infer(self) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class RaggedConcat(Mapping):
    """Along axis 2 of [batch, heads, length, size]: each item's cached positions, its new ones, and then zeros.

    The operands are the cache, the new positions, and how many of the cache's positions each item has. Its `total`
    is the length that the batch has in use afterwards. A cache that is longer than that keeps its length.
    """

    total: Dim

    def infer(self, past: TensorType, new: TensorType, counts: TensorType) -> tuple[TensorType]:
        return (TensorType(past.dtype, replaced(past.shape, 2, maximum(self.total, past.shape[2]))),)

    def element(self, index: Index, past: Elements, new: Elements, counts: Elements) -> Expr:
        position = index[2] - as_dim(counts[index[:1]])
        fresh = when(within(position, new.shape[2]), new[replaced(index, 2, position)], 0)
        return when(less(position, 0), past[index], fresh)


@dataclass(frozen=True)
class Evict(Mapping):
    """What a windowed cache keeps of a `RaggedConcat`: `capacity` positions, from each item's shift on.

    `total` counts every position that the batch has had. A stream keeps them all instead, so it can be truncated.
    """

    capacity: Dim
    total: Dim

    def infer(self, cache: TensorType, shifts: TensorType) -> tuple[TensorType]:
        return (TensorType(cache.dtype, replaced(cache.shape, 2, self.capacity)),)

    def element(self, index: Index, cache: Elements, shifts: Elements) -> Expr:
        position = index[2] + as_dim(shifts[index[:1]])
        return when(within(position, cache.shape[2]), cache[replaced(index, 2, position)], 0)
