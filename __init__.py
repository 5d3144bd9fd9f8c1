"""Tensorkiln compiles ONNX models to native code. These names are public; everything below them is internal."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.compiling import compile
    from .api.extending import operator, opset
    from .integrations import backend
    from .integrations.generation.generating import generate
    from .integrations.onnxruntime.inference import InferenceSession
    from .runtime.errors import Error
    from .runtime.model import Model, load
    from .runtime.stream import Stream
    from .tools.quantizing.quantizer import quantize

__all__ = [
    "Error",
    "InferenceSession",
    "Model",
    "Stream",
    "backend",
    "compile",
    "generate",
    "load",
    "operator",
    "opset",
    "quantize",
]

# A wheel has `onnxruntime.py` and `dask.py` beside this file. In a checkout they would hide the real packages from
# any Python that is started there, so they wait in a folder of their own.
if "__path__" in globals():
    __path__.append(os.path.join(os.path.dirname(__file__), "integrations", "public"))

# Imported on first use, so that running a saved model never loads the compiler.
_HOMES = {
    "Error": ".runtime.errors",
    "Model": ".runtime.model",
    "load": ".runtime.model",
    "Stream": ".runtime.stream",
    "InferenceSession": ".integrations.onnxruntime.inference",
    "compile": ".api.compiling",
    "generate": ".integrations.generation.generating",
    "operator": ".api.extending",
    "opset": ".api.extending",
    "quantize": ".tools.quantizing.quantizer",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "backend":
        return import_module(".integrations.backend", __name__)
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
