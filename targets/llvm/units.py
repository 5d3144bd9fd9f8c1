"""Each kernel as an LLVM module of its own, which is named by its text."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llvmlite.binding import ffi

from ...compiler.kernel.ir import Kernel
from .functions import ENTRY, Namer, define_entry, define_kernel, parameter_types
from .text import Features, Module

# In lines. Instruction selection and register allocation take time for the square of a function's length.
_MAX_OPTIMISED_HOST = 3000
_UNNAMED = "kernel.unnamed"

if hasattr(os, "register_at_fork"):
    # A child would find LLVM locked for ever, by a thread that it does not have.
    _llvm_lock = ffi.lib._lock._lock
    os.register_at_fork(
        before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock._at_fork_reinit
    )


@dataclass(frozen=True)
class Unit:
    """It defines the function `name`, and declares those of the kernels that it launches."""

    name: str
    source: str


def kernel_unit(kernel: Kernel, features: Features, name_of: Namer) -> Unit:
    source = _source(kernel, features, name_of, partial(define_kernel, name=_UNNAMED, linkage="hidden"))
    name = f"{kernel.name}.{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    return Unit(name, source.replace(_UNNAMED, name))


def entry_unit(entry: Kernel, features: Features, name_of: Namer) -> Unit:
    return Unit(ENTRY, _source(entry, features, name_of, define_entry))


def _source(kernel: Kernel, features: Features, name_of: Namer, define: Callable[[Module, Kernel, Namer], None]) -> str:
    module = Module(features)
    names: dict[Kernel, str] = {}

    def declared(callee: Kernel) -> str:
        if callee not in names:
            names[callee] = name_of(callee)
            module.declare(f"hidden void @{names[callee]}({', '.join(['ptr', *parameter_types(callee).values()])}) #0")
        return names[callee]

    define(module, kernel, declared)
    # A host program only sizes buffers and launches kernels, so it loses little if LLVM leaves it as it is.
    if names and module.functions[-1].count("\n") > _MAX_OPTIMISED_HOST:
        module.functions[-1] = module.functions[-1].replace(" #0 {", " optnone #0 {", 1)
    return str(module)
