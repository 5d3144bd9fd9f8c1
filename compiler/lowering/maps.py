"""The generic lowering of a tensor that is a function of its index."""

from __future__ import annotations

from ..ir.dims import Dim, dim
from ..ir.dtypes import DType
from ..ir.indexing import point, strides_of
from ..ir.primitives import Elements
from ..ir.scalars import Expr, cost_of, lift
from ..ir.substitution import Substitution, estimate
from ..kernel.builder import KernelBuilder
from .loops import Axis, axes_of, each_item, each_vector, merge, split_last
from .storage import Strided
from .transposing import crossing_axis, write_by_squares


def write(k: KernelBuilder, destination: Strided, source: Elements, vectorised: bool = True) -> None:
    index = point(source.shape)
    offset = destination.offset(index)
    axes, (address, value) = merge(in_memory_order(axes_of(index, source.shape), offset), [lift(offset), source[index]])
    if vectorised:
        axes, (address, value) = split_last(axes, [address, value])
        if rows := crossing_axis(axes, value):
            write_by_squares(k, destination.buffer, offset_in(address), value, axes, rows)
            return
    for counters, mask in (each_vector if vectorised else each_item)(k, axes, dim(cost_of(value) + 2)):
        here = Substitution(counters)
        k.store(destination.buffer, here.dim(offset_in(address)), here.expr(value), mask)


def materialise(
    k: KernelBuilder, source: Elements, innermost: int | None = None, dtype: DType | None = None
) -> Strided:
    """A dense copy in scratch, by default in the compute type. This is where a template's prologue runs."""
    buffer = k.scratch("copy", dtype or source.type.dtype.compute, source.type.size)
    copy = Strided(buffer, source.type, strides_of(source.shape, innermost))
    write(k, copy, source)
    return copy


def channels_last(k: KernelBuilder, source: Elements) -> Strided:
    """In place if it is stored so, else a copy."""
    stored = Strided.behind(source)
    return stored if stored and stored.strides[1] == 1 else materialise(k, source, innermost=1)


def in_memory_order(axes: list[Axis], offset: Dim) -> list[Axis]:
    """Outermost first. Axes that the offset is not linear in, or that tie, keep their order."""

    def stride(axis: Axis) -> float:
        slope = offset.slope(axis.counter.symbol)
        return float("inf") if slope is None else abs(estimate(slope))

    return sorted(axes, key=stride, reverse=True)


def offset_in(address: Expr) -> Dim:
    """The inverse of `lift`, by which an offset goes through `merge` with the values."""
    return address.dims[0] if address.dims else dim(int(address.attr))
