"""WebAssembly's products.

V8 has 15 registers on x86, and makes all the loads of a loop's body before any arithmetic. So a tile's sums and
operands must fit those together, and a body is one step.
"""

from __future__ import annotations

from dataclasses import replace

from .....compiler.ir.dtypes import DType
from ....llvm.dots import Instruction, reinterpreted
from ....llvm.instructions import binary
from ....llvm.text import Body, Operand
from ..microkernel import MicroKernel
from .fma import multiply_adds, tiles_of

_TILES = tiles_of((4, 2), (6, 1), (3, 3))


def _dot(body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
    factors = reinterpreted(body, left, DType.i16), reinterpreted(body, right, DType.i16)
    return binary(body, "add", total, Operand(body.intrinsic("wasm.dot", total.type, *factors), DType.i32, 4))


# Relaxed SIMD's product of bytes is exact only where one side has 7 bits, so bytes are widened for this one.
_DOT = MicroKernel(
    DType.i16, DType.i16, DType.i32, _TILES[:2], Instruction("i32x4.dot_i16x8_s", _dot), kr=2, rate=1.8, unroll=1
)

SIMD128 = (*(replace(x, unroll=1) for x in multiply_adds(_TILES)), _DOT)
