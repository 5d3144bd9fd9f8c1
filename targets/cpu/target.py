"""The CPU target: chooses templates, and turns a program into an image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...compiler.kernel.ir import Kernel
from ...compiler.lowering.group import Group
from ...runtime.format import Image
from ..llvm.functions import ENTRY, emit_module
from ..llvm.linker import link
from ..llvm.machine_code import compile_assembly
from ..llvm.units import split_module
from ..llvm.workers import compile_objects
from .machines import Machine
from .templates import TEMPLATES, lower_anchor
from .tied import read_tied_weights


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine
    compact: bool = False
    templates: ClassVar = TEMPLATES.keys()
    is_vectorised: ClassVar[bool] = True

    def bind(self, group: Group) -> None:
        read_tied_weights(group, self.machine)

    def lower_anchor(self, group: Group) -> bool:
        return lower_anchor(group, self.machine, self.compact)

    def llvm(self, entry: Kernel) -> str:
        return emit_module(entry, self.machine.features)

    def assembly(self, entry: Kernel) -> str:
        return compile_assembly(self.llvm(entry), self.machine.processor)

    def image(self, entry: Kernel) -> Image:
        code, start = link(compile_objects(split_module(self.llvm(entry), ENTRY), self.machine.processor), ENTRY)
        return Image(self.machine.cpu, self.machine.core, code, start)
