"""Kernels: statements over the expressions of `ir.scalars`.

An expression is evaluated when its statement runs. One that depends on a `dims.lane` or on a wide
variable is a vector, and the target decides whether a vector access is contiguous, repeated or scattered.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import numpy as np

from ...runtime.abi import MAX_THREADS, Service
from ..ir.dims import Dim, DimLike, Symbol, dim, symbol
from ..ir.dtypes import DType
from ..ir.lazy import cached_property
from ..ir.scalars import Expr, find, lift, make
from ..ir.terms import Leaf, Term, of_kind

# How many threads a run may use, and so the limit of every `Parallel.worker`.
THREADS = symbol("threads", 1, MAX_THREADS)


@dataclass(eq=False)
class Buffer(Leaf):
    """A pointer to elements. Offsets count elements, not bytes."""

    name: str
    dtype: DType

    def __getitem__(self, offset: DimLike) -> Expr:
        return make("load", self.dtype, dims=(dim(offset),), attr=self)

    def address(self, offset: DimLike = 0) -> Expr:
        return make("address", DType.i64, dims=(dim(offset),), attr=self)

    def __reduce__(self) -> tuple[Any, ...]:
        return buffer_named, (self.name, self.dtype)


@cache
def buffer_named(name: str, dtype: DType) -> Buffer:
    """One object for each name, as with symbols, so that kernels that were written alike compare equal."""
    return Buffer(name, dtype)


# The run's `kiln_call`, which every kernel can see.
CALL = buffer_named("call", DType.i64)


@dataclass(eq=False)
class Variable(Leaf):
    name: str
    dtype: DType
    width: int = 1

    @property
    def value(self) -> Expr:
        return make("variable", self.dtype, attr=self)

    def __reduce__(self) -> tuple[Any, ...]:
        return variable_named, (self.name, self.dtype, self.width)


@cache
def variable_named(name: str, dtype: DType, width: int) -> Variable:
    return Variable(name, dtype, width)


@dataclass(eq=False)
class Statement:
    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    @property
    def defines(self) -> tuple[Leaf, ...]:
        """What it names for the rest of its block."""
        return ()

    @property
    def scopes(self) -> tuple[Leaf, ...]:
        """What it names for its own blocks."""
        return ()

    def parts(self) -> list[Term | Leaf]:
        items = (item for part in vars(self).values() for item in (part if isinstance(part, tuple) else [part]))
        return [item for item in items if isinstance(item, Term | Leaf)]

    def mentions(self) -> set[Leaf]:
        """What it reads or writes itself, apart from its blocks."""
        found: set[Leaf] = set()
        for part in self.parts():
            found |= part.leaves if isinstance(part, Term) else {part}
        return found - {*self.defines, *self.scopes}


Block = list[Statement]


@dataclass(eq=False)
class Definition(Statement):
    """Names `target` for the rest of its block."""

    target: Leaf

    @property
    def defines(self) -> tuple[Leaf, ...]:
        return (self.target,)


@dataclass(eq=False)
class Declare(Definition):
    target: Variable
    value: Expr


@dataclass(eq=False)
class Let(Definition):
    """Gives a symbol the value that an integer has now."""

    target: Symbol
    value: Expr


@dataclass(eq=False)
class Point(Definition):
    """A buffer that starts at an address."""

    target: Buffer
    address: Expr


@dataclass(eq=False)
class Local(Definition):
    """A buffer on the stack."""

    target: Buffer
    size: int


@dataclass(eq=False)
class Request(Definition):
    """Calls a function of the runtime's table."""

    target: Variable
    service: Service
    arguments: tuple[Expr, ...]


@dataclass(eq=False)
class Assign(Statement):
    variable: Variable
    value: Expr


@dataclass(eq=False)
class Store(Statement):
    """Where `mask` is 0, the value is neither evaluated nor stored."""

    buffer: Buffer
    offset: Dim
    value: Expr
    mask: Dim


@dataclass(eq=False)
class Prefetch(Statement):
    """A hint, so the address need not be valid."""

    address: Expr


