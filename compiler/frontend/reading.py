"""From a path, bytes or a ModelProto to a model whose tensors can be read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import TensorProto

from ...runtime.bundles import Bundle, Encoded
from ...runtime.errors import ModelError
from ...runtime.files import FilePath, map_file
from .parsing import parse
from .weights import TensorReader

Source = FilePath | Encoded | onnx.ModelProto | Bundle
# Exporters write several of these for each node.
_WITHOUT_TENSORS = ("ValueInfoProto", "StringStringEntryProto")


def read_model(source: Source) -> tuple[onnx.ModelProto, TensorReader]:
    if isinstance(source, Bundle):
        return read_model(source.model)[0], TensorReader(files=source.files)
    path = None
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the model"
    elif isinstance(source, Encoded):
        name = "the data"
        model = parse(memoryview(source), name)
    elif isinstance(source, str | os.PathLike):
        path, name = Path(source), repr(os.fspath(source))
        model = parse(map_file(source).data, name)
    else:
        raise ModelError(f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not model.graph.output:
        raise ModelError(f"{name} has no graph with outputs; export the model again")
    return model, TensorReader(path)


def bundled(source: Source) -> Bundle:
    """The encoded model, with each external file that it names. Files are mapped, not read."""
    if isinstance(source, Bundle):
        return Bundle(source.model, external_files(*read_model(source)))
    if not isinstance(source, str | os.PathLike):
        return Bundle(source if isinstance(source, Encoded) else read_model(source)[0].SerializeToString(), {})
    data = map_file(source).data
    return Bundle(data, external_files(*read_model(source)) if locations_in(data) else {})


def locations_in(encoded: memoryview) -> tuple[str, ...]:
    """Of the external files that a model names. Most models name none, and are spared the parsing."""
    return _locations(parse(encoded, "the model")) if re.search(b"location", encoded) else ()


def external_files(model: onnx.ModelProto, tensors: TensorReader) -> dict[str, Encoded]:
    """Those that can be read. If the import needs another, it will say what is wrong with it."""
    files: dict[str, Encoded] = {}
    for location in _locations(model):
        with suppress(ModelError):
            files[location] = tensors.files.whole(location).data
    return files


def _locations(model: onnx.ModelProto) -> tuple[str, ...]:
    entries = (entry for tensor in tensors_in(model) for entry in tensor.external_data)
    return tuple(sorted({entry.value for entry in entries if entry.key == "location"}, key=repr))


def tensors_in(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name not in _WITHOUT_TENSORS:
            for part in [value] if isinstance(value, Message) else value:
                yield from tensors_in(part)
