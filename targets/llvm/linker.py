"""Turns an ELF object into a flat image that runs at any page, so that neither side needs a linker."""

from __future__ import annotations

import struct
from typing import NamedTuple

_SYMBOLS, _RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITABLE, _ALLOCATED = 1, 2
_X86_64, _AARCH64 = 62, 183
_X86_RELATIVE = {2, 4}  # PC32, PLT32
_ARM_PAGE, _ARM_RELATIVE_WORD = 275, 261
_ARM_BRANCHES = {282, 283}  # JUMP26, CALL26
# ADD_ABS_LO12_NC and the LDST*_ABS_LO12_NC, by the bits that their scale drops.
_ARM_PAGE_OFFSETS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class LinkError(AssertionError):
    """A fault of the compiler: the code needs something that an image cannot have."""


class _Section(NamedTuple):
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


def link(elf: bytes, entry: str) -> tuple[bytes, int]:
    """The image, and the offset of the function `entry` in it."""
    (machine,), (table,), (count,) = (
        struct.unpack_from(*field) for field in (("<H", elf, 18), ("<Q", elf, 40), ("<H", elf, 60))
    )
    sections = [_Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[table:][: 64 * count])]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED and section.size:
            if section.flags & _WRITABLE or section.kind == _NO_BITS:
                raise LinkError("the code has writable data")
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents(section)

    symbol_table = next(section for section in sections if section.kind == _SYMBOLS)
    names = contents(sections[symbol_table.link])
    symbols = [
        (names[name : names.index(0, name)].decode(), starts[home] + value if home in starts else None)
        for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents(symbol_table))
    ]
    patch = {_X86_64: _patch_x86, _AARCH64: _patch_arm}[machine]
    for section in sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                name, address = symbols[symbol]
                if address is None:
                    raise LinkError(f"the code calls {name}, which nothing defines")
                patch(image, kind, starts[section.info] + offset, address + addend)
    return bytes(image), next(address for name, address in symbols if name == entry and address is not None)


def _patch_x86(image: bytearray, kind: int, place: int, target: int) -> None:
    if kind not in _X86_RELATIVE:
        raise LinkError(f"the x86-64 relocation {kind} is not position-independent")
    struct.pack_into("<i", image, place, target - place)


def _patch_arm(image: bytearray, kind: int, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _ARM_PAGE_OFFSETS:
        word |= (target & 0xFFF) >> _ARM_PAGE_OFFSETS[kind] << 10
    elif kind in _ARM_BRANCHES:
        word |= (target - place) >> 2 & 0x3FFFFFF
    elif kind == _ARM_RELATIVE_WORD:
        word = (target - place) & 0xFFFFFFFF
    else:
        raise LinkError(f"the aarch64 relocation {kind} is not position-independent")
    struct.pack_into("<I", image, place, word)
