"""From the tensors that a model holds, dense or sparse and inside it or beside it, to arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message
from onnx import SparseTensorProto, TensorProto, numpy_helper

from ...runtime.bundles import Encoded
from ...runtime.errors import ModelError
from ..ir.dims import shape_of
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.limits import FOLDED_BYTES, LimitError, allow_folding, excess_of
from ..ir.packed import Unpack
from ..ir.tensors import constant, emit
from ..ir.types import TensorType
from .external import ExternalFiles

M = TypeVar("M", bound=Message)
# Exporters cast, scale, transpose and reshape a weight, and a loop does all that in each of its traces.
_FOLDS_PER_WEIGHT = 16
_MAX_SPARSITY = 1000


class TensorReader:
    """Reads the tensors of the model at `path`. No array is made before its size has been checked."""

    def __init__(self, path: Path | None = None, files: Mapping[str, Encoded] | None = None) -> None:
        self.files = ExternalFiles(path, files or {})
        # By identity, since functions and loops read one tensor again and again. An entry keeps its message alive.
        self._read: dict[object, tuple[Message, np.ndarray]] = {}
        self._dense_bytes_left = FOLDED_BYTES

    def constant(self, tensor: TensorProto) -> Value:
        """Like `array`, but elements that the file packs into bytes stay packed."""
        dtype, shape = _type_of(tensor)
        is_raw = tensor.data_location == TensorProto.EXTERNAL or tensor.HasField("raw_data")
        if dtype.bits not in (2, 4) or not is_raw:
            return constant(self.array(tensor))
        return emit(Unpack(TensorType(dtype, shape_of(shape))), constant(self._once(self._bytes, tensor)))

    def array(self, tensor: TensorProto) -> np.ndarray:
        return self._once(self._array, tensor)

    def dense(self, sparse: SparseTensorProto) -> np.ndarray:
        return self._once(self._dense, sparse)

    def _once(self, read: Callable[[M], np.ndarray], message: M) -> np.ndarray:
        if (key := (read.__name__, id(message))) not in self._read:
            self._read[key] = message, read(message)
            allow_folding(_FOLDS_PER_WEIGHT * self._read[key][1].nbytes)
        return self._read[key][1]

    def _array(self, tensor: TensorProto) -> np.ndarray:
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

    def _dense(self, sparse: SparseTensorProto) -> np.ndarray:
        what = f"the sparse tensor {sparse.values.name!r}"
        values, indices, shape = self.array(sparse.values), self.array(sparse.indices), _shape(sparse.dims, what)
        self._dense_bytes_left += _MAX_SPARSITY * values.nbytes - math.prod(shape) * values.itemsize
        if self._dense_bytes_left < 0:
            raise LimitError(f"{what} is too large to hold dense; compute with its values and indices instead")
        array = np.full(shape, "" if values.dtype == object else 0, values.dtype)
        try:
            if indices.dtype.kind != "i" or indices.min(initial=0) < 0 or indices.shape[:1] != values.shape:
                raise IndexError
            array.flat[np.ravel_multi_index(tuple(indices.T), array.shape) if indices.ndim == 2 else indices] = values
        except (ValueError, IndexError):
            raise ModelError(f"the indices of {what} do not fit it") from None
        return array

    def _bytes(self, tensor: TensorProto) -> np.ndarray:
        dtype, shape = _type_of(tensor)
        count = (math.prod(shape) * dtype.bits + 7) // 8
        with _fitting(tensor):
            if tensor.data_location != TensorProto.EXTERNAL:
                return np.frombuffer(tensor.raw_data, np.uint8, count)
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if int(entries.get("length", count)) < count or (offset := int(entries.get("offset", 0))) < 0:
                raise ValueError
            return self.files.part(entries.get("location", ""), offset, count)


def _shape(dims: Sequence[int], what: str) -> list[int]:
    if min(dims, default=0) < 0:
        raise ModelError(f"{what} has a negative dim")
    if excess := excess_of(dims):
        raise LimitError(f"{what} {excess}")
    return list(dims)


def _type_of(tensor: TensorProto) -> tuple[DType, list[int]]:
    what = f"tensor {tensor.name!r}"
    return element_type(tensor.data_type, what), _shape(tensor.dims, what)


@contextmanager
def _fitting(tensor: TensorProto) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError):
        raise ModelError(f"the data of tensor {tensor.name!r} does not match its shape {list(tensor.dims)}") from None


def element_type(code: int, what: str) -> DType:
    try:
        return DType(code)
    except ValueError:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ModelError(f"{what} has the element type {name}, which is not supported") from None
