"""How much a model may ask of the compiler. A few bytes of ONNX can describe a graph of any size.

Work is counted rather than timed, so that a busy machine refuses no more than an idle one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ...runtime.errors import ModelError

MAX_RANK = 32
MAX_ELEMENTS = 2**48
# With every call of a function expanded.
MAX_NODES = 500_000
# Of subgraphs and calls together.
MAX_NESTING = 32
# To build one ONNX node, and further for each of its inputs and outputs. A step makes a node, a term or a monomial.
STEPS_PER_NODE, STEPS_PER_OPERAND = 50_000, 500
# After the import, only each single request is limited.
_STEPS_AT_ONCE = 2_000
# Of the expression for one element. Whatever walks one recurses.
MAX_EXPRESSION_DEPTH = 200
# The bytes that may be folded in any model. One with weights may fold more.
FOLDED_BYTES = 1 << 27
# Of a table that an operator works out from its attributes.
MAX_TABLE_ENTRIES = 1 << 27


class LimitError(ModelError):
    """Ends the import at once, where another refusal may only rule out one rank of several."""


class OutOfSteps(LimitError):
    """The importer puts the node's name to it."""

    def __str__(self) -> str:
        return "it unrolls into too much code; check its ranks, attributes and constant operands"


def excess_of(extents: Sequence[int]) -> str | None:
    """What is too large about a tensor with at least these extents. An empty one still has strides."""
    if len(extents) > MAX_RANK:
        return f"has a rank of {len(extents)}, and the limit is {MAX_RANK}"
    if math.prod(max(extent, 1) for extent in extents) > MAX_ELEMENTS:
        return "has over 2**48 elements, which no memory holds"
    return None


@dataclass
class _Allowance:
    left: int


_STEPS: ContextVar[_Allowance | None] = ContextVar("steps", default=None)
_FOLDING: ContextVar[_Allowance | None] = ContextVar("folding", default=None)


@contextmanager
def _allowing(variable: ContextVar[_Allowance | None], amount: int) -> Iterator[None]:
    token = variable.set(_Allowance(amount))
    try:
        yield
    finally:
        variable.reset(token)


def steps_for(operands: int) -> AbstractContextManager[None]:
    """Around the building of an ONNX node. The nodes inside it have steps of their own."""
    return _allowing(_STEPS, STEPS_PER_NODE + STEPS_PER_OPERAND * operands)


def spend(steps: int = 1) -> None:
    """Call it before any loop or list whose length a number in the model decides."""
    if allowance := _STEPS.get():
        allowance.left -= steps
        if allowance.left < 0:
            raise OutOfSteps
    elif steps > _STEPS_AT_ONCE:
        raise LimitError("the model's indices are too intricate to compile; lower its ranks, or pin dims with dims=")


def folding(further_bytes: int = 0) -> AbstractContextManager[None]:
    return _allowing(_FOLDING, FOLDED_BYTES + further_bytes)


def allow_folding(further_bytes: int) -> None:
    if allowance := _FOLDING.get():
        allowance.left += further_bytes


def may_fold(size: int) -> bool:
    """Takes so many bytes from the allowance, if it has them. What is not folded is computed in each run."""
    allowance = _FOLDING.get() or _Allowance(size)
    if size > allowance.left:
        return False
    allowance.left -= size
    return True
