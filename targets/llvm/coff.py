"""The symbols of a COFF object."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER_BYTES, _SECTION_BYTES, _SECTION_FLAGS = 20, 40, 36
_SYMBOL = struct.Struct("<8sIhHBB")
_SELECTION = _SYMBOL.size + 14
_COMDAT, _STATIC = 0x1000, 3


class _Symbol(NamedTuple):
    """`section` counts from 1, and is 0 for a symbol that is not defined."""

    place: int
    name: str
    section: int


def _symbols(data: bytearray) -> Iterator[_Symbol]:
    place, count = struct.unpack_from("<8xII", data)
    strings = place + count * _SYMBOL.size
    while place < strings:
        name, _, section, _, _, extra_records = _SYMBOL.unpack_from(data, place)
        is_short, offset = struct.unpack("<II", name)
        text = name.rstrip(b"\0") if is_short else data[strings + offset : data.index(0, strings + offset)]
        yield _Symbol(place, text.decode(), section)
        place += (1 + extra_records) * _SYMBOL.size


def undefined(data: bytearray) -> list[str]:
    return [symbol.name for symbol in _symbols(data) if symbol.section == 0]


def keep_constants_private(data: bytearray) -> None:
    """Makes each constant's section a plain one.

    In the one environment for which it inlines stack probes, LLVM offers these to the linker for merging, but leaves
    the symbols that name them undefined.
    """
    for section, name in itertools.pairwise(_symbols(data)):
        if name.section != 0 or section.section <= 0:
            continue
        place = _HEADER_BYTES + (section.section - 1) * _SECTION_BYTES + _SECTION_FLAGS
        (flags,) = struct.unpack_from("<I", data, place)
        if flags & _COMDAT:
            struct.pack_into("<I", data, place, flags & ~_COMDAT)
            data[section.place + _SELECTION] = 0
            struct.pack_into("<IhHB", data, name.place + 8, 0, section.section, 0, _STATIC)
