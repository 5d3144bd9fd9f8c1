"""The CUDA target: kernels for the GPU, and a host program for the CPU that drives it."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...compiler.ir.graph import Region
from ...compiler.kernel.ir import Kernel, Request
from ...compiler.lowering.host import Program
from ...runtime.abi import Service
from ...runtime.errors import Error
from ..cpu.machines import MACHINES
from ..cpu.target import CpuTarget
from .gpus import GPUS, is_cuda, parse_target
from .host import GpuHost, with_package
from .kernels import TEMPLATES, GpuKernels
from .package import Package


@dataclass(frozen=True, kw_only=True)
class CudaTarget(CpuTarget):
    """`machine` runs the host program. One PTX serves all the `architectures`, so the templates follow the oldest."""

    architectures: tuple[int, ...]
    tf32: bool
    templates: ClassVar[Any] = TEMPLATES
    is_vectorised: ClassVar[bool] = False

    def link(self, graph: Region) -> Program:
        """The whole program, with the GPU's code among its weights."""
        return with_package(*self.lower(graph), inputs=len(graph.nodes[0].outputs))

    def lower(self, graph: Region) -> tuple[Program, Package]:
        package = Package(self.architectures)
        kernels = GpuKernels(self, GPUS[self.architectures[0]], self.tf32)
        return GpuHost(graph, self, kernels, package).write(), package

    def listing(self, graph: Region, stage: str) -> str:
        """The PTX, or the kernels as Numba gets them."""
        _, package = self.lower(graph)
        return package.ptx() if stage == "ptx" else "\n".join(x.named(name) for name, x in package.sources.items())

    def llvm(self, entry: Kernel) -> str:
        # Any program but that of `link` would compute on the CPU.
        if not any(isinstance(s, Request) and s.service is Service.DEVICE for s in entry.body):
            raise Error(f"{self.machine.name} can only be compiled to a .kiln and run; for this, choose a CPU target")
        return super().llvm(entry)


def find_cuda_target(names: object) -> CudaTarget | None:
    """If it is among the names, which it must be alone."""
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not any(map(is_cuda, listed)):
        return None
    if len(listed) > 1:
        raise Error("a CUDA target goes alone; for several GPUs, write cuda:sm_80,sm_90")
    architectures, tf32 = parse_target(str(listed[0]))
    name = "cuda:" + ",".join([*(f"sm_{number}" for number in architectures), *["tf32"] * tf32])
    # The host program only counts and launches, so it is built for the plainest CPU of this one's family.
    host = MACHINES["aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86-64-v2"]
    return CudaTarget(replace(host, name=name), architectures=architectures, tf32=tf32)
