"""Functions from values to values, in which operators are written.

They make operands fit, emit a check for what cannot be proved, and fold what is already known.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.precision import Precision
from . import dims as d
from . import folding
from .arithmetic import Number
from .builder import about, append, check, fresh_symbol, refusal
from .control import Bind
from .dims import Dim, DimLike, Shape, shape_of
from .dtypes import FLOATS, INTEGERS, DType, value_range
from .graph import Primitive, Value
from .halves import HALVES, Demote
from .indexing import aligned, flatten, point, replaced
from .integers import MAX_DATA_DIM, as_dim
from .overflow import may_mislead
from .primitives import (
    Broadcast,
    Cast,
    Concat,
    Elements,
    Elementwise,
    Generate,
    Mapping,
    MatMul,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    View,
)
from .scalars import Expr, const, lift
from .types import TensorType

# How far `scalars_of` looks through a computation for elements that are known.
_LOOK_THROUGH = 6
_MAX_HOST_ELEMENTS = 1 << 12
# Of an extent that is a sum. Each part of a concat starts at the sum of those before it.
_MAX_SUMMANDS = 48


class OpenLength(ModelError):
    """The elements of a tensor were asked for one by one, and their number is known only in the run."""

    def __init__(self, text: str, length: Dim) -> None:
        super().__init__(text)
        self.length = length


def emit(primitive: Primitive, *operands: Value) -> Value:
    folded = folding.fold(primitive, operands)
    return append(primitive, *operands).output if folded is None else folded


def constant(value: Any, dtype: DType | None = None) -> Value:
    with np.errstate(over="ignore"):
        return folding.constant(np.asarray(value) if dtype is None else np.asarray(value).astype(dtype.numpy))


def from_scalars(elements: Sequence[Expr | Number], shape: Iterable[DimLike], dtype: DType = DType.i64) -> Value:
    """A small tensor of dims, or of expressions over them."""
    return folding.symbolic(TensorType(dtype, shape_of(shape)), [lift(x, dtype.compute) for x in elements])


def scalar(value: Value | Expr | Number, dtype: DType) -> Value:
    return value if isinstance(value, Value) else from_scalars([value], (), dtype)


def full(shape: Iterable[DimLike], value: Number, dtype: DType) -> Value:
    return broadcast_to(scalar(value, dtype), shape)


def generate(dtype: DType, shape: Iterable[DimLike], element: Callable[..., Expr], *operands: Value) -> Value:
    """The tensor of `element(index, *operands)`, which gets the operands as `Elements` and is traced at once."""
    type = TensorType(dtype, shape_of(shape))
    index = point(type.shape, "g")
    sources = [Elements.operand(number, operand.tensor) for number, operand in enumerate(operands)]
    return emit(Generate(type, index, element(index, *sources).cast(dtype.compute)), *operands)


def iota(shape: Iterable[DimLike], axis: int) -> Value:
    return generate(DType.i64, shape, lambda index: lift(index[axis]))


# From tensors to the host


def scalars_of(x: Value) -> list[Expr]:
    """The elements of a small tensor as expressions over symbols, loading at run time those that are not known."""
    if x.tensor.size.value is None or x.tensor.size.value > _MAX_HOST_ELEMENTS:
        text = f"an operand that decides a shape must have a small, fixed size, not {x.type}; pin it with dims="
        raise OpenLength(about(text), x.tensor.size) if x.tensor.size.value is None else refusal(text)
    if x.tensor.size == 0:
        return []
    integers: set[Expr] = set()
    elements = folding.listed(_on_host(x, _LOOK_THROUGH, integers))
    is_wrong = [may_mislead(element, integers) for element in elements]
    loaded = folding.listed(_on_host(x, 0, integers)) if any(is_wrong) else elements
    return [safe if wrong else element for element, safe, wrong in zip(elements, loaded, is_wrong, strict=True)]


def dims_of(x: Value) -> Shape:
    return tuple(map(as_dim, scalars_of(x)))


def dim_of(x: Value) -> Dim:
    """The only element."""
    return dims_of(reshape(x, ()))[0]


def extent_from(count: Value, hint: str) -> Dim:
    """A count that the model has computed, as a new symbol. The caller knows that it is not negative."""
    extent = fresh_symbol(hint)
    append(Bind((extent.symbol,)), count)
    return extent


def as_symbol(extent: Dim) -> Dim:
    """Computed once in each run, which keeps what is built on it small."""
    return extent_from(scalar(extent, DType.i64), "extent")


def _on_host(x: Value, depth: int, integers: set[Expr]) -> Elements:
    """The integers that it loads join `integers`."""
    if known := folding.contents(x):
        return known
    primitive = x.made_by(Mapping)
    transparent = isinstance(primitive, View | Concat | Cast | Elementwise) and not primitive.mentions()
    if primitive and transparent and depth and all(map(_is_small, x.operands)):
        return primitive.of(*(_on_host(operand, depth - 1, integers) for operand in x.operands))
    dtype = x.dtype.compute
    bits = DType[f"i{8 * dtype.bytes}"] if dtype in FLOATS else dtype
    low, high = value_range(bits)
    if dtype not in FLOATS:
        low, high = max(low, -MAX_DATA_DIM), min(high, MAX_DATA_DIM)
    symbols = [fresh_symbol("loaded", int(low), int(high)) for _ in range(int(x.tensor.size))]
    append(Bind(tuple(symbol.symbol for symbol in symbols)), cast(x, dtype))
    elements = [lift(symbol, bits).bitcast(dtype) if dtype in FLOATS else lift(symbol, dtype) for symbol in symbols]
    if dtype in INTEGERS:
        integers.update(elements)
    return Elements(x.tensor, lambda index: elements[int(flatten(index, x.shape))])


def _is_small(x: Value) -> bool:
    return x.tensor.size.value is not None and 0 < x.tensor.size.value <= folding.MAX_SYMBOLIC_ELEMENTS


# Shapes that must fit


def agree(a: Dim, b: Dim, what: str) -> Dim:
    """Require two extents to be equal, and return the one that says more."""
    check(d.equal(a, b), f"{what} must be equal, but are {{}} and {{}}", a, b)
    return min(a, b, key=lambda extent: len(extent.leaves))


def refine(x: Value, shape: Iterable[DimLike]) -> Value:
    """`x` with its extents spelt as `shape`, which they have been checked to equal."""
    shape = shape_of(shape)
    if any(d.equal(old, new) == 0 for old, new in zip(x.shape, shape, strict=True)):
        return full(shape, 0, x.dtype)  # The check is sure to fail, so what follows needs only a type.
    return strided(x, [0] * x.rank, [1] * x.rank, shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        result = tuple(map(_broadcast_extents, aligned(result, rank), aligned(shape, rank)))
    return result


def _broadcast_extents(a: Dim, b: Dim) -> Dim:
    if a is b or b == 1 or a == 1:
        return b if a == 1 else a
    for whole, part in ((a, b), (b, a)):
        if part.high == 1 and part == d.minimum(whole, 1):
            return whole
    result = d.broadcast(a, b)
    # An extent that absorbs the other symbolically has been checked against it before.
    if result.value is not None or result.low > 1 or result not in (a, b):
        fits = d.any_of(d.equal(a, b), d.equal(a, 1), d.equal(b, 1))
        check(fits, "cannot broadcast an extent of {} with one of {}", a, b)
    return result


# Elementwise


def elementwise(op: str, *args: Value | Number) -> Value:
    if boxes := [arg for arg in args if isinstance(arg, Value) and not isinstance(arg.type, TensorType)]:
        raise refusal(f"it can compute only with tensors whose rank does not depend on the run, not {boxes[0].type}")
    typed = args[1:] if op == "select" else args
    dtypes = list(dict.fromkeys(arg.dtype for arg in typed if isinstance(arg, Value)))
    if len(dtypes) > 1:
        raise refusal(f"its operands must have one type, not {' and '.join(dtype.numpy.name for dtype in dtypes)}")
    if dtypes[0] in HALVES and not all(_is_held_by(dtypes[0], arg) for arg in args):
        return _elementwise_in_float32(op, args, dtypes[0])
    operands = [scalar(arg, dtypes[0]) for arg in args]
    if all(operand.made_by(Broadcast) or operand.rank == 0 for operand in operands):
        # Computing before broadcasting is less work, and lets constants fold whatever the shape.
        sources = [operand.operands[0] if operand.made_by(Broadcast) else operand for operand in operands]
        if sources != operands and sum(source.tensor.size != 1 for source in sources) <= 1:
            shape = broadcast_shapes(*(operand.shape for operand in operands))
            return broadcast_to(elementwise(op, *sources), shape)
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return emit(Elementwise(op), *(broadcast_to(operand, shape) for operand in operands))


def _is_held_by(dtype: DType, x: Value | Number) -> bool:
    return isinstance(x, Value | Dim) or bool(float(const(x, dtype).attr) == x)


def _elementwise_in_float32(op: str, args: Sequence[Value | Number], dtype: DType) -> Value:
    """Attributes are float32, and in half precision one could be 0 or infinite."""
    result = elementwise(op, *(cast(x, DType.f32) if isinstance(x, Value) and x.dtype is dtype else x for x in args))
    return result if result.dtype is DType.bool else cast(result, dtype)


def cast(x: Value, dtype: DType) -> Value:
    """A result in half precision keeps the digits of float32 until it is stored."""
    return x if x.dtype is dtype else emit(Demote(dtype) if dtype in HALVES else Cast(dtype), x)


def round_to(x: Value, dtype: DType) -> Value:
    """A cast that the model itself asks for, which rounds even where the result is never stored."""
    return x if x.dtype is dtype else emit(Cast(dtype), x)


# Views


def broadcast_to(x: Value, shape: Iterable[DimLike]) -> Value:
    """The caller knows that it fits: `shape` comes from `broadcast_shapes`."""
    extents = shape_of(shape)
    return x if x.shape == extents else emit(Broadcast(extents), x)


def reshape(x: Value, shape: Iterable[DimLike]) -> Value:
    extents = shape_of(shape)
    if x.shape == extents:
        return x
    size = d.product(extents)
    check(d.equal(x.tensor.size, size), "cannot reshape {} elements into a shape that holds {}", x.tensor.size, size)
    return emit(Reshape(extents), x)


def transpose(x: Value, order: Iterable[int]) -> Value:
    axes = tuple(order)
    return x if axes == tuple(range(x.rank)) else emit(Transpose(axes), x)


def swap_last_axes(x: Value) -> Value:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def strided(x: Value, starts: Iterable[DimLike], steps: Iterable[DimLike], shape: Iterable[DimLike]) -> Value:
    """A slice that the caller knows to lie within `x`."""
    view = Slice(shape_of(starts), shape_of(steps), shape_of(shape))
    is_whole = view.shape == x.shape and set(view.starts) <= {0} and set(view.steps) <= {1}
    return x if is_whole else emit(view, x)


def narrow(x: Value, axis: int, start: DimLike, extent: DimLike) -> Value:
    return strided(x, replaced(shape_of([0] * x.rank), axis, start), [1] * x.rank, replaced(x.shape, axis, extent))


def flip(x: Value, axes: Sequence[int]) -> Value:
    starts = [extent - 1 if axis in axes else 0 for axis, extent in enumerate(x.shape)]
    return strided(x, starts, [-1 if axis in axes else 1 for axis in range(x.rank)], x.shape)


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """`axes` are positions in the result."""
    extents = iter(x.shape)
    return reshape(x, [1 if axis in axes else next(extents) for axis in range(x.rank + len(axes))])


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        check(d.equal(x.shape[axis], 1), f"axis {axis} cannot be squeezed: its extent is {{}}, not 1", x.shape[axis])
    return emit(Reshape(tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)), x) if axes else x


def concat(parts: Sequence[Value], axis: int) -> Value:
    if len({(part.dtype, part.rank) for part in parts}) != 1:
        raise refusal(f"cannot join tensors of different types or ranks: {', '.join(str(x.type) for x in parts)}")
    shape = list(parts[0].shape)
    for part in parts[1:]:
        for other, extent in enumerate(part.shape):
            if other != axis:
                shape[other] = agree(shape[other], extent, f"the extents of axis {other}")
    fitted = [refine(part, replaced(shape, axis, part.shape[axis])) for part in parts]
    fitted = [part for part in fitted if part.shape[axis] != 0] or fitted[:1]
    return _joined(fitted, axis)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """Many parts with open extents are joined in groups, each of whose totals goes on as one symbol."""
    if len(parts) == 1:
        return parts[0]
    if len(d.total(part.shape[axis] for part in parts).terms) <= _MAX_SUMMANDS:
        return emit(Concat(axis), *parts)
    groups = []
    for start in range(0, len(parts), _MAX_SUMMANDS):
        members = parts[start : start + _MAX_SUMMANDS]
        group = emit(Concat(axis), *members) if len(members) > 1 else members[0]
        groups.append(refine(group, replaced(group.shape, axis, as_symbol(group.shape[axis]))))
    return _joined(groups, axis)


# Reductions


def reduce(op: str, x: Value, axes: Iterable[int]) -> Value:
    """With add, mul, max or min. The axes stay, with an extent of 1."""
    long_axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    return emit(Reduce(op, long_axes), x) if long_axes else x


def mean(x: Value, axes: Sequence[int]) -> Value:
    """That of nothing is 0, as in ONNX Runtime."""
    count = d.maximum(d.product(x.shape[axis] for axis in axes), 1)
    return cast(reduce("add", cast(x, x.dtype.compute), axes) / count, x.dtype)


def matmul(a: Value, b: Value, accumulator: DType | None = None, precision: Precision = Precision.HIGHEST) -> Value:
    """Of matrices, or of stacks of them that broadcast."""
    if a.dtype is not b.dtype:
        raise refusal(f"its operands must have one type, not {a.dtype.numpy} and {b.dtype.numpy}")
    depth = agree(a.shape[-1], b.shape[-2], "the columns of the left operand and the rows of the right")
    a, b = refine(a, (*a.shape[:-1], depth)), refine(b, (*b.shape[:-2], depth, b.shape[-1]))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = reshape(b, b.shape[-2:]) if d.product(b.shape[:-2]) == 1 else broadcast_to(b, batch + b.shape[-2:])
    return emit(MatMul(accumulator=accumulator, precision=precision), broadcast_to(a, batch + a.shape[-2:]), b)
