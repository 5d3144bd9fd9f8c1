"""What a session runs: a saved model here, and an ONNX model in `onnx_engine`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Protocol

from ...runtime import format
from ...runtime.errors import Error
from ...runtime.files import FilePath
from ...runtime.model import Model, load
from . import environment
from .description import ModelMetadata, NodeArg, node_arg
from .errors import EPFail, NoSuchFile, NotAModel, Unsupported
from .options import SessionOptions
from .providers import CPU, CUDA, Request


class Engine(Protocol):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    metadata: ModelMetadata
    provider: str

    def place(self, request: Request | None) -> None:
        """Moves to the first provider that can run the model, or raises and stays as it is."""

    def model_for(self, feeds: Mapping[str, Any]) -> Model: ...


def open_engine(source: FilePath | bytes, options: SessionOptions) -> Engine:
    """A .kiln is native code, so only a path that says so opens as one. Applications pass on what strangers send."""
    if isinstance(source, bytes):
        start = source
    else:
        try:
            with open(source, "rb") as file:
                start = file.read(len(format.MAGIC))
        except (OSError, ValueError) as error:
            raise NoSuchFile(f"cannot read {os.fspath(source)!r}: {getattr(error, 'strerror', error)}") from None
    if start.startswith(format.MAGIC):
        if isinstance(source, bytes) or not os.fspath(source).lower().endswith(".kiln"):
            raise NotAModel("the model is native code, not ONNX; if you trust it, pass a path that ends in .kiln")
        return SavedEngine(source, options)
    if start[4:8] == b"ORTM":
        raise NotAModel("the model is in ONNX Runtime's own .ort format; pass the .onnx that it was made from")
    from .onnx_engine import OnnxEngine

    return OnnxEngine(source, options)


class SavedEngine:
    def __init__(self, path: FilePath, options: SessionOptions) -> None:
        if options._initializers or options._files:
            raise Unsupported("a .kiln has its weights compiled in, so they cannot be replaced; open the .onnx")
        try:
            model = load(path, threads=environment.threads_for(options))
        except Error as error:
            raise NotAModel(*error.args) from None
        self._model, facts = model, model._facts
        self.inputs = [node_arg(port) for port in model._signature.inputs]
        self.outputs = [node_arg(port) for port in model._signature.outputs]
        self.overridable: list[NodeArg] = []
        self.metadata = ModelMetadata(
            producer_name=facts.get("producer", ""),
            graph_name=facts.get("graph", ""),
            domain=facts.get("domain", ""),
            description=facts.get("description", ""),
            graph_description=facts.get("graph_description", ""),
            version=facts.get("version", 0),
            custom_metadata_map=model.metadata,
        )
        self.provider = CUDA if facts["target"].startswith("cuda") else CPU

    def place(self, request: Request | None) -> None:
        if request and self.provider not in request.order:
            target = self._model._facts["target"]
            raise EPFail(f"the .kiln is compiled for {target}; list {self.provider} among the providers")
        if self.provider == CUDA and (obstacle := (request or Request((CUDA,), {})).cuda_obstacle):
            raise EPFail(f"the .kiln is compiled for CUDA, but {obstacle}")
        try:
            environment.start(self._model)
        except Error as error:
            raise EPFail(*error.args) from None

    def model_for(self, feeds: Mapping[str, Any]) -> Model:
        return self._model
