"""The CPUs that can be compiled for. A description changes how fast the code runs, never what it computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Dot
from ...runtime import _native
from ...runtime.errors import Error
from ...runtime.format import Cpu
from ..llvm.machine_code import Processor
from ..llvm.text import Features

_KB = 1024
_ARM_FEATURES = Features(fma=True, half_conversions=True, widening_multiply="aarch64.neon.smull")


@dataclass(frozen=True)
class Machine:
    """A matmul keeps `tile_rows` by `tile_vectors` sums in registers. `cache_bytes` is one core's second level.

    `core` is the part number of the Arm core that the code is tuned for, by which the runtime recognises it.
    `byte_dot` is its best way to multiply bytes without widening them.
    """

    name: str
    examples: str
    cpu: Cpu
    processor: Processor
    features: Features
    vector_bytes: int
    tile_rows: int
    tile_vectors: int
    cache_bytes: int
    core: int = 0
    byte_dot: Dot | None = None

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.bytes

    def panel_width(self, dtype: DType) -> int:
        return self.tile_vectors * self.lanes(dtype)

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a multiply-add can take one lane of a register for a factor, in place of a broadcast."""
        return Cpu.AARCH64 <= self.cpu < Cpu.ARMV7

    @property
    def runs_here(self) -> bool:
        return _native.cpu_runs(self.cpu)


def _x86(name: str, examples: str, cpu: Cpu, vector_bytes: int, tile: tuple[int, int], cache_bytes: int) -> Machine:
    # Without the second, each division of an index has a copy for 32-bit operands.
    processor = Processor("x86_64-unknown-linux-gnu", name, "-prefer-256-bit,-idivq-to-divl")
    has_avx2 = cpu >= Cpu.X86_64_V3
    features = Features(fma=has_avx2, half_conversions=has_avx2, narrowing_stores=vector_bytes == 64)
    byte_dot = Dot.SMALL_QUADS if cpu is Cpu.X86_64_V3 else None
    return Machine(name, examples, cpu, processor, features, vector_bytes, *tile, cache_bytes, byte_dot=byte_dot)


def _with_vnni(plain: Machine, examples: str, cpu: Cpu, extension: str) -> Machine:
    processor = replace(plain.processor, features=f"{plain.processor.features},+{extension}")
    named = replace(plain, name=f"{plain.name}-vnni", examples=examples, cpu=cpu)
    return replace(named, processor=processor, features=replace(plain.features, vnni=True), byte_dot=Dot.QUADS)


def _aarch64(name: str, examples: str, cpu: Cpu, cache_bytes: int, core: int = 0) -> Machine:
    """The name only tunes. It would also allow instructions that the runtime does not look for, SVE among them."""
    extensions = {Cpu.AARCH64_DOTPROD: ",+dotprod,+fullfp16", Cpu.AARCH64_I8MM: ",+dotprod,+fullfp16,+i8mm"}
    processor = Processor("aarch64-unknown-linux-gnu", "generic", "+neon,+reserve-x18" + extensions.get(cpu, ""))
    tuned = replace(processor, tuning=name) if core else processor
    byte_dot = {Cpu.AARCH64_DOTPROD: Dot.SIGNED_QUADS, Cpu.AARCH64_I8MM: Dot.OCTETS}.get(cpu)
    return Machine(name, examples, cpu, tuned, _ARM_FEATURES, 16, 6, 4, cache_bytes, core, byte_dot)


def _armv7(name: str, examples: str) -> Machine:
    # The default scheduler finishes one sum of a tile after another, and spills the operands of the rest.
    processor = Processor("armv7a-unknown-linux-gnueabihf", "generic", "+neon,+vfp4,+use-misched")
    features = replace(_ARM_FEATURES, widening_multiply="arm.neon.vmulls")
    return Machine(name, examples, Cpu.ARMV7, processor, features, 16, 4, 2, 128 * _KB)


_V4 = _x86("x86-64-v4", "AVX-512: Xeon since Skylake", Cpu.X86_64_V4, 64, (6, 4), 1024 * _KB)
_V3 = _x86("x86-64-v3", "AVX2 and FMA: Intel since Haswell, AMD Zen", Cpu.X86_64_V3, 32, (6, 2), 512 * _KB)

# The best first: a CPU takes the first that it can run, unless another is tuned for its very core.
MACHINES = {
    machine.name: machine
    for machine in (
        _with_vnni(_V4, "Xeon since Cascade Lake, AMD since Zen 4", Cpu.X86_64_V4_VNNI, "avx512vnni"),
        _V4,
        _with_vnni(_V3, "Intel Core since Alder Lake", Cpu.X86_64_V3_VNNI, "avxvnni"),
        _V3,
        _x86("x86-64-v2", "SSE4.2: Intel since Nehalem, Atom, Celeron", Cpu.X86_64_V2, 16, (5, 2), 256 * _KB),
        _aarch64("neoverse-v1", "Graviton 3 and later", Cpu.AARCH64_I8MM, 1024 * _KB, 0xD40),
        _aarch64("neoverse-n1", "Graviton 2, Ampere Altra", Cpu.AARCH64_DOTPROD, 1024 * _KB, 0xD0C),
        _aarch64("cortex-a76", "Raspberry Pi 5, RK3588", Cpu.AARCH64_DOTPROD, 512 * _KB, 0xD0B),
        _aarch64("aarch64", "Any 64-bit Arm", Cpu.AARCH64, 512 * _KB),
        _aarch64("cortex-a72", "Raspberry Pi 4", Cpu.AARCH64, 256 * _KB, 0xD08),
        _aarch64("cortex-a53", "Raspberry Pi 3 and Zero 2", Cpu.AARCH64, 128 * _KB, 0xD03),
        _armv7("armv7", "32-bit Arm with NEON and VFPv4: Raspberry Pi 2 and later"),
    )
}


def find_machine(name: object) -> Machine:
    if name == "host":
        host = next((machine for machine in MACHINES.values() if machine.runs_here), None)
        if host is None:
            raise Error(f"this CPU is older than every target; compile for another with one of {', '.join(MACHINES)}")
        return host
    if not isinstance(name, str) or name not in MACHINES:
        raise Error(f"unknown target {name!r}; choose one of host, {', '.join(MACHINES)}")
    return MACHINES[name]


def find_machines(names: Sequence[object]) -> list[Machine]:
    """The best first, whatever their order."""
    chosen = [find_machine(name) for name in names]
    if not chosen:
        raise Error(f"the list of targets is empty; choose from host, {', '.join(MACHINES)}")
    return [machine for machine in MACHINES.values() if machine in chosen]
