"""Reads the little-endian ELF objects that LLVM writes, of 32 or 64 bits."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SYMBOLS, _RELOCATIONS_WITH_ADDENDS, _RELOCATIONS = 2, 4, 9
_IS_LOADED = 2


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    """Its `section` is 0 if it is not defined."""

    name: str
    section: int
    offset: int


class Elf:
    def __init__(self, data: bytes | bytearray) -> None:
        self._data, self._is_wide = data, data[4] == 2
        header, section = ("<18xH20xQ12xH", "<IIQQQQIIQQ") if self._is_wide else ("<18xH12xI12xH", "<10I")
        self.machine, table, count = struct.unpack_from(header, data)
        rows = struct.iter_unpack(section, data[table : table + count * struct.calcsize(section)])
        self.sections = [Section(*fields) for fields in rows]
        self.symbols = list(self._symbols())

    def contents(self, section: Section) -> bytes:
        return bytes(self._data[section.offset : section.offset + section.size])

    def symbol(self, name: str) -> Symbol:
        return next(symbol for symbol in self.symbols if symbol.name == name)

    @property
    def loaded_bytes(self) -> int:
        """Of the sections that a program will hold."""
        return sum(section.size for section in self.sections if section.flags & _IS_LOADED)

    @property
    def undefined(self) -> list[str]:
        return [symbol.name for symbol in self.symbols if symbol.name and not symbol.section]

    @property
    def exported(self) -> list[Symbol]:
        """Those that other objects can use, which the table lists after the local ones."""
        return [symbol for symbol in self.symbols[self._symbol_table.info :] if symbol.section]

    @property
    def _symbol_table(self) -> Section:
        return next(section for section in self.sections if section.kind == _SYMBOLS)

    def relocations(self, section: int) -> Iterator[tuple[int, int, Symbol, int]]:
        """The offset, kind, symbol and addend of each in that section."""
        for table in self.sections:
            if table.info == section and table.kind == _RELOCATIONS_WITH_ADDENDS:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self.contents(table)):
                    yield offset, kind, self.symbols[symbol], addend
            elif table.info == section and table.kind == _RELOCATIONS:
                for offset, info in struct.iter_unpack("<II", self.contents(table)):
                    yield offset, info & 0xFF, self.symbols[info >> 8], 0

    def _symbols(self) -> Iterator[Symbol]:
        table = self._symbol_table
        names = self.contents(self.sections[table.link])
        for name, *fields in struct.iter_unpack("<I2xHQ8x" if self._is_wide else "<II6xH", self.contents(table)):
            yield Symbol(names[name : names.index(0, name)].decode(), *(fields if self._is_wide else fields[::-1]))
