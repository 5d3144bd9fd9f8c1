"""A depthwise convolution with its pointwise neighbours, a few rows at a time.

Each thread walks down its share of the images. It keeps only the rows that the window still needs, so the wide
tensors between the three never leave its cache.
"""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import equal
from ...compiler.ir.dims import ZERO, Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Chain, Fused
from ...compiler.ir.indexing import replaced, strides_of
from ...compiler.ir.primitives import Conv
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import THREADS, Buffer
from ...compiler.lowering.group import Group, Rows
from ...compiler.lowering.loops import VIRTUAL_LANES
from ...compiler.lowering.storage import Strided
from .conv import lower_conv
from .gemm.row_tiles import even_parts
from .machines import Machine
from .windows import lower_window

_LINE = 16  # Words between the threads' entries, so that they share no cache line.


def lower_chain(group: Group, chain: Chain, machine: Machine) -> None:
    k = group.k
    middle = next(number for number, link in enumerate(chain.links) if _conv(link).groups > 1)
    widening, depthwise, narrowing = chain.links[:middle], chain.links[middle], chain.links[middle + 1 :]
    window, (images, channels, height, width) = _conv(depthwise).window, depthwise.domain
    stride, span = window.strides[0], (window.kernel[0] - 1) * window.dilations[0] + 1
    source_row = d.total(channels * link.domain[3] for link in widening)
    row_bytes = (source_row * stride + channels * width * len(narrowing)) * DType.f32.bytes

    most_rows = d.minimum(machine.cache_bytes // 3 // d.maximum(row_bytes, 1), images * height // (2 * THREADS))
    steps, step = even_parts(k, height, most_rows)
    # The item that each thread did last, whose rows it still has.
    latest = k.scratch("latest", DType.i64, THREADS * _LINE)
    with k.loop(0, THREADS) as worker:
        k.store(latest, worker * _LINE, -1)

    with k.parallel(images * steps, step * width * channels * 4) as item:
        image, number = k.locate(item, [images, steps])
        first = k.bind(number * step)
        rows, received = Rows(image, first, k.bind(d.maximum(d.minimum(step, height - first), 0))), None

        def source(row: Dim, tap: Dim) -> Dim:
            return k.bind(d.clamp(row * stride + tap - window.before[0], 0, widening[0].domain[2]))

        for link in widening:
            sources = k.private("rows", DType.f32, ((step - 1) * stride + span) * source_row)
            follows = k.bind(equal(latest[k.worker * _LINE], item - 1)) * d.less(0, number)
            k.store(latest, k.worker * _LINE, item)
            top, bottom = source(first, ZERO), source(first + rows.count - 1, span)
            kept = k.bind(follows * d.maximum(source(first - 1, span) - top, 0))
            _move_up(k, sources, (top - source(first - step, ZERO)) * source_row, kept * source_row)
            received = rows_from(top, sources, link.steps[-1].type)
            fresh = Rows(image, k.bind(top + kept), k.bind(d.maximum(bottom - top - kept, 0)))
            _lower(group.link(link, None, received, fresh), machine)
        passed = None
        if narrowing:
            passed = rows_from(first, k.private("rows", DType.f32, step * channels * width), depthwise.steps[-1].type)
        _lower(group.link(depthwise, received, passed, rows), machine)
        for link in narrowing:
            _lower(group.link(link, passed, None, rows), machine)


def _conv(link: Fused) -> Conv:
    assert link.anchor and isinstance(link.anchor.primitive, Conv)
    return link.anchor.primitive


def _lower(link: Group, machine: Machine) -> None:
    assert link.fused.anchor
    is_written = (lower_window if _conv(link.fused).groups > 1 else lower_conv)(link, link.fused.anchor, machine)
    assert is_written


def rows_from(top: Dim, buffer: Buffer, type: TensorType) -> Strided:
    """A whole tensor, of which only some rows of one image may be touched."""
    strides = replaced(strides_of(type.shape, innermost=1), 0, 0)
    return Strided(buffer, type, strides, -top * strides[2])


def _move_up(k: KernelBuilder, buffer: Buffer, distance: Dim, count: Dim) -> None:
    for lanes in k.vectors(count, VIRTUAL_LANES):
        k.store(buffer, lanes.index, buffer[distance + lanes.index], lanes.mask)
