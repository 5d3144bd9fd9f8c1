"""From a path, bytes or a ModelProto to a model whose tensors can be read."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import SparseTensorProto, TensorProto, numpy_helper

from ...runtime.errors import ModelError
from ...runtime.files import FilePath, map_file
from ...runtime.format import MAGIC
from ..ir.dims import shape_of
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.packed import Unpack
from ..ir.tensors import constant, emit
from ..ir.types import TensorType

Source = FilePath | bytes | bytearray | memoryview | onnx.ModelProto


def read_model(source: Source) -> tuple[onnx.ModelProto, TensorReader]:
    path = None
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the model"
    elif isinstance(source, bytes | bytearray | memoryview):
        name = "the data"
        model = _parse(memoryview(source), name)
    elif isinstance(source, str | os.PathLike):
        path, name = Path(source), repr(os.fspath(source))
        model = _parse(map_file(source).data, name)
    else:
        raise ModelError(f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not model.graph.output:
        raise ModelError(f"{name} has no graph with outputs; export the model again")
    return model, TensorReader(path)


def content_of(source: Source) -> Iterator[bytes | memoryview]:
    """All the bytes that decide what a model is: its own, and then those of each external file that it names."""
    if not isinstance(source, str | os.PathLike):
        is_encoded = isinstance(source, bytes | bytearray | memoryview)
        yield memoryview(source) if is_encoded else read_model(source)[0].SerializeToString()  # type: ignore[arg-type]
        return
    yield (data := map_file(source).data)
    if re.search(b"location", data):  # Most files are spared the parsing.
        model, tensors = read_model(source)
        entries = (entry for tensor in _tensors_in(model) for entry in tensor.external_data)
        for location in sorted({entry.value for entry in entries if entry.key == "location"}):
            yield tensors.external(location).data


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(part)


class TensorReader:
    """External data is mapped, never copied, from beside the model at `path`."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._mapped: dict[Path, np.ndarray] = {}

    def constant(self, tensor: TensorProto) -> Value:
        """Like `array`, but elements that the file packs into bytes stay packed."""
        dtype, shape = _type_of(tensor)
        if dtype.bits not in (2, 4) or not (
            tensor.data_location == TensorProto.EXTERNAL or tensor.HasField("raw_data")
        ):
            return constant(self.array(tensor))
        return emit(Unpack(TensorType(dtype, shape_of(shape))), constant(self._bytes(tensor)))

    def array(self, tensor: TensorProto) -> np.ndarray:
        dtype, shape = _type_of(tensor)
        with _fitting(tensor):
            if dtype is DType.string:
                return np.array([text.decode(errors="replace") for text in tensor.string_data], object).reshape(shape)
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            data = self._bytes(tensor)
            if dtype.bits < 8:
                return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=data.tobytes()))
            return data.view(dtype.numpy).reshape(shape)

    def dense(self, sparse: SparseTensorProto) -> np.ndarray:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        try:
            array = np.full(list(sparse.dims), "" if values.dtype == object else 0, values.dtype)
            if indices.dtype.kind != "i" or indices.min(initial=0) < 0 or indices.shape[:1] != values.shape:
                raise IndexError
            array.flat[np.ravel_multi_index(tuple(indices.T), array.shape) if indices.ndim == 2 else indices] = values
        except (ValueError, IndexError):
            raise ModelError(f"the indices of the sparse tensor {sparse.values.name!r} do not fit it") from None
        except MemoryError:
            raise ModelError(f"the sparse tensor {sparse.values.name!r} is too large to hold dense") from None
        return array

    def _bytes(self, tensor: TensorProto) -> np.ndarray:
        dtype, shape = _type_of(tensor)
        count = (math.prod(shape) * dtype.bits + 7) // 8
        with _fitting(tensor):
            if tensor.data_location != TensorProto.EXTERNAL:
                return np.frombuffer(tensor.raw_data, np.uint8, count)
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if int(entries.get("length", count)) < count:
                raise ValueError
            data = self.external(entries.get("location", ""))
            return np.frombuffer(data, np.uint8, count, int(entries.get("offset", 0)))

    def external(self, location: str) -> np.ndarray:
        if self._path is None:
            raise ModelError(f"the model keeps its weights in {location!r}; pass its path, so that they can be found")
        path = Path(os.path.realpath(self._path.parent / location))
        # In the Hugging Face cache both files are links into another folder.
        homes = self._path.parent.resolve(), self._path.resolve().parent
        if not any(path.is_relative_to(home) for home in homes):
            raise ModelError(f"the model's external data {location!r} lies outside its folder; move it there")
        if not path.is_file():
            raise ModelError(f"the model's external data {location!r} is missing; put it beside the model")
        if path not in self._mapped:
            self._mapped[path] = map_file(path)
        return self._mapped[path]


def _type_of(tensor: TensorProto) -> tuple[DType, list[int]]:
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"tensor {tensor.name!r} has a negative dim")
    return element_type(tensor.data_type, f"tensor {tensor.name!r}"), list(tensor.dims)


@contextmanager
def _fitting(tensor: TensorProto) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError):
        raise ModelError(f"the data of tensor {tensor.name!r} does not match its shape {list(tensor.dims)}") from None


def _parse(data: memoryview, name: str) -> onnx.ModelProto:
    start = bytes(data[:64]).lstrip()
    if not start:
        raise ModelError(f"{name} is empty; download or export the model again")
    if start.startswith(MAGIC):
        raise ModelError(f"{name} is already compiled; open it with tensorkiln.load")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.startswith(b"<"):
        raise ModelError(f"{name} is a web page, not a model; download the raw file")
    try:
        return onnx.ModelProto.FromString(data)  # type: ignore[arg-type]
    except DecodeError:
        raise ModelError(f"{name} is not an ONNX model, or is truncated; download or export it again") from None


def element_type(code: int, what: str) -> DType:
    try:
        return DType(code)
    except ValueError:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ModelError(f"{what} has the element type {name}, which is not supported") from None
