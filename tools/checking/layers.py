"""Finds the first layer whose result differs from a reference's.

Making a tensor an output changes what is fused, so asking for all of them at once could hide the fault. Each probe
therefore compiles the model as far as one tensor, which leaves everything before that as it was, and the probes
bisect the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import onnx

from ...api.compilation import Compilation
from ...api.summary import kernels_in
from ...compiler.frontend.contents import nodes_within
from ...compiler.frontend.ordering import describe, names_read, schedule
from ...runtime.errors import Error
from .comparison import Tolerance, compare
from .references import Engine

# A tensor is a suspect if it has at least this share of the error that is being explained. Any less is left for a
# later round, so that rounding in some harmless tensor does not draw the search away.
_SUSPECT_SHARE = 1 / 30
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Cause(StrEnum):
    WRONG = "wrong"  # From the same inputs, the reference gets another result.
    AMPLIFIED = "amplified"  # From our inputs, the reference gets our result.
    FUSION = "fusion"  # It is right once its inputs are outputs too.
    RANDOM = "random"
    VANISHED = "vanished"  # The output is right when it is compiled alone, so no layer can be blamed.


@dataclass(frozen=True)
class Finding:
    """`kernel` has the nodes that are fused with `node`, if the cause is fusion."""

    cause: Cause
    tensor: str
    node: str | None = None
    error: float = 0
    input_error: float = 0
    kernel: list[str] = field(default_factory=list)


class LayerSearch:
    def __init__(
        self,
        compile: Callable[[Sequence[str]], Compilation],
        engine: Engine,
        feeds: Mapping[str, Any],
        tolerance: Tolerance,
        threads: int | None,
        progress: Callable[[str], None],
    ) -> None:
        self._compile, self._engine, self._feeds = compile, engine, feeds
        self._threads, self._progress = threads, progress
        self._tolerance = replace(tolerance, threshold=None)
        self._makers: dict[str, onnx.NodeProto] = {}
        self._errors: dict[str, float | None] = {}

    def find(self, output: str) -> Finding:
        nodes = schedule(self._engine.model.graph.node, [output]).order
        self._makers = {name: node for node in nodes if node.op_type != "Constant" for name in node.output if name}
        if output not in self._makers or (self._error(output) or 0) <= self._tolerance.rtol:
            return Finding(Cause.VANISHED, output)
        findings = []
        suspect: str | None = output
        while suspect:
            tensor = self._bisect(suspect)
            findings.append(self._diagnose(tensor))
            suspects = [name for name in self._inputs(tensor) if (self._error(name) or 0) > self._tolerance.rtol]
            suspect = max(suspects, key=lambda name: self._error(name) or 0, default=None)
        return next((x for x in reversed(findings) if x.cause is not Cause.AMPLIFIED), findings[-1])

    def _inputs(self, tensor: str) -> list[str]:
        return sorted(names_read(self._makers[tensor]) & self._makers.keys())

    def _bisect(self, wrong: str) -> str:
        """A tensor that is a suspect while none of its inputs is. Sets of tensors are sets of bits."""
        bar = max(self._tolerance.rtol, min(self._error(wrong) or 0, 1) * _SUSPECT_SHARE)
        bits = {name: 1 << number for number, name in enumerate(self._makers)}
        sources: dict[str, int] = {}
        for name in self._makers:
            sources[name] = bits[name]
            for operand in self._inputs(name):
                sources[name] |= sources[operand]

        cleared = 0
        while True:
            open_ = sources[wrong] & ~cleared & ~bits[wrong]
            if open_:
                half = open_.bit_count() / 2
                candidates = (name for name in bits if bits[name] & open_)
                probe = min(candidates, key=lambda name: abs((sources[name] & open_).bit_count() - half))
            # An input may have been cleared only by a later tensor that masks its error, as a Relu can.
            elif masked := next((x for x in self._inputs(wrong) if (self._error(x) or 0) > bar), None):
                wrong, cleared = masked, 0
                continue
            else:
                return wrong
            if (error := self._error(probe)) is None:
                cleared |= bits[probe]
            elif error > bar:
                wrong = probe
            else:
                cleared |= sources[probe]

    def _error(self, tensor: str) -> float | None:
        """None if either side cannot give this tensor."""
        if tensor not in self._errors:
            self._progress(f"Looking for the first layer that differs: probe {len(self._errors) + 1}")
            self._errors[tensor] = None
            with suppress(Error):
                expected = self._engine.run([tensor], self._feeds)[tensor]
                self._errors[tensor] = compare(self._run([tensor])[tensor], expected, self._tolerance).severity
        return self._errors[tensor]

    def _run(self, tensors: Sequence[str]) -> dict[str, Any]:
        return self._compile(tensors).model(self._threads).run(self._feeds)

    def _diagnose(self, tensor: str) -> Finding:
        node, inputs, rtol = self._makers[tensor], self._inputs(tensor), self._tolerance.rtol
        input_error = max((self._error(name) or 0 for name in inputs), default=0)
        finding = Finding(Cause.WRONG, tensor, describe(node), self._error(tensor) or 0, input_error)
        is_training = node.op_type == "Dropout" and any(node.input[2:])
        if is_training or any(inner.op_type.startswith(_RANDOM) for inner in nodes_within([node])):
            return replace(finding, cause=Cause.RANDOM)
        if not inputs:
            return finding
        with suppress(Error):
            ours = self._run([tensor, *inputs])
            # Were a mere trace of the error left, that would be rounding, and the fault would still have gone.
            bar = max(rtol, min(finding.error, 1) * _SUSPECT_SHARE)
            if compare(ours[tensor], self._engine.run([tensor], self._feeds)[tensor], self._tolerance).severity <= bar:
                kernels = (x.origins for x in reversed(kernels_in(self._compile([tensor]).graph)))
                kernel = next((origins for origins in kernels if finding.node in origins), ())
                return replace(finding, cause=Cause.FUSION, kernel=list(kernel))
            from_ours = self._engine.run([tensor], {**self._feeds, **{name: ours[name] for name in inputs}})
            if compare(ours[tensor], from_ours[tensor], self._tolerance).severity <= rtol:
                return replace(finding, cause=Cause.AMPLIFIED)
        return finding
