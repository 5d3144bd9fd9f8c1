"""Sequences of tensors."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import sequences as s
from ...ir import tensors as t
from ...ir.builder import check
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ..reading import element_type
from ..registry import operator
from .operands import axis_in, from_end


def _position(sequence: Value, position: Value, may_be_end: bool = False) -> Dim:
    index, length = t.dim_of(position), s.length(sequence)
    fits = d.within(index + length, 2 * length + may_be_end)
    check(fits, "position {} is out of range for a sequence of {}", index, length)
    return from_end(index, length)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = DType.f32) -> Value:
    return s.empty(element_type(dtype, "an empty sequence"))


@operator("SequenceConstruct")
def sequence_construct(*items: Value) -> Value:
    sequence = s.empty(items[0].dtype)
    for position, item in enumerate(items):
        sequence = s.insert(sequence, d.dim(position), item)
    return sequence


@operator("SequenceInsert")
def sequence_insert(sequence: Value, item: Value, position: Value | None = None) -> Value:
    return s.insert(sequence, s.length(sequence) if position is None else _position(sequence, position, True), item)


@operator("SequenceErase")
def sequence_erase(sequence: Value, position: Value | None = None) -> Value:
    return s.erase(sequence, _position(sequence, t.constant(-1) if position is None else position))


@operator("SequenceAt")
def sequence_at(sequence: Value, position: Value) -> Value:
    return s.item(sequence, _position(sequence, position))


@operator("SequenceLength")
def sequence_length(sequence: Value) -> Value:
    return t.scalar(s.length(sequence), DType.i64)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int) -> Value:
    check(d.less(0, s.length(sequence)), "its sequence is empty")
    return s.join(sequence, axis_in(axis, len(s.item_shape(sequence)) + bool(new_axis)), stack=bool(new_axis))
