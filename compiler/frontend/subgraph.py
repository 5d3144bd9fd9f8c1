"""A graph attribute, as operators see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx import GraphProto

from ..ir.builder import refusal
from ..ir.graph import Value

# Builds a named value of the graph around a node again, with other values for some names.
Rebuild = Callable[[dict[str, Value], str], Value]


@dataclass(frozen=True)
class Subgraph:
    """Calling it builds its nodes in the current region, any number of times."""

    proto: GraphProto
    build: Callable[[dict[str, Value]], list[Value]]

    def __call__(self, *arguments: Value) -> list[Value]:
        names = [value.name for value in self.proto.input]
        if len(names) != len(arguments):
            raise refusal(f"its subgraph must take {len(arguments)} inputs, not {len(names)}")
        return self.build(dict(zip(names, arguments, strict=True)))
