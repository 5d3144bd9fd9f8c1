"""Routines whose result is their first operand with a few elements changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..ir.builder import append
from ..ir.graph import Value
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Kernel
from .meanings import Meaning
from .tracing import Routine, copy


@dataclass(frozen=True)
class Update(Routine):
    """Its kernel copies the operand and changes the copy. `in_place` is the same without the copying."""

    in_place: Kernel = field(repr=False, kw_only=True)


@dataclass(frozen=True)
class Overwrite(Routine):
    """Its result is where its first operand was, which nothing needs any more."""


def updated(
    data: Value, write: Callable[..., None], operands: Sequence[Value], meaning: Meaning | None = None
) -> Value:
    """Traces `write(k, *operands, result)`, where the result starts as `data`."""

    def traced(copies: bool) -> Kernel:
        k = KernelBuilder(write.__name__)
        source, *others = (k.parameter("in", operand.dtype) for operand in (data, *operands))
        result = k.parameter("out", data.dtype)
        if copies:
            copy(k, source, result, data.tensor.size)
        write(k, *others, result)
        return k.finish()

    return append(Update(traced(True), (data.tensor,), meaning, in_place=traced(False)), data, *operands).output
