"""Joins the frontend, the passes, a target and the runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..compiler.frontend.importer import import_model
from ..compiler.frontend.interface import Shapes
from ..compiler.frontend.pairing import pair_state
from ..compiler.frontend.reading import Source
from ..compiler.ir.lazy import cached_property
from ..compiler.ir.printer import print_graph
from ..compiler.lowering.host import Program
from ..compiler.lowering.target import Target
from ..compiler.passes.bounds import bound_inputs
from ..compiler.passes.last_position import keep_last_positions
from ..compiler.passes.pipeline import optimise
from ..compiler.passes.shared_caches import share_caches
from ..compiler.passes.state import keep_state
from ..compiler.routines.tracing import Routine
from ..runtime import format
from ..runtime.model import Model
from ..runtime.signature import Signature
from ..targets.llvm.workers import pooling
from ..targets.registry import find_targets
from .collection import collecting_rarely
from .summary import Sizes, summarise


def build(
    source: Source,
    threads: int | None,
    *,
    target: str | Sequence[str],
    dims: Mapping[str, int] | None,
    shapes: Shapes | None,
    outputs: Sequence[str] | None,
    favor: str,
    precision: str,
    state: str | Mapping[str, str] | None,
    last: Mapping[str, int] | None,
) -> Model:
    """What `compile` does when the cache lacks the model."""
    first, *others = find_targets(target, favor, precision)
    with collecting_rarely():
        compilation = Compilation(source, first, dims, shapes=shapes, outputs=outputs, state=state, last=last)
        return compilation.model(threads, others)


def assemble(
    program: Program,
    target: Target,
    signature: Signature,
    metadata: dict[str, Any],
    threads: int | None,
    others: Mapping[Target, Program] | None = None,
) -> Model:
    """The `others` have added to the weights of `program`."""
    programs, weights = {target: program, **(others or {})}, program.weights
    images = [target.image(program.entry) for target, program in programs.items()]
    facts = metadata | {"target": ", ".join(target.name for target in programs), "precision": target.precision.value}
    return Model(format.assemble(signature, facts, images, weights.size, weights.write), threads)


class Compilation:
    """The stages of one compilation, each made when it is first needed."""

    def __init__(
        self,
        source: Source,
        target: Target,
        dims: Mapping[str, int] | None = None,
        fusion: bool = True,
        shapes: Shapes | None = None,
        bounds: Mapping[str, range] | None = None,
        outputs: Sequence[str] | None = None,
        state: str | Mapping[str, str] | None = None,
        last: Mapping[str, int] | None = None,
    ) -> None:
        self.target = target
        self._imported = import_model(source, {} if dims is None else dims, shapes, outputs)
        self.graph, self.signature = self._imported.graph, self._imported.signature
        self.ranges = bound_inputs(self.graph, bounds or {})
        if last is not None:
            self.signature = keep_last_positions(self.graph, self.signature, last)
        self.state = {} if state is None else pair_state(self.signature, state)
        if self.state:
            self.signature = keep_state(self.graph, self.signature, self.state, self.ranges, target.precision)
        self._shared_caches = share_caches(self.graph, self.signature) if Routine in target.templates else {}
        optimise(self.graph, fusion, target.templates, target.precision)

    @cached_property
    def program(self) -> Program:
        return self.target.program(self.graph)

    def model(self, threads: int | None = None, others: Sequence[Target] = ()) -> Model:
        """With an image for each of the `others` too. They share the weights that they pack alike."""
        with pooling():
            programs = {target: target.program(self.graph, self.program.weights) for target in others}
            summary = summarise(self.graph, Sizes(self.graph, self.program, ranges=self.ranges))
            pairs = {"state": self.state, "shared_caches": self._shared_caches}
            metadata = self._imported.metadata | {"summary": summary} | {key: x for key, x in pairs.items() if x}
            return assemble(self.program, self.target, self.signature, metadata, threads, programs)

    def listing(self, stage: str) -> str:
        """The graph, or one of the target's later stages, as text."""
        return print_graph(self.graph) if stage == "graph" else self.target.listing(self.graph, stage)
