"""Bringing an operand's tiles to shared memory, by way of registers."""

from __future__ import annotations

from functools import partial

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index, Shape
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.ir import Buffer
from .cores import THREADS, Cores
from .operands import Side, read_run, run_length


class Stager:
    """Neighbouring threads read neighbouring runs, in the direction in which the operand is contiguous."""

    def __init__(self, cores: Cores, batches: Shape, side: Side, batch: Index, first_line: Dim, lines: int) -> None:
        self._cores, self._side, self._batch, self._first_line, self._lines = cores, side, batch, first_line, lines
        self._length, self._along_depth = run_length(cores.dtype), side.runs_along_depth(batches)
        outer, inner = (lines, cores.depth) if self._along_depth else (cores.depth, lines)
        per_pass = THREADS // (inner // self._length)
        slow, fast = cores.k.locate(cores.thread, [per_pass, inner // self._length])
        # The registers of each of the thread's runs, by the line and the depth in the tile at which it starts.
        self._runs: dict[tuple[Dim, Dim], Buffer] = {}
        for first in range(0, outer, per_pass):
            across, along = first + slow, fast * self._length
            start = (across, along) if self._along_depth else (along, across)
            self._runs[start] = cores.k.local("run", cores.dtype, self._length)

    def fetch(self, first_depth: Dim, mask: Dim) -> None:
        k, side = self._cores.k, self._side
        for start, run in self._runs.items():
            line, depth = self._first_line + start[0], first_depth + start[1]
            if self._along_depth:
                element = partial(side.element, self._batch, line)
                read_run(k, run, element, depth, side.depth, mask * d.less(line, side.extent))
            else:
                read_run(k, run, partial(self._at_depth, depth), line, side.extent, mask * d.less(depth, side.depth))

    def _at_depth(self, depth: Dim, line: Dim) -> Expr:
        return self._side.element(self._batch, line, depth)

    def stash(self, tile: Buffer) -> None:
        cores, k = self._cores, self._cores.k
        for (line, depth), run in self._runs.items():
            if self._along_depth == cores.depth_is_contiguous:
                k.move(tile, cores.offset(self._lines, line, depth), run, 0, self._length)
                continue
            with k.loop(0, self._length) as i:
                at = (line, depth + i) if self._along_depth else (line + i, depth)
                k.store(tile, cores.offset(self._lines, *at), run[i])
