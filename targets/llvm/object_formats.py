"""The formats in which LLVM writes objects, and as much of each as it takes to see what an object leaves undefined."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass

from .elf import Elf
from .wasm_sections import imported_functions


@dataclass(frozen=True)
class ObjectFormat:
    """`undefined` gives the names that an object takes from elsewhere."""

    suffix: str
    undefined: Callable[[bytearray], list[str]]


def _text_at(data: bytearray, start: int) -> str:
    return data[start : data.index(0, start)].decode()


def _undefined_in_elf(data: bytearray) -> list[str]:
    return Elf(data).undefined


def _undefined_in_coff(data: bytearray) -> list[str]:
    symbol = struct.Struct("<8s4xh3xB")
    place, count = struct.unpack_from("<8xII", data)
    strings = place + count * symbol.size
    names = []
    while place < strings:
        name, section, extra_records = symbol.unpack_from(data, place)
        place += (1 + extra_records) * symbol.size
        if section == 0:
            is_short, offset = struct.unpack("<II", name)
            names.append(name.rstrip(b"\0").decode() if is_short else _text_at(data, strings + offset))
    return names


def _undefined_in_mach_o(data: bytearray) -> list[str]:
    symbol_table_command = 2
    symbol = struct.Struct("<IxB10x")
    place = 32
    while (command := struct.unpack_from("<II", data, place))[0] != symbol_table_command:
        place += command[1]
    table, count, strings = struct.unpack_from("<8xIII", data, place)
    symbols = symbol.iter_unpack(data[table : table + count * symbol.size])
    return [_text_at(data, strings + name) for name, section in symbols if section == 0]


ELF = ObjectFormat(".o", _undefined_in_elf)
COFF = ObjectFormat(".obj", _undefined_in_coff)
MACH_O = ObjectFormat(".o", _undefined_in_mach_o)
WASM = ObjectFormat(".wasm", imported_functions)
