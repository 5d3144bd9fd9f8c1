"""The GPUs that can be compiled for, and the spelling of a target that names them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...compiler.ir.dtypes import DType
from ...runtime.errors import Error

DEFAULT_ARCHITECTURES = (75, 80, 90)


@dataclass(frozen=True)
class Tile:
    """What a block of 256 threads computes of a product. It takes `depth_bytes` of each row at a step."""

    rows: int
    columns: int
    depth_bytes: int


@dataclass(frozen=True)
class Gpu:
    """`multiprocessors` is of a common model; it decides only how finely small products are shared out.

    Each pair of tiles is a large one, and a small one for products that the large would leave a GPU idle on.
    """

    architecture: int
    multiprocessors: int
    examples: str
    tiles: tuple[Tile, Tile] = (Tile(128, 128, 32), Tile(64, 64, 64))
    tensor_tiles: tuple[Tile, Tile] = (Tile(128, 128, 64), Tile(64, 64, 64))

    def mma_words(self, dtype: DType) -> int:
        """The size of its tensor cores' widest fragment of a right operand; 0 if they lack the type."""
        if self.architecture < 80:
            return int(dtype is DType.f16)
        return 2 * (dtype in (DType.f16, DType.bf16, DType.f32))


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
    capable = {number for number in DEFAULT_ARCHITECTURES if not tf32 or GPUS[number].mma_words(DType.f32)}
    oldest, *others = sorted(architectures or capable)
    if tf32 and not GPUS[oldest].mma_words(DType.f32):
        raise Error(f"sm_{oldest} has no TF32; take one of the two out of the target {name!r}")
    return (oldest, *others), tf32
