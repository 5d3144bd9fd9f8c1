"""`compile`, for a module, an ExportedProgram or an ONNXProgram."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from onnx import ModelProto

from ...runtime.errors import Error, ModelError
from ...runtime.model import Model
from ...runtime.stream import Stream
from .exporting import checked_model, convert, trace_example
from .weights import Snapshot


def compile_torch(source: Any, example: object, compile_onnx: Callable[[ModelProto], Model]) -> Model:
    if isinstance(source, torch.nn.Module):
        module = getattr(source, "_orig_mod", source)  # Within what `torch.compile` returned.
        model = compile_onnx(checked_model(convert(trace_example(module, example))))
        places = [place for part in module.modules() for place in (part._parameters, part._buffers, part._modules)]
        return WatchedModel(model, module, places)
    if example is not None:
        raise ModelError(f"an {type(source).__name__} has been traced already, so leave out example=")
    is_converted = isinstance(source, torch.onnx.ONNXProgram)
    model = compile_onnx(checked_model(source if is_converted else convert(source)))
    program = source.exported_program if is_converted else source
    return WatchedModel(model, source, [program.state_dict, program.constants]) if program else model


class WatchedModel(Model):
    """Refuses to run once a weight in one of the `places` has changed, for as long as their `owner` lives."""

    def __init__(self, model: Model, owner: object, places: list[Mapping[str, Any]]) -> None:
        super().__init__(model._file, model._threads or None)
        self._model = model
        self._watches = [_Watch(places)]
        weakref.finalize(owner, self._watches.clear)

    def run(self, feeds: Mapping[str, Any], *, out: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        self._require_unchanged()
        return super().run(feeds, out=out)

    def stream(self) -> Stream:
        self._require_unchanged()
        return super().stream()

    def __reduce__(self) -> tuple[Any, ...]:
        restore, arguments, _ = self._model.__reduce__()
        return restore, arguments, {"memory_limit": self.memory_limit}

    def _require_unchanged(self) -> None:
        if not all(watch.is_unchanged() for watch in self._watches):
            raise Error(
                "the weights have changed in PyTorch since this model was compiled; compile it again, "
                "or to go on with the old ones, compile a copy.deepcopy of the module"
            )


class _Watch:
    def __init__(self, places: list[Mapping[str, Any]]) -> None:
        self._places = [place for place in places if place]
        self._members = self._current()  # Kept, so that nothing else can take the identity of one.
        self._identities = list(map(id, self._members))
        self._tensors = [x for x in self._members if isinstance(x, torch.Tensor)]
        self._snapshot = Snapshot(self._tensors)

    def _current(self) -> list[Any]:
        return [member for place in self._places for member in place.values()]

    def is_unchanged(self) -> bool:
        return list(map(id, self._current())) == self._identities and self._snapshot.matches(self._tensors)
