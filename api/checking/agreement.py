"""The third question: are the numbers those of the reference, and if not, why?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...runtime.abi import Kind
from ...runtime.errors import Error
from ...runtime.model import Model
from ...runtime.signature import Port
from ..compiling import Compilation, find_targets
from ..data.hints import listed
from ..data.reading import read_values
from ..data.values import as_maps
from .comparison import Difference, compare, usual_rtol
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
