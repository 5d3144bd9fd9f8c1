"""The files that hold arrays exactly: NumPy's two, and the protobufs of ONNX's test data."""

from __future__ import annotations

import io
import itertools
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...runtime.abi import Kind
from ...runtime.errors import ModelError
from ...runtime.signature import Port
from .hints import Unreadable

# An array's header is read as Python.
_DAMAGE = ValueError, TypeError, EOFError, MemoryError, RuntimeError, SyntaxError, tokenize.TokenError


def read_npy(data: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except _DAMAGE:
        raise Unreadable("it is not a whole .npy of numbers or text; write it with numpy.save(path, array)") from None


def read_npz(data: bytes, ports: Sequence[Port]) -> dict[str, Any]:
    """By name; or by position, if they were saved without names. A sequence's items are NAME.0, NAME.1 and so on."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data)) as archive:
            if "[Content_Types].xml" in archive.files:
                raise Unreadable("it is an Excel workbook; save the sheet as CSV UTF-8")
            arrays: dict[str, Any] = dict(archive)
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError
    except (*_DAMAGE, OSError, zipfile.BadZipFile, zlib.error):
        raise Unreadable("it is not an .npz of plain arrays; write it with numpy.savez(path, name=array)") from None
    if [*arrays] == [f"arr_{number}" for number in range(len(ports))] and not any(x.name in arrays for x in ports):
        return {port.name: array for port, array in zip(ports, arrays.values(), strict=True)}
    for port in ports:
        keys, values = f"{port.name}.keys", f"{port.name}.values"
        if port.key_code and {keys, values} <= arrays.keys():
            names, rows = arrays.pop(keys).ravel().tolist(), np.atleast_2d(arrays.pop(values)).tolist()
            if any(len(row) != len(names) for row in rows):
                raise Unreadable(f"{values!r} must have a column for each of {keys!r}")
            maps = [dict(zip(names, row, strict=True)) for row in rows]
            arrays[port.name] = maps[0] if port.kind is Kind.MAP and len(maps) == 1 else maps
        elif port.kind is Kind.SEQUENCE and f"{port.name}.0" in arrays:
            items = itertools.takewhile(arrays.__contains__, (f"{port.name}.{n}" for n in itertools.count()))
            arrays[port.name] = [arrays.pop(name) for name in list(items)]
    return arrays


def name_in_pb(data: bytes) -> str:
    """A tensor has its name in one field; a sequence and an optional have theirs in another."""
    import onnx
    from google.protobuf.message import DecodeError

    for kind in (onnx.TensorProto, onnx.SequenceProto):
        try:
            if (name := kind.FromString(data).name) and isinstance(name, str) and name.isprintable():
                return name
        except DecodeError:
            continue
    return ""


def read_pb(data: bytes, port: Port | None) -> Any:
    """Nothing in a protobuf says what it is, so the port does."""
    import onnx
    from google.protobuf.message import DecodeError

    from ...compiler.frontend.weights import TensorReader

    array = TensorReader().array
    try:
        if port and port.is_optional:
            optional = onnx.OptionalProto.FromString(data)
            if optional.HasField("sequence_value"):
                return list(map(array, optional.sequence_value.tensor_values))
            return array(optional.tensor_value) if optional.HasField("tensor_value") else None
        if port and port.kind is Kind.SEQUENCE and not port.key_code:
            if (sequence := onnx.SequenceProto.FromString(data)).elem_type != onnx.SequenceProto.TENSOR:
                raise DecodeError
            return list(map(array, sequence.tensor_values))
        if port and port.key_code:
            raise Unreadable(f"{port.name!r} is {port.describe()}; give it as JSON")
        if not (tensor := onnx.TensorProto.FromString(data)).data_type:
            raise DecodeError
        return array(tensor)
    except DecodeError:
        raise Unreadable(f"it is not ONNX test data for {port.describe() if port else 'a tensor'}") from None
    except ModelError as error:
        raise Unreadable(str(error)) from None
