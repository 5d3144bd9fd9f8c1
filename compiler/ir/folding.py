"""Computes at compile time what does not depend on the inputs' data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from ...runtime.pages import release_file_pages
from .builder import append, fresh_word, require_possible
from .control import Locate
from .dims import Dim, Index, shape_of
from .dtypes import FLOATS, INTEGERS, DType
from .evaluation import NotConstant, evaluate
from .graph import Primitive, Value
from .indexing import flatten, point
from .integers import exact_dim
from .limits import MAX_EXPRESSION_DEPTH, MAX_TABLE_ENTRIES, OutOfSteps, may_fold
from .primitives import Broadcast, Cast, Concat, Constant, Elements, Generate, Mapping, Reduce, Reshape, Symbolic, View
from .quantized import Centre, Dequantize
from .scalars import Expr, compute, const, find, identity_of, lift
from .strings import RECORD_BYTES, string_pool
from .types import TensorType

MAX_SYMBOLIC_ELEMENTS = 32
# A result larger than its operands is folded only up to this size.
MAX_INFLATED_BYTES = 1 << 16
# Shapes and their like fold even when the allowance is spent.
_NEGLIGIBLE_BYTES = 1 << 10


def known(value: Value) -> np.ndarray | None:
    """The value's elements, if they are constant."""
    if constant := value.made_by(Constant):
        return constant.array
    # Callers may spell a broadcast out.
    if (view := value.made_by(Broadcast)) and not view.mentions() and int(value.tensor.size) <= MAX_TABLE_ENTRIES:
        source = known(value.operands[0])
        # It may not fit in a branch where a check is sure to fail before it.
        with suppress(ValueError):
            return None if source is None else view.fold(source)
    return None


def splat(value: Value) -> np.ndarray | None:
    """The one constant that every element equals, whatever the shape."""
    while value.made_by(View):
        value = value.operands[0]
    constant = value.made_by(Constant)
    return constant.array.reshape(()) if constant and constant.array.size == 1 else None


def constant(array: np.ndarray) -> Value:
    """An axis along which NumPy only repeats the data becomes a broadcast."""
    if DType.of(array.dtype) is DType.string:
        return _strings(array)
    compact = _compact(array)
    value = append(Constant(compact)).output
    return value if compact.shape == array.shape else append(Broadcast(shape_of(array.shape)), value).output


def _strings(array: np.ndarray) -> Value:
    """Handles are addresses, so each run finds them from where the records lie."""
    pool, start = string_pool(array.flat), fresh_word("strings")
    append(Locate((start.symbol,)), append(Constant(pool)).output)
    type, index = TensorType(DType.string, shape_of(array.shape)), point(shape_of(array.shape), "g")
    handles = Generate(type, index, lift(start) + flatten(index, type.shape) * RECORD_BYTES)
    return append(handles).output


def _compact(array: np.ndarray) -> np.ndarray:
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)] if array.size else array


def symbolic(type: TensorType, elements: Sequence[Expr]) -> Value:
    if all(element.op == "const" for element in elements) and type.dtype is not DType.string:
        array = np.array([element.attr for element in elements], type.dtype.compute.numpy)
        return constant(_rounded(array, type.dtype).reshape([int(extent) for extent in type.shape]))
    return append(Symbolic(type, tuple(map(_normalised, elements)))).output


def _rounded(array: np.ndarray, dtype: DType) -> np.ndarray:
    with np.errstate(all="ignore"):
        return array.astype(dtype.numpy)


def _normalised(x: Expr) -> Expr:
    """As a dim where that loses nothing, so that equal sizes become the same expression."""
    exact = exact_dim(x)
    return x if exact is None else lift(exact, x.dtype)


def contents(value: Value) -> Elements | None:
    """The elements of a tensor that the host knows without running a kernel, for constant indices."""
    if small := value.made_by(Symbolic):
        return small.of()
    if (array := known(value)) is not None:
        return Elements(value.tensor, lambda index: const(array[tuple(map(_constant_index, index))], value.dtype))
    return None


def _constant_index(i: Dim) -> int:
    if i.value is None:
        raise NotConstant
    return i.value


def listed(elements: Elements) -> list[Expr]:
    """In row-major order. The shape is constant."""
    return [elements[index] for index in itertools.product(*(range(int(extent)) for extent in elements.shape))]


