"""What differs between instruction sets, once LLVM has chosen their instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from . import arm_helpers
from .object_formats import ELF, WASM, ObjectFormat
from .relocations import Relocations, relocate_aarch64, relocate_arm, relocate_x86


def _no_helpers(source: str) -> str:
    return ""


@dataclass(frozen=True)
class Architecture:
    """Code is position-independent where there are `relocations`, so that it can be an image.

    `helpers` takes a module, and gives the functions that LLVM would otherwise take from a library for it.
    """

    pointer_bits: int
    object_format: ObjectFormat
    relocations: Relocations | None = None
    helpers: Callable[[str], str] = _no_helpers


# By the first word of a triple.
ARCHITECTURES = {
    "x86_64": Architecture(64, ELF, Relocations(62, relocate_x86)),
    "aarch64": Architecture(64, ELF, Relocations(183, relocate_aarch64)),
    "armv7a": Architecture(32, ELF, Relocations(40, relocate_arm), arm_helpers.for_armv7),
    "thumbv7em": Architecture(32, ELF, helpers=arm_helpers.for_cortex_m),
    "thumbv8.1m.main": Architecture(32, ELF, helpers=arm_helpers.for_cortex_m),
    "wasm32": Architecture(32, WASM),
}
