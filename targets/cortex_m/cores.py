"""The cores. Each needs its FPU. Some Cortex-M7s have one for float32 only, so no more is asked of any."""

from __future__ import annotations

from dataclasses import replace

from ...compiler.ir.dtypes import DType
from ..cpu.gemm.microkernel import MicroKernel
from ..cpu.gemm.microkernels.cortex_m import DSP, HELIUM
from ..cpu.machines import Machine
from ..llvm.machine_code import Processor
from ..llvm.text import Features

_FEATURES = Features(fma=True, half_conversions=True, few_registers=True, index_type=DType.i32, stack_alignment=8)
# LLVM 22 aborts on some conversions of halves and of fixed point, and gets NaN wrong when it compares vectors.
_WITH_HELIUM = replace(_FEATURES, half_conversions=False, fixed_point_conversions=False, float_vector_comparisons=False)


def _core(processor: Processor, examples: str, vector_bytes: int, microkernels: tuple[MicroKernel, ...]) -> Machine:
    features = _FEATURES if vector_bytes == 4 else _WITH_HELIUM
    return Machine(
        name=processor.name, examples=examples, cpu=None, processor=processor, features=features,
        vector_bytes=vector_bytes, cache_bytes=0, microkernels=microkernels,
    )  # fmt: skip


CORES = {
    core.name: core
    for core in (
        _core(Processor("thumbv7em-unknown-none-eabihf", "cortex-m4"), "STM32F4, nRF52, as an object", 4, DSP),
        _core(
            Processor("thumbv7em-unknown-none-eabihf", "cortex-m7", "-fp64"), "STM32H7, i.MX RT, as an object", 4, DSP
        ),
        _core(
            Processor("thumbv8.1m.main-unknown-none-eabihf", "cortex-m55"), "Helium: STM32N6, as an object", 16, HELIUM
        ),
    )
}


def has_vectors(machine: Machine) -> bool:
    return machine.lanes(DType.f32) > 1
