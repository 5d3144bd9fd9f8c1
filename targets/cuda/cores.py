"""Multiplying two tiles that lie in shared memory: with plain multiply-adds, or on the tensor cores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim, DimLike
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import const
from ...compiler.kernel.ir import Buffer
from .gpus import Tile
from .operands import run_length
from .statements import GpuBuilder, Mma

THREADS = 256


class Cores(ABC):
    """One block's sums, in registers. They leave through shared memory, in bands of `band` rows."""

    depth_is_contiguous: ClassVar[bool]

    def __init__(self, k: GpuBuilder, tile: Tile, dtype: DType, thread: Dim) -> None:
        self.k, self.tile, self.dtype, self.thread = k, tile, dtype, thread
        self.depth = tile.depth_bytes // dtype.bytes
        self.band, self.band_pitch = min(tile.rows, 4096 // tile.columns), tile.columns + 4
        self.sums = k.fill("sums", const(0, dtype.compute), tile.rows * tile.columns // THREADS)

    def offset(self, lines: int, line: DimLike, depth: DimLike) -> Dim:
        """In an operand's tile. The padding spreads the threads of a warp over the banks."""
        inner, outer, length = (depth, line, self.depth) if self.depth_is_contiguous else (line, depth, lines)
        return d.dim(outer) * (length + run_length(self.dtype)) + inner

    def size(self, lines: int) -> int:
        return int(self.offset(lines, lines, 0) if self.depth_is_contiguous else self.offset(lines, 0, self.depth))

    @abstractmethod
    def multiply(self, left: Buffer, right: Buffer) -> None: ...

    @abstractmethod
    def stage(self, staged: Buffer, band: Dim) -> None:
        """Stores the sums that lie in the band of that number."""


class ScalarCores(Cores):
    """The threads are a square. Each has adjacent rows, and groups of 4 columns that interleave with the others'."""

    depth_is_contiguous = False

    def __init__(self, k: GpuBuilder, tile: Tile, dtype: DType, thread: Dim) -> None:
        super().__init__(k, tile, dtype, thread)
        self._height, self._width = tile.rows // 16, tile.columns // 16
        self._down, self._across = k.locate(thread, [16, 16])

    def multiply(self, left: Buffer, right: Buffer) -> None:
        k, tile, height, width = self.k, self.tile, self._height, self._width
        with k.loop(0, self.depth) as depth:
            a, b = k.local("a", self.dtype, height), k.local("b", self.dtype, width)
            k.move(a, 0, left, self.offset(tile.rows, self._down * height, depth), height)
            for first in range(0, width, 4):
                k.move(b, first, right, self.offset(tile.columns, first * 16 + self._across * 4, depth), 4)
            with k.nest([height, width]) as (i, j):
                k.store(self.sums, i * width + j, fma(a[i], b[j], self.sums[i * width + j]))

    def stage(self, staged: Buffer, band: Dim) -> None:
        k, top = self.k, self._down * self._height
        with k.branch(d.equal(top // self.band, band)), k.nest([self._height, self._width // 4]) as (i, group):
            to = (top - band * self.band + i) * self.band_pitch + group * 64 + self._across * 4
            k.move(staged, to, self.sums, i * self._width + group * 4, 4)


class TensorCores(Cores):
    """The warps stand 4 by 2, and each covers its part with fragments of 16 by 8.

    Counted in 32-bit words, the fragments of every type are alike: a lane has word `lane % 4` of line `lane // 4`,
    then the same 8 lines further down (in the left operand), then both again 4 words deeper.
    """

    depth_is_contiguous = True

    def __init__(self, k: GpuBuilder, tile: Tile, dtype: DType, thread: Dim, words: int) -> None:
        super().__init__(k, tile, dtype, thread)
        self._words, self._down, self._across = words, tile.rows // 64, tile.columns // 16
        warp_row, warp_column, self._line, self._word = k.locate(thread, [4, 2, 8, 4])
        self._top, self._left = warp_row * self._down * 16, warp_column * self._across * 8

    def multiply(self, left: Buffer, right: Buffer) -> None:
        k, words, pitch = self.k, self._words, (self.tile.depth_bytes + 16) // 4
        rows = k.buffer_at(left.address(self.offset(0, self._top + self._line, 0)), DType.u32)
        columns = k.buffer_at(right.address(self.offset(0, self._left + self._line, 0)), DType.u32)
        with k.loop(0, self.tile.depth_bytes // (16 * words)) as step:
            first = step * 4 * words + self._word
            a, b = k.local("a", DType.u32, self._down * 2 * words), k.local("b", DType.u32, words)
            with k.nest([self._down, words, 2]) as (i, word, half):
                k.store(a, (i * words + word) * 2 + half, rows[(i * 16 + half * 8) * pitch + first + word * 4])
            with k.loop(0, self._across) as j:
                with k.loop(0, words) as word:
                    k.store(b, word, columns[j * 8 * pitch + first + word * 4])
                with k.loop(0, self._down) as i:
                    sums = self.sums.address((i * self._across + j) * 4)
                    k.emit(Mma(sums, a.address(i * 2 * words), b.address(), self.dtype, words))

    def stage(self, staged: Buffer, band: Dim) -> None:
        k = self.k
        with k.branch(d.equal(self._top // self.band, band)), k.nest([self._down, self._across, 2]) as (i, j, half):
            row = self._top - band * self.band + i * 16 + half * 8 + self._line
            to = row * self.band_pitch + self._left + j * 8 + self._word * 2
            k.move(staged, to, self.sums, (i * self._across + j) * 4 + half * 2, 2)
