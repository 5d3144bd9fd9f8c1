"""Imperative kernels as nodes, for results that are no function of their index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..ir import dims as d
from ..ir.builder import append
from ..ir.dims import Dim
from ..ir.graph import Primitive, Value
from ..ir.terms import Leaf
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import THREADS, Buffer, Kernel
from .meanings import Meaning

LANES = 16
_VECTORS_PER_ITEM = 512


@dataclass(frozen=True)
class Routine(Primitive):
    """An imperative kernel. Its parameters are the operands and then the results, all dense.

    From its `meaning`, a target may write a kernel of its own instead.
    """

    kernel: Kernel = field(repr=False)
    types: tuple[TensorType, ...]
    meaning: Meaning | None = field(default=None, repr=False, compare=False)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def mentions(self) -> frozenset[Leaf]:
        return (super().mentions() | set(self.kernel.symbols)) - THREADS.leaves  # The host always has it.


def routine(
    write: Callable[..., None], operands: Sequence[Value], results: Sequence[TensorType], meaning: Meaning | None = None
) -> list[Value]:
    """Traces `write(k, *operands, *results)`, which gets a dense buffer for each and fills the results."""
    k = KernelBuilder(write.__name__)
    inputs = [k.parameter("in", operand.dtype) for operand in operands]
    write(k, *inputs, *(k.parameter("out", result.dtype) for result in results))
    return append(Routine(k.finish(), tuple(results), meaning), *operands).outputs


def copy(k: KernelBuilder, source: Buffer, destination: Buffer, size: Dim) -> None:
    with k.parallel(d.ceildiv(size, LANES * _VECTORS_PER_ITEM), 4 * _VECTORS_PER_ITEM) as item:
        for lanes in k.vectors(size, LANES, item * _VECTORS_PER_ITEM, _VECTORS_PER_ITEM):
            k.store(destination, lanes.index, source[lanes.index], lanes.mask)
