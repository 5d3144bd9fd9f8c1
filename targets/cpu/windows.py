"""Depthwise convolution and pooling: vectors along the channels, and a run of positions that share their loads."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim, Index, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import flatten, replaced
from ...compiler.ir.primitives import Conv, Elements, Pool, Window
from ...compiler.ir.quantized import Quantized
from ...compiler.ir.scalars import identity_of, truncated, when
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder, Lanes
from ...compiler.kernel.ir import Variable
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import VIRTUAL_LANES
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .gemm.panels import Panels, panels_of
from .machines import Machine

_MAX_RUN = 8
_MAX_UNROLLED_TAPS = 11
_MIN_CHANNELS = 4
# With more filters for each channel, they fill a vector of a direct convolution well enough.
_MAX_COPIES = 4


@dataclass(frozen=True)
class _Slide:
    """A pool has no `filters`."""

    x: Elements
    window: Window
    combiner: str
    filters: Panels | None


def lower_window(group: Group, anchor: Step, machine: Machine) -> bool:
    k, primitive, operands = group.k, anchor.primitive, group.operands_of(anchor)
    x, *filters = operands
    assert isinstance(primitive, Conv | Pool)
    window, channels, dtype = primitive.window, anchor.type.shape[1], anchor.type.dtype.compute
    copies = channels // primitive.groups if isinstance(primitive, Conv) else dim(1)
    is_depthwise = isinstance(primitive, Pool) or (x.shape[1] == primitive.groups and copies.high <= _MAX_COPIES)
    if not is_depthwise or channels.high < _MIN_CHANNELS or window.kernel[-1].value is None or 0 in anchor.type.shape:
        return False
    if copies != 1:
        x = _repeated(x, copies)
    stored = Strided.behind(x.values if isinstance(x, Quantized) and x.is_bytes_less_one_zero_point() else x)
    if stored is None or stored.strides[1] != 1:
        if isinstance(primitive, Pool) and not _is_worth_copying(window, channels):
            return False
        x = materialise(k, x, innermost=1).elements
    # Floats have a multiply-add, and hold small sums exactly.
    is_floated = bool(filters) and dtype is DType.i32 and _largest_sum(group.factors_of(anchor), window) <= 2**24
    x, *filters = (_as_floats(y) if is_floated else y for y in (x, *filters))
    lanes = machine.lanes(DType.f32 if dtype.bytes < 4 else dtype)
    slide = _Slide(x, window, primitive.combiner, _filters(group, filters[0], lanes) if filters else None)

    images, _, *outer, length = group.extents
    run = _run_length(length)
    grid = [images, *outer, d.ceildiv(length, run)]
    with k.parallel(d.product(grid), d.ceildiv(channels, lanes) * run * (d.product(window.kernel) + 2)) as item:
        image, *position, which = map(operator.add, k.locate(item, grid), replaced(group.corner, 1))
        first = (*position, which * run)
        # With a fixed length, the guards fold but for the first and last columns.
        for is_inside in k.either(dim(0) if length.value and length % run == 0 else _is_inside(slide, first, run)):
            for vector in k.vectors(channels, lanes):
                for number, total in enumerate(_combine(k, slide, image, vector, first, run, is_inside)):
                    column = first[-1] + number
                    result = truncated(total.value) if is_floated else total.value
                    with k.branch(dim(1) if is_inside else d.less(column, length)):
                        group.store((image, vector.index, *position, column), result, vector.mask)
    return True


def _is_worth_copying(window: Window, channels: Dim) -> bool:
    """To put the channels last, which pays where each element is read more than twice."""
    return channels.high >= VIRTUAL_LANES and d.product(window.kernel).high > 2 * math.prod(window.strides)


def _repeated(x: Elements, copies: Dim) -> Elements:
    """Each channel once for each of its filters."""
    type = replace(x.type, shape=replaced(x.shape, 1, x.shape[1] * copies))
    return Elements(type, lambda at: x[replaced(at, 1, at[1] // copies)])


def _largest_sum(operands: list[Elements], window: Window) -> float:
    bits = [(x.values if isinstance(x, Quantized) else x).type.dtype.bits for x in operands]
    return math.prod(2.0**count - 1 for count in bits) * d.product(window.kernel).high


def _as_floats(x: Elements) -> Elements:
    return Elements(replace(x.type, dtype=DType.f32), lambda index: x[index].cast(DType.f32))


def _filters(group: Group, w: Elements, lanes: int) -> Panels:
    """One panel for each vector of channels."""
    by_tap = Elements(TensorType(w.type.dtype, (*w.shape[2:], w.shape[0])), lambda at: w[at[-1], 0, *at[:-1]])
    return panels_of(group, by_tap, lanes, len(w.shape) - 2)


def _run_length(length: Dim) -> int:
    """One that wastes the least, and so needs the fewest guards."""
    if length.value is None:
        return _MAX_RUN
    return min(range(_MAX_RUN, 0, -1), key=lambda run: -(-int(length) // run) * (run + 2))


def _is_inside(slide: _Slide, first: Index, run: int) -> Dim:
    """Whether the whole run exists, and no tap of it leaves the last axis."""
    window, last = slide.window, (*first[:-1], first[-1] + run - 1)
    left, right = window.source(first, (dim(0),) * len(first)), window.source(last, tuple(n - 1 for n in window.kernel))
    return d.at_most(0, left[-1]) * d.less(right[-1], slide.x.shape[-1]) * d.less(last[-1], window.extents[-1])


def _combine(
    k: KernelBuilder, slide: _Slide, image: Dim, vector: Lanes, first: Index, run: int, is_inside: bool
) -> list[Variable]:
    """The results at `run` positions from `first` along the last axis. Taps are combined in row-major order."""
    window, x = slide.window, slide.x
    identity = identity_of(slide.combiner, x.type.dtype.compute)
    width = vector.index.width
    totals = [k.variable(identity, width, "total") for _ in range(run)]
    panel = slide.filters.panel(k, (), vector.index // width) if slide.filters else None
    taps = int(window.kernel[-1])
    unrolled = taps if taps <= _MAX_UNROLLED_TAPS else 1
    with k.nest([*window.kernel[:-1], taps // unrolled]) as (*outer, block):
        *line, _ = window.source(first, (*outer, dim(0)))
        with k.branch(d.product(d.within(i, extent) for i, extent in zip(line, x.shape[2:], strict=False))):
            uses: dict[int, list[tuple[int, Variable]]] = {}
            for tap in range(unrolled):
                for number, total in enumerate(totals):
                    uses.setdefault(number * window.strides[-1] + tap * window.dilations[-1], []).append((tap, total))
            weights = [
                k.let(panel.read(flatten((*outer, block + tap), window.kernel), d.lane(width))) if panel else None
                for tap in range(unrolled)
            ]
            for distance in sorted(uses):
                column = window.source(first, (*outer, block))[-1] + distance
                element = vector.guard(x[image, vector.index, *line, column], identity)
                value = k.let(element if is_inside else when(d.within(column, x.shape[-1]), element, identity))
                for tap, total in uses[distance]:
                    weight = weights[tap]
                    combined = value.apply(slide.combiner, value, total.value)
                    k.assign(total, combined if weight is None else fma(value, weight, total.value))
    return totals
