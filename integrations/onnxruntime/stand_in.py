"""Puts the interface where libraries look for ONNX Runtime: among the modules, and the installed distributions."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .environment import VERSION
from .errors import CAUGHT_BY_APPLICATIONS
from .real_tools import quantizing_functions

_NAME = "onnxruntime"
_NATIVE_MODULES = "_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection"
# They call ONNX Runtime's native library, and not its Python interface.
_BEYOND_REACH = "onnxruntime_genai", "sherpa_onnx"


def _register(name: str, contents: Mapping[str, Any], folders: list[str] | None = None) -> ModuleType:
    """A module, or with `folders` a package."""
    spec = ModuleSpec(name, None, origin=__file__)
    spec.submodule_search_locations, spec.has_location = folders, True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(contents)
    return module


def register_capi(package: str, interface: Mapping[str, Any]) -> ModuleType:
    """`capi`, from whose modules applications import the exceptions and the classes."""
    contents = {**interface, **CAUGHT_BY_APPLICATIONS}
    modules = {name: _register(f"{package}.capi.{name}", contents) for name in _NATIVE_MODULES}
    return _register(f"{package}.capi", modules, [])


def take_the_name(interface: Mapping[str, Any]) -> None:
    present = sys.modules.get(_NAME)
    if getattr(present, "InferenceSession", None) is interface["InferenceSession"]:
        return
    if present is not None:
        advice = "what has imported it keeps it; call install() before those imports"
        warnings.warn(f"onnxruntime is imported already, and {advice}", stacklevel=3)
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    # The tools of a real ONNX Runtime that are plain Python, such as `quantization`, stay within reach.
    real = importlib.util.find_spec(_NAME)
    folders = list(real.submodule_search_locations or []) if real else []
    capi = register_capi(_NAME, {**interface, "__getattr__": quantizing_functions(tuple(folders))})
    _register(_NAME, {**interface, "capi": capi}, folders)
    sys.meta_path.insert(0, _Adviser(has_real_tools=real is not None))
    for name in sys.modules.keys() & _BEYOND_REACH:
        _warn_of(name, stacklevel=4)
    if not any(importlib.metadata.distributions(name=_NAME)):
        sys.meta_path.append(_Finder())


def _warn_of(name: str, stacklevel: int) -> None:
    cause = f"{name} calls ONNX Runtime's native library itself"
    warnings.warn(f"{cause}, so its models do not run in Tensorkiln, despite install()", stacklevel=stacklevel)


class _Adviser:
    """Finds nothing, but speaks up when something is imported that the stand-in cannot serve."""

    def __init__(self, has_real_tools: bool) -> None:
        self._has_real_tools = has_real_tools

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _BEYOND_REACH and PathFinder.find_spec(name):
            _warn_of(name, stacklevel=3)
        if name == f"{_NAME}.transformers" and not self._has_real_tools:
            cause = f"{name}, which Optimum imports, is among ONNX Runtime's own Python tools"
            remedy = "install onnxruntime to have them, and sessions will still run in Tensorkiln"
            raise ModuleNotFoundError(f"{cause}; {remedy}", name=name)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: Tensorkiln's stand-in\n"
        return {"METADATA": metadata, "top_level.txt": _NAME}.get(filename)

    def locate_file(self, path: Any) -> Any:
        raise NotImplementedError("the stand-in has no files")


class _Finder(importlib.metadata.DistributionFinder):
    """Answers `importlib.metadata.version`, by which libraries decide whether ONNX Runtime is there."""

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if context is None or (context.name in (None, _NAME) and context.path == sys.path):
            yield _Distribution()
