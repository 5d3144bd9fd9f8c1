"""Depthwise convolution and pooling: four channels at a time, with no padding, since taps outside are skipped."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import flatten, point, replaced
from ...compiler.ir.primitives import Conv, Elements, Pool, Window
from ...compiler.ir.scalars import identity_of
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.lowering.group import Group
from ..cpu.gemm.panels import panels_of
from ..cpu.machines import Machine
from .results import STAGED, lanes_for, part_of, stage, store_results

_CHANNELS_AT_ONCE = 4
_MOST_UNROLLED_TAPS = 3


def is_by_channel(group: Group, anchor: Step) -> bool:
    if isinstance(anchor.primitive, Pool):
        return True
    x, _ = group.factors_of(anchor)
    return isinstance(anchor.primitive, Conv) and x.shape[1] == anchor.type.shape[1] == anchor.primitive.groups


def lower_window(group: Group, anchor: Step, machine: Machine) -> None:
    k, primitive, dtype = group.k, anchor.primitive, anchor.type.dtype.compute
    assert isinstance(primitive, Conv | Pool)
    x, *filters = group.operands_of(anchor)
    window, channels = primitive.window, anchor.type.shape[1]
    at_once = math.gcd(channels.value or 1, _CHANNELS_AT_ONCE)
    lanes = lanes_for(machine, x[point(x.shape)]) if at_once == _CHANNELS_AT_ONCE else 1
    vectors = [start + d.lane(lanes) for start in range(0, at_once, lanes)]
    panels = panels_of(group, _by_tap(filters[0]), at_once, len(window.kernel)) if filters else None
    staged = k.local("staged", dtype, STAGED)

    with k.nest(replaced(group.extents, 1)) as steps, k.loop(0, d.ceildiv(channels, STAGED)) as chunk:
        image, *position = map(operator.add, steps, replaced(group.corner, 1))
        width = part_of(channels, STAGED, chunk)
        with k.loop(0, width // at_once) as block:
            number = chunk * (STAGED // at_once) + block
            panel = panels.panel(k, (), number) if panels else None
            totals = [k.variable(identity_of(primitive.combiner, dtype), lanes, "total") for _ in vectors]
            for tap, source in _taps_inside(k, window, tuple(position), x.shape[2:]):
                for total, vector in zip(totals, vectors, strict=True):
                    value = x[image, number * at_once + vector, *source]
                    if panel:
                        k.assign(total, fma(value, panel.read(tap, vector), total.value))
                    else:
                        k.assign(total, value.apply(primitive.combiner, value, total.value))
            stage(k, staged, block * at_once, [total.value for total in totals])
        store_results(group, machine, staged, d.ZERO, width, lambda j: (image, chunk * STAGED + j, *position))


def _by_tap(w: Elements) -> Elements:
    return Elements(TensorType(w.type.dtype, (*w.shape[2:], w.shape[0])), lambda at: w[at[-1], 0, *at[:-1]])


def _taps_inside(k: KernelBuilder, window: Window, position: Index, extents: Index) -> Iterator[tuple[Dim, Index]]:
    """Yields the number of each and where it falls, in row-major order."""
    *outer_extents, width = window.kernel
    unrolled = int(width) if width.value and width.value <= _MOST_UNROLLED_TAPS else 1
    with k.nest(outer_extents) as outer:
        *line, _ = window.source(position, (*outer, d.ZERO))
        with k.branch(d.product(map(d.within, line, extents))), k.loop(0, width // unrolled) as trip:
            for tap in ((*outer, trip * unrolled + number) for number in range(unrolled)):
                source = window.source(position, tap)
                with k.branch(d.within(source[-1], extents[-1])):
                    yield flatten(tap, window.kernel), source
