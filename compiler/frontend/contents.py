"""What an ONNX model is made of, counted without reading its weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from ..ir.dtypes import DType
from ..ir.limits import excess_of
from .ordering import subgraphs

_DTYPES = {dtype.value: dtype for dtype in DType if dtype is not DType.string}


def nodes_within(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nodes_within(graph.node)


def count_contents(model: onnx.ModelProto) -> dict[str, Any]:
    """The number of nodes of each operator, and the elements and bytes of the weights of each type."""
    operators: Counter[str] = Counter()
    elements: Counter[int] = Counter()
    tensors = list(model.graph.initializer)
    for node in nodes_within(model.graph.node):
        operators[str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"] += 1
        for attribute in node.attribute:
            tensors += [attribute.t] if attribute.HasField("t") else attribute.g.initializer
            # Trees and linear models keep theirs so.
            elements[DType.f32] += len(attribute.floats)
    for tensor in tensors:
        elements[tensor.data_type] += 0 if excess_of(tensor.dims) else math.prod(tensor.dims)
    weights = {
        _DTYPES[code].numpy.name: {"elements": count, "bytes": (count * _DTYPES[code].bits + 7) // 8}
        for code, count in elements.most_common()
        if code in _DTYPES and count > 0
    }
    return {"operators": dict(operators.most_common()), "weights": weights}
