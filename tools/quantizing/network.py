"""An ONNX model whose large tensors are held apart, so that copying and editing it never touches their bytes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner, numpy_helper

from ...api.collection import collecting_rarely
from ...api.compilation import Compilation
from ...compiler.frontend.ordering import schedule, subgraphs
from ...compiler.frontend.reading import Source, read_model, tensors_in
from ...compiler.frontend.weights import TensorReader
from ...compiler.ir.dtypes import DType
from ...runtime.bundles import Bundle
from ...runtime.errors import ModelError
from ...runtime.files import map_file
from ...runtime.model import Model
from ...runtime.pages import release_file_pages
from ...targets.registry import host_target
from .wire import OWN_FILE, Parts, with_weights, without_weights

_LEAST_APART = 1024
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_HOLDERS = (ModelProto, GraphProto, NodeProto, AttributeProto, TensorProto)


@dataclass(frozen=True)
class Network:
    """In `model`, a large tensor is external data. `stored` reads its bytes, by location."""

    model: ModelProto
    stored: dict[str, Callable[[], np.ndarray]]

    @staticmethod
    def read(source: Source) -> Network:
        """With its functions inlined, and without the notes that exporters leave on nodes, which can be megabytes."""
        original, reader = _read_lightly(source)
        network = Network(ModelProto(), {})
        network._copy(original, network.model, reader)
        if network.model.functions:
            network.model.CopyFrom(inliner.inline_local_functions(network.model))
        for graph in graphs_in(network.model.graph):
            for part in (*graph.node, *graph.value_info):
                part.ClearField("metadata_props")
        network.prune()
        return network

    def _copy(self, source: Message, copy: Message, reader: TensorReader) -> None:
        if isinstance(source, TensorProto):
            copy.CopyFrom(self._held_apart(source, reader))
            return
        for field, value in source.ListFields():
            place = getattr(copy, field.name)
            if isinstance(value, _HOLDERS):
                self._copy(value, place, reader)
            elif isinstance(value, Message):
                place.CopyFrom(value)
            elif isinstance(value, int | float | str | bytes):
                setattr(copy, field.name, value)
            elif isinstance(value[0], _HOLDERS):
                for item in value:
                    self._copy(item, place.add(), reader)
            else:
                place.extend(value)

    def _held_apart(self, tensor: TensorProto, reader: TensorReader) -> TensorProto:
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if tensor.data_type not in FLOATS or math.prod(tensor.dims) < _LEAST_APART:
            return numpy_helper.from_array(reader.array(tensor), tensor.name) if is_external else tensor
        # A reader keeps what it has read, which for a tensor inside the model is a copy.
        return self._stub(tensor, lambda: (reader if is_external else TensorReader()).array(tensor).ravel().view("u1"))

    def _stub(self, tensor: TensorProto, read: Callable[[], np.ndarray]) -> TensorProto:
        location = str(len(self.stored))
        self.stored[location] = read
        stub = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        stub.data_location = TensorProto.EXTERNAL
        stub.external_data.add(key="location", value=location)
        return stub

    def copy(self) -> Network:
        model = ModelProto()
        model.CopyFrom(self.model)
        return Network(model, dict(self.stored))

    def add_initializer(self, array: np.ndarray, name: str) -> None:
        if array.size < _LEAST_APART:
            self.model.graph.initializer.append(numpy_helper.from_array(array, name))
            return
        tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(array.dtype), dims=array.shape)
        is_packed = DType(tensor.data_type).bits < 8
        data = np.frombuffer(numpy_helper.from_array(array).raw_data, "u1") if is_packed else array.ravel().view("u1")
        self.model.graph.initializer.append(self._stub(tensor, lambda: data))

    def array(self, tensor: TensorProto) -> np.ndarray:
        """Of a tensor of floats."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return TensorReader().array(tensor)
        return self.bytes_of(tensor).view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)

    def bytes_of(self, stub: TensorProto) -> np.ndarray:
        return self.stored[stub.external_data[0].value]()

    def stubs(self) -> Iterator[TensorProto]:
        return _stubs_in(self.model)

    def size(self) -> int:
        """The bytes of its files, near enough."""
        return self.model.ByteSize() + sum(math.prod(x.dims) * DType(x.data_type).bits // 8 for x in self.stubs())

    def prune(self) -> None:
        """Sorts the nodes, and drops whatever the outputs do not need."""
        for graph in reversed(graphs_in(self.model.graph)):
            order, names = schedule(graph.node, [value.name for value in graph.output])
            set_all(graph.node, order)
            # Old files list their weights among the inputs.
            unused = {tensor.name for tensor in graph.initializer} - names
            _drop(graph.input, unused)
            _drop(graph.initializer, unused)
            _drop(graph.value_info, {value.name for value in graph.value_info} - names)

    def bundle(self) -> Bundle:
        files = {stub.external_data[0].value: self.bytes_of(stub).data for stub in self.stubs()}
        return Bundle(self.model.SerializeToString(), files)

    def compiled(self) -> Model:
        with collecting_rarely():
            return Compilation(self.bundle(), host_target()).model()

    def whole(self) -> ModelProto:
        """With every tensor inside it."""
        model = self.copy().model
        self._fill(_stubs_in(model))
        return model

    def encoded(self) -> Parts:
        """The bytes of `whole`."""
        model = self.copy().model
        self._fill(stub for node in model.graph.node for stub in _stubs_in(node))
        return with_weights(memoryview(model.SerializeToString()), lambda stub: self.bytes_of(stub).data)

    def _fill(self, stubs: Iterable[TensorProto]) -> None:
        for stub in stubs:
            data = self.bytes_of(stub)
            stub.raw_data = data.tobytes()
            release_file_pages(data)
            stub.ClearField("data_location")
            stub.ClearField("external_data")


def _read_lightly(source: Source) -> tuple[ModelProto, TensorReader]:
    if not isinstance(source, str | os.PathLike):
        return read_model(source)
    data = map_file(source).data
    try:
        return read_model(without_weights(data))[0], TensorReader(Path(source), {OWN_FILE: data})
    except ModelError:
        return read_model(source)  # Its refusal names the file.


def graphs_in(graph: GraphProto) -> list[GraphProto]:
    """Itself and its subgraphs, each before those within it. A graph is known by its place in this list."""
    return [graph, *(inner for node in graph.node for child in subgraphs(node) for inner in graphs_in(child))]


def set_all(field: Any, items: Collection[Message]) -> None:
    del field[:]
    field.extend(items)


def _drop(field: Any, names: Collection[str]) -> None:
    if names:
        set_all(field, [item for item in field if item.name not in names])


def _stubs_in(part: ModelProto | NodeProto) -> Iterator[TensorProto]:
    return (tensor for tensor in tensors_in(part) if tensor.data_location == TensorProto.EXTERNAL)
