"""The moves that a growing cache needs. Like a block's copy, each is one kernel for every size."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ..ir import dims as d
from ..ir.dims import Dim
from ..ir.dtypes import DType
from ..ir.scalars import Expr
from ..ir.state import CAPACITY_STEP
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Kernel
from .blocks import write_block
from .loops import VIRTUAL_LANES

if TYPE_CHECKING:
    from .host import Host

_ROWS, _USED, _OLD_PITCH, _NEW_PITCH = (d.symbol(f"spread_{name}") for name in ("rows", "used", "old", "new"))


def spread_rows(host: Host, address: Expr, rows: Dim, used: Expr, old_pitch: Expr, new_pitch: Expr) -> None:
    """Moves rows further apart where they lie. Sizes are in bytes. It has happened, even if the run then fails."""
    if host.device.has_fast_threads:
        host.launch(_spread(), [], [address], {_ROWS: rows, _USED: used, _OLD_PITCH: old_pitch, _NEW_PITCH: new_pitch})
        return
    with host.k.branch(used > 0):
        size = host.k.position(old_pitch * rows, d.dim(d.MAX_EXTENT))
        copy = host.memory.acquire(TensorType(DType.u8, (size,)))
        write_block(host, DType.u8, address, copy.address, d.dim(1), size, size)
        write_block(host, DType.u8, copy.address, address, rows, old_pitch, new_pitch)
        host.memory.release(copy)
        host.device.wait(host.k, host.memory)


@cache
def _spread() -> Kernel:
    """It goes backwards, since a row may land on its own end or the next."""
    k = KernelBuilder("spread")
    data = k.parameter("rows", DType.u8)
    vectors = d.ceildiv(_USED, CAPACITY_STEP)
    with k.loop(1, _ROWS) as rows_done, k.loop(0, vectors) as vectors_done:
        row = _ROWS - rows_done
        column = (vectors - 1 - vectors_done) * CAPACITY_STEP + d.lane(CAPACITY_STEP)
        k.store(data, row * _NEW_PITCH + column, data[row * _OLD_PITCH + column])
    return k.finish()


class RaggedRows(NamedTuple):
    """Each item of a batch has so many `heads` of the `total`. In elements: a row's new `columns`, the distance to the
    next row, the `step` to the next position, and the `end` of the longest row afterwards.
    """

    total: Dim
    heads: Dim
    columns: Dim
    pitch: Dim
    step: Dim
    end: Dim


_RAGGED = RaggedRows(*(d.symbol(f"ragged_{name}") for name in RaggedRows._fields))


def append_ragged(host: Host, dtype: DType, source: Expr, starts: Expr, target: Expr, rows: RaggedRows) -> None:
    """At each item's own position, with zeros after it."""
    kernel = _append_ragged(DType[f"u{8 * dtype.bytes}"])
    host.launch(kernel, [], [source, starts, target], dict(zip(_RAGGED, rows, strict=True)))


@cache
def _append_ragged(dtype: DType) -> Kernel:
    k, rows = KernelBuilder("append"), _RAGGED
    source, starts, target = k.parameter("in", dtype), k.parameter("starts", DType.i64), k.parameter("out", dtype)
    with k.parallel(rows.total, rows.columns // VIRTUAL_LANES + 16) as row:
        start = k.bind(starts[row // rows.heads]) * rows.step
        place = k.pointer(target, row * rows.pitch + start)
        for lanes in k.vectors(rows.columns, VIRTUAL_LANES):
            k.store(place, lanes.index, source[row * rows.columns + lanes.index], lanes.mask)
        for lanes in k.vectors(d.maximum(rows.end - start - rows.columns, 0), VIRTUAL_LANES):
            k.store(place, rows.columns + lanes.index, 0, lanes.mask)
    return k.finish()
