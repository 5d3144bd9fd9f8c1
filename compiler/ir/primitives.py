"""The primitives that compute tensors. Each says what one element of its result is; its type,
its folding and its code on every target follow from that."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...runtime.precision import Precision
from .arithmetic import OPS
from .dims import Dim, Index, Shape, dim, equal, less, product, shape_of, total, within
from .dtypes import DType
from .graph import Primitive
from .indexing import flatten, reindex, replaced
from .lazy import cached_property
from .scalars import Expr, const, identity_of, make, when
from .substitution import Substitution
from .types import TensorType


class Elements:
    """A tensor as a function of its index. Elements have the compute type, whatever is stored."""

    def __init__(self, type: TensorType, element: Callable[[Index], Expr]) -> None:
        self.type, self.shape, self._element = type, type.shape, element
        self._known: dict[Index, Expr] = {}

    @staticmethod
    def operand(number: int, type: TensorType) -> Elements:
        return Elements(type, lambda index: make("read", type.dtype, dims=index, attr=number))

    def __getitem__(self, index: tuple[Dim | int, ...]) -> Expr:
        at = shape_of(index)
        assert len(at) == len(self.shape), f"{at} is no index into {self.type}"
        if at not in self._known:
            self._known[at] = self._element(at).cast(self.type.dtype.compute)
        return self._known[at]

    def viewed(self, type: TensorType, source: Callable[[Index], Index]) -> Elements:
        """The tensor whose element at an index is the one at `source` of that. A subclass stays one."""
        return Elements(type, lambda index: self[source(index)])

    def widened(self, dtype: DType) -> Elements:
        """For arithmetic in a type that holds it exactly."""
        return self if self.type.dtype.compute is dtype else Elements(replace(self.type, dtype=dtype), self.__getitem__)


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    array: np.ndarray

    def infer(self) -> tuple[TensorType]:
        return (TensorType(DType.of(self.array.dtype), shape_of(self.array.shape)),)

    @cached_property
    def _bytes(self) -> np.ndarray:
        return np.ascontiguousarray(self.array).reshape(-1).view(np.uint8)

    def __hash__(self) -> int:
        # A sample is enough to tell weights apart, and spares reading them all.
        return hash((self.array.shape, zlib.crc32(self.array.flat[:: self.array.size // 61 + 1].tobytes())))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or self.infer() != other.infer():
            return False
        return self.array is other.array or np.array_equal(self._bytes, other._bytes)


# Mappings


@dataclass(frozen=True)
class Mapping(Primitive):
    """Each element of the result is an expression over a few elements of the operands."""

    def element(self, index: Index, *operands: Any) -> Expr:
        raise NotImplementedError

    def of(self, *operands: Elements) -> Elements:
        (type,) = self.infer(*(operand.type for operand in operands))
        assert isinstance(type, TensorType)
        return Elements(type, lambda index: self.element(index, *operands))


@dataclass(frozen=True)
class Elementwise(Mapping):
    """One of `arithmetic.OPS`, on operands of one shape."""

    op: str

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        assert all(operand.shape == operands[0].shape for operand in operands), operands
        return (TensorType(DType.bool if OPS[self.op].is_test else operands[-1].dtype, operands[0].shape),)

    def element(self, index: Index, *operands: Elements) -> Expr:
        args = [operand[index] for operand in operands]
        return args[0].apply(self.op, *args)


@dataclass(frozen=True)
class Cast(Mapping):
    """Always rounds, even where the result is never stored."""

    dtype: DType

    def infer(self, x: TensorType) -> tuple[TensorType]:
        return (TensorType(self.dtype, x.shape),)

    def element(self, index: Index, x: Elements) -> Expr:
        return x[index].cast(self.dtype)


@dataclass(frozen=True)
class Generate(Mapping):
    """The tensor whose element at `index` is `body`, which may read the operands anywhere."""

    type: TensorType
    index: Index
    body: Expr

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        return (self.type,)

    def element(self, index: Index, *operands: Elements) -> Expr:
        def inline(x: Expr) -> Expr | None:
            return operands[int(x.attr)][x.dims] if x.op == "read" else None

        return Substitution(dict(zip(self.index, index, strict=True)), inline).expr(self.body)


@dataclass(frozen=True)
class Symbolic(Mapping):
    """A small tensor whose elements follow from the symbols alone: a shape, most often."""

    type: TensorType
    elements: tuple[Expr, ...]

    def infer(self) -> tuple[TensorType]:
        return (self.type,)

    def element(self, index: Index) -> Expr:
        position, result = flatten(index, self.type.shape), self.elements[-1]
        for number, element in enumerate(self.elements[:-1]):
            result = result if element is result else element.apply("select", equal(position, number), element, result)
        return result


@dataclass(frozen=True)
class Concat(Mapping):
    axis: int

    def infer(self, *parts: TensorType) -> tuple[TensorType]:
        first, axis = parts[0], self.axis
        assert all(replaced(part.shape, axis) == replaced(first.shape, axis) for part in parts), parts
        return (TensorType(first.dtype, replaced(first.shape, axis, total(part.shape[axis] for part in parts))),)

    def element(self, index: Index, *parts: Elements) -> Expr:
        at = index[self.axis]
        if len(parts) == 1:
            return parts[0][index]
        left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        middle = total(part.shape[self.axis] for part in left)
        is_left, shifted = less(at, middle), replaced(index, self.axis, at - middle)
        if is_left.value is not None:
            return self.element(index, *left) if is_left.value else self.element(shifted, *right)
        return when(is_left, self.element(index, *left), self.element(shifted, *right))


# Views


@dataclass(frozen=True)
class View(Mapping):
    """Moves elements without changing them, so it costs only index arithmetic."""

    def result_shape(self, source: Shape) -> Shape:
        raise NotImplementedError

    def source_index(self, index: Index, source: Shape) -> Index:
        raise NotImplementedError

    def fold(self, array: np.ndarray) -> np.ndarray:
        """The same view in NumPy, which copies nothing. Every parameter is a constant."""
        raise NotImplementedError

    def infer(self, x: TensorType) -> tuple[TensorType]:
        return (TensorType(x.dtype, self.result_shape(x.shape)),)

    def element(self, index: Index, x: Elements) -> Expr:
        return x[self.source_index(index, x.shape)]

    def of(self, *operands: Elements) -> Elements:
        (x,) = operands
        return x.viewed(*self.infer(x.type), lambda index: self.source_index(index, x.shape))


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def result_shape(self, source: Shape) -> Shape:
        return self.shape

    def source_index(self, index: Index, source: Shape) -> Index:
        return reindex(index, self.shape, source)

    def fold(self, array: np.ndarray) -> np.ndarray:
        return array.reshape([int(extent) for extent in self.shape])


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]

    def result_shape(self, source: Shape) -> Shape:
        return tuple(source[axis] for axis in self.order)

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(index[self.order.index(axis)] for axis in range(len(index)))

    def fold(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.order)


@dataclass(frozen=True)
class Broadcast(View):
    """Axes align at the end. Each extent of the source is 1 or the result's, which may show only at run time."""

    shape: Shape

    def result_shape(self, source: Shape) -> Shape:
        return self.shape

    def source_index(self, index: Index, source: Shape) -> Index:
        added = len(index) - len(source)
        axes = zip(index[added:], self.shape[added:], source, strict=True)
        # The factor is one atom, or the terms of an index would double with each broadcast that it passes.
        return tuple(i if old == new else i * less(1, old) for i, new, old in axes)

    def fold(self, array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, [int(extent) for extent in self.shape])


