"""Joins the frontend, the passes, a target and the runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ..compiler.frontend.importer import import_model
from ..compiler.frontend.interface import Shapes
from ..compiler.frontend.reading import Source
from ..compiler.ir.printer import print_graph
from ..compiler.lowering.host import Program
from ..compiler.lowering.target import Target
from ..compiler.passes.bounds import bound_inputs
from ..compiler.passes.pipeline import optimise
from ..runtime import format
from ..runtime.model import Model, thread_count
from ..runtime.signature import Signature
from ..targets.registry import find_targets
from .cache import cached
from .collection import collecting_rarely
from .extending import has_custom_operators
from .origin import Origin
from .recompiling import CompiledModel
from .summary import Sizes, summarise


def compile(
    source: Source,
    *,
    target: str | Sequence[str] = "host",
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    favor: str = "speed",
    precision: str = "highest",
    cache: bool = True,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `target` is one of those that `tensorkiln targets` lists, or several, of which each CPU takes its best. `dims`
    pins named dims of the inputs to sizes; the others stay open, and one compilation serves all their sizes.
    `shapes` replaces the declared shapes of inputs, by name: each axis is a size, a name, or None to keep it.
    `outputs` names the tensors to compute, intermediate ones too; whatever they do not need is dropped.
    `threads` is how many a run may use, by default one for each CPU. `favor="size"` gives up the speed that
    larger weights would buy. `precision="high"` or `"medium"` lets products round their operands where that is
    faster. `cache=False` neither reads nor writes the cache on disk.
    """
    thread_count(threads)  # Refuse a bad one before the work.
    first, *others = targets = find_targets(target, favor, precision)

    def build() -> Model:
        with collecting_rarely():
            return Compilation(source, first, dims, shapes=shapes, outputs=outputs).model(threads, others)

    if (origin := Origin.of(source)) is None:
        return build()
    options = {"dims": _plain(dims), "shapes": _plain(shapes), "outputs": _plain(outputs), "favor": favor}
    options["precision"] = str(precision)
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
    ) -> None:
        self.target = target
        self._imported = import_model(source, {} if dims is None else dims, shapes, outputs)
        self.graph, self.signature = self._imported.graph, self._imported.signature
        self.ranges = bound_inputs(self.graph, bounds or {})
        optimise(self.graph, fusion, target.templates)

    @cached_property
    def program(self) -> Program:
        return self.target.program(self.graph)

    def model(self, threads: int | None = None, others: Sequence[Target] = ()) -> Model:
        """With an image for each of the `others` too. They share the weights that they pack alike."""
        programs = {target: target.program(self.graph, self.program.weights) for target in others}
        summary = summarise(self.graph, Sizes(self.graph, self.program, ranges=self.ranges))
        metadata = self._imported.metadata | {"summary": summary}
        return assemble(self.program, self.target, self.signature, metadata, threads, programs)

    def listing(self, stage: str) -> str:
        """The graph, or one of the target's later stages, as text."""
        return print_graph(self.graph) if stage == "graph" else self.target.listing(self.graph, stage)
