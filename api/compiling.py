"""Joins the frontend, the passes, a target and the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ..compiler.frontend.importer import import_model
from ..compiler.frontend.reading import Source
from ..compiler.ir.printer import print_graph
from ..compiler.kernel.printer import print_kernel
from ..compiler.lowering.host import Program, lower
from ..compiler.passes.pipeline import optimise
from ..runtime import format
from ..runtime.model import Model, thread_count
from ..runtime.signature import Signature
from ..targets.cpu.machines import find_machine
from ..targets.cpu.target import CpuTarget


def compile(
    source: Source, *, target: str = "host", dims: Mapping[str, int] | None = None, threads: int | None = None
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `target` names the CPU: host, x86-64-v2, x86-64-v3, x86-64-v4 or aarch64. `dims` pins named dims of the
    inputs to sizes; the others stay open, and one compilation serves all their sizes. `threads` is how many
    a run may use, by default one for each CPU.
    """
    thread_count(threads)  # Refuse a bad one before the work.
    return Compilation(source, CpuTarget(find_machine(target)), dims).model(threads)


def host_target() -> CpuTarget:
    return CpuTarget(find_machine("host"))


def assemble(
    program: Program, target: CpuTarget, signature: Signature, metadata: dict[str, Any], threads: int | None
) -> Model:
    image, weights, facts = target.image(program.entry), program.weights, metadata | {"target": target.machine.name}
    return Model(format.assemble(signature, facts, image, weights.size, weights.write), threads)


class Compilation:
    """The stages of one compilation, each made when it is first needed."""

    def __init__(
        self, source: Source, target: CpuTarget, dims: Mapping[str, int] | None = None, fusion: bool = True
    ) -> None:
        self.target = target
        self._imported = import_model(source, {} if dims is None else dims)
        self.graph, self.signature = self._imported.graph, self._imported.signature
        optimise(self.graph, fusion)

    @cached_property
    def program(self) -> Program:
        return lower(self.graph, self.target)

    def model(self, threads: int | None = None) -> Model:
        return assemble(self.program, self.target, self.signature, self._imported.metadata, threads)

    def listing(self, stage: str) -> str:
        """The graph, the kernels, the LLVM IR or the assembly, as text."""
        match stage:
            case "graph":
                return print_graph(self.graph)
            case "kernels":
                return "\n".join(map(print_kernel, [*self.program.kernels, self.program.entry]))
            case "llvm":
                return self.target.llvm(self.program.entry)
        return self.target.assembly(self.program.entry)
