"""Multiplying two tiles that lie in shared memory: with plain multiply-adds, or on the tensor cores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import const
from ...compiler.kernel.ir import Buffer
from .gpus import Gpu
from .layouts import Layout, Padded, Swizzled
from .statements import WARP, GpuBuilder, Mma

# How deep one mma goes.
MMA_BYTES = 32


@dataclass(frozen=True)
class BlockTile:
    """What a block computes of a product. It takes `depth_bytes` of each line at a step."""

    rows: int
    columns: int
    depth_bytes: int


class Cores(ABC):
    """One block's sums, in registers. They leave through shared memory, in bands of `band` rows.

    `dtypes` are those of the two tiles, and shared memory has room for `stages` pairs of them. The `small` tile is for
    products that the `large` would leave a GPU idle on.
    """

    threads: ClassVar[int]
    stages: ClassVar[int]
    large: ClassVar[BlockTile]
    small: ClassVar[BlockTile]
    band: int
    left: Layout
    right: Layout

    def __init__(
        self, k: GpuBuilder, gpu: Gpu, tile: BlockTile, dtypes: tuple[DType, DType], total: DType, thread: Dim
    ) -> None:
        self.k, self.gpu, self.tile, self.dtypes, self.thread = k, gpu, tile, dtypes, thread
        self.depth = tile.depth_bytes // dtypes[0].bytes
        self.band_pitch = tile.columns + 4
        self.sums = k.fill("sums", const(0, total), tile.rows * tile.columns // self.threads)

    @abstractmethod
    def lay_out(self, left_is_along_depth: bool, right_is_along_depth: bool) -> None:
        """Chooses the layouts of the tiles, for operands that are contiguous in these ways."""

    @abstractmethod
    def accumulate(self, left: Buffer, right: Buffer) -> None: ...

    @abstractmethod
    def stage(self, staged: Buffer, band: Dim) -> None:
        """Stores the sums that lie in the band of that number."""


class ScalarCores(Cores):
    """The threads are a square. Each has adjacent rows, and groups of 4 columns that interleave with the others'."""

    threads, stages = 256, 2
    large, small = BlockTile(128, 128, 32), BlockTile(64, 64, 64)

    def lay_out(self, left_is_along_depth: bool, right_is_along_depth: bool) -> None:
        tile = self.tile
        self.left = Padded(self.dtypes[0], tile.rows, self.depth, depth_is_contiguous=False)
        self.right = Padded(self.dtypes[1], tile.columns, self.depth, depth_is_contiguous=False)
        self.band = min(tile.rows, 4096 // tile.columns)
        self._height, self._width = tile.rows // 16, tile.columns // 16
        self._down, self._across = self.k.locate(self.thread, [16, 16])

    def accumulate(self, left: Buffer, right: Buffer) -> None:
        k, height, width = self.k, self._height, self._width
        with k.loop(0, self.depth) as depth:
            a, b = k.local("a", left.dtype, height), k.local("b", right.dtype, width)
            k.move(a, 0, left, self.left.offset(self._down * height, depth), height)
            for first in range(0, width, 4):
                k.move(b, first, right, self.right.offset(first * 16 + self._across * 4, depth), 4)
            with k.nest([height, width]) as (i, j):
                k.store(self.sums, i * width + j, fma(a[i], b[j], self.sums[i * width + j]))

    def stage(self, staged: Buffer, band: Dim) -> None:
        k, top = self.k, self._down * self._height
        with k.branch(d.equal(top // self.band, band)), k.nest([self._height, self._width // 4]) as (i, group):
            to = (top - band * self.band + i) * self.band_pitch + group * 64 + self._across * 4
            k.move(staged, to, self.sums, i * self._width + group * 4, 4)


class TensorCores(Cores):
    """Four warps stand 2 by 2, and each covers its quarter with fragments of 16 by 8.

    Two such blocks fit on a multiprocessor whatever their registers, and three stages of the large tile are the 48 KB
    of shared memory that a block has without asking.
    """

    threads, stages = 128, 3
    large, small = BlockTile(128, 128, 64), BlockTile(64, 64, 64)
    left: Swizzled
    right: Swizzled

    def lay_out(self, left_is_along_depth: bool, right_is_along_depth: bool) -> None:
        tile, cannot_transpose = self.tile, self.dtypes[0].bytes != 2
        self.left = Swizzled(self.dtypes[0], tile.rows, self.depth, left_is_along_depth or cannot_transpose)
        self.right = Swizzled(self.dtypes[1], tile.columns, self.depth, right_is_along_depth or cannot_transpose)
        self.band = 64
        self._down, self._across = tile.rows // 32, tile.columns // 16
        warp_row, warp_column, self._lane = self.k.locate(self.thread, [2, 2, WARP])
        self._top, self._left = warp_row * self._down * 16, warp_column * self._across * 8

    def accumulate(self, left: Buffer, right: Buffer) -> None:
        k, lane = self.k, self._lane
        with k.loop(0, self.tile.depth_bytes // MMA_BYTES) as step:
            a, b = k.local("a", DType.u32, 4 * self._down), k.local("b", DType.u32, 2 * self._across)
            with k.loop(0, self._down) as i:
                self.left.load_fragments(k, k.pointer(a, 4 * i), left, self._top + 16 * i, step, lane, is_left=True)
            with k.loop(0, self._across // 2) as j:
                self.right.load_fragments(k, k.pointer(b, 4 * j), right, self._left + 16 * j, step, lane, is_left=False)
            with k.nest([self._across, self._down]) as (j, i):
                sums = self.sums.address((i * self._across + j) * 4)
                k.emit(Mma(sums, a.address(4 * i), b.address(2 * j), self.dtypes, not self.gpu.is_ampere_or_later))

    def stage(self, staged: Buffer, band: Dim) -> None:
        """A lane has two neighbours in row `lane // 4` of a fragment, and the two that are 8 rows down."""
        k, lane = self.k, self._lane
        with k.branch(d.equal(self._top // self.band, band)), k.nest([self._down, self._across, 2]) as (i, j, half):
            row = self._top - band * self.band + i * 16 + half * 8 + lane // 4
            to = row * self.band_pitch + self._left + j * 8 + lane % 4 * 2
            k.move(staged, to, self.sums, (i * self._across + j) * 4 + half * 2, 2)
