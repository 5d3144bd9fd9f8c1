"""From LLVM IR to machine code. The only file that calls LLVM."""

from __future__ import annotations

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
    tuning: str = ""

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.triple.partition("-")[0]]


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # This pass of 32-bit Arm can fold the wrong offset into a load of several registers (LLVM 22).
    llvm.set_option("tensorkiln", "-arm-load-store-opt=false")


def _optimised(source: str, processor: Processor) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    _initialise()
    machine = llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, reloc="pic", codemodel="small"
    )
    header = f'target triple = "{processor.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    if processor.tuning:
        header += f'attributes #0 = {{ "tune-cpu"="{processor.tuning}" }}\n'
    source += processor.architecture.helpers(source)
    module = llvm.parse_assembly(header + source, llvm.create_context())
    module.verify()
    # Loops come tiled, unrolled, vectorised and hoisted, so there is little left to do.
    passes = llvm.create_new_module_pass_manager()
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
