"""The CUDA target: kernels for the GPU, and a host program for the CPU that drives it."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...compiler.ir.control import Inputs
from ...compiler.ir.graph import Region
from ...compiler.kernel.ir import Kernel
from ...compiler.lowering.group import Group, Operand
from ...compiler.lowering.host import Host, Program
from ...compiler.lowering.maps import write
from ...compiler.lowering.state import fed_ports
from ...compiler.lowering.target import Form
from ...compiler.lowering.weights import Weights
from ...compiler.routines.tracing import Routine
from ...runtime.errors import Error
from ...runtime.format import Image
from ...runtime.precision import Precision
from ..cpu.machines import MACHINES
from ..cpu.target import CpuTarget
from .gpus import generations, parse_target
from .host import GpuDevice, refuse_host_work, with_package
from .kernels import TEMPLATES, lower_group
from .package import Package
from .routines.kernels import parallel_kernel
from .statements import GpuBuilder


@dataclass(frozen=True)
class CudaTarget:
    """`host` runs the host program. The templates write kernels for each generation among the `architectures`."""

    host: CpuTarget
    architectures: tuple[int, ...]
    tf32: bool
    precision: Precision
    templates: ClassVar = TEMPLATES
    is_vectorised: ClassVar[bool] = False
    form: ClassVar[Form] = "kiln"

    @property
    def name(self) -> str:
        architectures = ",".join(f"sm_{number}" for number in self.architectures)
        return f"cuda:{architectures},tf32" if self.tf32 else f"cuda:{architectures}"

    @property
    def runs_here(self) -> bool:
        return self.host.runs_here

    def builder(self, name: str) -> GpuBuilder:
        return GpuBuilder(name)

    def bind(self, group: Group) -> None:
        """Every constant is read where it lies."""

    def lower_map(self, group: Group) -> None:
        write(group.k, group.destination, group.result, vectorised=False)

    def lower_anchor(self, group: Group) -> bool:
        lower_group(group, generations(self.architectures))
        return True

    def lower_routine(self, routine: Routine, operands: tuple[Operand, ...]) -> Kernel:
        return parallel_kernel(routine, operands)

    def program(self, graph: Region, weights: Weights | None = None, writer: type[Host] = Host) -> Program:
        """With the GPU's code among its weights."""
        entry = graph.nodes[0].primitive
        assert isinstance(entry, Inputs)
        return with_package(*self.lower(graph, weights, writer), inputs=len(fed_ports(entry)))

    def lower(
        self, graph: Region, weights: Weights | None = None, writer: type[Host] = Host
    ) -> tuple[Program, Package]:
        refuse_host_work(graph)
        package = Package(self.architectures)
        return writer(graph, self, weights, GpuDevice(package)).write(), package

    def image(self, entry: Kernel) -> Image:
        return self.host.image(entry)

    def listing(self, graph: Region, stage: str) -> str:
        """The PTX, the kernels as Numba gets them, or the host program's code."""
        if stage in ("llvm", "asm"):
            entry = self.program(graph).entry
            return self.host.llvm(entry) if stage == "llvm" else self.host.assembly(entry)
        _, package = self.lower(graph)
        return package.ptx() if stage == "ptx" else "\n".join(x.named(name) for name, x in package.sources.items())


def find_cuda_target(names: Sequence[object], precision: Precision) -> CudaTarget:
    if len(names) > 1:
        raise Error("a CUDA target goes alone; for several GPUs, write cuda:sm_80,sm_90")
    architectures, tf32 = parse_target(str(names[0]))
    if tf32 and precision is Precision.HIGHEST:
        precision = Precision.HIGH
    # The host program only counts and launches, so it is built for the plainest CPU of this one's family.
    host = MACHINES["aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86-64-v2"]
    return CudaTarget(CpuTarget(host), architectures, tf32, precision)
