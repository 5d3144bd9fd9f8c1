"""The operands of a product, and reading them in runs: one wide load where memory allows, else one for each element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, Shape
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import flatten
from ...compiler.ir.integers import exact_dim
from ...compiler.ir.scalars import Expr, const, find, when
from ...compiler.ir.substitution import Substitution, estimate
from ...compiler.kernel.ir import Buffer
from .statements import RUN_BYTES, GpuBuilder


@dataclass(frozen=True)
class Side:
    """For each batch, `extent` lines of `depth` elements: the rows of the left operand, or the right one's columns."""

    extent: Dim
    depth: Dim
    element: Callable[[Index, Dim, Dim], Expr]

    def runs_along_depth(self, batch: Shape) -> bool:
        """Whether neighbours in depth are as near in memory as neighbouring lines."""
        if self.extent == 1 or self.depth == 1:
            return self.extent == 1
        line, depth = d.counter("line", self.extent), d.counter("depth", self.depth)
        offsets = [load.dims[0] for load in find("load", self.element((ZERO,) * len(batch), line, depth))]

        def stride(x: Dim) -> float:
            steps = [abs(estimate(_at(offset, x, 1) - _at(offset, x, 0))) for offset in offsets]
            return min(filter(None, steps), default=np.inf)

        return stride(depth) <= stride(line)


def _at(offset: Dim, counter: Dim, position: int) -> Dim:
    return Substitution({counter: position}).dim(offset)


@dataclass(frozen=True)
class Lines:
    """Packs a constant as lines, padded with zeros to whole runs. The last `depth_axes` of `order` make up a line."""

    order: tuple[int, ...]
    depth_axes: int

    def __call__(self, array: np.ndarray) -> np.ndarray:
        moved = array.transpose(self.order)
        lines = moved.reshape(-1, int(np.prod(moved.shape[-self.depth_axes :])))
        packed = np.zeros((len(lines), lines.shape[1] + -lines.shape[1] % (RUN_BYTES // array.itemsize)), array.dtype)
        packed[:, : lines.shape[1]] = lines
        return packed


def packed_side(buffer: Buffer, batch: Shape, extent: Dim, depth: Dim) -> Side:
    """Of a constant that `Lines` has packed. `batch` has the first extents of the product's."""
    pitch = d.round_up(depth, run_length(buffer.dtype))

    def element(index: Index, line: Dim, position: Dim) -> Expr:
        offset = (flatten(index[: len(batch)], batch) * extent + line) * pitch + position
        return buffer[offset].cast(buffer.dtype.compute)

    return Side(extent, pitch, element)


def run_length(dtype: DType) -> int:
    return RUN_BYTES // dtype.bytes


def read_run(k: GpuBuilder, into: Buffer, element: Callable[[Dim], Expr], first: Dim, end: Dim, mask: Dim) -> None:
    """Fills `into` with a run of elements from `first`, a multiple of its length. Those not below `end` are 0."""
    length, zero = run_length(into.dtype), const(0, into.dtype)
    whole = _contiguous(element(first + d.lane(length)), into.dtype) if end % length == 0 else None
    if whole is None:
        with k.loop(0, length) as i:
            k.store(into, i, when(mask * d.less(first + i, end), _unwidened(element(first + i), into.dtype), zero))
        return
    source, offset, is_stored = whole
    for is_inside in k.either(mask * d.less(first, end) * is_stored):
        if is_inside:
            k.move(into, 0, source, offset, length)
        else:
            with k.loop(0, length) as i:
                k.store(into, i, zero)


def _unwidened(x: Expr, dtype: DType) -> Expr:
    return x.args[0] if x.op == "cast" and x.args[0].dtype is dtype and x.dtype is dtype.compute else x.cast(dtype)


def _contiguous(run: Expr, dtype: DType) -> tuple[Buffer, Dim, Dim] | None:
    """The buffer and the aligned offset at which the run lies, and the condition without which it is zeros."""
    condition: Dim | None = d.dim(1)
    if run.op == "when" and run.args[2] is const(0, run.dtype):
        condition, run = exact_dim(run.args[0]), run.args[1]
    load, length = _unwidened(run, dtype), run_length(dtype)
    if condition is None or condition.width > 1 or load.op != "load":
        return None
    offset = load.dims[0] - d.lane(length)
    return (load.attr, offset, condition) if offset.width == 1 and offset % length == 0 else None
