"""Walks ONNX graphs and functions, and calls an operator for each node, which builds the graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from ..ir import builder
from ..ir.boxes import content_of
from ..ir.builder import refusal
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.tensors import constant
from ..ir.types import OptionalType, TensorType, UnrankedType
from .intricacy import with_simple_extents
from .layers import LayerMap
from .lengths import build_for_any_length
from .opsets import Functions, domain_of, function_key, opsets_in, version_of
from .ordering import describe, schedule
from .progress import Progress
from .ranks import Names, build_by_rank
from .registry import find_operator
from .schemas import (
    body_of,
    check_attributes,
    check_inputs,
    find_schema,
    has_body,
    plain_attribute,
    takes_optionals,
)
from .subgraph import Subgraph
from .weights import TensorReader

# Each with the scope that it was written in.
Attributes = Mapping[str, tuple[AttributeProto, "Scope"]]


@dataclass(frozen=True)
class Scope:
    """What the names in a node mean. `attributes` are those of the call, inside a local function."""

    tensors: TensorReader
    functions: Functions
    opsets: dict[str, int]
    values: Names = field(default_factory=ChainMap)
    attributes: Attributes = field(default_factory=dict)
    nodes: Sequence[NodeProto] = ()
    progress: Progress = field(default_factory=Progress)
    layers: LayerMap = field(default_factory=LayerMap)
    # Inside the body that ONNX gives an operator, errors name that operator's node, which the user knows.
    is_expansion: bool = False

    def graph(self, graph: GraphProto, arguments: Mapping[str, Value], outputs: Sequence[str]) -> list[Value]:
        scope = replace(self, values=self.values.new_child())
        order, needed = schedule(graph.node, outputs)
        scope.values.update({x.name: self.tensors.constant(x) for x in graph.initializer if x.name in needed})
        sparse = [x for x in graph.sparse_initializer if x.values.name in needed]
        scope.values.update({x.values.name: constant(self.tensors.dense(x)) for x in sparse})
        scope.values.update(arguments)
        return scope._run(graph.node, outputs, order)

    def _run(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], order: list[NodeProto] | None = None
    ) -> list[Value]:
        replace(self, nodes=nodes)._build(order or schedule(nodes, outputs).order, outputs)
        if missing := [name for name in outputs if self.values.get(name) is None]:
            raise refusal(f"nothing defines the output {missing[0]!r}")
        return [value for name in outputs if (value := self.values[name]) is not None]

    def _rebuild(self, given: dict[str, Value], name: str) -> Value:
        inner = replace(self, values=self.values.new_child(dict(given)))
        return inner._run([node for node in self.nodes if given.keys().isdisjoint(node.output)], [name])[0]

    def _build(self, nodes: list[NodeProto], wanted: Collection[str]) -> None:
        position = 0
        while position < len(nodes):
            node = nodes[position]
            naming = nullcontext() if self.is_expansion else builder.on_behalf_of(describe(node))
            with naming, self.progress.building(node, is_counted=not self.is_expansion):
                if name := next((x for x in node.input if _is_unranked(self.values.get(x))), None):
                    position += build_by_rank(self.values, name, nodes[position:], wanted, self._build_with)
                    continue
                results = with_simple_extents(self.node(node))
                if any(node.output[len(results) :]):
                    raise refusal(f"only its first {len(results)} outputs are supported")
            self.values.update(zip(node.output, results, strict=False))
            position += 1

    def _build_with(self, values: Names, nodes: list[NodeProto], wanted: Collection[str]) -> None:
        replace(self, values=values)._build(nodes, wanted)

    def node(self, node: NodeProto) -> Sequence[Value | None]:
        if missing := [name for name in node.input if name and name not in self.values]:
            raise refusal(f"nothing defines its input {missing[0]!r}")
        inputs = [self.values[name] if name else None for name in node.input]
        attributes = self._attributes(node)
        if function := self.functions.get(function_key(node)):
            return self._call(function, node, inputs, attributes)

        domain = domain_of(node)
        opset = version_of(domain, self.opsets)
        schema = find_schema(domain, node.op_type, opset)
        protos = {name: attribute for name, (attribute, _) in attributes.items()}
        if any(x is not None and isinstance(x.type, OptionalType) for x in inputs) and not takes_optionals(schema):
            # A loop gives an optional where only its first trip could have had none.
            inputs = [None if x is None else content_of(x) for x in inputs]
        if any(map(_is_unranked, inputs)):
            remedy = "declare an optional input's with shapes=, and in a custom operator give an If's branches one"
            raise refusal(f"the rank of its input depends on the run; {remedy}")
        if schema:
            check_attributes(schema, protos)
            check_inputs(schema, inputs)
        has_strings = any(x is not None and isinstance(x.type, TensorType) and x.dtype is DType.string for x in inputs)
        if operator := find_operator(domain, node.op_type, opset, has_strings):
            decoded = {name: scope._decode(attribute) for name, (attribute, scope) in attributes.items()}
            if has_strings and not operator.accepts_strings(node.op_type, decoded):
                raise refusal("it cannot compute with strings")
            about = {"outputs": len(node.output), "rebuild": self._rebuild, "among_layers": self.layers.around(node)}
            return build_for_any_length(inputs, len(node.output), lambda x: operator.call(schema, x, decoded, **about))
        if schema is None or not has_body(schema):
            raise refusal(f"it needs the operator {node.op_type}, which is not supported")
        body = body_of(schema, opset, _resolved(node, protos, inputs), inputs)
        return replace(self, is_expansion=True)._call(body, node, inputs, attributes)

    def _attributes(self, node: NodeProto) -> Attributes:
        found: dict[str, tuple[AttributeProto, Scope]] = {}
        for attribute in node.attribute:
            if (name := str(attribute.name)) in found:
                raise refusal(f"it has the attribute {name!r} twice")
            if not attribute.ref_attr_name:
                found[name] = attribute, self
            elif attribute.ref_attr_name in self.attributes:
                found[name] = self.attributes[attribute.ref_attr_name]
        return found

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Sequence[Value | None], attributes: Attributes
    ) -> list[Value | None]:
        defaults = {attribute.name: (attribute, self) for attribute in function.attribute_proto}
        arguments = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        # An operator's body may hold the node's subgraphs, which capture what is around it.
        values = self.values.new_child(arguments) if self.is_expansion else ChainMap(arguments)
        scope = replace(
            self, opsets=opsets_in(function, self.opsets), values=values, attributes={**defaults, **attributes}
        )
        wanted = [inner if outer else "" for inner, outer in zip(function.output, node.output, strict=False)]
        results = iter(scope._run(function.node, [name for name in wanted if name]))
        return [next(results) if name else None for name in wanted]

    def _decode(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.tensors.array(attribute.t)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return self.tensors.dense(attribute.sparse_tensor)
        if attribute.type == AttributeProto.GRAPH:
            outputs = [value.name for value in attribute.g.output]
            return Subgraph(attribute.g, lambda arguments: self.graph(attribute.g, arguments, outputs))
        return plain_attribute(attribute)


def _is_unranked(value: Value | None) -> bool:
    return value is not None and isinstance(value.type, UnrankedType)


def _resolved(node: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Value | None]) -> NodeProto:
    """The node with what the call of its function supplies put in."""
    names = ["" if value is None else name for name, value in zip(node.input, inputs, strict=True)]
    resolved = NodeProto(op_type=node.op_type, input=names, output=node.output, attribute=attributes.values())
    for attribute, name in zip(resolved.attribute, attributes, strict=True):
        attribute.name = name
    return resolved
