"""Joins the frontend, the passes, a target and the runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ..compiler.frontend.importer import import_model
from ..compiler.frontend.interface import Shapes
from ..compiler.frontend.reading import Source
from ..compiler.ir.printer import print_graph
from ..compiler.kernel.printer import print_kernel
from ..compiler.lowering.host import Program, lower
from ..compiler.passes.bounds import bound_inputs
from ..compiler.passes.pipeline import optimise
from ..runtime import format
from ..runtime.errors import Error
from ..runtime.model import Model, thread_count
from ..runtime.signature import Signature
from ..targets.bare.objects import BareModel, compile_bare
from ..targets.cpu.machines import find_machines
from ..targets.cpu.target import CpuTarget
from ..targets.cuda.target import CudaTarget, find_cuda_target
from .cache import cached
from .collection import collecting_rarely
from .extending import has_custom_operators
from .inspecting.summary import Sizes, summarise
from .origin import Origin
from .recompiling import CompiledModel


def compile(
    source: Source,
    *,
    target: str | Sequence[str] = "host",
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    favor: str = "speed",
    cache: bool = True,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `target` is one of those that `tensorkiln targets` lists, or several, of which each CPU takes its best. `dims`
    pins named dims of the inputs to sizes; the others stay open, and one compilation serves all their sizes.
    `shapes` replaces the declared shapes of inputs, by name: each axis is a size, a name, or None to keep it.
    `outputs` names the tensors to compute, intermediate ones too; whatever they do not need is dropped.
    `threads` is how many a run may use, by default one for each CPU. `favor="size"` gives up the speed that
    larger weights would buy. `cache=False` neither reads nor writes the cache on disk.
    """
    thread_count(threads)  # Refuse a bad one before the work.
    first, *others = targets = find_targets(target, favor)

    def build() -> Model:
        with collecting_rarely():
            return Compilation(source, first, dims, shapes=shapes, outputs=outputs).model(threads, others)

    if (origin := Origin.of(source)) is None:
        return build()
    options = {"dims": _plain(dims), "shapes": _plain(shapes), "outputs": _plain(outputs), "favor": favor}
    if cache and not has_custom_operators():
        model = cached(origin.digest, (targets, options), lambda: origin.is_still(source), threads, build)
    else:
        model = build()
    return CompiledModel(model, origin, options | {"target": _plain(target), "cache": cache})


def _plain(option: object) -> object:
    """A copy that the caller cannot change, and that shows its contents whatever the class of a mapping."""
    if isinstance(option, Mapping):
        return {key: _plain(value) for key, value in option.items()}
    return list(option) if isinstance(option, list | tuple) else option


def find_targets(names: object, favor: object = "speed") -> list[CpuTarget]:
    if favor not in ("speed", "size"):
        raise Error(f"favor must be 'speed' or 'size', not {favor!r}")
    if gpu := find_cuda_target(names):
        return [gpu]
    return [CpuTarget(machine, compact=favor == "size") for machine in find_machines(names)]


def host_target() -> CpuTarget:
    return find_targets("host")[0]


def assemble(
    program: Program,
    target: CpuTarget,
    signature: Signature,
    metadata: dict[str, Any],
    threads: int | None,
    others: Mapping[CpuTarget, Program] | None = None,
) -> Model:
    """The `others` have added to the weights of `program`."""
    programs, weights = {target: program, **(others or {})}, program.weights
    images = [target.image(program.entry) for target, program in programs.items()]
    facts = metadata | {"target": ", ".join(target.machine.name for target in programs)}
    return Model(format.assemble(signature, facts, images, weights.size, weights.write), threads)


class Compilation:
    """The stages of one compilation, each made when it is first needed."""

    def __init__(
        self,
        source: Source,
        target: CpuTarget,
        dims: Mapping[str, int] | None = None,
        fusion: bool = True,
        shapes: Shapes | None = None,
        bounds: Mapping[str, range] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        self.target = target
        self._imported = import_model(source, {} if dims is None else dims, shapes, outputs)
        self.graph, self.signature = self._imported.graph, self._imported.signature
        self._ranges = bound_inputs(self.graph, bounds or {})
        optimise(self.graph, fusion, target.templates)

    @cached_property
    def program(self) -> Program:
        return self.target.link(self.graph) if isinstance(self.target, CudaTarget) else lower(self.graph, self.target)

    def model(self, threads: int | None = None, others: Sequence[CpuTarget] = ()) -> Model:
        """With an image for each of the `others` too. They share the weights that they pack alike."""
        programs = {target: lower(self.graph, target, self.program.weights) for target in others}
        summary = summarise(self.graph, Sizes(self.graph, self.program, ranges=self._ranges))
        metadata = self._imported.metadata | {"summary": summary}
        return assemble(self.program, self.target, self.signature, metadata, threads, programs)

    def bare(self, prefix: str) -> BareModel:
        if isinstance(self.target, CudaTarget):
            raise Error("a GPU model needs the runtime, so it cannot be an object file; compile it to a .kiln")
        return compile_bare(self.graph, self.signature, self._ranges, self.target, prefix)

    def listing(self, stage: str) -> str:
        """The graph, the kernels, the LLVM IR, the assembly or the PTX, as text."""
        match stage:
            case "kernels" | "ptx" if isinstance(self.target, CudaTarget):
                return self.target.listing(self.graph, stage)
            case "ptx":
                raise Error("PTX is for NVIDIA GPUs; add --target cuda")
            case "graph":
                return print_graph(self.graph)
            case "kernels":
                return "\n".join(map(print_kernel, [*self.program.kernels, self.program.entry]))
            case "llvm":
                return self.target.llvm(self.program.entry)
        return self.target.assembly(self.program.entry)