def fold(primitive: Primitive, operands: Sequence[Value]) -> Value | None:
    """The result as a constant or a `Symbolic`, or None if it has to be computed in each run."""
    if not isinstance(primitive, Mapping | Reduce) or isinstance(primitive, Symbolic):
        return None
    (type,) = primitive.infer(*(operand.tensor for operand in operands))
    assert isinstance(type, TensorType)
    require_possible(type)
    if isinstance(primitive, Generate) and primitive.body.depth > MAX_EXPRESSION_DEPTH:
        raise OutOfSteps
    if any(extent.value is None for extent in type.shape) or type.dtype is DType.string:
        return None
    if type.size == 0:
        return constant(np.zeros([int(extent) for extent in type.shape], type.dtype.numpy))
    arrays = [array for operand in operands if (array := known(operand)) is not None]
    if len(arrays) == len(operands):
        if isinstance(primitive, Broadcast):
            return None
        with suppress(NotConstant, IndexError, ValueError):
            return constant(_fold_arrays(primitive, type, arrays))
    return _fold_symbols(primitive, type, operands)


def _fold_arrays(primitive: Mapping | Reduce, type: TensorType, arrays: list[np.ndarray]) -> np.ndarray:
    """NumPy's errors come from parameters that a check will refuse, in a branch that may never run."""
    budget = max(MAX_INFLATED_BYTES, sum(_compact(array).nbytes for array in arrays))
    too_large = int(type.bytes) > budget
    if isinstance(primitive, View):
        if primitive.mentions() or (too_large and isinstance(primitive, Reshape)):
            raise NotConstant
        array = primitive.fold(arrays[0])
        _spend(_compact(array).nbytes)  # A view costs nothing now, but each is stored apart.
        return array
    if too_large or (isinstance(primitive, Reduce) and arrays[0].nbytes > budget):
        raise NotConstant
    if isinstance(primitive, Cast | Centre | Dequantize) and _is_quantized_weights(arrays[0]) and type.dtype.bytes > 1:
        raise NotConstant
    if isinstance(primitive, Centre | Dequantize) and arrays[0].itemsize == 1 and arrays[0].ndim > 2:
        raise NotConstant  # Even a small filter may be applied to a large image.
    _spend(max(int(type.bytes), arrays[0].nbytes if isinstance(primitive, Reduce) else 0))
    if isinstance(primitive, Concat):
        return np.concatenate(arrays, primitive.axis)
    if isinstance(primitive, Reduce):
        return _rounded(_reduce(primitive, arrays[0]), type.dtype)
    operands = [Elements.operand(n, TensorType(DType.of(x.dtype), shape_of(x.shape))) for n, x in enumerate(arrays)]
    result = evaluate(primitive.of(*operands)[point(type.shape)].cast(type.dtype), type.shape, arrays)
    for array in arrays:
        release_file_pages(array)
    return result


def _spend(size: int) -> None:
    if size > _NEGLIGIBLE_BYTES and not may_fold(size):
        raise NotConstant


def _is_quantized_weights(array: np.ndarray) -> bool:
    """Passes and templates need to see their integers, and read them narrow at no cost."""
    return DType.of(array.dtype) in INTEGERS and array.itemsize == 1 and array.ndim >= 2 and array.size > 256


def _reduce(primitive: Reduce, array: np.ndarray) -> np.ndarray:
    dtype = DType.f64 if DType.of(array.dtype) in FLOATS else DType.of(array.dtype)
    ufunc = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[primitive.op]
    with np.errstate(all="ignore"):
        initial = identity_of(primitive.op, dtype).attr
        return np.asarray(ufunc.reduce(compute("cast", dtype, [array]), primitive.axes, keepdims=True, initial=initial))


def _fold_symbols(primitive: Mapping | Reduce, type: TensorType, operands: Sequence[Value]) -> Value | None:
    if int(type.size) > MAX_SYMBOLIC_ELEMENTS:
        return None
    sources = [source for operand in operands if (source := contents(operand))]
    if len(sources) < len(operands):
        return None
    try:
        result = primitive.of(*sources) if isinstance(primitive, Mapping) else _unrolled(primitive, type, *sources)
        elements = listed(result)
    except (NotConstant, IndexError):
        return None
    if any(element.is_intricate for element in elements) or find("fault", *elements):
        return None
    return symbolic(type, elements)


def _unrolled(primitive: Reduce, type: TensorType, x: Elements) -> Elements:
    extents = [int(extent) for extent in primitive.extents(x.type)]
    if not 0 < math.prod(extents) <= MAX_SYMBOLIC_ELEMENTS:
        raise NotConstant

    def element(index: Index) -> Expr:
        terms = (primitive.term(index, shape_of(inner), x) for inner in itertools.product(*map(range, extents)))
        return reduce(lambda a, b: a.apply(primitive.op, a, b), terms)

    return Elements(type, element)
