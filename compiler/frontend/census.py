"""A look at all the nodes that the outputs depend on, before any is built: how many they are, and what is lacking.

Each function is read once, however often it is called, so a model that would expand without end is refused at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx import FunctionProto, NodeProto

from ...runtime.errors import ModelError
from ...runtime.signature import printable
from ..ir.limits import MAX_NESTING, MAX_NODES, LimitError
from .opsets import Functions, domain_of, function_key, is_supported, opsets_in, version_of
from .ordering import schedule, subgraphs


class _Size(NamedTuple):
    nodes: int
    nesting: int


def count_nodes(
    nodes: Sequence[NodeProto], outputs: Iterable[str], functions: Functions, opsets: dict[str, int]
) -> int:
    """With the calls of functions expanded. Refuses a model that is over the limits or has unknown operators."""
    census = _Census(functions)
    count = census.size(nodes, outputs, opsets, 0).nodes
    if lacking := sorted(census.lacking):
        remedy = "export the model without them, or define them with tensorkiln.operator"
        raise ModelError(f"unsupported operators: {', '.join(lacking)}; {remedy}")
    return count


class _Census:
    def __init__(self, functions: Functions) -> None:
        self.lacking: set[str] = set()
        self._functions = functions
        # None while the function is being read.
        self._sizes: dict[tuple[str, str, str], _Size | None] = {}

    def size(self, nodes: Sequence[NodeProto], outputs: Iterable[str], opsets: Mapping[str, int], depth: int) -> _Size:
        total = _Size(len(nodes), 0)
        _check(total, depth)
        for node in schedule(nodes, outputs).order:
            inner = [self.size(x.node, [y.name for y in x.output], opsets, depth + 1) for x in subgraphs(node)]
            key, domain = function_key(node), domain_of(node)
            opset = version_of(domain, opsets)
            if function := self._functions.get(key):
                inner.append(self._called(key, function, opsets, depth + 1))
            elif not is_supported(domain, str(node.op_type), opset):
                self.lacking.add(printable(f"{domain}.{node.op_type}" if domain else f"{node.op_type} (opset {opset})"))
            for size in inner:
                total = _Size(total.nodes + size.nodes, max(total.nesting, size.nesting + 1))
                _check(total, depth)
        return total

    def _called(
        self, key: tuple[str, str, str], function: FunctionProto, opsets: Mapping[str, int], depth: int
    ) -> _Size:
        if key not in self._sizes:
            self._sizes[key] = None
            self._sizes[key] = self.size(function.node, function.output, opsets_in(function, opsets), depth)
        if (size := self._sizes[key]) is None:
            raise ModelError(f"the function {function.name!r} calls itself; export the model again")
        return size


def _check(size: _Size, depth: int) -> None:
    if size.nodes > MAX_NODES:
        raise LimitError(
            f"the model has over {MAX_NODES:,} nodes, with its functions expanded; use a Loop, or split it"
        )
    if depth + size.nesting > MAX_NESTING:
        raise LimitError(f"the model nests subgraphs and functions over {MAX_NESTING} deep; flatten them")
