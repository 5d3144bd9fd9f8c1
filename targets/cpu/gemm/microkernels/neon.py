"""NEON's products of narrow numbers."""

from __future__ import annotations

from dataclasses import dataclass

from .....compiler.ir.dtypes import DType
from ....llvm.dots import FMA_OF_HALVES, Instruction, intrinsic, reinterpreted
from ....llvm.instructions import binary, shuffle
from ....llvm.text import Body, Operand
from ..microkernel import MicroKernel
from .fma import multiply_adds, tiles_of

AARCH64_TILES = tiles_of((6, 4), (8, 1), (8, 2), (8, 3))
AARCH64_INTEGER_TILES = tiles_of((6, 4), (8, 1), (8, 2), (7, 3))
_ARMV7_TILES = tiles_of((4, 2), (8, 1), (2, 3))


@dataclass(frozen=True)
class _WideningMultiply:
    """There is no instruction for two terms, but one that widens and accumulates. A tile parts its words only once."""

    name: str

    def __call__(self, body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
        a, b = reinterpreted(body, left, DType.i16), reinterpreted(body, right, DType.i16)
        for start in (0, 1):
            halves = shuffle(body, b, b, range(start, 8, 2)), shuffle(body, a, a, [start] * 4)
            product = Operand(body.intrinsic(f"{self.name}.v4i32", total.type, *halves), DType.i32, 4)
            total = binary(body, "add", total, product)
        return total


_SMLAL = MicroKernel(
    DType.i16, DType.i16, DType.i32, tiles_of((4, 4), (8, 1), (8, 2), (4, 3)),  # Parting the words takes registers.
    Instruction("smlal", _WideningMultiply("aarch64.neon.smull")), kr=2, unroll=1, by_lane=True,
)  # fmt: skip
_VMLAL = MicroKernel(
    DType.i16, DType.i16, DType.i32, _ARMV7_TILES[:2],
    Instruction("vmlal.s16", _WideningMultiply("arm.neon.vmulls")), kr=2, unroll=1,
)  # fmt: skip
# Only its last operand can be one lane of a register.
SDOT = MicroKernel(
    DType.i8, DType.i8, DType.i32, AARCH64_INTEGER_TILES,
    intrinsic("sdot", "aarch64.neon.sdot.v4i32.v16i8", DType.i8, DType.i8, is_swapped=True),
    kr=4, rate=4, unroll=4, by_lane=True,
)  # fmt: skip
FMLA_OF_HALVES = MicroKernel(
    DType.f16, DType.f16, DType.i32, AARCH64_INTEGER_TILES, FMA_OF_HALVES, kr=2, rate=1.8, unroll=4
)

AARCH64 = (*multiply_adds(AARCH64_TILES, by_lane=True), _SMLAL)
ARMV7 = (*multiply_adds(_ARMV7_TILES), _VMLAL)
