"""Building operations on sequences. Positions count from the start, and the caller has checked them."""

from __future__ import annotations

from .builder import append, fresh_symbol, message, refusal
from .control import EmptySequence, Item, Join, Length, Splice
from .dims import Dim, Shape, Symbol, dim
from .dtypes import DType
from .graph import Value
from .types import ItemShape, SequenceType, TensorType


def empty(dtype: DType) -> Value:
    return append(EmptySequence(SequenceType(dtype, ()))).output


def length(sequence: Value) -> Dim:
    count = fresh_symbol("length")
    append(Length((count.symbol,)), sequence)
    return count


def insert(sequence: Value, position: Dim, item: Value) -> Value:
    if item.dtype is not sequence.dtype:
        raise refusal(f"a sequence of {sequence.dtype.numpy} cannot hold {item.dtype.numpy}")
    return append(Splice(position, 0), sequence, item).output


def erase(sequence: Value, position: Dim) -> Value:
    return append(Splice(position, 1), sequence).output


def item_shape(sequence: Value) -> ItemShape:
    shapes = sequence.sequence.shapes
    if shapes is None or len(shapes) > 1:
        raise refusal("the items of its sequence must have one rank that is declared or can be inferred")
    return shapes[0] if shapes else (None,)


def _with_symbols(pattern: ItemShape) -> tuple[tuple[Symbol, ...], Shape]:
    shape = tuple(fresh_symbol("item") if extent is None else dim(extent) for extent in pattern)
    return tuple(extent.symbol for extent in shape if extent.value is None), shape


def item(sequence: Value, position: Dim) -> Value:
    symbols, shape = _with_symbols(item_shape(sequence))
    misfit = message(f"the items of its sequence must have a rank of {len(shape)}")
    return append(Item(symbols, position, TensorType(sequence.dtype, shape), misfit), sequence).output


def join(sequence: Value, axis: int, stack: bool) -> Value:
    pattern = item_shape(sequence)
    symbols, shape = _with_symbols((*pattern[:axis], None, *pattern[axis + (not stack) :]))
    misfit = message("the tensors that it joins have shapes that do not fit together")
    return append(Join(symbols, axis, stack, TensorType(sequence.dtype, shape), misfit), sequence).output