@dataclass(frozen=True)
class Slice(View):
    starts: Shape
    steps: Shape
    shape: Shape

    def result_shape(self, source: Shape) -> Shape:
        return self.shape

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(start + i * step for i, start, step in zip(index, self.starts, self.steps, strict=True))

    def fold(self, array: np.ndarray) -> np.ndarray:
        strided = array[tuple(slice(int(a), None, int(b)) for a, b in zip(self.starts, self.steps, strict=True))]
        return np.asarray(strided[tuple(slice(int(extent)) for extent in self.shape)])


# Reductions


@dataclass(frozen=True)
class Reduction(Primitive):
    """Each element of the result combines one term for every `inner` index into `extents`."""

    @property
    def combiner(self) -> str:
        return "add"

    def extents(self, *operands: Any) -> Shape:
        raise NotImplementedError

    def term(self, index: Index, inner: Index, *operands: Any) -> Expr:
        raise NotImplementedError

    def operations(self, *operands: TensorType) -> Dim:
        """Of arithmetic: each term takes one for each operand."""
        (result,) = self.infer(*operands)
        assert isinstance(result, TensorType)
        return result.size * product(self.extents(*operands)) * len(operands)


@dataclass(frozen=True)
class Reduce(Reduction):
    """The axes stay, with an extent of 1."""

    op: str
    axes: tuple[int, ...]

    @property
    def combiner(self) -> str:
        return self.op

    def infer(self, x: TensorType) -> tuple[TensorType]:
        return (TensorType(x.dtype, tuple(dim(1) if a in self.axes else n for a, n in enumerate(x.shape))),)

    def extents(self, x: TensorType) -> Shape:
        return tuple(x.shape[axis] for axis in self.axes)

    def term(self, index: Index, inner: Index, x: Elements) -> Expr:
        return x[tuple(inner[self.axes.index(axis)] if axis in self.axes else i for axis, i in enumerate(index))]


