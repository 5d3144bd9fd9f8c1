"""Imperative kernels as nodes, for results that are no function of their index."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from . import dims as d
from .builder import append
from .control import Routine
from .dims import Dim
from .graph import Value
from .types import TensorType

LANES = 16
_VECTORS_PER_ITEM = 512


def routine(write: Callable[..., None], operands: Sequence[Value], results: Sequence[TensorType]) -> list[Value]:
    """Traces `write(k, *operands, *results)`, which gets a dense buffer for each and fills the results."""
    k = KernelBuilder(write.__name__)
    inputs = [k.parameter("in", operand.dtype) for operand in operands]
    write(k, *inputs, *(k.parameter("out", result.dtype) for result in results))
    return append(Routine(k.finish(), tuple(results)), *operands).outputs


def copy(k: KernelBuilder, source: Buffer, destination: Buffer, size: Dim) -> None:
    with k.parallel(d.ceildiv(size, LANES * _VECTORS_PER_ITEM), 4 * _VECTORS_PER_ITEM) as item:
        for lanes in k.vectors(size, LANES, item * _VECTORS_PER_ITEM, _VECTORS_PER_ITEM):
            k.store(destination, lanes.index, source[lanes.index], lanes.mask)
