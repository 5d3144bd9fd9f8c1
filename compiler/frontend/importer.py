"""Walks an ONNX model and calls an operator for each node, which builds the graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from ...runtime.errors import ModelError
from ...runtime.signature import Signature, printable
from ..ir import builder
from ..ir.builder import append, refusal
from ..ir.control import Inputs, Yield
from ..ir.graph import Region, Value
from ..ir.tensors import constant
from . import ops  # noqa: F401  Importing them registers them.
from .interface import declare_inputs, output_port
from .ordering import describe, schedule, subgraphs
from .reading import ModelFile, Source
from .registry import find_operator
from .schemas import NEWEST_OPSETS, body_of, check_attributes, check_inputs, find_schema, has_body, plain_attribute
from .subgraph import Subgraph

MAX_FUNCTION_DEPTH = 32
# Each with the scope that it was written in.
Attributes = Mapping[str, tuple[AttributeProto, "Scope"]]


@dataclass(frozen=True)
class Imported:
    graph: Region
    signature: Signature
    metadata: dict[str, Any]


def import_model(source: Source, pinned: Mapping[str, int]) -> Imported:
    file = ModelFile(source)
    model, graph = file.proto, Region()
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    scope = Scope(file, functions, _opsets(model.opset_import))
    outputs = list({value.name: value for value in model.graph.output}.values())
    if lacking := sorted(set(scope.unsupported(model.graph.node, [value.name for value in outputs]))):
        raise ModelError(f"unsupported operators: {', '.join(lacking)}; export the model without them")

    # Old files list their weights among the inputs.
    weights = {x.name for x in model.graph.initializer} | {x.values.name for x in model.graph.sparse_initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    with builder.at(builder.Cursor(graph.nodes)):
        arguments = dict(zip((value.name for value in inputs), declare_inputs(inputs, pinned), strict=True))
        results = scope.graph(model.graph, arguments, [value.name for value in outputs])
        append(Yield(), *results)

    entry = graph.nodes[0].primitive
    assert isinstance(entry, Inputs)
    ports = tuple(output_port(value, result.type) for value, result in zip(outputs, results, strict=True))
    return Imported(graph, Signature(entry.ports, ports), _metadata(model))


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer": str(model.producer_name),
        "graph": str(model.graph.name),
        "domain": str(model.domain),
        "description": str(model.doc_string),
        "graph_description": str(model.graph.doc_string),
        "version": model.model_version,
        "opsets": _opsets(model.opset_import),
        "properties": {str(entry.key): str(entry.value) for entry in model.metadata_props},
    }


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    opsets.setdefault("", NEWEST_OPSETS[""])
    for domain, version in opsets.items():
        if version > (newest := NEWEST_OPSETS.get(domain, version)):
            name = f"opset {version}{f' of {domain}' * bool(domain)}"
            raise ModelError(f"the model uses {name}, and the newest supported is {newest}; export it for that")
    return opsets


def is_supported(domain: str, name: str, opset: int) -> bool:
    return find_operator(domain, name, opset) is not None or has_body(find_schema(domain, name, opset))


@dataclass(frozen=True)
class Scope:
    """What the names in a node mean. `attributes` are those of the call, inside a local function."""

    file: ModelFile
    functions: Mapping[tuple[str, str, str], FunctionProto]
    opsets: dict[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: Attributes = field(default_factory=dict)
    depth: int = 0
    # Inside the body that ONNX gives an operator, errors name that operator's node, which the user knows.
    is_expansion: bool = False

    def unsupported(self, nodes: Sequence[NodeProto], outputs: Iterable[str]) -> Iterator[str]:
        for node in schedule(nodes, outputs):
            domain = _domain(node.domain)
            if function := self._function(node):
                yield from self._entering(function).unsupported(function.node, function.output)
            elif not is_supported(domain, node.op_type, opset := self.opsets.get(domain, 1)):
                yield printable(f"{domain}.{node.op_type}" if domain else f"{node.op_type} (opset {opset})")
            for graph in subgraphs(node):
                yield from self.unsupported(graph.node, [value.name for value in graph.output])

    def graph(self, graph: GraphProto, arguments: Mapping[str, Value], outputs: Sequence[str]) -> list[Value]:
        scope = replace(self, values=self.values.new_child())
        scope.values.update({tensor.name: self.file.constant(tensor) for tensor in graph.initializer})
        scope.values.update({x.values.name: constant(self.file.dense(x)) for x in graph.sparse_initializer})
        scope.values.update(arguments)
        return scope._run(graph.node, outputs)

    def _run(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        for node in schedule(nodes, outputs):
            with nullcontext() if self.is_expansion else builder.on_behalf_of(describe(node)):
                results = self._node(node)
                if any(node.output[len(results) :]):
                    raise refusal(f"only its first {len(results)} outputs are supported")
            self.values.update(zip(node.output, results, strict=False))
        if missing := [name for name in outputs if self.values.get(name) is None]:
            raise refusal(f"nothing defines the output {missing[0]!r}")
        return [value for name in outputs if (value := self.values[name]) is not None]

    def _node(self, node: NodeProto) -> Sequence[Value | None]:
        if missing := [name for name in node.input if name and name not in self.values]:
            raise refusal(f"nothing defines its input {missing[0]!r}")
        inputs = [self.values[name] if name else None for name in node.input]
        attributes = {x.name: (x, self) for x in node.attribute if not x.ref_attr_name}
        attributes |= {
            x.name: self.attributes[x.ref_attr_name] for x in node.attribute if x.ref_attr_name in self.attributes
        }
        if function := self._function(node):
            return self._call(function, node, inputs, attributes)

        domain = _domain(node.domain)
        opset = self.opsets.get(domain, 1)
        schema = find_schema(domain, node.op_type, opset)
        protos = {name: attribute for name, (attribute, _) in attributes.items()}
        if schema:
            check_attributes(schema, protos)
            check_inputs(schema, inputs)
        if operator := find_operator(domain, node.op_type, opset):
            decoded = {name: scope._decode(attribute) for name, (attribute, scope) in attributes.items()}
            return operator.call(schema, inputs, decoded, len(node.output))
        if schema is None or not has_body(schema):
            raise refusal(f"it needs the operator {node.op_type}, which is not supported")
        body = body_of(schema, opset, _resolved(node, protos, inputs), inputs)
        return replace(self, is_expansion=True)._call(body, node, inputs, attributes)

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Sequence[Value | None], attributes: Attributes
    ) -> list[Value | None]:
        defaults = {attribute.name: (attribute, self) for attribute in function.attribute_proto}
        arguments = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        # An operator's body may hold the node's subgraphs, which capture what is around it.
        values = self.values.new_child(arguments) if self.is_expansion else ChainMap(arguments)
        scope = replace(self._entering(function), values=values, attributes={**defaults, **attributes})
        wanted = [inner if outer else "" for inner, outer in zip(function.output, node.output, strict=False)]
        results = iter(scope._run(function.node, [name for name in wanted if name]))
        return [next(results) if name else None for name in wanted]

    def _decode(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.file.array(attribute.t)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return self.file.dense(attribute.sparse_tensor)
        if attribute.type == AttributeProto.GRAPH:
            outputs = [value.name for value in attribute.g.output]
            return Subgraph(attribute.g, lambda arguments: self.graph(attribute.g, arguments, outputs))
        return plain_attribute(attribute)

    def _function(self, node: NodeProto) -> FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def _entering(self, function: FunctionProto) -> Scope:
        if self.depth == MAX_FUNCTION_DEPTH:
            raise ModelError(f"the function {function.name!r} calls itself, or is nested over {self.depth} deep")
        opsets = self.opsets | {_domain(entry.domain): entry.version for entry in function.opset_import}
        return replace(self, opsets=opsets, depth=self.depth + 1)


def _resolved(node: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Value | None]) -> NodeProto:
    """The node with what the call of its function supplies put in."""
    names = ["" if value is None else name for name, value in zip(node.input, inputs, strict=True)]
    resolved = NodeProto(op_type=node.op_type, input=names, output=node.output, attribute=attributes.values())
    for attribute, name in zip(resolved.attribute, attributes, strict=True):
        attribute.name = name
    return resolved