@dataclass(frozen=True)
class Product(Reduction):
    """Sums of products of two operands. With an `accumulator`, the sums and the result have that wider type.

    `precision` says how far a target may round the operands, where that is faster.
    """

    accumulator: DType | None = field(default=None, kw_only=True)
    precision: Precision = field(default=Precision.HIGHEST, kw_only=True)

    def multiplied(self, a: Expr, b: Expr) -> Expr:
        return a.cast(self.accumulator or a.dtype) * b.cast(self.accumulator or b.dtype)


@dataclass(frozen=True)
class MatMul(Product):
    """[..., M, K] by [..., K, N] with the same leading extents, or by one [K, N] for all of them."""

    def infer(self, a: TensorType, b: TensorType) -> tuple[TensorType]:
        assert a.shape[-1] == b.shape[-2] and b.shape[:-2] in ((), a.shape[:-2]), (a, b)
        return (TensorType(self.accumulator or a.dtype, (*a.shape[:-1], b.shape[-1])),)

    def extents(self, a: TensorType, b: TensorType) -> Shape:
        return a.shape[-1:]

    def term(self, index: Index, inner: Index, a: Elements, b: Elements) -> Expr:
        return self.multiplied(a[*index[:-1], *inner], b[*index[: len(b.shape) - 2], *inner, index[-1]])


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. `before` is the padding at their start."""

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    extents: Shape

    def source(self, position: Index, tap: Index) -> Index:
        axes = zip(position, self.strides, tap, self.dilations, self.before, strict=True)
        return tuple(i * stride + t * dilation - before for i, stride, t, dilation, before in axes)

    @staticmethod
    def is_inside(source: Index, shape: Shape) -> Dim:
        return product(within(i, extent) for i, extent in zip(source, shape[2:], strict=True))

    def read(self, x: Elements, item: Dim, channel: Dim, source: Index, padding: Expr) -> Expr:
        return when(self.is_inside(source, x.shape), x[item, channel, *source], padding)


@dataclass(frozen=True)
class Conv(Product):
    """[N, C, *spatial] by weights [M, C / groups, *kernel], padded with zeros."""

    window: Window
    groups: int

    def infer(self, x: TensorType, w: TensorType) -> tuple[TensorType]:
        return (TensorType(self.accumulator or x.dtype, (x.shape[0], w.shape[0], *self.window.extents)),)

    def extents(self, x: TensorType, w: TensorType) -> Shape:
        return (*self.window.kernel, w.shape[1])

    def term(self, index: Index, inner: Index, x: Elements, w: Elements) -> Expr:
        (item, feature), tap, channel = index[:2], inner[:-1], inner[-1]
        group = feature // (w.shape[0] // self.groups) if self.groups > 1 else 0
        source, zero = self.window.source(index[2:], tap), const(0, x.type.dtype.compute)
        pixel = self.window.read(x, item, group * w.shape[1] + channel, source, zero)
        return self.multiplied(pixel, w[feature, channel, *tap])


@dataclass(frozen=True)
class Pool(Reduction):
    """Over windows of [N, C, *spatial]. Padding takes no part."""

    op: str
    window: Window

    @property
    def combiner(self) -> str:
        return self.op

    def infer(self, x: TensorType) -> tuple[TensorType]:
        return (TensorType(x.dtype, (*x.shape[:2], *self.window.extents)),)

    def extents(self, x: TensorType) -> Shape:
        return self.window.kernel

    def term(self, index: Index, inner: Index, x: Elements) -> Expr:
        padding = identity_of(self.op, x.type.dtype.compute)
        return self.window.read(x, index[0], index[1], self.window.source(index[2:], inner), padding)
