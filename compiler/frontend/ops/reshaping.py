"""Reshape, in whose operand -1 stands for the rest and 0 for the input's own extent."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check
from ...ir.dims import Dim
from ...ir.flow import branch
from ...ir.graph import Value
from ...ir.terms import of_kind
from ..layers import Layers
from ..registry import operator
from .axes import either


@operator("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0, among_layers: Layers = Layers.AHEAD) -> Value:
    wanted = list(t.dims_of(shape))
    for extent in wanted:
        if extent not in x.shape:
            check(d.at_most(-1, extent), "an extent cannot be {}", extent)
    if allowzero:
        return _reshaped(x, wanted)

    # Exporters compute most extents from the input's own. A choice in each would pile up, layer upon layer, and no
    # index would cancel. So the usual run takes them as they are, and one in which any is 0 has a branch of its own.
    computed = [axis for axis, extent in enumerate(wanted[: x.rank]) if _is_computed_from(extent, x)]
    exact = [_copying_zero(extent, x, axis) for axis, extent in enumerate(wanted)]
    usual = [wanted[axis] if axis in computed else extent for axis, extent in enumerate(exact)]
    doubtful = [axis for axis in computed if not _divides(wanted[axis], x.shape[axis])]
    if among_layers is not Layers.NONE:
        # Nearly every layer has one of these, which could differ only in the shape of an empty tensor.
        doubtful = [axis for axis in doubtful if not _divides(wanted[axis], x.tensor.size)]
    copies = d.any_of(*(d.equal(wanted[axis], 0) * d.less(0, x.shape[axis]) for axis in doubtful))
    if among_layers is Layers.AHEAD:
        # After a branch the layers would not know how the extents are related.
        text = "an extent that it computes is 0, but its input is not empty; to copy one, give a constant 0"
        check(d.any_of(1 - copies, d.equal(x.tensor.size, 0)), text)
        return _reshaped(x, usual)
    return branch(copies, lambda: [_reshaped(x, exact)], lambda: [_reshaped(x, usual)])[0]


def _reshaped(x: Value, wanted: Sequence[Dim]) -> Value:
    # No extent of the input is negative, though its bounds may not show that.
    is_open = [d.dim(0) if extent in x.shape else d.less(extent, 0) for extent in wanted]
    check(d.at_most(d.total(is_open), 1), "only one extent may be -1")
    rest = x.tensor.size // d.product(extent if extent in x.shape else d.maximum(extent, -extent) for extent in wanted)
    chosen = [d.choose(flag, rest, extent) for flag, extent in zip(is_open, wanted, strict=True)]
    return t.reshape(x, [extent if extent in x.shape else d.maximum(extent, 0) for extent in chosen])


def _is_from_shapes(extent: Dim) -> bool:
    symbols = of_kind(d.Symbol, extent.leaves)
    return bool(symbols) and all(symbol.low >= 0 for symbol in symbols)


def _is_computed_from(extent: Dim, x: Value) -> bool:
    return _is_from_shapes(extent) and not (extent.leaves.isdisjoint(x.tensor.size.leaves) and d.never_negative(extent))


def _divides(factor: Dim, whole: Dim) -> bool:
    """So the whole is 0 if the factor is."""
    return whole // factor * factor == whole


def _copying_zero(extent: Dim, x: Value, axis: int) -> Dim:
    if axis >= x.rank or extent == x.shape[axis]:
        return extent
    if _is_from_shapes(extent) and d.never_negative(extent):
        return either(d.equal(extent, 0), x.shape[axis], extent)
    return extent + d.equal(extent, 0) * x.shape[axis]
