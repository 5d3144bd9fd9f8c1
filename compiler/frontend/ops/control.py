"""If, Loop and Scan."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from onnx import ValueInfoProto

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import where
from ...ir.builder import check, refusal
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.flow import branch, repeat
from ...ir.graph import Value
from ...ir.integers import MAX_DATA_DIM
from ...ir.types import TensorType
from ..registry import operator
from ..subgraph import Subgraph
from .operands import axis_in, require_one_of, require_rank


@operator("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return branch(t.dim_of(condition), then_branch, else_branch)


@operator("Loop", for_strings=True)
def loop(limit: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph) -> list[Value]:
    count = len(initial)
    declared: list[ValueInfoProto] = list(body.proto.input)
    if len(declared) != 2 + count or len(body.proto.output) <= count:
        raise refusal(f"its body must take {2 + count} inputs and give at least {1 + count} outputs")

    def step(trip: Dim, *state: Value) -> tuple[Dim, list[Value], list[Value]]:
        # Like ONNX Runtime, give these two the rank that the body declares.
        ones = [[1] * min(len(value.type.tensor_type.shape.dim), 1) for value in declared[:2]]
        again, *results = body(t.full(ones[0], trip, DType.i64), t.full(ones[1], True, DType.bool), *state)
        if not isinstance(again.type, TensorType) or again.dtype is not DType.bool:
            raise refusal(f"the first output of its body must be a truth value, not {again.type}")
        return t.dim_of(again), results[:count], results[count:]

    trips = d.dim(MAX_DATA_DIM) if limit is None else t.dim_of(limit)
    final, stacked = repeat(trips, d.dim(1) if condition is None else t.dim_of(condition), initial, step)
    return final + stacked


def _row(x: Value, axis: int, position: Dim) -> Value:
    return t.squeeze(t.narrow(x, axis, position, 1), [axis])


def _common_extent(extents: Iterable[Dim], what: str) -> Dim:
    return functools.reduce(lambda a, b: t.agree(a, b, what), extents)


def _one_each(name: str, values: list[int] | None, count: int) -> list[int]:
    if values is not None and len(values) != count:
        raise refusal(f"its {name} must have {count} entries, not {len(values)}")
    return [0] * count if values is None else values


def _directions(name: str, values: list[int] | None, count: int) -> list[int]:
    directions = _one_each(name, values, count)
    for direction in directions:
        require_one_of(name, direction, (0, 1))
    return directions


def _states_and_scanned(inputs: Sequence[Value], scanned: int, body: Subgraph) -> tuple[list[Value], list[Value]]:
    if not 1 <= scanned <= len(inputs) or len(body.proto.output) < len(inputs) - scanned:
        raise refusal(f"num_scan_inputs={scanned} does not fit its {len(inputs)} inputs and its body")
    if not all(isinstance(x.type, TensorType) for x in inputs):
        raise refusal("its inputs must be tensors")
    return list(inputs[:-scanned]), list(inputs[-scanned:])


@operator("Scan", since=9, for_strings=True)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Value]:
    initial, scanned = _states_and_scanned(inputs, num_scan_inputs, body)
    given_axes = _one_each("scan_input_axes", scan_input_axes, len(scanned))
    axes = [axis_in(axis, x.rank) for axis, x in zip(given_axes, scanned, strict=True)]
    backward = _directions("scan_input_directions", scan_input_directions, len(scanned))
    length = _common_extent((x.shape[axis] for x, axis in zip(scanned, axes, strict=True)), "the scanned extents")

    def step(trip: Dim, *state: Value) -> tuple[Dim, list[Value], list[Value]]:
        positions = [length - 1 - trip if flag else trip for flag in backward]
        results = body(*state, *map(_row, scanned, axes, positions))
        return d.dim(1), results[: len(state)], results[len(state) :]

    def arranged(x: Value, axis: int, is_backward: int) -> Value:
        if is_backward:
            x = t.flip(x, [0])
        axis = axis_in(axis, x.rank)
        return t.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])

    final, stacked = repeat(length, d.dim(1), initial, step)
    output_axes = _one_each("scan_output_axes", scan_output_axes, len(stacked))
    directions = _directions("scan_output_directions", scan_output_directions, len(stacked))
    return [*final, *map(arranged, stacked, output_axes, directions)]


@operator("Scan", since=8, for_strings=True)
def scan_batches(
    lengths: Value | None, *inputs: Value, body: Subgraph, num_scan_inputs: int, directions: list[int] | None = None
) -> list[Value]:
    """Each item of a batch is scanned apart. Past its length, the state stays and the outputs are 0."""
    initial, scanned = _states_and_scanned(inputs, num_scan_inputs, body)
    for x in inputs:
        require_rank(x, 2 if x in scanned else 1)
    backward = _directions("directions", directions, len(scanned))
    longest = _common_extent((x.shape[1] for x in scanned), "the scanned extents")
    batch = _common_extent((x.shape[0] for x in inputs), "the batch extents")
    lengths = t.full([batch], longest, DType.i64) if lengths is None else t.reshape(lengths, [batch])

    def item(number: Dim) -> tuple[Dim, list[Value], list[Value]]:
        length = t.dim_of(_row(lengths, 0, number))
        check(d.within(length, longest + 1), "a length of {} does not fit an extent of {}", length, longest)

        def step(trip: Dim, *state: Value) -> tuple[Dim, list[Value], list[Value]]:
            positions = [d.maximum(length - 1 - trip, 0) if flag else trip for flag in backward]
            results = body(*state, *(_row(_row(x, 0, number), 0, i) for x, i in zip(scanned, positions, strict=True)))
            pairs = zip(state, results, strict=False)
            if not all(isinstance(x.type, TensorType) for x in results) or any(a.rank != b.rank for a, b in pairs):
                raise refusal("its body must give tensors, and keep the rank of each state")
            counts = t.scalar(d.less(trip, length), DType.bool)
            following = [where(counts, new, old) for old, new in zip(state, results, strict=False)]
            return d.dim(1), following, [where(counts, x, 0) for x in results[len(state) :]]

        final, stacked = repeat(longest, d.dim(1), [_row(x, 0, number) for x in initial], step)
        return d.dim(1), [], final + stacked

    return repeat(batch, d.dim(1), [], item)[1]
