"""How a tile of `lines` by `depth` elements lies in shared memory, free of bank conflicts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...compiler.ir.dims import Dim, DimLike, dim
from ...compiler.ir.dtypes import DType
from ...compiler.kernel.ir import Buffer
from .runs import run_length
from .statements import GpuBuilder, LoadMatrices

_RUNS_ACROSS_BANKS = 8


@dataclass(frozen=True)
class Layout(ABC):
    """Runs along the contiguous axis stay whole."""

    dtype: DType
    lines: int
    depth: int
    depth_is_contiguous: bool

    @property
    def shape(self) -> tuple[int, int]:
        """In memory."""
        return (self.lines, self.depth) if self.depth_is_contiguous else (self.depth, self.lines)

    def offset(self, line: DimLike, depth: DimLike) -> Dim:
        return self._place(dim(line), dim(depth)) if self.depth_is_contiguous else self._place(dim(depth), dim(line))

    @abstractmethod
    def _place(self, row: Dim, column: Dim) -> Dim: ...

    @property
    def size(self) -> int:
        return int(self._place(dim(self.shape[0]), dim(0)))


class Padded(Layout):
    """A spare run follows each row."""

    def _place(self, row: Dim, column: Dim) -> Dim:
        return row * (self.shape[1] + run_length(self.dtype)) + column


class Swizzled(Layout):
    """The runs of a row are rotated, so that the same run of eight rows, which ldmatrix reads, covers all the banks.

    Only 16-bit types may have their lines contiguous, since ldmatrix transposes no others.
    """

    def _place(self, row: Dim, column: Dim) -> Dim:
        length = run_length(self.dtype)
        group = math.gcd(self.shape[1] // length, _RUNS_ACROSS_BANKS)
        run = column // length
        rotated = run // group * group + (run + row // (_RUNS_ACROSS_BANKS // group)) % group
        return row * self.shape[1] + rotated * length + column % length

    def load_fragments(
        self, k: GpuBuilder, words: Buffer, tile: Buffer, line: DimLike, step: DimLike, lane: Dim, is_left: bool
    ) -> None:
        """Of 16 lines from `line`, and the 32 bytes of depth numbered `step`: one left fragment, or two right ones."""
        matrix, row = lane // 8, lane % 8
        lower, deeper = (matrix % 2, matrix // 2) if is_left else (matrix // 2, matrix % 2)
        first, depth = line + 8 * lower, (2 * dim(step) + deeper) * run_length(self.dtype)
        offset = self.offset(first + row, depth) if self.depth_is_contiguous else self.offset(first, depth + row)
        k.emit(LoadMatrices(words.address(), tile.address(offset), not self.depth_is_contiguous))
