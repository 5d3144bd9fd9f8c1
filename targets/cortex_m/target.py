"""A Cortex-M as a target."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from ...compiler.ir.fused import RowChain
from ...compiler.ir.graph import Primitive, Region
from ...compiler.ir.halves import Demote
from ...compiler.ir.primitives import Conv, MatMul, Pool
from ...compiler.kernel.ir import Kernel
from ...compiler.lowering.group import Group, Operand
from ...compiler.lowering.host import Host, Program
from ...compiler.lowering.weights import Weights
from ...compiler.routines.tracing import Routine
from ...runtime.errors import Error
from ...runtime.format import Image
from ...runtime.precision import Precision
from ..cpu.target import CpuTarget
from .cores import CORES
from .layers import lower_layer, lower_map
from .row_chains import lower_row_chain
from .serial import for_one_core


@dataclass(frozen=True)
class CortexMTarget(CpuTarget):
    form = "object"
    has_threads = False

    @property
    def templates(self) -> Container[type[Primitive]]:
        return {MatMul, Conv, Pool, Demote, *([RowChain] if self.compact else [])}

    def lower_map(self, group: Group) -> None:
        lower_map(group, self.machine)

    def lower_anchor(self, group: Group) -> bool:
        if isinstance(group.fused, RowChain):
            lower_row_chain(group, group.fused, self.machine)
            return True
        return lower_layer(group, self.machine)

    def lower_routine(self, routine: Routine, operands: tuple[Operand, ...]) -> Kernel:
        return routine.kernel

    def program(self, graph: Region, weights: Weights | None = None, writer: type[Host] = Host) -> Program:
        program = writer(graph, self, weights).write()
        return replace(program, entry=for_one_core(program.entry, self.machine))

    def image(self, entry: Kernel) -> Image:
        raise Error(f"{self.name} has no runtime for a .kiln; use `tensorkiln compile MODEL --target {self.name}`")


def find_cortex_m_targets(names: Sequence[object], compact: bool, precision: Precision) -> list[CortexMTarget]:
    name = next((name for name in CORES if name in names), None)
    if name is None:
        return []
    if any(other != name for other in names):
        raise Error(f"{name} makes an object file, which holds no other target; compile for it alone")
    return [CortexMTarget(CORES[name], compact, precision)]
