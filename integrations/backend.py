"""The `onnx.backend` interface, through which ONNX's own tests and tools drive an engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from ..api.compiling import compile
from ..compiler.frontend.schemas import NEWEST_OPSETS
from ..runtime.errors import Error, InputError
from ..runtime.model import Model

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model, names: list[str]) -> None:
        self._model, self._names = model, names

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        outputs = self._model.run(_by_name(inputs, self._names))
        return namedtupledict("Outputs", list(outputs))(*outputs.values())


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the model takes {len(names)} inputs ({', '.join(map(repr, names))}), not {len(values)}")
    return dict(zip(names, values, strict=True))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """Of the keyword arguments, `dims`, `shapes`, `threads` and `precision` go to `compile`; others are ignored."""
    if not supports_device(device):
        raise Error(f"the device {device!r} is not supported; use 'CPU'")
    options = {name: kwargs[name] for name in ("dims", "shapes", "threads", "precision") if name in kwargs}
    compiled = compile(model, **options)
    return _Prepared(compiled, [port.name for port in compiled._signature.inputs])


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        prepare(model, device, **kwargs)
    except Error:
        return False
    return True


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """`opset_version` is the node's opset, by default the newest."""
    feeds = {name: np.asarray(x) for name, x in _by_name(inputs, [name for name in node.input if name]).items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=x) for x in node.output if x])
    opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", NEWEST_OPSETS.get(node.domain, 1)))
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)
