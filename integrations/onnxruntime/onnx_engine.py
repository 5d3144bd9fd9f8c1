"""Compiles a session's ONNX model: at once, and again for feeds that only an interpreter takes as they come."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...api.compiling import compile
from ...api.origin import Origin
from ...api.recompiling import CompiledModel
from ...api.remembering import remembered
from ...runtime.errors import Error
from ...runtime.files import FilePath
from ...runtime.forking import holding_forks
from ...runtime.model import Model
from . import environment, gpu
from .description import Declarations, Extent, node_arg, refined
from .errors import CompileFailure, EPFail, NotAModel
from .options import FOLDER_ENTRY, SessionOptions
from .providers import CPU, CUDA, Request
from .values import OrtValue

if TYPE_CHECKING:
    from ...compiler.frontend.reading import Source

# The rank of each input that is fed though it has an initializer, or that has no declared rank.
_Variant = frozenset[tuple[str, int]]
_PLAIN: _Variant = frozenset()


class OnnxEngine:
    def __init__(self, source: FilePath | bytes, options: SessionOptions) -> None:
        self._precision = environment.precision_for(options)
        try:
            declared = remembered(_declarations, source)
        except Error as error:
            raise NotAModel(*error.args) from None
        self.overridable = declared.overridable
        self.outputs = declared.outputs
        self.metadata = declared.metadata
        self._unranked = declared.unranked
        self._default_ranks = {x.name: len(x.shape) for x in self.overridable}
        self._deciding = self._unranked | self._default_ranks.keys()
        self._waits_for_feeds = any(x.name in self._unranked for x in declared.inputs)
        # Held only until the first compilation.
        self._source: Source | None = source
        pinned = self._apply(options, source) if self._waits_for_feeds or _concern_the_model(options) else {}
        self._shapes = {x.name: pinned[x.name] for x in declared.inputs if x.name in pinned}
        self.inputs = [refined(x, self._shapes.get(x.name, ())) for x in declared.inputs]
        self._origin: Origin | None = None
        self._threads = environment.threads_for(options)
        self.provider = self._target = ""
        self._models: dict[_Variant, Model] = {}
        self._lock = threading.Lock()

    def _apply(self, options: SessionOptions, source: FilePath | bytes) -> dict[str, list[Extent]]:
        """What takes the parsed model, and so the compiler. Returns the shapes that the options pin."""
        with holding_forks():
            from ...compiler.frontend.importer import check_operators
            from ...compiler.frontend.reading import read_model
            from . import onnx_source
        try:
            model, _ = read_model(source)
        except Error as error:
            raise NotAModel(*error.args) from None
        pinned = onnx_source.pinned_dims(model, options)
        try:
            if self._waits_for_feeds:
                check_operators(model)
            self._source = onnx_source.with_weights(source, model, options)
            if options.optimized_model_filepath:
                onnx_source.save_as_optimised(self._source, options.optimized_model_filepath)
        except Error as error:
            raise CompileFailure(*error.args) from None
        return pinned

    def place(self, request: Request | None) -> None:
        if request is None or request.order[0] == CPU:
            return self._move(CPU, "host")
        try:
            self._move(CUDA, _cuda_target(request))
        except Error as error:
            if CPU not in request.order:
                raise EPFail(f"cannot use CUDA: {error}. To fall back, list {CPU} after it") from None
            self._move(CPU, "host")
            if gpu.is_offered():
                warnings.warn(f"the model runs on the CPU and not on the GPU: {error}", stacklevel=4)

    def model_for(self, feeds: Mapping[str, Any]) -> Model:
        if not self._deciding:
            return self._models[_PLAIN]
        variant = frozenset((name, self._rank(name, x)) for name, x in feeds.items() if name in self._deciding)
        if (model := self._models.get(variant)) is None:
            with self._lock:
                model = self._models[variant] = self._models.get(variant) or self._compile(variant, self._target)
        return model

    def _rank(self, name: str, feed: Any) -> int:
        if name not in self._unranked:
            return self._default_ranks[name]
        return len(feed.shape()) if isinstance(feed, OrtValue) else np.ndim(feed)

    def _move(self, provider: str, target: str) -> None:
        with self._lock:
            if target == self._target:
                return
            if self._waits_for_feeds:
                if self._origin is None:  # The file may be gone by the first run.
                    from ...compiler.frontend.reading import bundled

                    self._origin, self._source = Origin.of(bundled(self._current_source())), None
                self._models = {}
            else:
                model = self._compile(_PLAIN, target)
                self._models = {_PLAIN: model}
                inferred = map(node_arg, model._signature.outputs)
                pairs = zip(self.outputs, inferred, strict=True)
                self.outputs = [replace(refined(old, new.shape), type=new.type) for old, new in pairs]
            self.provider, self._target = provider, target

    def _compile(self, variant: _Variant, target: str) -> Model:
        shapes = {name: [None] * rank for name, rank in sorted(variant)} | self._shapes
        try:
            model = compile(
                self._current_source(),
                target=target,
                shapes=shapes or None,
                threads=self._threads,
                precision=self._precision,
            )
            environment.start(model)
        except Error as error:
            raise CompileFailure(*error.args) from None
        if self._origin is None and isinstance(model, CompiledModel):
            self._origin, self._source = model._origin, None
        return model

    def _current_source(self) -> Source:
        if self._source is not None:
            return self._source
        if self._origin is None or (source := self._origin.source()) is None:
            raise CompileFailure("the model has to be compiled again, but its file has changed; make a new session")
        return source


def _declarations(source: FilePath | bytes) -> Declarations:
    with holding_forks():
        from ...compiler.frontend.reading import read_model
        from .onnx_source import declarations_of
    return declarations_of(read_model(source)[0])


def _concern_the_model(options: SessionOptions) -> bool:
    pins = options._sizes_by_name or options._sizes_by_denotation
    weights = options._initializers or options._files or options._entries.get(FOLDER_ENTRY)
    return bool(pins or weights or options.optimized_model_filepath)


def _cuda_target(request: Request) -> str:
    from ...targets.cuda.gpus import GPUS

    if obstacle := request.cuda_obstacle:
        raise EPFail(obstacle)
    own = gpu.architecture() or 0
    if not (suitable := [number for number in GPUS if number <= own]):
        raise EPFail(f"the GPU is an sm_{own}, and the oldest that is supported is sm_{min(GPUS)}")
    tf32 = request.cuda_options.get("use_tf32", "0").lower() in ("1", "true") and own >= 80
    return f"cuda:sm_{max(suitable)}" + ",tf32" * tf32
