"""Takes the weights out of an encoded model, and puts them in, without the copies that protobuf would make."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from onnx import GraphProto, ModelProto, TensorProto

Parts = list[bytes | memoryview]
# The location of external data that is the model's own file. No file can have this name.
OWN_FILE = "\0"
_TO_INITIALIZERS = (ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER)
_LEAST_BYTES = 1 << 16
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def without_weights(data: memoryview) -> bytes | memoryview:
    """The large initializers become external data in `OWN_FILE`. What is no model stays, for the parser to refuse."""

    def hollowed(tensor: range) -> Parts:
        for number, start, payload in _fields(data, tensor):
            if number == TensorProto.RAW_DATA_FIELD_NUMBER and len(payload) >= _LEAST_BYTES:
                return [data[tensor.start : start], data[payload.stop : tensor.stop], _reference(payload)]
        return [data[tensor.start : tensor.stop]]

    try:
        return b"".join(_rewritten(data, range(len(data)), _TO_INITIALIZERS, hollowed))
    except (IndexError, KeyError):
        return data


def with_weights(data: memoryview, bytes_of: Callable[[TensorProto], memoryview]) -> Parts:
    """The encoding of a model whose initializers have their external data inside."""

    def filled(place: range) -> Parts:
        tensor = TensorProto.FromString(bytes(data[place.start : place.stop]))
        if tensor.data_location != TensorProto.EXTERNAL:
            return [data[place.start : place.stop]]
        bare = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        return [bare.SerializeToString(), *_field(TensorProto.RAW_DATA_FIELD_NUMBER, [bytes_of(tensor)])]

    return _rewritten(data, range(len(data)), _TO_INITIALIZERS, filled)


def _rewritten(data: memoryview, message: range, path: Sequence[int], rewrite: Callable[[range], Parts]) -> Parts:
    """With each message at the end of a path of field numbers replaced."""
    if not path:
        return rewrite(message)
    parts: Parts = []
    for number, start, payload in _fields(data, message):
        if number == path[0]:
            parts += _field(number, _rewritten(data, payload, path[1:], rewrite))
        else:
            parts.append(data[start : payload.stop])
    return parts


def _reference(payload: range) -> bytes:
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in {"location": OWN_FILE, "offset": payload.start, "length": len(payload)}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _field(number: int, payload: Parts) -> Parts:
    return [_encoded(number << 3 | _LENGTH_DELIMITED), _encoded(sum(map(len, payload))), *payload]


def _fields(data: memoryview, message: range) -> Iterator[tuple[int, int, range]]:
    """The number of each, where it starts, and where its payload lies."""
    position = message.start
    while (start := position) < message.stop:
        tag, position = _varint(data, position)
        if tag & 7 == _LENGTH_DELIMITED:
            length, position = _varint(data, position)
        else:
            length = _varint(data, position)[1] - position if tag & 7 == _VARINT else _FIXED_BYTES[tag & 7]
        if not tag or position + length > message.stop:
            raise IndexError
        yield tag >> 3, start, range(position, position + length)
        position += length


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise IndexError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
