"""Imperative kernels as nodes, for results that are no function of their index."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..kernel.builder import KernelBuilder
from .builder import append
from .control import Routine
from .graph import Value
from .types import TensorType


def routine(write: Callable[..., None], operands: Sequence[Value], results: Sequence[TensorType]) -> list[Value]:
    """Traces `write(k, *operands, *results)`, which gets a dense buffer for each and fills the results."""
    k = KernelBuilder(write.__name__)
    inputs = [k.parameter("in", operand.dtype) for operand in operands]
    write(k, *inputs, *(k.parameter("out", result.dtype) for result in results))
    return append(Routine(k.finish(), tuple(results)), *operands).outputs
