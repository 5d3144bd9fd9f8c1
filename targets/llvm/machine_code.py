"""From LLVM IR to machine code. The only file that calls LLVM."""

from __future__ import annotations

import os
import re
import tempfile
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from .architectures import ARCHITECTURES, Architecture


@dataclass(frozen=True)
class Processor:
    """As LLVM names it. An image's triple is always ELF: it belongs to a CPU, not to an operating system."""

    triple: str
    name: str
    features: str = ""

    @property
    def architecture_name(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.architecture_name]


def with_attributes(source: str, attributes: str) -> str:
    """For every function. They join the module's one group, since a second definition would replace it."""
    return source.replace("\nattributes #0 = {", f"\nattributes #0 = {{ {attributes}")


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # This pass of 32-bit Arm can fold the wrong offset into a load of several registers (LLVM 22).
    llvm.set_option("tensorkiln", "-arm-load-store-opt=false")


def _optimised(source: str, processor: Processor) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    _initialise()
    addressing = "pic" if processor.architecture.relocations else "static"
    machine = llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, reloc=addressing, codemodel="small"
    )
    header = f'target triple = "{processor.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    source += processor.architecture.helpers(source)
    module = llvm.parse_assembly(header + source, llvm.create_context())
    module.verify()
    # Loops come tiled, unrolled, vectorised and hoisted, so there is little left to do.
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return machine, module


def compile_object(source: str, processor: Processor) -> bytes:
    machine, module = _optimised(source, processor)
    return bytes(machine.emit_object(module))


def compile_assembly(source: str, processor: Processor) -> str:
    machine, module = _optimised(source, processor)
    return str(machine.emit_assembly(module))


def compile_with_frames(source: str, processor: Processor) -> tuple[bytes, dict[str, int]]:
    """Also the bytes of stack that each function takes, which LLVM tells only by a warning on standard error."""
    machine, module = _optimised(with_attributes(source, '"warn-stack-size"="0"'), processor)
    with tempfile.TemporaryFile() as warnings:
        standard_error = os.dup(2)
        os.dup2(warnings.fileno(), 2)
        try:
            code = bytes(machine.emit_object(module))
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        warnings.seek(0)
        sizes = re.findall(rb"stack frame size \((\d+)\) exceeds limit \(0\) in function '(.+)'", warnings.read())
    assert sizes, "LLVM reported no stack frame"
    return code, {name.decode(): int(size) for size, name in sizes}
