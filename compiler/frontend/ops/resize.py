"""Resize and Upsample. Coordinates are float32, as in ONNX Runtime, so that ties fall the same way."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import ceil, clip, equal, floor, maximum, minimum, where
from ...ir.builder import check, refusal
from ...ir.dims import Dim, Index, Shape
from ...ir.dtypes import INTEGERS, DType, value_range
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.integers import as_dim
from ...ir.limits import MAX_ELEMENTS
from ...ir.primitives import Elements
from ...ir.scalars import Expr, const, lift
from ...ir.substitution import TYPICAL_SIDE, estimate
from ..registry import operator
from .axes import regroup
from .interpolation import (
    RADIUS,
    Taps,
    arithmetic_type,
    as_position,
    interpolate,
    neighbour,
    require_addressable,
    weight_at,
)
from .operands import axes_in, extents_of, require_one_of, require_shape

_MAX_UNROLLED_TAPS = 8
# A coordinate this near to a half is a tie, as in ONNX Runtime.
_TIE = 1e-6
# More than the rounding error of a blend of bytes, so that truncating does not take a level off a flat area.
_SLACK = 2.0**-13


@dataclass(frozen=True)
class _Axis:
    """`region` is the part that tf_crop_and_resize takes. `is_copy` holds if the scales change no extent at all."""

    number: int
    old: Dim
    new: Dim
    scale: Expr
    region: tuple[Expr, ...]
    is_copy: Dim

    def coordinate(self, i: Dim, transformation: str) -> Expr:
        x, old, new = (lift(value, self.scale.dtype) for value in (i, self.old, self.new))
        if transformation == "tf_crop_and_resize":
            start, end = (edge.cast(x.dtype) for edge in self.region)
            spread = start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
            return where(new > 1, spread, 0.5 * (start + end) * (old - 1))
        centred = (x + 0.5) / self.scale - 0.5
        match transformation:
            case "half_pixel":
                moved = centred
            case "half_pixel_symmetric":
                moved = old / 2 * (1 - new / (self.scale * old)) + centred
            case "pytorch_half_pixel":
                moved = where(new > 1, centred, 0)
            case "tf_half_pixel_for_nn":
                moved = (x + 0.5) / self.scale
            case "align_corners":
                moved = x * (old - 1) / maximum(new - 1, 1)
            case _:
                moved = x / self.scale
        # A scale that turns out to be 1 leaves its axis alone, as a constant 1 does.
        return where(equal(self.scale, 1) | lift(self.is_copy, DType.bool), x, moved)

    def row(self, index: Index) -> Index:
        return (index[self.number],)


_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn",
    "align_corners", "asymmetric", "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: where(x - floor(x) - 0.5 > _TIE, ceil(x), floor(x)),
    "round_prefer_ceil": lambda x: where(x - floor(x) - 0.5 < -_TIE, floor(x), ceil(x)),
    "floor": floor,
    "ceil": ceil,
}
# With these and a whole scale, each element is just repeated.
_REPEATING = {
    ("asymmetric", "floor"),
    *itertools.product(
        ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")
    ),
}


def _extent(size: Expr) -> Dim:
    """Rounded down."""
    whole = clip(size, 0, d.MAX_EXTENT).cast(DType.i64)
    return as_dim(whole) if whole.op == "const" else t.extent_from(t.scalar(whole, DType.i64), "resized")


def _positive(scale: Expr) -> Expr:
    check(is_valid := as_dim((scale > 0) & (scale < math.inf)), "its scales must be positive and finite")
    return lift(1, scale.dtype) if is_valid == 0 else scale


def _scaled(old: Dim, scale: Expr) -> Dim:
    if scale.op == "const" and 0 < scale.attr < 2**16 and (exact := Fraction(float(scale.attr))).denominator <= 16:
        return old * exact.numerator // exact.denominator
    return _extent(scale * old)


def _ratio(new: Dim, old: Dim, dtype: DType) -> Expr:
    factor = new // old
    return lift(factor, dtype) if factor.value and factor * old == new else lift(new, dtype) / old


def _plan(
    x: Value, roi: Value | None, scales: Value | None, sizes: Value | None, axes: list[int], policy: str
) -> list[_Axis]:
    def listed(operand: Value, what: str, each: int = 1) -> Value:
        return require_shape(operand, [each * len(axes)], f"its {what}")

    olds, dtype = [x.shape[axis] for axis in axes], DType.f64 if x.dtype is DType.f64 else DType.f32
    if scales is not None and sizes is None:
        factors = list(map(_positive, t.scalars_of(listed(scales, "scales"))))
        news = list(map(_scaled, olds, factors))
    elif sizes is not None and scales is None:
        news = list(extents_of(listed(sizes, "sizes")))
        factors = [_ratio(new, old, dtype) for new, old in zip(news, olds, strict=True)]
        if policy != "stretch":
            factors = [functools.reduce(minimum if policy == "not_larger" else maximum, factors)] * len(axes)
            news = [_extent(factors[0] * old + 0.5) for old in olds]
    else:
        raise refusal("it needs either scales or sizes")
    edges = [] if roi is None else t.scalars_of(listed(roi, "roi", 2))
    for old, new in zip(olds, news, strict=True):
        check(d.at_most(new, old * d.MAX_EXTENT), "an empty axis cannot be resized to {} elements", new)
    # PyTorch and ONNX Runtime both copy when a scale such as 1.1 is too small to change the shape.
    is_copy = d.product(map(d.equal, olds, news)) if sizes is None and roi is None else d.ZERO
    return [
        _Axis(axis, olds[n], news[n], factors[n].cast(dtype), tuple(edges[n :: len(axes)]), is_copy)
        for n, axis in enumerate(axes)
    ]


def _require_possible(shape: Shape, axes: list[_Axis]) -> None:
    """Before the tables are filled, which would take long. Counted in floats, since the size may overflow."""
    news = {axis.number: axis.new for axis in axes}
    size = math.prod(lift(news.get(number, extent), DType.f64) for number, extent in enumerate(shape))
    check(as_dim(lift(size, DType.f64) <= MAX_ELEMENTS), "its result has over 2**48 elements, which no memory holds")
    for axis in axes:
        require_addressable(axis.old)
        require_addressable(axis.new)


def _is_unchanged(axis: _Axis) -> bool:
    known = [float(value.attr) if value.op == "const" else None for value in (axis.scale, *axis.region)]
    return axis.is_copy == 1 or (axis.old == axis.new and known in ([1], [1, 0, 1]))


def _nearest(axis: _Axis, transformation: str, rounding: str) -> Taps:
    def position(index: Index) -> Expr:
        coordinate = axis.coordinate(index[1], transformation)
        if rounding in _ROUNDINGS:
            rounded = _ROUNDINGS[rounding](coordinate)
        else:
            rounded = where(axis.scale < 1, ceil(coordinate), floor(coordinate))
        return lift(d.clamp(as_position(rounded), 0, axis.old - 1))

    return Taps(axis.number, axis.row, t.generate(DType.i32, (1, axis.new), position))


def _weighted(
    axis: _Axis, dtype: DType, transformation: str, mode: str, cubic_a: float, antialias: int, exclude_outside: int
) -> Taps:
    squeeze, count = const(1, dtype), d.dim(2 * RADIUS[mode])
    if antialias:
        squeeze = minimum(axis.scale.cast(dtype), 1)
        count = 2 * _extent(ceil(minimum(1 / squeeze, 2 * axis.old) * RADIUS[mode]))

    def weight(index: Index) -> Expr:
        place, distance = neighbour(axis.coordinate(index[1], transformation), index[0], count)
        result = weight_at(distance.cast(dtype) * squeeze, mode, cubic_a)
        return where(lift(d.within(place, axis.old), DType.bool), result, 0) if exclude_outside else result

    def position(index: Index) -> Expr:
        coordinate = axis.coordinate(index[1], transformation)
        # A tap of no weight reads the nearest element, lest a NaN reach another channel or image.
        nearest = floor(coordinate + 0.5).cast(DType.i64)
        place = where(equal(weight(index), 0), nearest, neighbour(coordinate, index[0], count)[0])
        return minimum(maximum(place, 0), axis.old - 1)

    weights = t.generate(dtype, (count, axis.new), weight)
    if antialias or exclude_outside:
        total = t.reduce("add", weights, [0])
        weights = weights / where(equal(total, 0), 1, total)
    return Taps(axis.number, axis.row, t.generate(DType.i32, (count, axis.new), position), weights)


def _growth(axis: _Axis) -> float:
    if axis.scale.op == "const":
        return float(axis.scale.attr)
    return estimate(axis.new, TYPICAL_SIDE) / max(estimate(axis.old, TYPICAL_SIDE), 1)


def _resample(x: Value, tables: list[Taps], grows: bool) -> Value:
    """One axis at a time. The last may need gathers, so its turn comes when the tensor is smallest."""

    def resized(*axes: Taps) -> Shape:
        extents = {taps.axis: taps.positions.shape[1] for taps in axes}
        return tuple(extents.get(axis, extent) for axis, extent in enumerate(x.shape))

    if all(taps.weights is None for taps in tables):
        return interpolate(x, resized(*tables), tables) if tables else x
    for taps in sorted(tables, key=lambda taps: taps.axis, reverse=grows):
        count = taps.positions.shape[0].value
        is_short = count is not None and count <= _MAX_UNROLLED_TAPS
        x = interpolate(x, resized(taps), [taps]) if is_short else _sum_of_taps(x, resized(taps), taps)
    return x


def _sum_of_taps(x: Value, shape: Shape, taps: Taps) -> Value:
    def term(index: Index, data: Elements, positions: Elements, weights: Elements) -> Expr:
        row = index[-1], index[taps.axis]
        return data[replaced(index[:-1], taps.axis, as_dim(positions[row]))] * weights[row]

    assert taps.weights is not None
    terms = t.generate(x.dtype, (*shape, taps.positions.shape[0]), term, x, taps.positions, taps.weights)
    return regroup(t.reduce("add", terms, [x.rank]), shape)


def _repeat(x: Value, axis: int, times: int) -> Value:
    copies = t.broadcast_to(t.unsqueeze(x, [axis + 1]), replaced(x.shape, axis, x.shape[axis], times))
    return regroup(copies, replaced(x.shape, axis, x.shape[axis] * times))


def _is_outside(axis: _Axis, rank: int) -> Value:
    def element(index: Index) -> Expr:
        coordinate = axis.coordinate(index[0], "tf_crop_and_resize")
        return (coordinate < 0) | (coordinate > axis.old - 1)

    return t.generate(DType.bool, (axis.new, *[1] * (rank - 1 - axis.number)), element)


@operator("Resize", since=11)
def resize(
    x: Value, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None,
    *, mode: str, coordinate_transformation_mode: str, nearest_mode: str,
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0,
    antialias: int = 0, axes: list[int] | None = None, keep_aspect_ratio_policy: str = "stretch",
) -> Value:  # fmt: skip
    transformation, crops = coordinate_transformation_mode, coordinate_transformation_mode == "tf_crop_and_resize"
    require_one_of("mode", mode, ("nearest", *RADIUS))
    require_one_of("coordinate_transformation_mode", transformation, _TRANSFORMATIONS)
    require_one_of("nearest_mode", nearest_mode, (*_ROUNDINGS, "simple"))
    require_one_of("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    roi, scales, sizes = (None if value is None or value.tensor.size == 0 else value for value in (roi, scales, sizes))
    if crops and roi is None:
        raise refusal("tf_crop_and_resize needs a roi")
    chosen = axes_in(axes or range(x.rank), x.rank)
    planned = _plan(x, roi if crops else None, scales, sizes, chosen, keep_aspect_ratio_policy)
    changed = [axis for axis in planned if not _is_unchanged(axis)]
    _require_possible(x.shape, changed)

    result = x if mode == "nearest" else t.cast(x, arithmetic_type(x.dtype))
    tables = []
    for axis in changed:
        is_whole = axis.scale.op == "const" and 1 < axis.scale.attr < 2**16 and axis.scale.attr % 1 == 0
        if mode != "nearest":
            tables.append(
                _weighted(axis, result.dtype, transformation, mode, cubic_coeff_a, antialias, exclude_outside)
            )
        elif is_whole and (transformation, nearest_mode.replace("simple", "floor")) in _REPEATING:
            result = _repeat(result, axis.number, int(axis.scale.attr))
        else:
            tables.append(_nearest(axis, transformation, nearest_mode))
    result = _resample(result, tables, grows=math.prod(map(_growth, changed)) >= 1)
    for axis in changed if crops else ():
        result = where(_is_outside(axis, x.rank), extrapolation_value, result)
    if x.dtype in INTEGERS and mode != "nearest":
        # ONNX Runtime truncates in plain linear mode.
        truncates = mode == "linear" and not antialias
        result = where(result < 0, result - _SLACK, result + _SLACK) if truncates else floor(result + 0.5)
        result = clip(result, *value_range(x.dtype))
    return t.cast(result, x.dtype)


@operator("Resize", since=10)
@operator("Upsample", since=7)
def upsample(x: Value, scales: Value, *, mode: str) -> Value:
    require_one_of("mode", mode, ("nearest", "linear"))
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="simple")
