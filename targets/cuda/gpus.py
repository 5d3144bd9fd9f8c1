"""The GPUs that can be compiled for, and the spelling of a target that names them."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace

from ...compiler.ir.dtypes import DType
from ...runtime.errors import Error
from ...runtime.precision import Precision

DEFAULT_ARCHITECTURES = (75, 80, 90)


@dataclass(frozen=True)
class Gpu:
    """`multiprocessors` is of a common model; it decides only how finely small products are shared out."""

    architecture: int
    multiprocessors: int
    examples: str

    @property
    def is_ampere_or_later(self) -> bool:
        """These have cp.async, and tensor cores for bfloat16 and TF32."""
        return self.architecture >= 80

    def tensor_core_type(self, stored: DType, precision: Precision) -> DType | None:
        """In which its tensor cores may multiply operands that are `stored` so. float32 stands for TF32."""
        if stored is DType.f32 and precision is Precision.MEDIUM:
            return DType.bf16 if self.is_ampere_or_later else DType.f16
        is_newer_type = stored is DType.bf16 or (stored is DType.f32 and precision is Precision.HIGH)
        return stored if stored is DType.f16 or (is_newer_type and self.is_ampere_or_later) else None


GPUS = {
    gpu.architecture: gpu
    for gpu in (
        Gpu(75, 40, "T4, RTX 20"),
        Gpu(80, 108, "A100, A30"),
        Gpu(86, 72, "A10, RTX 30"),
        Gpu(87, 16, "Jetson Orin"),
        Gpu(89, 58, "L4, L40, RTX 40"),
        Gpu(90, 132, "H100, H200"),
        Gpu(100, 148, "B200"),
        Gpu(120, 84, "RTX 50"),
    )
}


def generations(architectures: tuple[int, ...]) -> list[Gpu]:
    """One GPU for all those that take the same instructions: as old as the oldest, and as large as the largest."""
    groups = itertools.groupby(map(GPUS.__getitem__, architectures), lambda gpu: gpu.is_ampere_or_later)
    alike = [list(group) for _, group in groups]
    return [replace(gpus[0], multiprocessors=max(gpu.multiprocessors for gpu in gpus)) for gpus in alike]


def is_cuda(name: object) -> bool:
    return isinstance(name, str) and name.partition(":")[0] == "cuda"


def parse_target(name: str) -> tuple[tuple[int, ...], bool]:
    """The architectures of `cuda:sm_80,sm_90,tf32`, oldest first, and whether it asks for TF32."""
    options = name.partition(":")[2].split(",") if ":" in name else []
    architectures = set()
    for option in set(options) - {"tf32"}:
        if not (found := re.fullmatch(r"sm_([0-9]{2,3})", option)) or int(found[1]) not in GPUS:
            choices = ", ".join(f"sm_{number}" for number in GPUS)
            raise Error(f"unknown option {option!r} in the target {name!r}; after 'cuda:' list any of {choices}, tf32")
        architectures.add(int(found[1]))
    tf32 = "tf32" in options
    capable = {number for number in DEFAULT_ARCHITECTURES if not tf32 or GPUS[number].is_ampere_or_later}
    oldest, *others = sorted(architectures or capable)
    if tf32 and not GPUS[oldest].is_ampere_or_later:
        raise Error(f"sm_{oldest} has no TF32; take one of the two out of the target {name!r}")
    return (oldest, *others), tf32
