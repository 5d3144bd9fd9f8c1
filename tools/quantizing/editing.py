"""Replaces layers of a model with other nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from .layers import Layer
from .network import Network, graphs_in, set_all

# Adds the nodes that stand for a layer, the last of which gives its result.
Form = Callable[["Editor"], str]


class Editor:
    """Works on a copy of the network."""

    def __init__(self, network: Network) -> None:
        self.network = network.copy()
        self._taken = {name for graph in graphs_in(network.model.graph) for name in _names_in(graph)}
        self._serial = itertools.count()
        self._constants: dict[Hashable, str] = {}
        self._computed: dict[Hashable, str] = {}
        self._nodes: list[NodeProto] = []

    def fresh_name(self, hint: str) -> str:
        names = (f"{hint}_q{number}" for number in self._serial)
        return next(name for name in names if name not in self._taken)

    def constant(self, array: np.ndarray | np.generic, hint: str, key: Hashable = None) -> str:
        """Constants with the same `hint` and `key` are stored once."""
        if key is None or (hint, key) not in self._constants:
            name = self._constants[hint, key] = self.fresh_name(hint)
            self.network.add_initializer(np.asarray(array), name)
        return self._constants[hint, key]

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = self.fresh_name(operator.lower())
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def like(self, original: NodeProto, *inputs: str) -> str:
        """The same operator and attributes, on other inputs."""
        output = self.node(original.op_type, *inputs)
        self._nodes[-1].attribute.extend(original.attribute)
        return output

    def shared(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """As `node`, unless this graph computes it already."""
        key = operator, inputs, repr(attributes)
        if key not in self._computed:
            self._computed[key] = self.node(operator, *inputs, **attributes)
        return self._computed[key]

    def replace(self, forms: Mapping[Layer, Form]) -> Network:
        by_place = {(layer.graph, layer.node.output[0]): form for layer, form in forms.items()}
        # Inner graphs go first, since setting a graph's nodes copies them.
        for number, graph in reversed(list(enumerate(graphs_in(self.network.model.graph)))):
            self._nodes = []
            self._computed.clear()
            for node in graph.node:
                if form := by_place.get((number, node.output[0])):
                    self._stand_in(form, node)
                else:
                    self._nodes.append(node)
            set_all(graph.node, self._nodes)
        self.network.prune()
        return self.network

    def _stand_in(self, form: Form, node: NodeProto) -> None:
        start = len(self._nodes)
        form(self)
        self._nodes[-1].output[0] = node.output[0]
        if node.name:
            next(x for x in self._nodes[start:] if x.op_type in ("MatMul", "Conv", "Gather")).name = node.name


def _names_in(graph: GraphProto) -> set[str]:
    declared = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return declared.union(*(node.output for node in graph.node))
