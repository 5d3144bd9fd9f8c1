"""The facts about an .onnx: what it says of itself, and what it would compile to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx

from ...api.compilation import Compilation
from ...api.summary import Sizes, summarise
from ...compiler.frontend.contents import count_contents
from ...compiler.frontend.interface import port_of
from ...compiler.frontend.reading import read_model
from ...runtime.errors import Error, ModelError
from ...runtime.feeds import conform
from ...runtime.signature import Port
from ..profiling import profile
from .facts import common_facts, typed
from .plan import plan_of

FeedsFor = Callable[[Sequence[Port]], Mapping[str, Any]]


def onnx_facts(
    path: str, compile: Callable[[], Compilation], feeds_for: FeedsFor | None, is_timed: bool, threads: int | None
) -> dict[str, Any]:
    """A model that does not compile still has the facts of its file. The feeds give the sizes to plan for."""
    facts = _declared_facts(path)
    try:
        compilation = compile()
    except ModelError as refusal:
        return facts | {"compiled": None, "refusal": str(refusal)}
    graph, signature, target = compilation.graph, compilation.signature, compilation.target
    feeds = feeds_for(signature.inputs) if feeds_for else {}
    if feeds_for:  # An input of another name would leave the sizes at their usual values.
        stored = compilation._imported.metadata
        conform(feeds, signature.inputs, stored["constants"], stored.get("unused", ()))
    shapes = {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
    summary = summarise(graph, Sizes(graph, compilation.program, shapes))
    compiled: dict[str, Any] = {"targets": [target.name], "precision": target.precision.value}
    compiled |= {"weight_bytes": compilation.program.weights.size, **summary}
    facts |= {"inputs": typed(signature.inputs), "outputs": typed(signature.outputs)}
    facts |= {"compiled": compiled, "refusal": None}
    if is_timed:
        facts["plan"] = plan = plan_of(graph, signature, target, shapes)
        try:
            for time in profile(compilation, feeds, threads):
                measured = {key: asdict(time)[key] for key in ("seconds", "launches", "operations", "bytes")}
                plan["kernels"][time.number] |= measured
        except Error as error:
            plan["untimed"] = str(error)
    return facts


def _declared_facts(path: str) -> dict[str, Any]:
    model, _ = read_model(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    stored = {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "description": str(model.doc_string),
        "opsets": {str(entry.domain): entry.version for entry in model.opset_import},
        "properties": {str(entry.key): str(entry.value) for entry in model.metadata_props},
        **count_contents(model),
    }
    inputs = _declared(value for value in model.graph.input if value.name not in weights)
    return {
        "format": "onnx",
        "bytes": os.path.getsize(path),
        **common_facts(stored, inputs, _declared(model.graph.output)),
    }


def _declared(values: Iterable[onnx.ValueInfoProto]) -> list[dict[str, str]]:
    def type_of(value: onnx.ValueInfoProto) -> str:
        with suppress(ModelError):
            return port_of(value.name, value.type, "").describe()
        return "not known"

    return [{"name": str(value.name), "type": type_of(value)} for value in values]
