"""Bringing an operand's tiles to shared memory: with cp.async where they are stored as they are used, else by way of
registers."""

from __future__ import annotations

from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.kernel.ir import Buffer
from .gpus import Gpu
from .layouts import Layout
from .operands import Side
from .runs import Run, run_length, unwidened
from .statements import GpuBuilder, StartCopy, narrowed_pair


@dataclass(frozen=True)
class _Fetched:
    """A run in registers, and where it starts in the tile."""

    run: Run
    line: Dim
    depth: Dim
    is_in_tile: Dim


@dataclass(frozen=True)
class Stager:
    """Neighbouring threads read neighbouring runs, in the direction in which the operand is contiguous."""

    k: GpuBuilder
    gpu: Gpu
    thread: Dim
    layout: Layout
    side: Side
    batch: Index
    along_depth: bool
    may_be_asynchronous: bool

    @property
    def _length(self) -> int:
        return run_length(self.layout.dtype)

    @property
    def _runs(self) -> int:
        return self.layout.lines * self.layout.depth // self._length

    def start(self, tile: Buffer, line: Dim, depth: Dim, mask: Dim) -> list[_Fetched]:
        """On the tile whose corner is at `line` and `depth`. Returns what is left for `finish`."""
        firsts = range(0, self._runs, self.thread.high + 1)
        return [x for first in firsts if (x := self._start_run(tile, first + self.thread, line, depth, mask))]

    def finish(self, tile: Buffer, fetched: list[_Fetched]) -> None:
        for each in fetched:
            with self.k.branch(each.is_in_tile):
                self._store(tile, each)

    def copy(self, tile: Buffer, line: Dim, depth: Dim) -> None:
        """Both at once, in a loop."""
        threads = self.thread.high + 1
        with self.k.loop(0, d.ceildiv(self._runs, threads)) as turn:
            fetched = self._start_run(tile, turn * threads + self.thread, line, depth, d.dim(1))
            self.finish(tile, [fetched] if fetched else [])

    def _start_run(self, tile: Buffer, number: Dim, first_line: Dim, first_depth: Dim, mask: Dim) -> _Fetched | None:
        k, side, layout, length = self.k, self.side, self.layout, self._length
        per_row = (layout.depth if self.along_depth else layout.lines) // length
        across, along = number // per_row, number % per_row * length
        i, j = (across, along) if self.along_depth else (along, across)
        line, depth = first_line + i, first_depth + j
        is_in_tile = d.less(number, self._runs)
        if self.along_depth:
            mask *= is_in_tile * d.less(line, side.extent)
            run = Run(k, lambda x: side.element(self.batch, line, x), depth, length, side.depth, mask)
        else:
            mask *= is_in_tile * d.less(depth, side.depth)
            run = Run(k, lambda x: side.element(self.batch, x, depth), line, length, side.extent, mask)
        is_direct = self.may_be_asynchronous and self.along_depth == layout.depth_is_contiguous
        if is_direct and self.gpu.is_ampere_or_later and (span := run.as_stored(layout.dtype)):
            with k.branch(is_in_tile):
                k.emit(StartCopy(tile.address(layout.offset(i, j)), span.buffer.address(span.start), run.is_stored))
            return None
        run.fetch(layout.dtype)
        return _Fetched(run, i, j, is_in_tile)

    def _store(self, tile: Buffer, fetched: _Fetched) -> None:
        k, layout, run = self.k, self.layout, fetched.run
        if self.along_depth != layout.depth_is_contiguous:
            with k.loop(0, self._length) as i:
                at = (fetched.line, fetched.depth + i) if self.along_depth else (fetched.line + i, fetched.depth)
                k.store(tile, layout.offset(*at), unwidened(run.at(i), layout.dtype))
            return
        elements = k.local("elements", layout.dtype, self._length)
        if layout.dtype.bytes == 2 and unwidened(run.at(0), layout.dtype).op == "cast":
            words = k.buffer_at(elements.address(), DType.u32)
            with k.loop(0, self._length // 2) as i:
                k.store(words, i, narrowed_pair(self.gpu, layout.dtype, run.at(2 * i), run.at(2 * i + 1)))
        else:
            with k.loop(0, self._length) as i:
                k.store(elements, i, unwidened(run.at(i), layout.dtype))
        k.move(tile, layout.offset(fetched.line, fetched.depth), elements, 0, self._length)
