"""Compiles a model to an object file, which needs no runtime."""

from __future__ import annotations

from ..targets.bare.objects import BareModel, compile_bare
from .compiling import Compilation


def compile_object(compilation: Compilation, prefix: str) -> BareModel:
    return compile_bare(compilation.graph, compilation.signature, compilation.ranges, compilation.target, prefix)
