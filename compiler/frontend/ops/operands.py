"""Reading the operands and attributes that many operators share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from ...ir import dims as d
from ...ir.builder import check, message, refusal
from ...ir.dims import Dim, DimLike, Shape
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim, as_guarded_dim, exact_dim
from ...ir.scalars import Expr, fault, when
from ...ir.tensors import broadcast_to, cast, dims_of, refine, reshape, scalars_of

Floats = Sequence[float]


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise refusal(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> list[int]:
    found = [axis_in(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise refusal(f"its axes {found} repeat")
    return found


def extents_of(shape: Value) -> Shape:
    extents = dims_of(shape)
    for extent in extents:
        check(d.at_most(0, extent), "an extent cannot be negative, but one is {}", extent)
    return tuple(d.maximum(extent, 0) for extent in extents)


def only_element(x: Value) -> Expr:
    return scalars_of(reshape(x, ()))[0]


def widened(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """For a function whose steps would overflow or cancel in half precision."""
    return lambda x: cast(function(cast(x, x.dtype.compute)), x.dtype)


def require_rank(x: Value, least: int, most: int | None = None, what: str = "its input") -> None:
    if x.rank < least or (most is not None and x.rank > most):
        allowed = least if least == most else f"{least} or more" if most is None else f"{least} to {most}"
        raise refusal(f"{what} must have a rank of {allowed}, not {x.rank}")


def require_shape(x: Value, shape: Sequence[DimLike], what: str) -> Value:
    """Returns `x`, with its extents spelt as `shape`."""
    require_rank(x, len(shape), len(shape), what)
    for axis, wanted in enumerate(shape):
        text = f"{what} must have an extent of {{}} on axis {axis}, not {{}}"
        check(d.equal(x.shape[axis], wanted), text, wanted, x.shape[axis])
    return refine(x, shape)


def stretched(parameter: Value, shape: Shape, what: str) -> Value:
    """Broadcast one way only."""
    parameter = reshape(parameter, ()) if parameter.tensor.size == 1 else parameter
    require_rank(parameter, 0, len(shape), what)
    for given, extent in zip(reversed(parameter.shape), reversed(shape), strict=False):
        fits = d.any_of(d.equal(given, 1), d.equal(given, extent))
        check(fits, f"{what} has an extent of {{}}, not 1 or {{}}", given, extent)
    return broadcast_to(parameter, shape)


def require_same_type(*operands: Value | None) -> None:
    if len(names := dict.fromkeys(x.dtype.numpy.name for x in operands if x is not None)) > 1:
        raise refusal(f"its operands must have one type, not {' and '.join(names)}")


def require_one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise refusal(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}")


def from_end(position: Dim, extent: Dim) -> Dim:
    """A negative position counts from the end."""
    return position + d.less(position, 0) * extent


def position_of(index: Expr, extent: Dim) -> Dim:
    """For use only where `is_in_range` holds."""
    return from_end(as_guarded_dim(index), extent)


def is_in_range(index: Expr, extent: Dim) -> Expr | Dim:
    if (known := exact_dim(index)) is not None:
        return d.within(known + extent, 2 * extent)
    # One comparison tests both ends, since what is too low wraps around.
    return index.cast(DType.i64).cast(DType.u64) + extent < 2 * extent


def if_in_range(index: Expr, extent: Dim, element: Expr) -> Expr:
    """`element`, which uses `position_of(index, extent)`; or a failure that names the node."""
    error = message("index {} is out of range for an axis of size {}", as_guarded_dim(index), extent)
    return when(is_in_range(index, extent), element, fault(element.dtype, error))


def if_within(number: Expr, limit: Dim, element: Expr, what: str) -> Expr:
    """Like `if_in_range`, for a number that cannot count from the end."""
    error = message(f"{what} must lie between 0 and {{}}, but is {{}}", limit - 1, as_dim(number))
    return when(d.within(as_dim(number), limit), element, fault(element.dtype, error))


def steps_between(start: Dim, end: Dim, step: Dim) -> Dim:
    distance = d.choose(d.less(step, 0), start - end, end - start)
    return d.maximum(d.ceildiv(distance, d.maximum(step, -step, 1)), 0)
