"""What differs between instruction sets, once LLVM has chosen their instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from . import arm_helpers
from .relocations import relocate_aarch64, relocate_arm, relocate_x86


class ObjectFormat(Enum):
    ELF = "ELF"


def _no_helpers(source: str) -> str:
    return ""


@dataclass(frozen=True)
class Architecture:
    """`relocate` takes an image, the kind of a relocation, its place and its target.

    `helpers` takes a module, and gives the functions that LLVM would otherwise take from a library for it.
    """

    pointer_bits: int
    object_format: ObjectFormat
    elf_machine: int
    relocate: Callable[[bytearray, int, int, int], None]
    helpers: Callable[[str], str] = _no_helpers


# By the first word of a triple.
ARCHITECTURES = {
    "x86_64": Architecture(64, ObjectFormat.ELF, 62, relocate_x86),
    "aarch64": Architecture(64, ObjectFormat.ELF, 183, relocate_aarch64),
    "armv7a": Architecture(32, ObjectFormat.ELF, 40, relocate_arm, arm_helpers.helpers_for),
}
