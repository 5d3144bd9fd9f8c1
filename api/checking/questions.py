"""Asks the three questions, each whatever the answer to the one before, as far as that can be done."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from ...runtime.abi import Kind
from ...runtime.errors import Error, InputError, ModelError
from ...runtime.model import Model, load
from ...runtime.signature import Port
from ..compiling import Compilation, compile, find_targets
from ..data.hints import Hints, listed
from ..data.reading import read_values
from ..data.writing import as_maps
from ..peers import as_taken
from .comparison import Difference, Tolerance, compare, usual_rtol
from .layers import Cause, Finding, LayerSearch
from .references import ENGINES, Engine, Failure, engines_for
from .validity import flaw_of


@dataclass(frozen=True)
class Request:
    """Of `onnx` and `kiln`, at least one is a path. `references` are engines' names, or files of saved outputs.

    `rtol` is None where the model's types are to choose it.
    """

    onnx: str | None
    kiln: str | None
    feeds_for: Callable[[Sequence[Port]], dict[str, Any]]
    references: Sequence[str]
    compile_options: Mapping[str, Any]
    threads: int | None
    rtol: float | None
    tolerance: Tolerance
    hints: Hints
    progress: Callable[[str], None]


@dataclass(frozen=True)
class Answer:
    """`passed` is None where the question could not be answered."""

    passed: bool | None
    detail: str


@dataclass
class Verdict:
    tolerance: Tolerance
    valid: Answer | None = None
    runs: Answer = Answer(None, "")
    agrees: Answer = Answer(None, "the model did not run")
    reference: str | None = None
    outputs: dict[str, Difference] = field(default_factory=dict)
    layer: Finding | None = None
    notes: list[str] = field(default_factory=list)


def check(request: Request) -> Verdict:
    saved = [source for source in request.references if source not in ENGINES]
    if len({*request.references} - {*saved}) + bool(saved) > 1:
        raise Error("--reference takes one engine, or files of saved outputs")
    if request.onnx is None and not saved:
        raise Error("a .kiln needs something to be compared with: its .onnx, or saved outputs with --reference")
    verdict = Verdict(request.tolerance)
    if request.onnx is not None:
        request.progress("Checking the file")
        flaw = flaw_of(request.onnx)
        verdict.valid = Answer(not flaw, flaw or f"by the checker of onnx {onnx.__version__}")
    try:
        request.progress("Compiling")
        model = _open(request)
    except ModelError as refusal:
        verdict.runs = Answer(False, str(refusal))
        return verdict
    target = model._facts["target"]
    if not model._runs_here:
        verdict.runs = Answer(None, f"it is compiled for {target}, which this CPU cannot run; check it on one that can")
        return verdict
    feeds = as_taken(request.feeds_for(model._signature.inputs), model)
    try:
        request.progress("Running")
        actual = model.run(feeds)
    except Error as refusal:
        verdict.runs = _after_refusal(request, feeds, model, refusal)
        return verdict
    verdict.runs = Answer(True, f"on {target}")
    _Comparison(request, model, feeds, actual, verdict).answer(saved)
    return verdict


def _open(request: Request) -> Model:
    if request.kiln is not None:
        return load(request.kiln, threads=request.threads)
    return compile(str(request.onnx), threads=request.threads, **request.compile_options)


def _after_refusal(request: Request, feeds: Mapping[str, Any], model: Model, refusal: Error) -> Answer:
    """Only inputs that fit the declared shapes, and that the reference takes, count against the target.

    Neither does what this machine lacks, such as memory or a GPU.
    """

    def fits(port: Port) -> bool:
        if not isinstance(value := feeds.get(port.name), np.ndarray) or port.dims is None:
            return True
        pairs = zip(port.dims, value.shape, strict=False)
        return len(port.dims) == value.ndim and all(isinstance(x, str) or x == extent for x, extent in pairs)

    if request.onnx and isinstance(refusal, InputError) and all(map(fits, model._signature.inputs)):
        for engine in engines_for(request.onnx, request.references):
            with suppress(Failure):
                engine.run([port.name for port in model._signature.outputs], feeds)
                return Answer(False, f"{refusal}; but {engine.name} runs these inputs")
            break
    return Answer(None, f"it compiles, but did not run: {refusal}")


@dataclass
class _Comparison:
    """The third question. It writes its answer into the verdict."""

    request: Request
    model: Model
    feeds: dict[str, Any]
    actual: dict[str, Any]
    verdict: Verdict

    def __post_init__(self) -> None:
        types = {*self.model._facts.get("weights", ()), *(port.dtype.name for port in self.model._signature.outputs)}
        rtol = usual_rtol(types) if self.request.rtol is None else self.request.rtol
        self.verdict.tolerance = self.tolerance = replace(self.request.tolerance, rtol=rtol)

    def answer(self, saved: Sequence[str]) -> None:
        verdict = self.verdict
        if saved:
            verdict.reference, verdict.outputs = ", ".join(saved), self._against_saved(saved)
            if self._conclude() or self.request.onnx is None:
                return
        engine, differences = self._against_an_engine()
        if engine is None:
            if not saved:
                verdict.agrees = Answer(None, "no reference runs it; give saved outputs with --reference")
            return
        if not saved:
            verdict.reference, verdict.outputs = engine.name, differences
            if self._conclude():
                return
        elif all(differences[name].passes(self.tolerance) for name in verdict.outputs):
            cause = "the difference arose before the .onnx was written, or the saved outputs are of other inputs"
            verdict.notes.append(f"{engine.name} agrees with Tensorkiln, so {cause}")
            return
        self._explain(engine, differences)

    def _conclude(self) -> bool:
        outputs = self.verdict.outputs
        failed = sum(not difference.passes(self.tolerance) for difference in outputs.values())
        share = f"{failed} of {len(outputs)} outputs differ" if len(outputs) > 1 else "the output differs"
        detail = f"{share} from" if failed else "the same as"
        self.verdict.agrees = Answer(not failed, f"{detail} {self.verdict.reference}")
        return not failed

    def _against_saved(self, sources: Sequence[str]) -> dict[str, Difference]:
        def as_saved(port: Port) -> Port:
            """Maps are often saved as the matrix that they were made from."""
            value, rows = self.actual[port.name], as_maps(self.actual[port.name])
            if rows and not any(source.endswith((".npz", ".json")) for source in sources):
                return Port(port.name, Kind.TENSOR, port.dtype_code, ("?", len(rows[0])))
            return replace(port, dims=("?", *value.shape[1:])) if isinstance(value, np.ndarray) and value.ndim else port

        ports = list(map(as_saved, self.model._signature.outputs))
        expected = read_values(sources, ports, replace(self.request.hints, role="output", columns=()))
        if (unknown := [name for name in expected if name not in self.actual]) or not expected:
            found = listed(unknown) or "nothing"
            raise Error(f"the reference has {found}, but the outputs are {listed([*self.actual])}")
        if absent := [name for name in self.actual if name not in expected]:
            self.verdict.notes.append(f"the reference does not have {listed(absent)}, which went unchecked")
        pairs = ((name, value) for name, value in self.actual.items() if name in expected)
        return {name: compare(value, expected[name], self.tolerance, is_saved=True) for name, value in pairs}

    def _against_an_engine(self) -> tuple[Engine | None, dict[str, Difference]]:
        for engine in engines_for(str(self.request.onnx), self.request.references):
            self._require_same_model(engine)
            self.request.progress(f"Running {engine.name}")
            try:
                expected = engine.run([*self.actual], self.feeds)
            except Failure as failure:
                self.verdict.notes.append(str(failure))
            else:
                return engine, {name: compare(x, expected[name], self.tolerance) for name, x in self.actual.items()}
        return None, {}

    def _require_same_model(self, engine: Engine) -> None:
        graph = engine.model.graph
        known = {name for node in graph.node for name in node.output}
        known |= {x.name for x in graph.input} | {x.name for x in graph.initializer}
        if self.request.kiln and (unknown := [name for name in (*self.feeds, *self.actual) if name not in known]):
            raise Error(f"{self.request.kiln!r} is not from {self.request.onnx!r}, which has no tensor {unknown[0]!r}")

    def _explain(self, engine: Engine, differences: Mapping[str, Difference]) -> None:
        verdict, rtol = self.verdict, self.tolerance.rtol
        # A label follows from the scores, whose error says more.
        wrong = [name for name, x in differences.items() if x.error > rtol]
        wrong += [name for name, x in differences.items() if x.severity > rtol and not x.passes(self.tolerance)]
        if not wrong:
            verdict.notes.append("all is within tolerance, so only rounding changed the decisions; see --max-changes")
            return
        search = LayerSearch(
            self._compile, engine, self.feeds, self.tolerance, self.request.threads, self.request.progress
        )
        verdict.layer = search.find(wrong[0])
        if verdict.layer.cause is Cause.RANDOM:
            verdict.agrees = Answer(None, "the model draws random numbers, and each engine has its own")
        elif doubts := engine.doubts():
            cause = f"{engine.name} is itself wrong on some uses of {', '.join(doubts)}"
            verdict.notes.append(f"{cause}; confirm this with ONNX Runtime or saved outputs")

    def _compile(self, tensors: Sequence[str]) -> Compilation:
        """With the shapes and on the target that the checked model has."""
        targets = self.model._facts["target"].split(", ")
        target = next(x for x in find_targets(targets) if x.machine.runs_here)
        shapes = {port.name: port.dims for port in self.model._signature.inputs if port.dims is not None}
        return Compilation(str(self.request.onnx), target, shapes=shapes, outputs=tensors)
