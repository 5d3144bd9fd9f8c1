"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dims import Dim, DimLike, Index
from ...ir.graph import Value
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
# Where a position outside an extent reads: without a division if the pads are narrower than the extent, and in general.
_SOURCES: dict[str, tuple[_Move, _Move]] = {
    "edge": (_clamped, _clamped),
    "reflect": (lambda i, extent: d.minimum(d.maximum(i, -i), 2 * extent - 2 - i), reflected),
    "wrap": (lambda i, extent: i + (d.less(i, 0) - d.at_most(extent, i)) * extent, Dim.__mod__),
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
        # The inside has a branch of its own, so that it is read in whole vectors.
        is_inside = d.product(d.within(source[axis], kept[axis]) for axis in padded)
        if mode == "constant":
            return when(is_inside, data[source], filling[()])

        def read(move: _Move) -> Expr:
            return data[tuple(move(i, kept[axis]) if axis in padded else i for axis, i in enumerate(source))]

        near, anywhere = map(read, _SOURCES[mode])
        return when(is_inside, data[source], near if near is anywhere else when(is_narrow, near, anywhere))

    return t.generate(x.dtype, shape, element, x, t.scalar(0, x.dtype) if value is None else value)


@operator("Pad", since=2)
def pad_axes(x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str) -> Value:
    require_one_of("mode", mode, ("constant", *_SOURCES))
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
