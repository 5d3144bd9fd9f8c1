"""Building operations on sequences. Positions count from the start, and the caller has checked them."""

from __future__ import annotations

from collections.abc import Sequence

from .boxes import content_type, take, with_symbols
from .builder import append, fresh_symbol, message, refusal
from .control import EmptySequence, Join, Length, Splice
from .dims import Dim, dim
from .dtypes import DType
from .graph import Value
from .tensors import concat, unsqueeze
from .types import ItemShape, SequenceType, TensorType


def empty(dtype: DType) -> Value:
    return append(EmptySequence(SequenceType(dtype, ()))).output


def holding(item: Value) -> SequenceType:
    return SequenceType(item.dtype, content_type(item.type).shapes)


def length(sequence: Value) -> Dim:
    if (known := _items(sequence)) is not None:
        return dim(len(known))
    count = fresh_symbol("length")
    append(Length((count.symbol,)), sequence)
    return count


def _items(sequence: Value) -> list[Value] | None:
    """Of a sequence that is built in plain sight, as most are: then it need never exist."""
    splices = []
    while splice := sequence.made_by(Splice):
        if splice.position.value is None:
            return None
        splices.append((splice.position.value, splice.erase, sequence.operands[1:]))
        sequence = sequence.operands[0]
    items: list[Value] = []
    for position, erased, inserted in reversed(splices):
        items[position : position + erased] = inserted
    return items if sequence.made_by(EmptySequence) else None


def insert(sequence: Value, position: Dim, item: Value) -> Value:
    if item.dtype is not sequence.dtype:
        raise refusal(f"a sequence of {sequence.dtype} cannot hold {item.dtype}")
    return append(Splice(position, 0), sequence, item).output


def erase(sequence: Value, position: Dim) -> Value:
    return append(Splice(position, 1), sequence).output


def item_shape(sequence: Value) -> ItemShape:
    shapes = sequence.sequence.shapes
    if shapes is None or len(shapes) > 1:
        raise refusal("the items of its sequence must have one rank that is declared or can be inferred")
    return shapes[0] if shapes else (None,)


def item(sequence: Value, position: Dim) -> Value:
    known = _items(sequence) or []
    if position.value is not None and 0 <= position.value < len(known):
        return known[position.value]
    return take(sequence, position, sequence.sequence)


def join(sequence: Value, axis: int, stack: bool, known: Sequence[Dim | None] | None = None) -> Value:
    """`known` has the extents of the result that the caller can vouch for, and None for the others."""
    if known is None and (items := _items(sequence)):
        return concat([unsqueeze(x, [axis]) for x in items] if stack else items, axis)
    if known is None:
        pattern = [None if extent is None else dim(extent) for extent in item_shape(sequence)]
        known = (*pattern[:axis], None, *pattern[axis + (not stack) :])
    symbols, shape = with_symbols(known)
    misfit = message("the tensors that it joins have shapes that do not fit together")
    return append(Join(symbols, axis, stack, TensorType(sequence.dtype, shape), misfit), sequence).output
