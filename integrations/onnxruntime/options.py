"""The options of a session and of a run. Those that only tune ONNX Runtime are kept, and have no effect."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np

from ...runtime.stopping import Stop
from .errors import BadType, BadValue, Misuse, Unsupported
from .providers import CPU, CUDA

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"

GraphOptimizationLevel = IntEnum(
    "GraphOptimizationLevel",
    {
        "ORT_DISABLE_ALL": 0,
        "ORT_ENABLE_BASIC": 1,
        "ORT_ENABLE_EXTENDED": 2,
        "ORT_ENABLE_LAYOUT": 3,
        "ORT_ENABLE_ALL": 99,
    },
)
ExecutionMode = IntEnum("ExecutionMode", {"ORT_SEQUENTIAL": 0, "ORT_PARALLEL": 1})
ExecutionOrder = IntEnum("ExecutionOrder", {"DEFAULT": 0, "PRIORITY_BASED": 1, "MEMORY_EFFICIENT": 2})
OrtExecutionProviderDevicePolicy = IntEnum(
    "OrtExecutionProviderDevicePolicy",
    "DEFAULT PREFER_CPU PREFER_NPU PREFER_GPU MAX_PERFORMANCE MAX_EFFICIENCY MIN_OVERALL_POWER",
    start=0,
)


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise Misuse(f"these {type(self).__name__} have no entry {key!r}; add it first")
        return self._entries[key]


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False

    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict)
    _must_replace: set[str] = field(default_factory=set)
    _files: dict[str, memoryview] = field(default_factory=dict)
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    _is_cancelled: bool = False

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: Any, /) -> None:
        """A model is compiled with `value` in place of its initializer of this name, if it has one."""
        self._initializers[name] = np.asarray(value, order="C")

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any], /) -> None:
        if len(names) != len(values):
            raise BadValue(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._must_replace.update(names)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise BadValue("each external file needs a name, a buffer and a length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        wants_gpu = policy in (policy.PREFER_GPU, policy.MAX_PERFORMANCE)
        self._providers = [(name, {}) for name in ([CUDA, CPU] if wants_gpu else [CPU])]

    def set_load_cancellation_flag(self, value: bool, /) -> None:
        """It is read before and after the compilation, which it does not interrupt."""
        self._is_cancelled = value

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise Unsupported(f"cannot use the operators in {path!r}; define them with tensorkiln.operator")


def adopted(options: object) -> SessionOptions:
    """Of ONNX Runtime's own options only the attributes can be read."""
    if isinstance(options, SessionOptions | None):
        return options or SessionOptions()
    if not hasattr(options, "intra_op_num_threads"):
        raise BadType(f"sess_options must be SessionOptions, not a {type(options).__name__}; pass providers by keyword")
    remedy = "use the SessionOptions of tensorkiln.onnxruntime"
    warnings.warn(f"what the add_ methods put in these options cannot be read, and is lost; {remedy}", stacklevel=3)
    names = (x.name for x in fields(SessionOptions) if hasattr(options, x.name))
    return SessionOptions(**{name: getattr(options, name) for name in names})


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    _stop: Stop = field(default_factory=Stop)

    @property
    def terminate(self) -> bool:
        """While it is set, a run that has these options fails as it starts, or at the next trip of a loop."""
        return bool(self._stop)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._stop.set()
        else:
            self._stop.clear()

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object, /) -> NoReturn:
        raise Unsupported("LoRA adapters are not supported; feed the adapter's arrays as inputs")
