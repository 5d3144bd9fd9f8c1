"""Tensorkiln compiles ONNX models to native code. These names are public; everything below them is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import backend
    from .api.compiling import compile
    from .api.extending import operator, opset
    from .runtime.errors import Error
    from .runtime.model import Model, load

__all__ = ["Error", "Model", "backend", "compile", "load", "operator", "opset"]

# Imported on first use, so that running a saved model never loads the compiler.
_HOMES = {
    "Error": ".runtime.errors",
    "Model": ".runtime.model",
    "load": ".runtime.model",
    "compile": ".api.compiling",
    "operator": ".api.extending",
    "opset": ".api.extending",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "backend":
        return import_module(".api.backend", __name__)
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
