"""The CPUs that can be compiled for. A description changes how fast the code runs, never what it computes."""

from __future__ import annotations

from dataclasses import dataclass

from ...compiler.ir.dtypes import DType
from ...runtime import _native
from ...runtime.abi import Cpu
from ...runtime.errors import Error
from ..llvm.machine_code import Processor
from ..llvm.text import Features

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_FULL = Features(fma=True, half_conversions=True)


@dataclass(frozen=True)
class Machine:
    """A matmul keeps `tile_rows` by `tile_vectors` sums in registers. `cache_bytes` is one core's second level."""

    name: str
    cpu: Cpu
    processor: Processor
    features: Features
    vector_bytes: int
    tile_rows: int
    tile_vectors: int
    cache_bytes: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.bytes

    def panel_width(self, dtype: DType) -> int:
        return self.tile_vectors * self.lanes(dtype)


# The best first.
MACHINES = {
    machine.name: machine
    for machine in (
        Machine("x86-64-v4", Cpu.X86_64_V4, Processor(_X86, "x86-64-v4", "-prefer-256-bit"), _FULL, 64, 12, 2, 1 << 20),
        Machine("x86-64-v3", Cpu.X86_64_V3, Processor(_X86, "x86-64-v3"), _FULL, 32, 6, 2, 1 << 19),
        Machine("x86-64-v2", Cpu.X86_64_V2, Processor(_X86, "x86-64-v2"), Features(False, False), 16, 5, 2, 1 << 18),
        Machine("aarch64", Cpu.AARCH64, Processor(_ARM, "generic", "+neon,+reserve-x18"), _FULL, 16, 8, 3, 1 << 19),
    )
}


def find_machine(name: object) -> Machine:
    if name == "host":
        host = next((machine for machine in MACHINES.values() if _native.cpu_runs(machine.cpu)), None)
        if host is None:
            raise Error(f"this CPU is older than every target; compile for another with one of {', '.join(MACHINES)}")
        return host
    if not isinstance(name, str) or name not in MACHINES:
        raise Error(f"unknown target {name!r}; choose one of host, {', '.join(MACHINES)}")
    return MACHINES[name]
