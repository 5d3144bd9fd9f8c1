"""The CPU target: chooses templates, and turns a program into an image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...compiler.ir.primitives import Conv, MatMul, Pool
from ...compiler.kernel.ir import Kernel
from ...compiler.lowering.group import Group
from ...runtime.format import Image
from ..llvm.functions import ENTRY, emit_module
from ..llvm.linker import link
from ..llvm.machine_code import compile_assembly, compile_object
from .conv import lower_conv
from .machines import Machine
from .matmul import lower_matmul
from .windows import lower_window

# The first that does not decline writes the kernel.
_TEMPLATES = {MatMul: [lower_matmul], Conv: [lower_window, lower_conv], Pool: [lower_window]}


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine
    is_vectorised: ClassVar[bool] = True

    def lower_anchor(self, group: Group) -> bool:
        anchor = group.fused.anchor
        assert anchor
        return any(template(group, anchor, self.machine) for template in _TEMPLATES[type(anchor.primitive)])

    def llvm(self, entry: Kernel) -> str:
        return emit_module(entry, self.machine.features)

    def assembly(self, entry: Kernel) -> str:
        return compile_assembly(self.llvm(entry), self.machine.processor)

    def image(self, entry: Kernel) -> Image:
        return Image(self.machine.cpu, *link(compile_object(self.llvm(entry), self.machine.processor), ENTRY))
