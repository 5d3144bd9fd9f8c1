"""Building a node when the length of an operand that decides a shape is known only in the run, as that of `v[i:j]` is.

The other operands mostly allow one length, which is then checked. Where they allow several, each gets a branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...runtime.errors import ModelError
from ..ir import tensors as t
from ..ir.dims import Dim
from ..ir.flow import switch
from ..ir.graph import Value
from ..ir.types import TensorType, Type
from .cases import MAX_OPEN_RANK, working_cases

Inputs = list[Value | None]


def build_for_any_length(inputs: Inputs, outputs: int, build: Callable[[Inputs], list[Value]]) -> list[Value]:
    try:
        return build(inputs)
    except t.OpenLength as error:
        length = error.length
        if not any(_has_length(x, length) for x in inputs):
            raise ModelError(str(error)) from None

    def with_length(count: int) -> list[Value]:
        fixed = [t.refine(x, [count]) if x is not None and _has_length(x, length) else x for x in inputs]
        return build_for_any_length(fixed, outputs, build)

    rank = _highest_rank([x.type for x in inputs if x is not None])
    # Pad takes two numbers for each axis, and Split one for each output.
    counts = sorted({*range(max(2 * rank, MAX_OPEN_RANK) + 1), outputs})
    possible = [count for count in counts if length.low <= count <= length.high] or [length.low]
    working = working_cases(possible, with_length)
    modest = [count for count, types in working.items() if _highest_rank(types) <= max(rank + 1, MAX_OPEN_RANK)]
    return switch(length, modest or list(working), with_length, "an operand that decides a shape must have a length")


def _has_length(x: Value | None, length: Dim) -> bool:
    return x is not None and isinstance(x.type, TensorType) and x.shape == (length,)


def _highest_rank(types: Sequence[Type]) -> int:
    return max((len(type.shape) for type in types if isinstance(type, TensorType)), default=0)
