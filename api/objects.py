"""Compiles a model to files that need no runtime."""

from __future__ import annotations

from ..targets.bare.objects import BareModel, compile_bare
from ..targets.bare.systems import SYSTEMS, System
from ..targets.wasm.module import compile_module
from .compilation import Compilation


def compile_object(compilation: Compilation, prefix: str, system: System = SYSTEMS["linux"]) -> BareModel:
    graph, signature, ranges = compilation.graph, compilation.signature, compilation.ranges
    return compile_bare(graph, signature, ranges, compilation.target, prefix, system)


def compile_web_module(compilation: Compilation, name: str) -> dict[str, bytes | memoryview]:
    return compile_module(compilation.graph, compilation.signature, compilation.ranges, compilation.target, name)
