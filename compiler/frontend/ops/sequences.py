"""Sequences of tensors, and optionals."""

from __future__ import annotations

from dataclasses import replace

from onnx import TypeProto

from ...ir import boxes
from ...ir import dims as d
from ...ir import sequences as s
from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.flow import collect, joined, repeat
from ...ir.folding import MAX_SYMBOLIC_ELEMENTS, splat
from ...ir.graph import Value
from ...ir.types import SequenceType
from ..interface import content_type, port_of
from ..registry import operator
from ..subgraph import Subgraph
from ..weights import element_type
from .operands import axis_in, from_end


def _position(sequence: Value, position: Value, may_be_end: bool = False) -> Dim:
    index, length = t.dim_of(position), s.length(sequence)
    fits = d.within(index + length, 2 * length + may_be_end)
    check(fits, "position {} is out of range for a sequence of {}", index, length)
    return from_end(index, length)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = DType.f32) -> Value:
    return s.empty(element_type(dtype, "an empty sequence"))


@operator("SequenceConstruct", for_strings=True)
def sequence_construct(*items: Value) -> Value:
    sequence = s.empty(items[0].dtype)
    for position, item in enumerate(items):
        sequence = s.insert(sequence, d.dim(position), item)
    return sequence


@operator("SequenceInsert", for_strings=True)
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

    def join(items: Value) -> Value:
        rank = len(s.item_shape(items)) + bool(new_axis)
        check(d.within(axis + rank, 2 * rank), f"axis {axis} is out of range for rank {rank}")
        return s.join(items, axis % rank, bool(new_axis)) if -rank <= axis < rank else t.full([0], 0, items.dtype)

    return joined(sequence, join)


@operator("SplitToSequence", for_strings=True)
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Value:
    axis = axis_in(axis, x.rank)
    extent = x.shape[axis]
    if split is not None and split.rank:
        return _split_by_sizes(x, axis, t.cast(t.reshape(split, [split.tensor.size]), DType.i64))
    size = d.dim(1) if split is None else t.dim_of(split)
    check(d.less(0, size), "its parts must have a positive size, not {}", size)
    size = d.clamp(size, 1, d.MAX_EXTENT)

    def part(position: Dim) -> list[Value]:
        is_even = size == 1 or extent % size == 0
        piece = t.narrow(x, axis, position * size, size if is_even else d.clamp(extent - position * size, 0, size))
        return [piece if keepdims or split is not None else t.squeeze(piece, [axis])]

    return collect(d.ceildiv(extent, size), part)[0]


def _split_by_sizes(x: Value, axis: int, sizes: Value) -> Value:
    extent = x.shape[axis]
    common = splat(sizes)

    def step(position: Dim, parts: Value, cursor: Value) -> tuple[Dim, list[Value], list[Value]]:
        start = t.dim_of(cursor)
        size = t.dim_of(t.narrow(sizes, 0, position, 1)) if common is None else d.dim(int(common))
        check(d.within(size, extent - start + 1), "a part of {} does not fit an extent of {}", size, extent)
        longer = s.insert(parts, position, t.narrow(x, axis, start, d.clamp(size, 0, d.MAX_EXTENT)))
        return d.dim(1), [longer, t.scalar(start + size, DType.i64)], []

    if sizes.tensor.size.value is not None and sizes.tensor.size.value <= MAX_SYMBOLIC_ELEMENTS:
        state = [s.empty(x.dtype), t.constant(0)]
        for position in range(sizes.tensor.size.value):
            _, state, _ = step(d.dim(position), *state)
    else:
        state, _ = repeat(sizes.tensor.size, d.dim(1), [s.empty(x.dtype), t.constant(0)], step)
    total = t.dim_of(state[1])
    check(d.equal(total, extent), "cannot split an extent of {} into parts that total {}", extent, total)
    return state[0]


@operator("SequenceMap", for_strings=True)
def sequence_map(first: Value, *others: Value, body: Subgraph) -> list[Value]:
    count = s.length(first)
    for other in others:
        if isinstance(other.type, SequenceType):
            t.agree(count, s.length(other), "the lengths of its sequences")

    def results(position: Dim) -> list[Value]:
        return body(*(s.item(x, position) if isinstance(x.type, SequenceType) else x for x in (first, *others)))

    return collect(count, results)


@operator("Optional", for_strings=True)
def optional(x: Value | None = None, *, type: TypeProto | None = None) -> Value:
    if x is not None:
        return boxes.present(x)
    if type is None:
        raise refusal("it needs an input or a type")
    port = port_of("", type, "the type of an Optional")
    if port.key_code:
        raise refusal("it cannot hold a map")
    # It holds no tensor, so whatever it meets after a branch or a loop decides the shapes.
    return boxes.absent(replace(content_type(port), shapes=()))


@operator("OptionalHasElement", for_strings=True)
def optional_has_element(x: Value | None = None) -> Value:
    return t.scalar(d.dim(0) if x is None else boxes.is_present(x), DType.bool)


@operator("OptionalGetElement", for_strings=True)
def optional_get_element(x: Value) -> Value:
    return boxes.content_of(x)
