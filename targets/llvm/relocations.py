"""How each instruction set's references to other code and data are filled in, by the numbers of its ELF ABI."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple


class LinkError(AssertionError):
    """A fault of the compiler: the code needs something that an image cannot have."""


class Relocations(NamedTuple):
    """`apply` takes an image, the kind of a relocation, its place and its target."""

    elf_machine: int
    apply: Callable[[bytearray, int, int, int], None]


def relocate_x86(image: bytearray, kind: int, place: int, target: int) -> None:
    if kind not in (2, 4):  # PC32, PLT32
        raise LinkError(f"the x86-64 relocation {kind} is not position-independent")
    struct.pack_into("<i", image, place, target - place)


# ADD_ABS_LO12_NC and the LDST*_ABS_LO12_NC, by the bits that their scale drops.
_PAGE_OFFSETS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def relocate_aarch64(image: bytearray, kind: int, place: int, target: int) -> None:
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


def relocate_arm(image: bytearray, kind: int, place: int, target: int) -> None:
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
