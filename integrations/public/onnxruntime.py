"""ONNX Runtime's interface: `import tensorkiln.onnxruntime as ort`, or `install()` for code that cannot change."""

from tensorkiln.integrations.onnxruntime import environment, stand_in
from tensorkiln.integrations.onnxruntime.binding import IOBinding
from tensorkiln.integrations.onnxruntime.description import ModelMetadata, NodeArg
from tensorkiln.integrations.onnxruntime.devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from tensorkiln.integrations.onnxruntime.environment import (
    get_build_info,
    get_version_string,
    has_collective_ops,
    set_global_thread_pool_sizes,
    set_seed,
)
from tensorkiln.integrations.onnxruntime.inference import InferenceSession
from tensorkiln.integrations.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from tensorkiln.integrations.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tensorkiln.integrations.onnxruntime.unsupported import (
    AdapterFormat,
    LoraAdapter,
    ModelCompiler,
    SparseTensor,
    register_execution_provider_library,
)
from tensorkiln.integrations.onnxruntime.values import OrtValue, copy_tensors

__all__ = [
    "AdapterFormat",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "LoraAdapter",
    "ModelCompiler",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtExecutionProviderDevicePolicy",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "SparseTensor",
    "__version__",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

__version__ = environment.VERSION
SessionIOBinding = IOBinding
set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = environment.nothing_to_set
enable_telemetry_events = disable_telemetry_events = preload_dlls = environment.nothing_to_set
create_and_register_allocator = create_and_register_allocator_v2 = environment.nothing_to_set


def print_debug_info() -> None:
    print(f"{get_build_info()}\nproviders: {', '.join(get_available_providers())}")


def install() -> None:
    """Makes `import onnxruntime` give this interface for the rest of the process. Call it before those imports."""
    stand_in.take_the_name(_INTERFACE)


_INTERFACE = {name: globals()[name] for name in __all__}
capi = stand_in.register_capi(__name__, _INTERFACE)
