"""The formats in which LLVM writes objects, and as much of each as it takes to see what an object leaves undefined."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass

from . import coff
from .elf import Elf
from .wasm_sections import imported_functions


@dataclass(frozen=True)
class ObjectFormat:
    """`undefined` gives the names that an object takes from elsewhere. `mend` corrects one as LLVM wrote it."""

    suffix: str
    undefined: Callable[[bytearray], list[str]]
    mend: Callable[[bytearray], None] = lambda data: None


def _text_at(data: bytearray, start: int) -> str:
    return data[start : data.index(0, start)].decode()


def _undefined_in_elf(data: bytearray) -> list[str]:
    return Elf(data).undefined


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
COFF = ObjectFormat(".obj", coff.undefined, coff.keep_constants_private)
MACH_O = ObjectFormat(".o", _undefined_in_mach_o)
WASM = ObjectFormat(".wasm", imported_functions)
