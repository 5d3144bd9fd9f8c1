"""From an ONNX model to a graph and its signature."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from ...runtime.errors import ModelError
from ...runtime.signature import Signature
from ..ir import builder, limits
from ..ir.builder import append
from ..ir.control import Inputs, Yield
from ..ir.graph import Region
from .categories import categories_by_input
from .census import count_nodes
from .contents import count_contents
from .interface import Shapes, checked_shapes, chosen_outputs, declare_inputs, output_port
from .layers import LayerMap
from .opsets import Functions, opsets_of
from .ordering import schedule
from .progress import Progress
from .reading import Source, read_model
from .scope import Scope


@dataclass(frozen=True)
class Imported:
    graph: Region
    signature: Signature
    metadata: dict[str, Any]


def import_model(
    source: Source, pinned: Mapping[str, int], shapes: Shapes | None = None, outputs: Sequence[str] | None = None
) -> Imported:
    """`outputs` names any tensors of the main graph. Inputs that those do not need are then left out as `unused`."""
    model, tensors = read_model(source)
    declared = _distinct(model.graph.output if outputs is None else chosen_outputs(model.graph, outputs))
    names = [value.name for value in declared]
    progress = Progress.of(check_operators(model, names))

    # Old files list their weights among the inputs. One stays an input only if the caller gives it a shape.
    shapes = checked_shapes(shapes, [value.name for value in model.graph.input])
    weights = {x.name for x in model.graph.initializer} | {x.values.name for x in model.graph.sparse_initializer}
    constants = [value.name for value in model.graph.input if value.name in weights and value.name not in shapes]
    offered = _distinct(model.graph.input, without=set(constants))
    needed = {x.name for x in offered} if outputs is None else schedule(model.graph.node, names).names
    inputs, unused = [x for x in offered if x.name in needed], [x for x in offered if x.name not in needed]

    graph = Region()
    with builder.at(builder.Cursor(graph.nodes)), limits.folding():
        values = declare_inputs(inputs, pinned, shapes, unused)
        arguments = dict(zip((value.name for value in inputs), values, strict=True))
        layers = LayerMap.of(schedule(model.graph.node, names).order, {x.name for x in model.functions})
        scope = Scope(tensors, _functions(model), opsets_of(model.opset_import), progress=progress, layers=layers)
        results = scope.graph(model.graph, arguments, names)
        append(Yield(), *results)

    entry = graph.nodes[0].primitive
    assert isinstance(entry, Inputs)
    ports = tuple(output_port(value, result.type) for value, result in zip(declared, results, strict=True))
    left_out = {"constants": [*map(str, constants)]} | ({"unused": [x.name for x in unused]} if unused else {})
    return Imported(graph, Signature(entry.ports, ports), _metadata(model) | left_out)


def check_operators(model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> int:
    """Names all that the outputs depend on and that cannot be compiled. Returns the number of nodes."""
    outputs = outputs or [value.name for value in model.graph.output]
    return count_nodes(model.graph.node, outputs, _functions(model), opsets_of(model.opset_import))


def _functions(model: onnx.ModelProto) -> Functions:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def _distinct(values: Iterable[onnx.ValueInfoProto], without: Collection[str] = ()) -> list[onnx.ValueInfoProto]:
    distinct = {value.name: value for value in values if value.name not in without}
    # Protobuf gives bytes for such a name. Inside the graph that does no harm.
    if garbled := [name for name in distinct if not isinstance(name, str)]:
        raise ModelError(f"the name {garbled[0]!r} of an input or output is not UTF-8; rename it")
    return list(distinct.values())


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer": str(model.producer_name),
        "graph": str(model.graph.name),
        "domain": str(model.domain),
        "description": str(model.doc_string),
        "graph_description": str(model.graph.doc_string),
        "version": model.model_version,
        "opsets": opsets_of(model.opset_import),
        "properties": {str(entry.key): str(entry.value) for entry in model.metadata_props},
        "categories": categories_by_input(model.graph),
        **count_contents(model),
    }
