"""The CPU target: chooses templates, and turns a program into an image."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...compiler.ir.graph import Primitive, Region
from ...compiler.ir.halves import Narrow
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Kernel
from ...compiler.kernel.printer import print_kernel
from ...compiler.lowering.group import Group, Operand
from ...compiler.lowering.host import Host, Program
from ...compiler.lowering.kernels import Kernels
from ...compiler.lowering.maps import write
from ...compiler.lowering.target import Form
from ...compiler.lowering.weights import Weights
from ...compiler.routines.products import Multiplying
from ...compiler.routines.tracing import Routine
from ...runtime.errors import Error
from ...runtime.format import Image
from ...runtime.precision import Precision
from ..llvm.functions import emit_module
from ..llvm.machine_code import compile_assembly
from ..llvm.workers import current_pool, pooling
from .building import Builder, build_image
from .gemm.routines import with_tiles
from .machines import Machine, find_machines
from .templates import TEMPLATES, lower_anchor
from .tied import read_tied_weights


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine
    compact: bool = False
    precision: Precision = Precision.HIGHEST
    is_vectorised: ClassVar[bool] = True
    has_threads: ClassVar[bool] = True
    form: ClassVar[Form] = "kiln"

    @property
    def name(self) -> str:
        return self.machine.name

    @property
    def templates(self) -> Container[type[Primitive]]:
        return {*TEMPLATES, Narrow} if self.machine.features.bfloat_rounding else TEMPLATES

    @property
    def runs_here(self) -> bool:
        return self.machine.runs_here

    def builder(self, name: str) -> KernelBuilder:
        return KernelBuilder(name)

    def bind(self, group: Group) -> None:
        read_tied_weights(group, self.machine)

    def lower_map(self, group: Group) -> None:
        write(group.k, group.destination, group.result)

    def lower_anchor(self, group: Group) -> bool:
        return lower_anchor(group, self.machine, self.compact)

    def lower_routine(self, routine: Routine, operands: tuple[Operand, ...]) -> Kernel:
        has_products = isinstance(routine.meaning, Multiplying)
        return with_tiles(routine, operands, self.machine) if has_products else routine.kernel

    def program(self, graph: Region, weights: Weights | None = None, writer: type[Host] = Host) -> Program:
        if (pool := current_pool()) is None:
            return writer(graph, self, weights).write()
        builder = Builder(self, pool)
        kernels = Kernels(self, builder.write)
        builder.foresee(kernels.recipes(graph.walk()))
        return writer(graph, self, weights, kernels=kernels).write()

    def listing(self, graph: Region, stage: str) -> str:
        if stage == "ptx":
            raise Error("PTX is for NVIDIA GPUs; add --target cuda")
        program = self.program(graph)
        if stage == "kernels":
            return "\n".join(map(print_kernel, [*program.kernels, program.entry]))
        return self.llvm(program.entry) if stage == "llvm" else self.assembly(program.entry)

    def llvm(self, entry: Kernel) -> str:
        return emit_module(entry, self.machine.features)

    def assembly(self, entry: Kernel) -> str:
        return compile_assembly(self.llvm(entry), self.machine.processor)

    def image(self, entry: Kernel) -> Image:
        with pooling() as pool:
            code, start = build_image(entry, self, pool)
        assert self.machine.cpu is not None
        return Image(self.machine.cpu, self.machine.part, code, start)


def find_cpu_targets(names: Sequence[object], compact: bool, precision: Precision) -> list[CpuTarget]:
    return [CpuTarget(machine, compact, precision) for machine in find_machines(names, precision)]
