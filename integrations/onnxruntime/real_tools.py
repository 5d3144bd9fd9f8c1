"""Lends the quantizers of an installed ONNX Runtime their own native functions, which `install()` would hide."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_EXTENSION = "onnxruntime_pybind11_state"


def quantizing_functions(folders: tuple[str, ...]) -> Callable[[str], Any]:
    """A module's `__getattr__`. The library in `folders` is loaded only when one of them is called."""

    def find(name: str) -> Any:
        if not name.startswith("quantize_"):
            raise AttributeError(f"Tensorkiln's stand-in for ONNX Runtime has no {name!r}")
        return lambda *arguments, **keywords: getattr(_extension(folders), name)(*arguments, **keywords)

    return find


@functools.cache
def _extension(folders: tuple[str, ...]) -> ModuleType:
    spec = PathFinder.find_spec(_EXTENSION, [str(Path(folder, "capi")) for folder in folders])
    if spec is None or spec.loader is None:
        raise ImportError("this function is part of ONNX Runtime's quantizer; install onnxruntime to have it")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
