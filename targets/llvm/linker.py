"""Turns ELF objects into a flat image that runs at any page, so that neither side needs a linker."""

from __future__ import annotations

from collections.abc import Container, Sequence

from .architectures import ARCHITECTURES
from .elf import Elf
from .relocations import LinkError

_NO_BITS, _ARM_UNWINDING = 8, 0x70000001
_WRITABLE, _ALLOCATED = 1, 2
_RELOCATE = dict(x.relocations for x in ARCHITECTURES.values() if x.relocations)


def link(objects: bytes | Sequence[bytes], entry: str) -> tuple[bytes, int]:
    """The image, and the offset of the function `entry` in it."""
    elves = [Elf(data) for data in ([objects] if isinstance(objects, bytes) else objects)]
    image = bytearray()
    layouts = {elf: _place(elf, image) for elf in elves}
    shared = {x.name: starts[x.section] + x.offset for elf, starts in layouts.items() for x in elf.exported}
    for elf, starts in layouts.items():
        _require_self_contained(elf, shared)
        for number, start in starts.items():
            for offset, kind, symbol, addend in elf.relocations(number):
                target = starts[symbol.section] + symbol.offset if symbol.section else shared[symbol.name]
                _RELOCATE[elf.machine](image, kind, start + offset, target + addend)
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


def _require_self_contained(elf: Elf, elsewhere: Container[str]) -> None:
    if any(section.size and (section.flags & _WRITABLE or section.kind == _NO_BITS) for section in elf.sections):
        raise LinkError("the code has writable data")
    if undefined := [name for name in elf.undefined if name not in elsewhere]:
        raise LinkError(f"the code calls {', '.join(undefined)}, which nothing defines")
