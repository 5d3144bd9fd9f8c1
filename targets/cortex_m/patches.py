"""Gathers the terms of one row of a product. This is all the im2col there is, and all the padding."""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import flatten
from ...compiler.ir.primitives import Elements, Window
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.storage import Strided
from ..cpu.machines import Machine
from .cores import has_vectors

_MOST_UNROLLED = 4


def gather_run(k: KernelBuilder, machine: Machine, patch: Buffer, x: Elements, at: Index) -> None:
    """Along the last axis, at an index into the others."""
    if stored := _contiguous(x):
        copy(k, machine, patch, k.pointer(stored.buffer, stored.offset((*at, ZERO))), x.shape[-1])
        return
    with k.loop(0, x.shape[-1]) as term:
        k.store(patch, term, x[*at, term])


def gather_window(
    k: KernelBuilder, machine: Machine, patch: Buffer, pixels: Elements, window: Window, at: Index, border: Expr
) -> None:
    """`pixels` is [images, *positions, groups, channels], and `at` is an image, a window's position and a group."""
    image, *position, group = at
    _, *extents, _, channels = pixels.shape
    width = window.kernel[-1]
    stored = _contiguous(pixels)
    is_one_run = stored is not None and stored.strides[-3] * window.dilations[-1] == channels and width != 1

    def source(*tap: Dim) -> Index:
        return window.source(tuple(position), tap)

    def is_inside(*tap: Dim) -> Dim:
        return d.product(map(d.within, source(*tap), extents))

    with k.nest(window.kernel[:-1]) as outer:
        start = flatten((*outer, ZERO), window.kernel) * channels
        for is_whole in k.either(is_inside(*outer, ZERO) * is_inside(*outer, width - 1) if is_one_run else ZERO):
            if is_whole and stored:
                line = k.pointer(stored.buffer, stored.offset((image, *source(*outer, ZERO), group, ZERO)))
                copy(k, machine, k.pointer(patch, start), line, width * channels)
                continue
            with k.loop(0, width) as tap:
                place = k.pointer(patch, start + tap * channels)
                for is_pixel in k.either(is_inside(*outer, tap)):
                    if is_pixel:
                        gather_run(k, machine, place, pixels, (image, *source(*outer, tap), group))
                    else:
                        _fill(k, machine, place, border, channels)


def _contiguous(x: Elements) -> Strided | None:
    stored = Strided.behind(x)
    return stored if stored and (stored.strides[-1] == 1 or x.shape[-1] == 1) else None


def copy(k: KernelBuilder, machine: Machine, target: Buffer, source: Buffer, count: Dim) -> None:
    """Upwards, so the target may overlap the source from below. These cores load a word from any address."""
    size = count * source.dtype.bytes
    new, old = (k.buffer_at(buffer.address(), DType.u8) for buffer in (target, source))
    if has_vectors(machine):
        for lanes in k.vectors(size, machine.vector_bytes):
            k.store(new, lanes.index, old[lanes.index], lanes.mask)
        return
    _copy_each(k, k.buffer_at(new.address(), DType.i32), k.buffer_at(old.address(), DType.i32), ZERO, size // 4)
    _copy_each(k, new, old, size // 4 * 4, size % 4)


def _copy_each(k: KernelBuilder, target: Buffer, source: Buffer, first: Dim, count: Dim) -> None:
    at_once = 1 if count.value is None else max(n for n in range(1, _MOST_UNROLLED + 1) if count.value % n == 0)
    with k.loop(0, count // at_once) as trip:
        for offset in (first + trip * at_once + number for number in range(at_once)):
            k.store(target, offset, source[offset])


def _fill(k: KernelBuilder, machine: Machine, target: Buffer, value: Expr, count: Dim) -> None:
    for lanes in k.vectors(count, machine.lanes(target.dtype) if has_vectors(machine) else 1):
        k.store(target, lanes.index, value, lanes.mask)
