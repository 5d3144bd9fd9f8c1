"""Where new nodes go. Operators and passes call plain functions, and those append to the current region."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from ...runtime.abi import NUMBER_MARK, NUMBERS_PER_MESSAGE
from ...runtime.errors import ModelError
from .control import Check
from .dims import MAX_EXTENT, Dim, DimLike, Symbol, shape_of, symbol
from .graph import Node, Primitive, Region, Value
from .limits import MAX_TABLE_ENTRIES, LimitError, excess_of, spend
from .scalars import Message
from .terms import of_kind
from .types import TensorType, Type


@dataclass(frozen=True)
class Cursor:
    """`is_conditional` marks a region that may never run, where a certain failure must wait for the run."""

    nodes: list[Node]
    origins: tuple[str, ...] = ()
    is_conditional: bool = False
    serial: Iterator[int] = field(default_factory=itertools.count)


_CURSOR: ContextVar[Cursor] = ContextVar("cursor")


@contextmanager
def at(cursor: Cursor) -> Iterator[None]:
    token = _CURSOR.set(cursor)
    try:
        yield
    finally:
        _CURSOR.reset(token)


@contextmanager
def on_behalf_of(*origins: str) -> Iterator[None]:
    with at(replace(_CURSOR.get(), origins=origins)):
        yield


@contextmanager
def new_region(arguments: Sequence[Value] = ()) -> Iterator[Region]:
    region = Region(list(arguments))
    with inside(region):
        yield region


def inside(region: Region) -> AbstractContextManager[None]:
    return at(replace(_CURSOR.get(), nodes=region.nodes, is_conditional=True))


def is_building() -> bool:
    return _CURSOR.get(None) is not None


def nodes() -> list[Node]:
    """Those of the current region so far."""
    return _CURSOR.get().nodes


def origins() -> tuple[str, ...]:
    return _CURSOR.get().origins


def append(primitive: Primitive, *operands: Value, regions: Sequence[Region] = ()) -> Node:
    cursor = _CURSOR.get()
    spend()
    node = Node(primitive, operands, regions, cursor.origins)
    for value in node.outputs:
        require_possible(value.type)
    cursor.nodes.append(node)
    return node


def require_possible(type: Type) -> None:
    if not isinstance(type, TensorType):
        return
    if excess := excess_of([extent.low for extent in type.shape]):
        raise LimitError(about(f"it needs a tensor that {excess}"))
    # Only after a check that is sure to fail, but waits for the run.
    if any(extent.high < 0 for extent in type.shape):
        raise refusal("its operands and attributes give a negative extent; check their sizes")


def require_table(entries: int, what: str) -> None:
    """Before making an array whose size a number in the model decides."""
    if entries > MAX_TABLE_ENTRIES:
        raise LimitError(about(f"{what} would need a table of {entries:,} entries, and the limit is 2**27"))


def fresh_symbol(hint: str, low: int = 0, high: int = MAX_EXTENT, source: str = "") -> Dim:
    """`hint` may be a model's text; only its ASCII letters reach the name."""
    stem = "".join(letter for letter in hint if letter.isascii() and letter.isalpha())[:16] or "n"
    return symbol(f"{stem}_{next(_CURSOR.get().serial)}", low, high, source)


def fresh_word(hint: str) -> Dim:
    """A symbol for any 64 bits."""
    return fresh_symbol(hint, -(2**63), 2**63 - 1)


def message(text: str, *numbers: DimLike) -> Message:
    """An error about the current ONNX node. Each {} in `text` stands for the next number."""
    assert text.count("{}") == len(numbers) <= NUMBERS_PER_MESSAGE
    return Message(about(text.replace("{}", NUMBER_MARK)), shape_of(numbers))


def check(condition: Dim, text: str, *numbers: DimLike) -> None:
    """Require `condition`: now if it is known, else in every run, naming the inputs that it depends on."""
    if condition == 1:
        return
    if condition == 0 and not _CURSOR.get().is_conditional:
        raise refusal(text.format(*numbers))
    error = message(text, *numbers)
    if sources := sorted({unknown.source for unknown in of_kind(Symbol, condition.leaves)} - {""}):
        error = replace(error, text=f"{error.text}; check {' and '.join(sources)}")
    append(Check(condition, error))


def refusal(text: str) -> ModelError:
    """An error to raise at compile time, about the current ONNX node."""
    return ModelError(about(text))


def about(text: str) -> str:
    return ": ".join((*_CURSOR.get().origins[:1], text))
