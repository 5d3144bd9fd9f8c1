"""Runs a model a few layers at a time, so that only those layers' weights and statistics are in memory at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from ...compiler.frontend.ordering import names_read, schedule
from ...runtime.errors import InputError
from .layers import Layer
from .network import Network, set_all
from .samples import Feeds


@dataclass(frozen=True)
class Stage:
    """It `gives` the inputs of its layers, and the tensors that later stages read, which are `carried`."""

    layers: Sequence[Layer]
    nodes: list[NodeProto]
    reads: set[str]
    gives: list[str]
    carried: set[str]


def observe(network: Network, runs: Sequence[Sequence[Layer]], samples: Sequence[Feeds]) -> Iterator[Iterator[Feeds]]:
    """For each run of layers of the main graph, in order: its inputs in each sample, which must all be taken."""
    carried: list[Feeds] = [{} for _ in samples]
    for stage in _stages(network, runs):
        yield _run(network, stage, samples, carried)


def _stages(network: Network, runs: Sequence[Sequence[Layer]]) -> list[Stage]:
    """Only what comes from the layers is carried. Constants, masks and shapes are computed again where needed."""
    nodes = list(network.model.graph.node)
    stage_of = {layer.node.output[0]: number for number, run in enumerate(runs) for layer in run}
    for node in nodes:
        sources = [stage_of[name] for name in (*names_read(node), *node.output) if name in stage_of]
        if sources and node.op_type not in ("Shape", "Size"):
            stage_of |= dict.fromkeys(filter(None, node.output), max(sources))

    stages: list[Stage] = []
    needed_later: set[str] = set()
    for number, run in reversed(list(enumerate(runs))):
        earlier = {name for name, stage in stage_of.items() if stage < number}
        wanted = {layer.node.input[0] for layer in run} | needed_later
        order, names = schedule([node for node in nodes if earlier.isdisjoint(node.output)], wanted)
        made = {name for node in order for name in node.output}
        stages.append(Stage(run, order, names - made, sorted(wanted & made), needed_later))
        needed_later = names & earlier
    return stages[::-1]


def _run(network: Network, stage: Stage, samples: Sequence[Feeds], carried: list[Feeds]) -> Iterator[Feeds]:
    known = [{**sample, **earlier} for sample, earlier in zip(samples, carried, strict=True)]
    part = network.copy()
    graph = part.model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name in stage.reads}
    inputs = [value for value in graph.input if value.name in stage.reads and value.name not in constants]
    inputs += (_declared(name, [values[name] for values in carried]) for name in sorted(carried[0]))
    # A layer's input may be a constant, which only a run can give.
    outputs = [*stage.gives, *(layer.node.input[0] for layer in stage.layers if layer.node.input[0] in constants)]
    set_all(graph.node, stage.nodes)
    set_all(graph.initializer, constants.values())
    set_all(graph.input, inputs)
    set_all(graph.output, [ValueInfoProto(name=name) for name in outputs])
    model = part.compiled() if outputs else None
    for number, values in enumerate(known):
        if model:
            model.seed(0)
            try:
                values |= model.run({value.name: values.get(value.name) for value in inputs})
            except InputError as error:
                raise InputError(f"a sample does not fit the model: {error}") from None
        carried[number] = {name: values[name] for name in stage.carried}
        yield values
        values.clear()


def _declared(name: str, values: Sequence[Any]) -> ValueInfoProto:
    """A dim is open only where the samples differ."""
    if isinstance(values[0], list):
        item = next((x for value in values for x in value), np.float32(0))
        return helper.make_tensor_sequence_value_info(
            name, helper.np_dtype_to_tensor_dtype(item.dtype), [None] * item.ndim
        )
    sizes = zip(*(value.shape for value in values), strict=True)
    shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values[0].dtype), shape)
