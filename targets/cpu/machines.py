"""The CPUs that can be compiled for. A description changes how fast the code runs, never what it computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...runtime import _native
from ...runtime.errors import Error
from ...runtime.format import Cpu
from ...runtime.precision import Precision
from ..llvm.machine_code import Processor
from ..llvm.text import Features
from .gemm.microkernel import MicroKernel
from .gemm.microkernels import mmla, neon, x86
from .gemm.microkernels.vpmaddubsw import VPMADDUBSW, VPMADDUBSW_OF_FIELDS, VPMADDUBSW_OF_NIBBLES
from .gemm.schedule import Core

_KB = 1024
# The runtime gives all of Apple's cores this number.
_APPLE_PART = 0x6100
_ARM_FEATURES = Features(fma=True, half_conversions=True)


@dataclass(frozen=True, kw_only=True)
class Machine(Core):
    """`cpu` is None where the runtime does not run. `part` is the number of the Arm core that the code is tuned for."""

    name: str
    examples: str
    cpu: Cpu | None
    processor: Processor
    features: Features
    part: int = 0

    @property
    def runs_here(self) -> bool:
        return self.cpu is not None and _native.cpu_runs(self.cpu)

    @property
    def is_tuned_for_here(self) -> bool:
        return self.part != 0 and self.part == _native.this_cpu() >> 16

    def at(self, precision: Precision) -> Machine:
        """Only medium precision asks a CPU for bfloat16."""
        if precision is Precision.MEDIUM and self.cpu is Cpu.AARCH64_I8MM:
            return _with_bfloat16(self, Cpu.AARCH64_BF16, "bf16", mmla.BFMMLA)
        if precision is Precision.MEDIUM and self is _ZEN4:
            return _with_bfloat16(self, Cpu.ZEN4, "avx512bf16", x86.VDPBF16PS)
        return self


def _x86(
    name: str, examples: str, cpu: Cpu, vector_bytes: int, cache_bytes: int, microkernels: tuple[MicroKernel, ...]
) -> Machine:
    # Without the second, each division of an index has a copy for 32-bit operands.
    processor = Processor("x86_64-unknown-linux-gnu", name, "-prefer-256-bit,-idivq-to-divl")
    has_avx2 = cpu >= Cpu.X86_64_V3
    features = Features(fma=has_avx2, half_conversions=has_avx2, narrowing_stores=vector_bytes == 64)
    return Machine(
        name=name, examples=examples, cpu=cpu, processor=processor, features=features,
        vector_bytes=vector_bytes, cache_bytes=cache_bytes, microkernels=microkernels,
    )  # fmt: skip


def _with_vnni(plain: Machine, examples: str, cpu: Cpu, extension: str) -> Machine:
    # Without the last, LLVM splits `vpdpwssd` into two instructions.
    processor = replace(plain.processor, features=f"{plain.processor.features},+{extension},+fast-dpwssd")
    named = replace(plain, name=f"{plain.name}-vnni", examples=examples, cpu=cpu)
    return replace(named, processor=processor, microkernels=x86.vnni(plain.microkernels[0].tiles))


def _with_bfloat16(plain: Machine, cpu: Cpu, extension: str, microkernel: MicroKernel) -> Machine:
    processor = replace(plain.processor, features=f"{plain.processor.features},+{extension}")
    features = replace(plain.features, bfloat_rounding=True)
    return replace(
        plain, cpu=cpu, processor=processor, features=features, microkernels=(*plain.microkernels, microkernel)
    )


# What LLVM calls each level's extensions, and the micro-kernels that they add.
_ARM_LEVELS: dict[Cpu, tuple[str, tuple[MicroKernel, ...]]] = {
    Cpu.AARCH64: ("", ()),
    Cpu.AARCH64_DOTPROD: (",+dotprod,+fullfp16", (neon.SDOT, neon.FMLA_OF_HALVES)),
    Cpu.AARCH64_I8MM: (",+dotprod,+fullfp16,+i8mm", (mmla.USMMLA, neon.SDOT, neon.FMLA_OF_HALVES)),
}


def _aarch64(name: str, examples: str, cpu: Cpu, cache_bytes: int, part: int = 0) -> Machine:
    """LLVM is not told the name, which would allow instructions that the runtime does not look for, SVE among them."""
    extensions, microkernels = _ARM_LEVELS[cpu]
    processor = Processor("aarch64-unknown-linux-gnu", "generic", f"+neon,+reserve-x18{extensions}")
    return Machine(
        name=name, examples=examples, cpu=cpu, processor=processor, features=_ARM_FEATURES, part=part,
        vector_bytes=16, cache_bytes=cache_bytes, microkernels=(*neon.AARCH64, *microkernels),
    )  # fmt: skip


_ARMV7 = Machine(
    name="armv7",
    examples="32-bit Arm with NEON and VFPv4: Raspberry Pi 2 and later",
    cpu=Cpu.ARMV7,
    # The default scheduler finishes one sum of a tile after another, and spills the operands of the rest.
    processor=Processor("armv7a-unknown-linux-gnueabihf", "generic", "+neon,+vfp4,+use-misched"),
    features=_ARM_FEATURES,
    vector_bytes=16,
    cache_bytes=128 * _KB,
    microkernels=neon.ARMV7,
)
_V4 = _x86("x86-64-v4", "AVX-512: Xeon since Skylake", Cpu.X86_64_V4, 64, 1024 * _KB, x86.baseline(x86.AVX512_TILES))
_V3 = _x86(
    "x86-64-v3", "AVX2 and FMA: Intel since Haswell, AMD Zen", Cpu.X86_64_V3, 32, 512 * _KB,
    (*x86.baseline(x86.AVX2_TILES), VPMADDUBSW, VPMADDUBSW_OF_NIBBLES, VPMADDUBSW_OF_FIELDS),
)  # fmt: skip
_V2 = _x86(
    "x86-64-v2", "SSE4.2: Intel since Nehalem, Atom, Celeron", Cpu.X86_64_V2, 16, 256 * _KB, x86.baseline(x86.SSE_TILES)
)
_V4_VNNI = _with_vnni(_V4, "Xeon since Cascade Lake, AMD since Zen 4", Cpu.X86_64_V4_VNNI, "avx512vnni")
# Intel's cores have `vdpbf16ps` too, but it is slower there than float32.
_ZEN4 = replace(_V4_VNNI, name="znver4", examples="AMD since Zen 4, with bfloat16 at medium precision")

# The best first: a CPU takes the first that it can run, unless another is tuned for its very core.
MACHINES = {
    machine.name: machine
    for machine in (
        _ZEN4,
        _V4_VNNI,
        _V4,
        _with_vnni(_V3, "Intel Core since Alder Lake", Cpu.X86_64_V3_VNNI, "avxvnni"),
        _V3,
        _V2,
        _aarch64("neoverse-v1", "Graviton 3 and later", Cpu.AARCH64_I8MM, 1024 * _KB, 0xD40),
        _aarch64("apple-m2", "Macs since M2", Cpu.AARCH64_I8MM, 2048 * _KB, _APPLE_PART),
        _aarch64("neoverse-n1", "Graviton 2, Ampere Altra", Cpu.AARCH64_DOTPROD, 1024 * _KB, 0xD0C),
        _aarch64("cortex-a76", "Raspberry Pi 5, RK3588", Cpu.AARCH64_DOTPROD, 512 * _KB, 0xD0B),
        _aarch64("apple-m1", "Macs with M1", Cpu.AARCH64_DOTPROD, 2048 * _KB, _APPLE_PART),
        _aarch64("aarch64", "Any 64-bit Arm", Cpu.AARCH64, 512 * _KB),
        _aarch64("cortex-a72", "Raspberry Pi 4", Cpu.AARCH64, 256 * _KB, 0xD08),
        _aarch64("cortex-a53", "Raspberry Pi 3 and Zero 2", Cpu.AARCH64, 128 * _KB, 0xD03),
        _ARMV7,
    )
}


def find_machine(name: object, precision: Precision = Precision.HIGHEST) -> Machine:
    if name == "host":
        # Without bfloat16, the first is just another name for the second.
        machines = (machine.at(precision) for machine in MACHINES.values() if machine.at(precision) is not _ZEN4)
        runnable = [machine for machine in machines if machine.runs_here]
        if not runnable:
            raise Error(f"this CPU is older than every target; compile for another with one of {', '.join(MACHINES)}")
        return next((machine for machine in runnable if machine.is_tuned_for_here), runnable[0])
    if not isinstance(name, str) or name not in MACHINES:
        raise Error(f"unknown target {name!r}; choose one of host, {', '.join(MACHINES)}")
    return MACHINES[name].at(precision)


def find_machines(names: Sequence[object], precision: Precision) -> list[Machine]:
    """The best first, whatever their order."""
    chosen = {machine.name: machine for machine in (find_machine(name, precision) for name in names)}
    if not chosen:
        raise Error(f"the list of targets is empty; choose from host, {', '.join(MACHINES)}")
    return [chosen[name] for name in MACHINES if name in chosen]
