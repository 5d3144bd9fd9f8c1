"""Plain multiply-adds, which every CPU has."""

from __future__ import annotations

from .....compiler.ir.dtypes import DType
from ..microkernel import MicroKernel, TileShape


def tiles_of(*shapes: tuple[int, int]) -> tuple[TileShape, ...]:
    return tuple(TileShape(*shape) for shape in shapes)


def multiply_adds(tiles: tuple[TileShape, ...], by_lane: bool = False) -> tuple[MicroKernel, ...]:
    """With `by_lane`, a body has as many steps as a register has lanes."""
    unroll = 4 if by_lane else MicroKernel.unroll
    types = DType.f32, DType.f64, DType.i32
    return tuple(MicroKernel(dtype, dtype, dtype, tiles, unroll=unroll, by_lane=by_lane) for dtype in types)
