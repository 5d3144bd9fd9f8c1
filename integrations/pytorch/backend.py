"""AOTAutograd makes a pure function of each graph that Dynamo captures, and itself sees to mutations and aliases.

That function is exported and compiled at its first call, when its weights are at hand.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import _disable_current_modes

from ...api.compiling import compile
from ...api.pytorch.exporting import convert, separate, trace
from ...api.pytorch.sizes import Assumptions
from ...api.pytorch.weights import Snapshot
from ...runtime.errors import Error, ModelError
from ...tools.wording import listed
from .functions import Function, as_real, replace_views
from .fused_layers import DECOMPOSITIONS

_OPTIONS = ("precision", "threads", "favor", "cache")
# A graph is compiled for so many sets of weights, as when layers share it. Then its weights become inputs.
_MOST_PACKINGS = 64
# They do so too if they change so often, each time within so many calls of being packed.
_MOST_WASTED, _LEAST_CALLS = 2, 8


def backend(
    graph: torch.fx.GraphModule, example: Sequence[Any], options: Mapping[str, Any] | None = None, mode: object = None
) -> Any:
    """The modes are Inductor's, and change nothing here."""
    if unknown := [name for name in options or {} if name not in _OPTIONS]:
        raise Error(f"the backend has no option {unknown[0]!r}; it has {listed(_OPTIONS)}")
    for_inference = functools.partial(_for_inference, options=options or {})
    compiler = aot_autograd(fw_compiler=_for_training, inference_compiler=for_inference, decompositions=DECOMPOSITIONS)
    return compiler(graph, example)


def _for_training(graph: torch.fx.GraphModule, example: Sequence[Any]) -> Any:
    def refuse(arguments: list[Any]) -> Any:
        raise Error(
            "this call needs gradients, and Tensorkiln only runs inference; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )

    return _boxed(refuse)


def _for_inference(graph: torch.fx.GraphModule, example: Sequence[Any], options: Mapping[str, Any]) -> Any:
    facts = torch._guards.TracingContext.get().fw_metadata
    unchanging = sorted({*facts.static_input_indices} - {*facts.mutated_inp_runtime_indices})
    weights = [place for place in unchanging if isinstance(example[place], torch.Tensor)]
    defaults = {"precision": torch.get_float32_matmul_precision(), "threads": torch.get_num_threads()}
    replace_views(graph)
    return _boxed(_Graph(graph, weights, {**defaults, **options}))


def _boxed(function: Any) -> Any:
    """Tells AOTAutograd that it takes its arguments as one list."""
    function._boxed_call = True
    return function


class _Graph:
    """`weights` are the places of the arguments that are compiled as constants."""

    def __init__(self, graph: torch.fx.GraphModule, weights: list[int], options: Mapping[str, Any]) -> None:
        self._graph = graph
        self._weights = weights
        self._options = options
        self._packings: dict[tuple[int, ...], _Packing] = {}
        self._wasted = 0
        self._is_new = True
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        # AOTAutograd watches the operators of a first call, which tracing cannot bear.
        with self._lock, _disable_current_modes() if self._is_new else contextlib.nullcontext():
            self._is_new = False
            packing = self._packing(arguments)
            inputs = [arguments[place] for place in packing.function.inputs]
            compiled = packing.compiled_for(inputs)
        return compiled(inputs)

    def _packing(self, arguments: Sequence[Any]) -> _Packing:
        weights = [arguments[place] for place in self._weights]
        key = tuple(map(id, weights))
        if (packing := self._packings.get(key)) and packing.snapshot.matches(weights):
            return packing
        if packing and packing.calls < _LEAST_CALLS:
            self._wasted += 1
        if self._wasted == _MOST_WASTED or len(self._packings) == _MOST_PACKINGS:
            self._packings.clear()
            self._weights = []
            key = ()
        self._packings[key] = _Packing(self._graph, {place: arguments[place] for place in self._weights}, self._options)
        return self._packings[key]


class _Packing:
    """The compilations for one set of weights. There may be several, if exporting assumes more than Dynamo did."""

    def __init__(self, graph: torch.fx.GraphModule, weights: Mapping[int, Any], options: Mapping[str, Any]) -> None:
        self.function = Function(graph, weights)
        self.snapshot = Snapshot(list(weights.values()))
        self.calls = 0
        self._options = options
        self._compilations: list[_Compiled] = []
        self._by_sizes: dict[tuple[Any, ...], _Compiled] = {}

    def compiled_for(self, inputs: Sequence[Any]) -> _Compiled:
        self.calls += 1
        sizes = tuple(getattr(x, "shape", x) for x in inputs)
        if sizes not in self._by_sizes:
            compiled = next((x for x in self._compilations if x.assumptions.hold_for(inputs)), None)
            if compiled is None:
                compiled = _Compiled(self.function, inputs, self._options)
                self._compilations.append(compiled)
            self._by_sizes[sizes] = compiled
        return self._by_sizes[sizes]


class _Compiled:
    def __init__(self, function: Function, inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        tensors = (x for x in (*inputs, *function.buffers()) if isinstance(x, torch.Tensor))
        if device := next((x.device for x in tensors if not x.is_cpu), None):
            raise ModelError(f"the backend takes tensors on the CPU, not on {device}; use tensorkiln.compile(module)")
        converted = convert(trace(function, separate(tuple(inputs)), {}, function.open_sizes()))
        self.assumptions = Assumptions.of(converted.exported_program)
        self._results = function.results
        self._names = [value.name for value in converted.model.graph.inputs]
        self._model = compile(converted.model_proto, **options)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        arrays = iter(self._model.run(dict(zip(self._names, map(as_real, inputs), strict=True))).values())
        return [result.unpacked(arrays) for result in self._results]
