"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dims import Dim, DimLike, Index
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Elements
from ...ir.scalars import Expr, when
from ..registry import operator
from .axes import Axes
from .operands import extents_of, require_one_of


def reflected(position: Dim, extent: Dim) -> Dim:
    period = d.maximum(2 * extent - 2, 1)
    return d.minimum(position % period, period - position % period)


def _clamped(position: Dim, extent: Dim) -> Dim:
    return d.clamp(position, 0, extent - 1)


_Move = Callable[[Dim, Dim], Dim]


class _Border(NamedTuple):
    """Where a position reads: one that is less than an extent before the start or after the end, and any."""

    before: _Move
    after: _Move
    anywhere: _Move

    def near(self, i: Dim, extent: Dim) -> Dim:
        return i + d.less(i, 0) * (self.before(i, extent) - i) + d.at_most(extent, i) * (self.after(i, extent) - i)


_BORDERS = {
    "edge": _Border(lambda i, extent: d.ZERO, lambda i, extent: extent - 1, _clamped),
    "reflect": _Border(lambda i, extent: -i, lambda i, extent: 2 * extent - 2 - i, reflected),
    "wrap": _Border(Dim.__add__, Dim.__sub__, Dim.__mod__),
}


def pad(
    x: Value, before: Sequence[DimLike], after: Sequence[DimLike], mode: str = "constant", value: Value | None = None
) -> Value:
    """A negative amount crops. The other modes repeat what is left after cropping."""
    ends = list(zip(d.shape_of(before), x.shape, d.shape_of(after), strict=True))
    for axis, (first, extent, last) in enumerate(ends):
        text = f"its pads remove more than the {{}} elements of axis {axis}"
        check(d.at_most(0, first + extent + last), text, extent)
    shape = [d.maximum(first + extent + last, 0) for first, extent, last in ends]
    kept = [d.maximum(d.minimum(first, 0) + extent + d.minimum(last, 0), 0) for first, extent, last in ends]
    x = t.strided(x, [d.maximum(-first, 0) for first, _, _ in ends], [1] * x.rank, kept)
    padded = [axis for axis in range(x.rank) if shape[axis] != kept[axis]]
    if not padded:
        return x
    for axis in padded if mode != "constant" else ():
        has_source = d.any_of(d.less(0, kept[axis]), d.equal(shape[axis], 0))
        check(has_source, f"axis {axis} is empty, so it cannot be padded in {mode} mode")

    is_narrow = d.product(d.less(d.maximum(before[axis], after[axis]), kept[axis]) for axis in padded)

    def element(index: Index, data: Elements, filling: Elements) -> Expr:
        source = tuple(i - d.maximum(first, 0) for i, first in zip(index, before, strict=True))
        if mode == "constant":
            return when(d.product(d.within(source[axis], kept[axis]) for axis in padded), data[source], filling[()])

        def moved(move: _Move) -> Index:
            return tuple(move(i, kept[axis]) if axis in padded else i for axis, i in enumerate(source))

        # Each part of the last padded axis has a branch of its own, so that it is read in whole vectors.
        border, last = _BORDERS[mode], padded[-1]
        i, extent = source[last], kept[last]
        places = border.before(i, extent), i, border.after(i, extent)
        left, inside, right = (data[replaced(moved(border.near), last, place)] for place in places)
        near = when(d.within(i, extent), inside, when(d.less(i, 0), left, right))
        return when(is_narrow, near, data[moved(border.anywhere)])

    return t.generate(x.dtype, shape, element, x, t.scalar(0, x.dtype) if value is None else value)


@operator("Pad", since=2)
def pad_axes(x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str) -> Value:
    require_one_of("mode", mode, ("constant", *_BORDERS))
    chosen, amounts = Axes(range(x.rank) if axes is None else axes, x.rank), t.dims_of(pads)
    if len(amounts) != 2 * len(chosen):
        raise refusal(f"it needs {2 * len(chosen)} pads, not {len(amounts)}")
    for amount in amounts:
        check(d.within(amount + d.MAX_EXTENT, 2 * d.MAX_EXTENT), "a pad of {} is too large", amount)
    before, after = (chosen.spread(half, [0] * x.rank) for half in (amounts[: len(chosen)], amounts[len(chosen) :]))
    filling = None if value is None or value.tensor.size == 0 else t.cast(t.reshape(value, ()), x.dtype)
    return pad(x, before, after, mode, filling)


@operator("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: list[int] | None = None) -> Value:
    chosen, extents = Axes(range(x.rank) if axes is None else axes, x.rank), extents_of(shape)
    if len(extents) != len(chosen):
        raise refusal(f"its shape must have {len(chosen)} extents, not {len(extents)}")
    growth = [new - old for new, old in zip(chosen.spread(extents, x.shape), x.shape, strict=True)]
    before = [d.maximum(amount, 0) // 2 - d.maximum(-amount, 0) // 2 for amount in growth]
    return pad(x, before, [amount - first for amount, first in zip(growth, before, strict=True)])