@dataclass(eq=False)
class Evaluate(Statement):
    """For the sake of a fault in it."""

    value: Expr


@dataclass(eq=False)
class Compound(Statement):
    body: Block = field(default_factory=list, kw_only=True)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(eq=False)
class For(Compound):
    counter: Symbol
    start: Dim
    stop: Dim
    step: int

    @property
    def scopes(self) -> tuple[Leaf, ...]:
        return (self.counter,)


@dataclass(eq=False)
class Parallel(Compound):
    """A loop whose items may run in any order and at once. `cost` estimates one in cycles.

    It may read the variables around it, but not assign them. Items that run at once have different `worker`s.
    """

    counter: Symbol
    worker: Symbol
    count: Dim
    cost: Dim

    @property
    def scopes(self) -> tuple[Leaf, ...]:
        return (self.counter, self.worker)


@dataclass(eq=False)
class Branch(Compound):
    condition: Expr
    otherwise: Block = field(default_factory=list)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body, self.otherwise)


@dataclass(eq=False)
class Break(Statement):
    """Leaves the innermost `For`."""


@dataclass(eq=False)
class Return(Statement):
    pass


@dataclass(eq=False)
class Launch(Statement):
    """Runs a kernel, with an address for each of its buffers and an argument for each of its symbols.

    By default, its symbols have the values that they have here.
    """

    kernel: Kernel
    addresses: tuple[Expr, ...]
    arguments: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        self.arguments = self.arguments or tuple(lift(symbol.dim) for symbol in self.kernel.symbols)


class Packing(Hashable, Protocol):
    """Rearranges a constant at compile time, into the layout that a kernel reads."""

    def __call__(self, array: np.ndarray, /) -> np.ndarray: ...


class Kernel:
    """A function of `buffers` and `symbols`. Those with the same statements are equal, and share their code.

    Some buffers are not operands of the graph: `scratch` has the number of elements that the
    caller provides for each, and `packed` the operand that each is made from, and how.
    """

    def __init__(
        self,
        name: str,
        buffers: list[Buffer],
        body: Block,
        scratch: dict[Buffer, Dim],
        packed: dict[Buffer, tuple[int, Packing]],
    ) -> None:
        self.name, self.buffers, self.body, self.scratch, self.packed = name, buffers, body, scratch, packed
        self.free = free_leaves(body)
        sizes = {leaf for size in scratch.values() for leaf in size.leaves}
        self.symbols = of_kind(Symbol, self.free | sizes)

    @cached_property
    def _form(self) -> Hashable:
        return self.name, tuple(self.buffers), _form_of(self.body), (*self.scratch.items(), *self.packed.items())

    @cached_property
    def _hash(self) -> int:
        return hash(self._form)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its hash, which differs from process to process."""
        return Kernel, (self.name, self.buffers, self.body, self.scratch, self.packed)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Kernel) and self._form == other._form)

    @cached_property
    def may_fail(self) -> bool:
        if any(isinstance(s, Launch) and s.kernel.may_fail for s in self.body):
            return True
        terms = (part for s in statements(self.body) for part in s.parts() if isinstance(part, Term))
        return bool(find("fault", *terms))


def _form_of(block: Block) -> Hashable:
    def parts(statement: Statement) -> Iterator[Hashable]:
        return (_form_of(part) if isinstance(part, list) else part for part in vars(statement).values())

    return tuple((type(statement), *parts(statement)) for statement in block)


def statements(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from statements(inner)


def free_leaves(block: Block) -> set[Leaf]:
    """What a block uses but does not define. Lanes and the call are defined everywhere."""
    free: set[Leaf] = set()
    for statement in reversed(block):
        free -= set(statement.defines)
        free |= statement.mentions()
        for inner in statement.blocks:
            free |= free_leaves(inner) - set(statement.scopes)
    return {leaf for leaf in free - {CALL} if not (isinstance(leaf, Symbol) and leaf.width > 1)}
