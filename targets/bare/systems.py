"""The operating systems that an object can be for."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...runtime.errors import Error
from ..cpu.machines import Machine
from ..llvm.machine_code import Processor, with_attributes
from ..llvm.object_formats import COFF, ELF, MACH_O, ObjectFormat

# One object without these marks would cost the whole program its protection of branches (BTI) and returns (PAC).
_BRANCH_PROTECTION = '"branch-target-enforcement" "sign-return-address"="non-leaf"'
_BRANCH_PROTECTION_FLAGS = """
!llvm.module.flags = !{!0, !1}
!0 = !{i32 8, !"branch-target-enforcement", i32 2}
!1 = !{i32 8, !"sign-return-address", i32 2}
"""
_FRAME_RECORDS = '"frame-pointer"="non-leaf"'
_UNWIND_TABLES = "uwtable"


@dataclass(frozen=True)
class Abi:
    """`attributes` are those of each function, in LLVM's words. Every program has the functions of `library`."""

    triple: str
    attributes: str = ""
    module_flags: str = ""
    library: tuple[str, ...] = ()

    def conforming(self, source: str) -> str:
        return with_attributes(source, self.attributes) + self.module_flags


@dataclass(frozen=True)
class System:
    """It has an ABI for each of its architectures, by the first word of a triple."""

    name: str
    object_format: ObjectFormat
    abis: Mapping[str, Abi]

    def abi(self, machine: Machine) -> Abi:
        if (abi := self.abis.get(machine.processor.architecture_name)) is None:
            others = [x.name for x in SYSTEMS.values() if machine.processor.architecture_name in x.abis]
            raise Error(
                f"--system {self.name} does not run on {machine.name}; "
                f"choose another --target, or one of these systems: {', '.join(others)}"
            )
        return abi

    def processor(self, machine: Machine) -> Processor:
        return replace(machine.processor, triple=self.abi(machine).triple)


_LINUX = {
    "x86_64": Abi("x86_64-unknown-linux-gnu"),
    "aarch64": Abi("aarch64-unknown-linux-gnu", _BRANCH_PROTECTION, _BRANCH_PROTECTION_FLAGS),
    "armv7a": Abi("armv7a-unknown-linux-gnueabihf"),
}
_ANDROID = {
    "x86_64": Abi("x86_64-unknown-linux-android"),
    "aarch64": Abi("aarch64-unknown-linux-android", f"{_BRANCH_PROTECTION} {_FRAME_RECORDS}", _BRANCH_PROTECTION_FLAGS),
    "armv7a": Abi("armv7a-unknown-linux-androideabi"),
}
_WINDOWS = {
    # MSVC and MinGW name the function that probes the stack differently. For this environment LLVM inlines it.
    "x86_64": Abi("x86_64-pc-windows-coreclr", _UNWIND_TABLES),
    "aarch64": Abi("aarch64-w64-windows-gnu", f"{_UNWIND_TABLES} {_FRAME_RECORDS}", library=("__chkstk",)),
}


def _apple(release: str, *architectures: str) -> dict[str, Abi]:
    return {name: Abi(f"{name}-apple-{release}", _FRAME_RECORDS) for name in architectures}


SYSTEMS = {
    system.name: system
    for system in (
        System("linux", ELF, _LINUX),
        System("android", ELF, _ANDROID),
        System("windows", COFF, _WINDOWS),
        System("macos", MACH_O, _apple("macosx11.0", "aarch64", "x86_64")),
        System("ios", MACH_O, _apple("ios14.0", "aarch64")),
        System("ios-simulator", MACH_O, _apple("ios14.0-simulator", "aarch64", "x86_64")),
    )
}

# With no operating system, by the float ABI. No float crosses the interface, but a linker will not mix the two.
BARE_METAL = {
    float_abi: System(
        "no system", ELF, {name: Abi(f"{name}-unknown-none-{ending}") for name in ("thumbv7em", "thumbv8.1m.main")}
    )
    for float_abi, ending in {"hard": "eabihf", "soft": "eabi"}.items()
}


def host_system() -> System:
    return SYSTEMS[{"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")]
