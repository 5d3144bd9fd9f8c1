"""Turns ELF objects into a flat image that runs at any page, so that neither side needs a linker."""

from __future__ import annotations

import struct
from collections.abc import Container, Sequence

from .elf import Elf

_NO_BITS, _ARM_UNWINDING = 8, 0x70000001
_WRITABLE, _ALLOCATED = 1, 2


class LinkError(AssertionError):
    """A fault of the compiler: the code needs something that an image cannot have."""


def link(objects: bytes | Sequence[bytes], entry: str) -> tuple[bytes, int]:
    """The image, and the offset of the function `entry` in it."""
    elves = [Elf(data) for data in ([objects] if isinstance(objects, bytes) else objects)]
    image = bytearray()
    layouts = {elf: _place(elf, image) for elf in elves}
    shared = {x.name: starts[x.section] + x.offset for elf, starts in layouts.items() for x in elf.exported}
    for elf, starts in layouts.items():
        require_self_contained(elf, shared)
        for number, start in starts.items():
            for offset, kind, symbol, addend in elf.relocations(number):
                target = starts[symbol.section] + symbol.offset if symbol.section else shared[symbol.name]
                _PATCHES[elf.machine](image, kind, start + offset, target + addend)
    return bytes(image), shared[entry]


def _place(elf: Elf, image: bytearray) -> dict[int, int]:
    """Appends its code and constants, and returns where each of those sections starts."""
    starts = {}
    for number, section in enumerate(elf.sections):
        if section.flags & _ALLOCATED and section.size and section.kind != _ARM_UNWINDING:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += elf.contents(section)
    return starts


def require_self_contained(elf: Elf, elsewhere: Container[str] = ()) -> None:
    if any(section.size and (section.flags & _WRITABLE or section.kind == _NO_BITS) for section in elf.sections):
        raise LinkError("the code has writable data")
    if undefined := [name for name in elf.undefined if name not in elsewhere]:
        raise LinkError(f"the code calls {', '.join(undefined)}, which nothing defines")


def _patch_x86(image: bytearray, kind: int, place: int, target: int) -> None:
    if kind not in (2, 4):  # PC32, PLT32
        raise LinkError(f"the x86-64 relocation {kind} is not position-independent")
    struct.pack_into("<i", image, place, target - place)


# ADD_ABS_LO12_NC and the LDST*_ABS_LO12_NC, by the bits that their scale drops.
_PAGE_OFFSETS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def _patch_aarch64(image: bytearray, kind: int, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind == 275:  # ADR_PREL_PG_HI21
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _PAGE_OFFSETS:
        word |= (target & 0xFFF) >> _PAGE_OFFSETS[kind] << 10
    elif kind in (282, 283):  # JUMP26, CALL26
        word |= (target - place) >> 2 & 0x3FFFFFF
    elif kind == 261:  # PREL32
        word = (target - place) & 0xFFFFFFFF
    else:
        raise LinkError(f"the aarch64 relocation {kind} is not position-independent")
    struct.pack_into("<I", image, place, word)


def _patch_arm(image: bytearray, kind: int, place: int, target: int) -> None:
    """The addend is in the field that is patched."""
    (word,) = struct.unpack_from("<I", image, place)
    if kind == 3:  # REL32
        word = (word + target - place) & 0xFFFFFFFF
    elif kind in (28, 29):  # CALL, JUMP24
        if abs(target - place) >= (1 << 25) - 8:
            raise LinkError("the code is larger than a 32-bit Arm branch can cross")
        word = word & 0xFF000000 | (word + (target - place >> 2)) & 0xFFFFFF
    else:
        raise LinkError(f"the Arm relocation {kind} is not position-independent")
    struct.pack_into("<I", image, place, word)


_PATCHES = {62: _patch_x86, 183: _patch_aarch64, 40: _patch_arm}
