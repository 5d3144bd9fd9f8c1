"""From a path, bytes or a ModelProto to a model whose tensors can be read."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from ...runtime.errors import ModelError
from ...runtime.files import FilePath, map_file
from ...runtime.format import MAGIC
from ..ir.dtypes import DType

Source = FilePath | bytes | bytearray | memoryview | onnx.ModelProto


class ModelFile:
    def __init__(self, source: Source) -> None:
        self._path: Path | None = None
        self._mapped: dict[Path, np.ndarray] = {}
        if isinstance(source, onnx.ModelProto):
            self.proto, name = source, "the model"
        elif isinstance(source, bytes | bytearray | memoryview):
            name = "the data"
            self.proto = _parse(memoryview(source), name)
        elif isinstance(source, str | os.PathLike):
            self._path, name = Path(source), repr(os.fspath(source))
            self.proto = _parse(map_file(source).data, name)
        else:
            raise ModelError(f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
        if not self.proto.graph.output:
            raise ModelError(f"{name} has no graph with outputs; export the model again")

    def array(self, tensor: TensorProto) -> np.ndarray:
        what = f"tensor {tensor.name!r}"
        dtype = element_type(tensor.data_type, what)
        if min(tensor.dims, default=0) < 0:
            raise ModelError(f"{what} has a negative dim")
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            entries = {entry.key: entry.value for entry in tensor.external_data}
            data = self._external(entries.get("location", ""))
            array = np.frombuffer(data, dtype.numpy, math.prod(tensor.dims), int(entries.get("offset", 0)))
            return array.reshape(tensor.dims)
        except (ValueError, OverflowError):
            raise ModelError(f"the data of {what} does not match its shape {list(tensor.dims)}") from None

    def _external(self, location: str) -> np.ndarray:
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
