"""What a model takes and gives, and how a .kiln stores that."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .abi import WORD_BYTES, Kind

# By ONNX's TensorProto.DataType.
DTYPE_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "string",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
STRING = 8
_COUNTS = struct.Struct("<2q")
_PORT = struct.Struct("<8q")
_UNKNOWN = -1


def numpy_dtype(code: int) -> np.dtype[Any]:
    return dtype_named("object_" if code == STRING else DTYPE_NAMES[code])


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


@dataclass(frozen=True)
class Port:
    """An input or an output. A sequence's dtype and dims are those of its items, and a map's dtype that of its values.

    `key_code` is the type of the keys of a map, or of the maps in a sequence.
    """

    name: str
    kind: Kind
    dtype_code: int
    dims: tuple[int | str, ...] | None
    key_code: int = 0
    is_optional: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype_code)

    def describe(self) -> str:
        dims = "" if self.dims is None else f"[{', '.join(printable(str(dim)) for dim in self.dims)}]"
        text = DTYPE_NAMES[self.dtype_code] + dims
        if self.key_code:
            text = f"{'a map' if self.kind is Kind.MAP else 'maps'} from {DTYPE_NAMES[self.key_code]} to {text}"
        return "a sequence of " * (self.kind is Kind.SEQUENCE) + text + " or None" * self.is_optional


def list_ports(ports: Iterable[Port]) -> str:
    return ", ".join(f"{port.name!r} ({port.describe()})" for port in ports)


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal escaped."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def encode(self) -> bytes:
        ports = self.inputs + self.outputs
        section = bytearray(_COUNTS.size + _PORT.size * len(ports))

        def append(data: bytes) -> int:
            start = len(section)
            section.extend(data + bytes(-len(data) % WORD_BYTES))
            return start

        def words(values: list[int]) -> int:
            return append(struct.pack(f"<{len(values)}q", *values))

        def text(value: str) -> int:
            data = value.encode()
            return append(struct.pack("<q", len(data)) + data + b"\0")

        _COUNTS.pack_into(section, 0, len(self.inputs), len(self.outputs))
        for position, port in enumerate(ports):
            dims = port.dims or ()
            extents = words([_UNKNOWN if isinstance(dim, str) else dim for dim in dims])
            labels = words([text(dim) if isinstance(dim, str) else 0 for dim in dims])
            rank = _UNKNOWN if port.dims is None else len(dims)
            fields = port.kind, port.dtype_code, rank, text(port.name), extents, labels, port.key_code, port.is_optional
            _PORT.pack_into(section, _COUNTS.size + _PORT.size * position, *fields)
        return bytes(section)

    @staticmethod
    def decode(section: bytes) -> Signature:
        """Of a section that the C runtime has checked. What that lets pass is a ValueError."""

        def words(start: int, count: int) -> tuple[int, ...]:
            return struct.unpack_from(f"<{count}q", section, start)

        @functools.cache
        def text(start: int) -> str:
            return section[start + WORD_BYTES : start + WORD_BYTES + words(start, 1)[0]].decode()

        def port(position: int) -> Port:
            fields = _PORT.unpack_from(section, _COUNTS.size + _PORT.size * position)
            kind, dtype, rank, name, extents, labels, key, is_optional = fields
            if unknown := {dtype, key} - {0, *DTYPE_NAMES}:
                raise ValueError(f"the element type {unknown.pop()} is unknown")
            pairs = zip(words(extents, max(rank, 0)), words(labels, max(rank, 0)), strict=True)
            dims = tuple(text(label) if label else n for n, label in pairs)
            return Port(text(name), Kind(kind), dtype, None if rank == _UNKNOWN else dims, key, bool(is_optional))

        inputs, outputs = _COUNTS.unpack_from(section)
        ports = tuple(map(port, range(inputs + outputs)))
        return Signature(ports[:inputs], ports[inputs:])
