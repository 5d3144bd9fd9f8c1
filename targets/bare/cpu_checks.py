"""C that asks whether this CPU runs a machine's code. It is in the header, so only its callers need what it calls."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ..cpu.machines import Machine
from .systems import BARE_METAL, System


class _CpuidBit(NamedTuple):
    """`register` counts from EAX to EDX."""

    leaf: int
    subleaf: int
    register: int
    bit: int


def _cpuid_bits(leaf: int, subleaf: int, register: int, *bits: int) -> list[_CpuidBit]:
    return [_CpuidBit(leaf, subleaf, register, bit) for bit in bits]


_V2 = _cpuid_bits(1, 0, 2, 0, 9, 19, 20, 23)  # SSE3, SSSE3, SSE4.1, SSE4.2, POPCNT
_V3 = [
    *_V2,
    *_cpuid_bits(1, 0, 2, 12, 22, 27, 28, 29),  # FMA, MOVBE, OSXSAVE, AVX, F16C
    *_cpuid_bits(7, 0, 1, 3, 5, 8),  # BMI1, AVX2, BMI2
    *_cpuid_bits(0x80000001, 0, 2, 5),  # LZCNT
]
# By LLVM's name for a level or an extension.
_X86 = {
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": [*_V3, *_cpuid_bits(7, 0, 1, 16, 17, 28, 30, 31)],  # AVX-512 F, DQ, CD, BW, VL
    "avx512vnni": _cpuid_bits(7, 0, 2, 11),
    "avxvnni": _cpuid_bits(7, 1, 0, 4),
    "avx512bf16": _cpuid_bits(7, 1, 0, 5),
}
# The registers that the operating system must save, as bits of XCR0.
_SAVED_STATE = {"x86-64-v3": 0x06, "x86-64-v4": 0xE6}

_X86_INSTRUCTIONS = """\
#ifdef _MSC_VER
#include <intrin.h>
#endif

static inline int {prefix}_cpuid_has(unsigned leaf, unsigned subleaf, int which, unsigned bits) {{
    unsigned last[4], r[4];
#ifdef _MSC_VER
    __cpuidex((int *)last, (int)(leaf & 0x80000000u), 0);
    __cpuidex((int *)r, (int)leaf, (int)subleaf);
#else
    __asm__("cpuid" : "=a"(last[0]), "=b"(last[1]), "=c"(last[2]), "=d"(last[3]) : "a"(leaf & 0x80000000u), "c"(0));
    __asm__("cpuid" : "=a"(r[0]), "=b"(r[1]), "=c"(r[2]), "=d"(r[3]) : "a"(leaf), "c"(subleaf));
#endif
    return leaf <= last[0] && (r[which] & bits) == bits;
}}

static inline int {prefix}_system_saves(unsigned bits) {{
    unsigned saved;
#ifdef _MSC_VER
    saved = (unsigned)_xgetbv(0);
#else
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#endif
    return (saved & bits) == bits;
}}
"""


class _ArmExtension(NamedTuple):
    """How each system names it: a word of the auxiliary vector and its bits, a sysctl, and a processor feature."""

    auxiliary_word: int
    bits: int
    sysctl: str = ""
    windows_feature: int = 0


_HWCAP, _HWCAP2 = 16, 26
_ARM = {
    "vfp4": _ArmExtension(_HWCAP, 1 << 12 | 1 << 16),  # With NEON.
    "dotprod": _ArmExtension(_HWCAP, 1 << 20, "FEAT_DotProd", 43),
    "fullfp16": _ArmExtension(_HWCAP, 3 << 9, "FEAT_FP16", 43),  # Every Windows PC with dotprod has it.
    "i8mm": _ArmExtension(_HWCAP2, 1 << 13, "FEAT_I8MM", 66),
    "bf16": _ArmExtension(_HWCAP2, 1 << 14, "FEAT_BF16", 68),
}
# These ask nothing more of a CPU.
_IMPLIED = {"neon", "reserve-x18", "use-misched", "fast-dpwssd"}

_SYSCTL = """\
#include <sys/sysctl.h>

static inline int {prefix}_sysctl_has(const char *name) {{
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}}
"""


def cpu_check(prefix: str, machine: Machine, system: System) -> str:
    """The function `runs_here`, after what it calls. Firmware is built for one core, and has none."""
    if system in BARE_METAL.values():
        return ""
    processor = machine.processor
    extensions = [x[1:] for x in processor.features.split(",") if x.startswith("+") and x[1:] not in _IMPLIED]
    if processor.architecture_name == "x86_64":
        preamble, tests = _ask_x86(prefix, processor.name, extensions)
    else:
        preamble, tests = _ask_arm(prefix, [_ARM[name] for name in extensions], system)
    condition = "\n        && ".join(dict.fromkeys(tests)) or "1"
    return f"""\
#if __STDC_HOSTED__
{preamble if tests else ""}
/* Whether this CPU has the model's instructions. On one that lacks them, a run would crash. */
static inline int {prefix}_runs_here(void) {{
    return {condition};
}}
#endif"""


def _ask_x86(prefix: str, level: str, extensions: list[str]) -> tuple[str, list[str]]:
    masks = defaultdict[tuple[int, int, int], int](int)
    for name in (level, *extensions):
        for leaf, subleaf, register, bit in _X86[name]:
            masks[leaf, subleaf, register] |= 1 << bit
    tests = [f"{prefix}_cpuid_has({leaf:#x}, {sub}, {which}, {bits:#x})" for (leaf, sub, which), bits in masks.items()]
    if level in _SAVED_STATE:
        tests.append(f"{prefix}_system_saves({_SAVED_STATE[level]:#x})")
    return _X86_INSTRUCTIONS.format(prefix=prefix), tests


def _ask_arm(prefix: str, extensions: list[_ArmExtension], system: System) -> tuple[str, list[str]]:
    if system.name in ("linux", "android"):
        tests = [f"(getauxval({x.auxiliary_word}) & {x.bits:#x}) == {x.bits:#x}" for x in extensions]
        return "#include <sys/auxv.h>\n", tests
    if system.name == "windows":
        tests = [f"IsProcessorFeaturePresent({x.windows_feature})" for x in extensions]
        return "#include <windows.h>\n", tests
    tests = [f'{prefix}_sysctl_has("hw.optional.arm.{x.sysctl}")' for x in extensions]
    return _SYSCTL.format(prefix=prefix), tests
