"""Pooling and convolution in small groups: vectors along the channels, and a run of positions that share loads."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim, Index, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import contiguous_axis, flatten, point, replaced
from ...compiler.ir.planes import MAX_GROUP, slides_on_planes
from ...compiler.ir.primitives import Conv, Elements, Pool, Window
from ...compiler.ir.quantized import Quantized
from ...compiler.ir.scalars import Expr, find, identity_of, pick, truncated, when
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder, Lanes
from ...compiler.kernel.ir import Variable
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import VIRTUAL_LANES
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .gemm.panels import Panels, panels_of
from .machines import Machine
from .planes import lower_planes

_MAX_RUN = 8
_MAX_UNROLLED_TAPS = 11


@dataclass(frozen=True)
class _Slide:
    """A pool has no `filters`. Each result comes from `mixed` channels, those of its group."""

    x: Elements
    window: Window
    combiner: str
    filters: Panels | None
    mixed: int


def lower_window(group: Group, anchor: Step, machine: Machine) -> bool:
    k, primitive, operands = group.k, anchor.primitive, group.operands_of(anchor)
    x, *filters = operands
    assert isinstance(primitive, Conv | Pool)
    window, channels, dtype = primitive.window, anchor.type.shape[1], anchor.type.dtype.compute
    index = point(x.shape)
    offsets = [load.dims[0] for load in find("load", x[index])]
    if slides_on_planes(anchor, x.shape, contiguous_axis(offsets, index, x.shape)):
        lower_planes(group, anchor, machine)
        return True
    if channels.high < MAX_GROUP or window.kernel[-1].value is None or 0 in anchor.type.shape:
        return False
    mixed = 1
    if isinstance(primitive, Conv):
        inputs, features = filters[0].shape[1], channels // primitive.groups
        # The channels of a group must share a vector on every CPU.
        is_square = inputs == features and inputs in (2, MAX_GROUP) and primitive.groups > 1
        if features.high > MAX_GROUP or not (inputs == 1 or is_square):
            return False
        mixed = int(inputs)
        if features != inputs:
            x = _repeated(x, features)
    stored = Strided.behind(x.values if isinstance(x, Quantized) and x.is_bytes_less_one_zero_point() else x)
    if stored is None or stored.strides[1] != 1:
        if isinstance(primitive, Pool) and not _is_worth_copying(window, channels):
            return False
        x = materialise(k, x, innermost=1).elements
    # Floats have a multiply-add, and hold small sums exactly.
    is_floated = (
        bool(filters) and dtype is DType.i32 and _largest_sum(group.factors_of(anchor), window) * mixed <= 2**24
    )
    x, *filters = (_as_floats(y) if is_floated else y for y in (x, *filters))
    lanes = max(machine.lanes(DType.f32 if dtype.bytes < 4 else dtype), mixed)
    slide = _Slide(x, window, primitive.combiner, _filters(group, filters[0], lanes) if filters else None, mixed)

    images, _, *outer, length = group.extents
    run = _run_length(length)
    grid = [images, *outer, d.ceildiv(length, run)]
    with k.parallel(d.product(grid), d.ceildiv(channels, lanes) * run * (d.product(window.kernel) * mixed + 2)) as item:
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
    type = TensorType(w.type.dtype, (*w.shape[2:], w.shape[1], w.shape[0]))
    return panels_of(group, Elements(type, lambda at: w[at[-1], at[-2], *at[:-2]]), lanes, len(w.shape) - 1)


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
            first_weight = flatten((*outer, block), window.kernel) * slide.mixed
            count = unrolled * slide.mixed
            weights = [k.let(panel.read(first_weight + n, d.lane(width))) for n in range(count)] if panel else []
            for distance in sorted(uses):
                column = window.source(first, (*outer, block))[-1] + distance
                element = vector.guard(x[image, vector.index, *line, column], identity)
                value = k.let(element if is_inside else when(d.within(column, x.shape[-1]), element, identity))
                members = _members(k, value, slide.mixed)
                for tap, total in uses[distance]:
                    if not weights:
                        k.assign(total, value.apply(slide.combiner, value, total.value))
                    for member, weight in zip(members, weights[tap * slide.mixed :], strict=False):
                        k.assign(total, fma(member, weight, total.value))
    return totals


def _members(k: KernelBuilder, channels: Expr, size: int) -> list[Expr]:
    """Each channel of a group, in all the lanes of that group."""
    if size == 1 or channels.width == 1:
        return [channels] * size
    firsts = [lane - lane % size for lane in range(channels.width)]
    return [k.let(pick([first + member for first in firsts], channels)) for member in range(size)]
