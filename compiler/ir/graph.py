"""The SSA graph: values, the nodes that define them, and regions of nodes."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, ClassVar, TypeVar

from .arithmetic import Arithmetic, Number
from .dims import Dim, Shape, Symbol
from .dtypes import DType
from .indexing import strides_of
from .lazy import cached_property
from .scalars import Expr
from .substitution import Substitution
from .terms import Leaf, Term
from .types import SequenceType, TensorType, Type

P = TypeVar("P", bound="Primitive")


@dataclass(frozen=True)
class Primitive:
    """An operation with its parameters. Two that compare equal give equal results on equal operands."""

    # Kept even when nothing uses its results.
    has_effect: ClassVar[bool] = False

    def infer(self, *operands: Any) -> tuple[Type, ...]:
        """The types of the results. Operands have been made to fit by then, so a misfit is an assertion."""
        raise NotImplementedError

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that it gives values, for its regions and for every later node."""
        return ()

    def mentions(self) -> frozenset[Leaf]:
        return self._leaves

    @cached_property
    def _leaves(self) -> frozenset[Leaf]:
        return leaves_in(self)


def leaves_in(item: object) -> frozenset[Leaf]:
    """The leaves of every term in a parameter or a type."""
    if isinstance(item, Term):
        return item.leaves
    if isinstance(item, TensorType):
        return frozenset().union(*[extent.leaves for extent in item.shape])
    kind: type = type(item)
    parts = item if isinstance(item, (tuple, list)) else [getattr(item, name) for name in _field_names(kind)]
    return frozenset().union(*map(leaves_in, parts))


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(part.name for part in fields(kind)) if is_dataclass(kind) else ()


def substituted(item: Any, substitution: Substitution) -> Any:
    """A parameter or a type with the substitution made in every term."""
    kind: type = type(item)
    if kind is Dim:
        return substitution.dim(item)
    if kind is Expr:
        return substitution.expr(item)
    is_tuple = isinstance(item, tuple)
    names = () if is_tuple else _field_names(kind)
    old = item if is_tuple else [getattr(item, name) for name in names]
    new = [substituted(part, substitution) for part in old]
    if all(map(operator.is_, old, new)):
        return item
    return tuple(new) if is_tuple else kind(**dict(zip(names, new, strict=True)))


class Value(Arithmetic):
    """Defined once: by `node`, or as an argument of a region.

    `uses` lists each node once for each operand that this value is. `innermost` is the axis that
    is contiguous in memory, where that is not the last; it never changes what the value means.
    """

    def __init__(self, type: Type, node: Node | None = None) -> None:
        self.type, self.node = type, node
        self.uses: list[Node] = []
        self.innermost: int | None = None

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType), f"expected a tensor, not {self.type}"
        return self.type

    @property
    def sequence(self) -> SequenceType:
        assert isinstance(self.type, SequenceType), f"expected a sequence, not {self.type}"
        return self.type

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> Shape:
        return strides_of(self.shape, self.innermost)

    def made_by(self, kind: type[P]) -> P | None:
        return self.node.primitive if self.node and isinstance(self.node.primitive, kind) else None

    @property
    def operands(self) -> list[Value]:
        return self.node.inputs if self.node else []

    def replace_with(self, other: Value) -> None:
        for user in self.uses:
            user.inputs[user.inputs.index(self)] = other
        other.uses += self.uses
        self.uses = []

    def apply(self, op: str, *args: Value | Number) -> Value:
        from .tensors import elementwise

        return elementwise(op, *args)

    def __repr__(self) -> str:
        return f"<{self.type}>"


class Node:
    """`origins` describes the ONNX nodes that it came from, for errors and profiles."""

    def __init__(
        self, primitive: Primitive, inputs: Sequence[Value], regions: Sequence[Region], origins: tuple[str, ...]
    ) -> None:
        self.primitive, self.inputs, self.regions, self.origins = primitive, list(inputs), list(regions), origins
        self.outputs = [Value(type, self) for type in primitive.infer(*(value.type for value in inputs))]
        for value in inputs:
            value.uses.append(self)

    @property
    def output(self) -> Value:
        (output,) = self.outputs
        return output

    def set_input(self, position: int, value: Value) -> None:
        self.inputs[position].uses.remove(self)
        self.inputs[position] = value
        value.uses.append(self)

    def detach(self) -> None:
        """Give up its operands, and those of the nodes inside it, on leaving the graph."""
        for value in self.inputs:
            value.uses.remove(self)
        for region in self.regions:
            region.discard()


@dataclass(eq=False)
class Region:
    """Nodes in the order in which they run. The last takes the results. They may use the values around them."""

    arguments: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    @property
    def results(self) -> list[Value]:
        return self.nodes[-1].inputs

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those inside it."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def with_nested(self) -> list[Region]:
        return [self, *(region for node in self.walk() for region in node.regions)]

    def discard(self) -> None:
        for node in self.nodes:
            node.detach()
