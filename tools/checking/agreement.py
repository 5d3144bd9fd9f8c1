"""The third question: are the numbers those of the reference, and if not, why?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...api.compilation import Compilation
from ...runtime.abi import Kind
from ...runtime.errors import Error
from ...runtime.model import Model
from ...runtime.signature import Port
from ...targets.registry import find_targets
from ..values import as_maps, flattened, portable
from ..wording import listed
from .comparison import Difference, compare, usual_rtol
from .decisions import LARGEST
from .layers import Cause, LayerSearch
from .references import Engine, Failure, engines_for
from .verdict import Answer, Request, Verdict


@dataclass
class Agreement:
    """It writes its answer into the verdict."""

    request: Request
    model: Model
    feeds: dict[str, Any]
    actual: dict[str, Any]
    verdict: Verdict

    def __post_init__(self) -> None:
        types = {*self.model._facts.get("weights", ()), *(port.dtype.name for port in self.model._signature.outputs)}
        rtol = usual_rtol(types, self.model._facts["precision"]) if self.request.rtol is None else self.request.rtol
        self.verdict.tolerance = self.tolerance = replace(self.request.tolerance, rtol=rtol)

    def answer(self, saved: Sequence[str]) -> None:
        if saved:
            if self._conclude(", ".join(saved), self._against_saved(saved)) or self.request.onnx is None:
                return
            engine, differences = self._against_an_engine()
            if engine and all(differences[name].passes(self.tolerance) for name in self.verdict.outputs):
                cause = "the difference arose before the .onnx was written, or the saved outputs are of other inputs"
                self.verdict.notes.append(f"{engine.name} agrees with Tensorkiln, so {cause}")
            elif engine:
                self._explain(engine, differences)
            return
        if self.model.state:
            remedy = "check the .onnx alone, or give the outputs of a first step with --reference"
            self.verdict.agrees = Answer(None, f"no reference keeps state; {remedy}")
            return
        engine, differences = self._against_an_engine()
        if engine is None:
            self.verdict.agrees = Answer(None, "no reference runs it; give saved outputs with --reference")
        elif not self._conclude(engine.name, differences):
            self._explain(engine, differences)

    def _conclude(self, reference: str, outputs: dict[str, Difference]) -> bool:
        """Whether that is all that there is to say."""
        verdict = self.verdict
        verdict.reference, verdict.outputs = reference, outputs
        passed = [name for name, difference in outputs.items() if difference.passes(self.tolerance)]
        moved = [name for name in passed if any(x.kind == LARGEST and x.changed for x in outputs[name].decisions)]
        if moved and self.tolerance.max_changes is None:
            remedy = "if its entries are classes, count that with --max-changes 0"
            verdict.notes.append(f"rounding moved the largest entry in {listed(moved)}; {remedy}")
        if blank := [name for name in passed if _is_blank(self.actual[name])]:
            verdict.notes.append(f"{listed(blank)} came out empty or all NaN; try other inputs with --input")
        if len(passed) == len(outputs):
            is_vacuous = blank == passed
            detail = "there are no numbers to compare with" if is_vacuous else "the same as"
            verdict.agrees = Answer(None if is_vacuous else True, f"{detail} {reference}")
            return True
        share = f"{len(outputs) - len(passed)} of {len(outputs)} outputs differ"
        verdict.agrees = Answer(False, f"{share if len(outputs) > 1 else 'the output differs'} from {reference}")
        if is_rounding := not self._suspects(outputs):
            verdict.notes.append("all is within tolerance, so only rounding changed the decisions; see --max-changes")
        return is_rounding

    def _suspects(self, differences: Mapping[str, Difference]) -> list[str]:
        """The outputs that differ by more than rounding. A label follows from the scores, whose error says more."""
        rtol = self.tolerance.rtol
        wrong = [name for name, x in differences.items() if x.severity > rtol and not x.passes(self.tolerance)]
        return sorted(wrong, key=lambda name: differences[name].error <= rtol)

    def _against_saved(self, sources: Sequence[str]) -> dict[str, Difference]:
        def as_saved(port: Port) -> Port:
            """Maps are often saved as the matrix that they were made from."""
            value, rows = self.actual[port.name], as_maps(self.actual[port.name])
            if rows and not any(source.endswith((".npz", ".json")) for source in sources):
                return Port(port.name, Kind.TENSOR, port.dtype_code, ("?", len(rows[0])))
            return replace(port, dims=("?", *value.shape[1:])) if isinstance(value, np.ndarray) and value.ndim else port

        ports = list(map(as_saved, self.model._signature.outputs))
        expected = self.request.read_saved(sources, ports)
        if (unknown := [name for name in expected if name not in self.actual]) or not expected:
            found = listed(unknown) or "nothing"
            raise Error(f"the reference has {found}, but the outputs are {listed([*self.actual])}")
        if absent := [name for name in self.actual if name not in expected]:
            self.verdict.notes.append(f"the reference does not have {listed(absent)}, which went unchecked")
        pairs = ((name, value) for name, value in self.actual.items() if name in expected)
        return {name: compare(value, expected[name], self.tolerance, name, is_saved=True) for name, value in pairs}

    def _against_an_engine(self) -> tuple[Engine | None, dict[str, Difference]]:
        for engine in engines_for(str(self.request.onnx), self.request.references):
            self._require_same_model(engine)
            self.request.progress(f"Running {engine.name}")
            try:
                expected = engine.run([*self.actual], self.feeds)
            except Failure as failure:
                self.verdict.notes.append(str(failure))
            else:
                pairs = self.actual.items()
                return engine, {name: compare(x, expected[name], self.tolerance, name) for name, x in pairs}
        return None, {}

    def _require_same_model(self, engine: Engine) -> None:
        graph = engine.model.graph
        known = {name for node in graph.node for name in node.output}
        known |= {x.name for x in graph.input} | {x.name for x in graph.initializer}
        if self.request.kiln and (unknown := [name for name in (*self.feeds, *self.actual) if name not in known]):
            raise Error(f"{self.request.kiln!r} is not from {self.request.onnx!r}, which has no tensor {unknown[0]!r}")

    def _explain(self, engine: Engine, differences: Mapping[str, Difference]) -> None:
        verdict = self.verdict
        search = LayerSearch(
            self._compile, engine, self.feeds, self.tolerance, self.request.threads, self.request.progress
        )
        # One output that is random must not excuse another that is wrong.
        for name in self._suspects(differences):
            verdict.layer = search.find(name)
            if verdict.layer.cause is not Cause.RANDOM:
                break
        if verdict.layer is None:
            return
        if verdict.layer.cause is Cause.RANDOM:
            verdict.agrees = Answer(None, "the model draws random numbers, and each engine has its own")
        elif doubts := engine.doubts():
            cause = f"{engine.name} is itself wrong on some uses of {', '.join(doubts)}"
            verdict.notes.append(f"{cause}; confirm this with ONNX Runtime or saved outputs")

    def _compile(self, tensors: Sequence[str]) -> Compilation:
        """With the shapes, the target and the precision that the checked model has."""
        targets = self.model._facts["target"].split(", ")
        target = next(x for x in find_targets(targets, precision=self.model._facts["precision"]) if x.runs_here)
        shapes = {port.name: port.dims for port in self.model._signature.inputs if port.dims is not None}
        return Compilation(str(self.request.onnx), target, shapes=shapes, outputs=tensors)


def _is_blank(output: Any) -> bool:
    """Whether it is empty or all NaN, as made-up inputs may leave it."""
    arrays = (portable(array) for _, array in flattened({"": output}))
    return all(not array.size or (array.dtype.kind == "f" and np.isnan(array).all()) for array in arrays)
