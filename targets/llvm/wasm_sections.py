"""Reads and writes the outline of a WebAssembly module: its sections, and what it imports."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

_PREAMBLE = b"\0asm\x01\0\0\0"


class SectionId(IntEnum):
    CUSTOM = 0
    IMPORT = 2
    DATA = 11


class ImportKind(IntEnum):
    FUNCTION = 0
    TABLE = 1
    MEMORY = 2
    GLOBAL = 3


class Import(NamedTuple):
    """`minimum` is the least size of a table, in entries, or of a memory, in pages."""

    name: str
    kind: ImportKind
    minimum: int


def encode_number(number: int) -> bytes:
    """As unsigned LEB128."""
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + encode_number(number >> 7)


def encode_vector(data: bytes) -> bytes:
    return encode_number(len(data)) + data


def _read_number(stream: io.BytesIO) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 0x80 else byte & 0x7F | _read_number(stream) << 7


def _read_vector(stream: io.BytesIO) -> bytes:
    return stream.read(_read_number(stream))


def read_sections(module: bytes | bytearray) -> Iterator[tuple[int, bytes]]:
    stream = io.BytesIO(module[len(_PREAMBLE) :])
    while number := stream.read(1):
        yield number[0], _read_vector(stream)


def write_sections(sections: Iterable[tuple[int, bytes]]) -> bytes:
    return _PREAMBLE + b"".join(bytes([number]) + encode_vector(contents) for number, contents in sections)


def read_imports(module: bytes | bytearray) -> Iterator[Import]:
    """Of an object from LLVM, which gives no memory or table a maximum."""
    stream = io.BytesIO(dict(read_sections(module))[SectionId.IMPORT])
    for _ in range(_read_number(stream)):
        _read_vector(stream)  # Whom it is from.
        name = _read_vector(stream).decode()
        kind = ImportKind(_read_number(stream))
        fields = [_read_number(stream) for _ in range(_FIELDS[kind])]
        yield Import(name, kind, fields[-1] if kind in (ImportKind.TABLE, ImportKind.MEMORY) else 0)


_FIELDS = {ImportKind.FUNCTION: 1, ImportKind.TABLE: 3, ImportKind.MEMORY: 2, ImportKind.GLOBAL: 2}


def imported_functions(module: bytes | bytearray) -> list[str]:
    return [x.name for x in read_imports(module) if x.kind is ImportKind.FUNCTION]
