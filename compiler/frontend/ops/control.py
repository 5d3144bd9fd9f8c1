"""If and Loop."""

from __future__ import annotations

from onnx import ValueInfoProto

from ...ir import dims as d
from ...ir import sequences
from ...ir import tensors as t
from ...ir.builder import refusal
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.flow import branch, repeat
from ...ir.graph import Value
from ...ir.scalars import MAX_DATA_DIM
from ..registry import operator
from ..subgraph import Subgraph


@operator("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return branch(t.dim_of(condition), then_branch, else_branch)


@operator("Loop")
def loop(limit: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph) -> list[Value]:
    count = len(initial)
    declared: list[ValueInfoProto] = list(body.proto.input)
    if len(declared) != 2 + count or len(body.proto.output) <= count:
        raise refusal(f"its body must take {2 + count} inputs and give at least {1 + count} outputs")

    def step(trip: Dim, *state: Value) -> tuple[Dim, list[Value], list[Value]]:
        # Like ONNX Runtime, give these two the rank that the body declares.
        ones = [[1] * min(len(value.type.tensor_type.shape.dim), 1) for value in declared[:2]]
        again, *results = body(t.full(ones[0], trip, DType.i64), t.full(ones[1], True, DType.bool), *state)
        return t.dim_of(again), results[:count], results[count:]

    trips = d.dim(MAX_DATA_DIM) if limit is None else t.dim_of(limit)
    final, histories = repeat(trips, d.dim(1) if condition is None else t.dim_of(condition), initial, step)
    return [*final, *(sequences.join(history, 0, stack=True) for history in histories)]
