"""The primitives that the host program carries out itself: inputs, checks, control flow and sequences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...runtime.signature import Port
from .dims import Dim, Symbol
from .graph import Primitive
from .scalars import Message
from .types import BoxType, MapType, SequenceType, TensorType, Type, UnrankedType


@dataclass(frozen=True)
class Binder(Primitive):
    """A primitive whose results have extents that only it can know."""

    symbols: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols


@dataclass(frozen=True)
class Inputs(Binder):
    """The first node of a model. Checks its inputs against `ports`, with a symbol for each dim that they leave open."""

    has_effect: ClassVar[bool] = True
    ports: tuple[Port, ...]
    types: tuple[Type, ...]

    def infer(self) -> tuple[Type, ...]:
        return self.types


@dataclass(frozen=True)
class Bind(Binder):
    """Loads each element of a small tensor into a symbol. A float is loaded as its bits."""

    def infer(self, x: TensorType) -> tuple[()]:
        assert x.size == len(self.symbols)
        return ()


@dataclass(frozen=True)
class Locate(Binder):
    """Binds its symbol to the address of a constant."""

    def infer(self, x: TensorType) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Draw(Binder):
    """Binds its symbol to the next key of the call's random stream. `seed` takes the place of the call's."""

    seed: int | None

    def infer(self) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Check(Primitive):
    """Fails the run unless `condition` holds."""

    has_effect: ClassVar[bool] = True
    condition: Dim
    message: Message

    def infer(self) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Yield(Primitive):
    """Ends a region, with its results. In a loop, `again` says whether to go on."""

    has_effect: ClassVar[bool] = True
    again: Dim | None = None

    def infer(self, *results: Type) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class If(Binder):
    """Runs its first region or its second. Its symbols are the extents on which they differ."""

    condition: Dim
    types: tuple[Type, ...]

    def infer(self) -> tuple[Type, ...]:
        return self.types


@dataclass(frozen=True)
class Loop(Binder):
    """Runs its region at most `trips` times, from the operands to the results.

    The first symbol counts the trips; the others are the carried extents that change.
    """

    trips: Dim
    enter: Dim
    types: tuple[Type, ...]

    def infer(self, *initial: Type) -> tuple[Type, ...]:
        return self.types


# Boxes: whatever is not a plain tensor. Positions have been checked, and count from the start.


@dataclass(frozen=True)
class Box(Primitive):
    """Its operand as a value of `type`, which it is known to fit. With no operand, an optional that is absent."""

    type: BoxType

    def infer(self, *content: Type) -> tuple[BoxType]:
        return (self.type,)


@dataclass(frozen=True)
class Squeezed(Box):
    """A tensor without the axes whose extent is 1 in this run."""


@dataclass(frozen=True)
class Presence(Binder):
    """Binds its symbol to whether an optional holds a value."""

    def infer(self, optional: BoxType) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Zip(Primitive):
    """A map from the keys to each row of a matrix."""

    def infer(self, keys: TensorType, values: TensorType) -> tuple[MapType]:
        return (MapType(keys.dtype, values.dtype, per_row=True),)


@dataclass(frozen=True)
class EmptySequence(Primitive):
    type: SequenceType

    def infer(self) -> tuple[SequenceType]:
        return (self.type,)


@dataclass(frozen=True)
class Splice(Primitive):
    """The sequence less `erase` items at `position`, and with the second operand there, if there is one."""

    position: Dim
    erase: int

    def infer(self, sequence: SequenceType, item: TensorType | UnrankedType | None = None) -> tuple[SequenceType]:
        if item is None:
            return (sequence,)
        return (sequence.join(UnrankedType.holding(item) if isinstance(item, TensorType) else item),)


@dataclass(frozen=True)
class Length(Binder):
    """Binds its symbol to the length of a sequence, or to the rank of a tensor."""

    def infer(self, box: BoxType) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Item(Binder):
    """The tensor at `position` of a sequence or a map, or with no position the one that the box is.

    Fails with `misfit` unless it has the type's rank.
    """

    position: Dim | None
    type: TensorType | UnrankedType
    misfit: Message

    def infer(self, box: BoxType) -> tuple[Type]:
        return (self.type,)


@dataclass(frozen=True)
class Join(Binder):
    """All the items, one after another along `axis`, which is a new one if `stack`.

    Fails with `misfit` unless they agree on the other extents that it binds. With no items, every symbol is 0.
    """

    axis: int
    stack: bool
    type: TensorType
    misfit: Message

    def infer(self, sequence: SequenceType) -> tuple[TensorType]:
        return (self.type,)
