"""Writes and reads the .kiln container that docs/format.md describes."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from . import _native
from .abi import PAGE_BYTES, Service
from .files import map_file
from .pages import fresh_pages
from .signature import Signature

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1
_HEADER = struct.Struct("<8sIIQQQ")
_CHECKSUM = struct.Struct("<Q")
_CHECKSUM_OFFSET = 16
_SECTION = struct.Struct("<4sIQQQ")
_SECTION_ALIGNMENT = 64


class Cpu(IntEnum):
    """Instruction sets, as native/cpu.c numbers them."""

    X86_64_V2 = 2
    X86_64_V3 = 3
    X86_64_V4 = 4
    AARCH64 = 16
    AARCH64_DOTPROD = 17
    AARCH64_I8MM = 18
    ARMV7 = 33
    X86_64_V3_VNNI = 0x103
    X86_64_V4_VNNI = 0x204
    ZEN4 = 0x604
    AARCH64_BF16 = 0x412


@dataclass(frozen=True)
class Image:
    """Position-independent code with its constants, ready to run from any page. `core` is the one it is tuned for."""

    cpu: Cpu
    core: int
    code: bytes
    entry: int


def assemble(
    signature: Signature,
    metadata: dict[str, Any],
    images: Sequence[Image],
    weight_bytes: int,
    write_weights: Callable[[np.ndarray], None],
) -> np.ndarray:
    """A whole file but for its checksum, which only a saved one needs. Weights are written in place."""
    parts = [
        (b"SIGN", 0, signature.encode(), 0),
        (b"META", 0, json.dumps(metadata, sort_keys=True).encode(), 0),
        *((b"CODE", image.core << 16 | image.cpu, image.code, image.entry) for image in images),
    ]
    count = len(parts) + 1
    table, body = b"", bytearray(_HEADER.size + count * _SECTION.size)
    for tag, cpu, data, entry in parts:
        body += bytes(-len(body) % _SECTION_ALIGNMENT)
        table += _SECTION.pack(tag, cpu, len(body), len(data), entry)
        body += data
    body += bytes(-len(body) % PAGE_BYTES)
    table += _SECTION.pack(b"WGHT", 0, len(body), weight_bytes, 0)
    size = len(body) + weight_bytes
    head = _HEADER.pack(MAGIC, VERSION, len(Service), 0, size, count) + table
    body[: len(head)] = head

    file = fresh_pages(size)
    file[: len(body)] = np.frombuffer(body, np.uint8)
    write_weights(file[len(body) :])
    return file


def is_compiled(path: str) -> bool:
    return path.endswith(".kiln") or map_file(path)[: len(MAGIC)].tobytes() == MAGIC


def copied(file: np.ndarray) -> np.ndarray:
    pages = fresh_pages(file.size)
    pages[:] = file
    return pages


def sealed(file: np.ndarray) -> Iterator[bytes | memoryview]:
    """The pieces of `file` as it is saved, with its checksum."""
    yield file[:_CHECKSUM_OFFSET].data
    yield _CHECKSUM.pack(_native.checksum(file))
    yield file[_CHECKSUM_OFFSET + _CHECKSUM.size :].data


def stamp(file: np.ndarray) -> bytes:
    """What changes first when another model is written over a mapped file."""
    return file[: _HEADER.size].tobytes()


def sections(file: np.ndarray, tag: bytes) -> Iterator[tuple[int, np.ndarray]]:
    """The CPU field and the contents of each section with this tag, of a file that has been verified."""
    *_, count = _HEADER.unpack_from(file.data)
    entries = _SECTION.iter_unpack(file[_HEADER.size :][: count * _SECTION.size].data)
    return ((cpu, file[offset : offset + size]) for found, cpu, offset, size, _ in entries if found == tag)


def section(file: np.ndarray, tag: bytes) -> bytes:
    for _, contents in sections(file, tag):
        return contents.tobytes()
    raise ValueError(f"it has no {tag.decode()} section")


def facts(file: np.ndarray) -> dict[str, Any]:
    """The metadata, of which the parts that running needs are sure to be there. A ValueError if they are malformed."""
    try:
        found = json.loads(section(file, b"META"))
    except RecursionError:
        found = None
    if not isinstance(found, dict):
        raise ValueError("its metadata are not a JSON object")
    least: dict[str, Any] = {"target": "", "precision": "highest", "properties": {}, "constants": [], "unused": []}
    for key, default in least.items():
        value = found.setdefault(key, default)
        items: Any = value.values() if isinstance(value, dict) else value
        if type(value) is not type(default) or not all(isinstance(item, str) for item in items):
            raise ValueError(f"its metadata have a malformed {key!r}")
    return found
