"""`InferenceSession`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...runtime.dlpack import GpuArray
from ...runtime.errors import Error
from ...runtime.files import FilePath
from .binding import IOBinding
from .description import ModelMetadata, NodeArg
from .engine import open_engine
from .errors import BadType, BadValue, InvalidArgument, ModelLoadCanceled, RunFailure
from .options import RunOptions, SessionOptions, adopted
from .providers import CPU, CUDA, Providers, read_providers
from .trace import Trace
from .values import OrtValue

_NO_FALLBACK = "session.disable_cpu_ep_fallback"


class InferenceSession:
    """A model behind ONNX Runtime's interface: an ONNX model as a path or as bytes, or the path of a .kiln.

    Any number of threads may run it at once. The other keyword arguments tune ONNX Runtime, and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: FilePath | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise BadType(f"expected a path or bytes, not {type(path_or_bytes).__name__}")
        # Libraries read these two of ONNX Runtime's private names, and the two that `_place` sets.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = options = adopted(sess_options)

        self._trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        self._check_cancellation()
        self._engine = open_engine(path_or_bytes, options)
        self._place(providers or options._providers, provider_options if providers else None)
        self._check_cancellation()
        self._types = {arg.name: arg.type for arg in self._engine.outputs}
        if self._trace:
            self._trace.add("session_initialization", self._trace.start_ns)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or all of them."""
        names = self._checked(output_names) if output_names else self._types
        outputs = self._execute(input_feed, run_options)
        results = [outputs[name] for name in names]
        if self._on_gpu:
            return [OrtValue(x).numpy() if isinstance(x, GpuArray) else x for x in results]
        return results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = output_names or list(self._types)
        results = self.run(names, input_dict_ort_values, run_options)
        return [self._value(name, result) for name, result in zip(names, results, strict=True)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, "")`, or `([], user_data, error)`."""
        self._check_presence(feeds := dict(input_feed))

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # The caller waits for the callback, whatever happens.
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        threading.Thread(target=work, name="tensorkiln-run").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise BadValue("this IOBinding belongs to another session; make one with io_binding()")
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._engine.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._engine.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The first run that feeds a new set of them compiles the model again."""
        return list(self._engine.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self._engine.metadata
        return replace(metadata, custom_metadata_map=dict(metadata.custom_metadata_map))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The first is the one that runs the model."""
        return [CUDA, CPU] if self._on_gpu else [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {"device_id": "0"} | self._cuda_options if name == CUDA else {} for name in self.get_providers()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        self._place(providers, provider_options)

    def end_profiling(self) -> str:
        """Writes the trace that `enable_profiling` asked for, and gives its path."""
        trace, self._trace = self._trace, None
        return trace.save() if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start_ns if self._trace else 0

    def get_tuning_results(self) -> list[Any]:
        return []

    def _nothing_to_set(self, *arguments: object, **keywords: object) -> None:
        """The provider is chosen once, and nothing is tuned or captured under the caller's control."""

    enable_fallback = disable_fallback = _nothing_to_set
    set_tuning_results = set_ep_dynamic_options = release_captured_graph = _nothing_to_set

    def _place(self, providers: Providers | None, options: Sequence[Mapping[Any, Any]] | None) -> None:
        request = read_providers(providers, options)
        if request and request.order[0] == CUDA and self._sess_options._entries.get(_NO_FALLBACK) == "1":
            request = replace(request, order=(CUDA,))
        self._engine.place(request)
        self._on_gpu, self._cuda_options = self._engine.provider == CUDA, request.cuda_options if request else {}
        self._providers = self.get_providers()
        self._provider_options = self.get_provider_options()

    def _execute(
        self, feeds: Mapping[str, Any], options: RunOptions | None, out: dict[str, np.ndarray] | None = None
    ) -> dict[str, Any]:
        try:
            given = feeds.items()
        except AttributeError:
            raise BadType(f"expected a dict from input names to arrays, not {type(feeds).__name__}") from None
        feeds = {name: x._as_feed(self._on_gpu) if type(x) is OrtValue else x for name, x in given if x is not None}
        if options is not None and not isinstance(options, RunOptions):
            raise BadType("run_options must be the RunOptions of tensorkiln.onnxruntime")
        trace = self._trace
        start = time.time_ns() if trace else 0
        try:
            outputs = self._engine.model_for(feeds)._run(feeds, out, options._stop if options else None)
        except Error as error:
            self._check_presence(feeds)
            raise RunFailure(*error.args) from None
        if trace:
            trace.add("model_run", start)
        return outputs

    def _value(self, name: str, output: Any) -> OrtValue:
        return OrtValue(output, self._types[name])

    def _checked(self, names: Sequence[str]) -> Sequence[str]:
        if isinstance(names, str):
            raise BadType(f"output_names must be a list, as in [{names!r}], or None for all")
        for name in names:
            if name not in self._types:
                raise InvalidArgument(f"unknown output {name!r}; the model gives {list(self._types)}")
        return names

    def _check_presence(self, feeds: Mapping[str, Any]) -> None:
        required = (arg.name for arg in self._engine.inputs if not arg.type.startswith("optional"))
        if missing := [name for name in required if name not in feeds]:
            raise BadValue(f"the inputs {missing} are missing from the feeds, which are {list(feeds)}") from None

    def _check_cancellation(self) -> None:
        if self._sess_options._is_cancelled:
            raise ModelLoadCanceled("the session was not made, since its options have the cancellation flag set")
