"""WebAssembly's products. An engine may map a tile to just the 16 registers of x86, and keeps a few for itself."""

from __future__ import annotations

from .....compiler.ir.dtypes import DType
from ....llvm.dots import Instruction, reinterpreted
from ....llvm.instructions import binary
from ....llvm.text import Body, Operand
from ..microkernel import MicroKernel
from .fma import multiply_adds, tiles_of

_TILES = tiles_of((5, 2), (8, 1), (3, 3))


def _dot(body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
    factors = reinterpreted(body, left, DType.i16), reinterpreted(body, right, DType.i16)
    return binary(body, "add", total, Operand(body.intrinsic("wasm.dot", total.type, *factors), DType.i32, 4))


# Relaxed SIMD's product of bytes is exact only where one side has 7 bits, so bytes are widened for this one.
_DOT = MicroKernel(
    DType.i16, DType.i16, DType.i32, _TILES[:2], Instruction("i32x4.dot_i16x8_s", _dot), kr=2, rate=1.8, unroll=4
)

SIMD128 = (*multiply_adds(_TILES), _DOT)
