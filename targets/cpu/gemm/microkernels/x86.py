"""x86's dot products. Each row of a tile takes a general register for its address, and there are few of those."""

from __future__ import annotations

from .....compiler.ir.dtypes import DType
from ....llvm.dots import intrinsic, spelt_out
from ..microkernel import MicroKernel, TileShape
from .fma import multiply_adds, tiles_of

AVX512_TILES = tiles_of((6, 4), (8, 1), (7, 2), (7, 3))
AVX2_TILES = tiles_of((6, 2), (8, 1), (4, 3))
SSE_TILES = tiles_of((5, 2), (8, 1), (3, 3))


def baseline(tiles: tuple[TileShape, ...]) -> tuple[MicroKernel, ...]:
    """A product of `pmaddwd` waits in a register of its own, and LLVM would run out of those if it were unrolled."""
    roomy = tuple(TileShape(mr - 1, 3) if vectors == 3 else TileShape(mr, vectors) for mr, vectors in tiles)
    instruction = spelt_out("pmaddwd", DType.i16, DType.i16)
    pmaddwd = MicroKernel(DType.i16, DType.i16, DType.i32, roomy, instruction, kr=2, rate=1.8, unroll=1)
    return *multiply_adds(tiles), pmaddwd


def vnni(tiles: tuple[TileShape, ...]) -> tuple[MicroKernel, ...]:
    vpdpwssd = intrinsic("vpdpwssd", "x86.avx512.vpdpwssd.{bits}", DType.i16, DType.i16)
    vpdpbusd = intrinsic("vpdpbusd", "x86.avx512.vpdpbusd.{bits}", DType.u8, DType.i8)
    swapped = intrinsic("vpdpbusd", "x86.avx512.vpdpbusd.{bits}", DType.i8, DType.u8, is_swapped=True)
    return (
        *multiply_adds(tiles),
        MicroKernel(DType.i16, DType.i16, DType.i32, tiles, vpdpwssd, kr=2, rate=2, unroll=4),
        MicroKernel(DType.u8, DType.i8, DType.i32, tiles, vpdpbusd, kr=4, rate=4),
        MicroKernel(DType.i8, DType.u8, DType.i32, tiles, swapped, kr=4, rate=4),
    )


VDPBF16PS = MicroKernel(
    DType.bf16, DType.bf16, DType.f32, AVX512_TILES,
    intrinsic("vdpbf16ps", "x86.avx512bf16.dpbf16ps.{bits}", DType.bf16, DType.bf16), kr=2, rate=2, unroll=4,
)  # fmt: skip
