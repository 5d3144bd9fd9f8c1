"""Where a node lies with respect to a model's matrix products and convolutions, whose speed needs simple extents."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from onnx import NodeProto

from .contents import nodes_within
from .ordering import names_read

_PRODUCT = re.compile("MatMul|Gemm|Conv|Einsum|Attention|RNN|GRU|LSTM")


class Layers(Enum):
    NONE = auto()
    BEHIND = auto()
    AHEAD = auto()


@dataclass(frozen=True)
class LayerMap:
    """`tail` names the tensors of the main graph that no layer depends on. It is None if there are no layers."""

    tail: frozenset[str] | None = frozenset()

    @staticmethod
    def of(order: Sequence[NodeProto], functions: Collection[str]) -> LayerMap:
        """A call of one of the model's own `functions` counts as a layer."""
        needed: set[str] = set()
        tail: set[str] = set()
        for node in reversed(order):
            kinds = (str(inner.op_type) for inner in nodes_within([node]))
            if not needed.isdisjoint(node.output) or any(x in functions or _PRODUCT.search(x) for x in kinds):
                needed |= names_read(node)
            else:
                tail.update(node.output)
        return LayerMap(frozenset(tail) if needed else None)

    def around(self, node: NodeProto) -> Layers:
        if self.tail is None:
            return Layers.NONE
        return Layers.BEHIND if self.tail.issuperset(node.output) else Layers.AHEAD
