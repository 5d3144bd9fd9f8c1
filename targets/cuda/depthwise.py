"""Depthwise convolution. A warp spans the channels, and each thread has a few positions that share their weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import flatten
from ...compiler.ir.primitives import Conv
from ...compiler.ir.scalars import const
from ...compiler.lowering.group import Group
from .statements import GpuBuilder

_POSITIONS = 2


@dataclass(frozen=True)
class _FeaturesLast:
    def __call__(self, filters: np.ndarray) -> np.ndarray:
        return np.moveaxis(filters, 0, -1)


def lower_depthwise(k: GpuBuilder, group: Group, anchor: Step) -> bool:
    conv, (x, w), zero = anchor.primitive, group.operands_of(anchor), const(0, anchor.type.dtype.compute)
    assert isinstance(conv, Conv)
    if conv.groups == 1 or w.shape[1] != 1 or 0 in anchor.type.shape:
        return False
    window, features, number = conv.window, w.shape[0], group.constant(anchor, 1)
    packed = None if number is None else k.packed(number, w.type.dtype, _FeaturesLast())
    *outer, length = window.extents
    grid = [x.shape[0], *outer, d.ceildiv(length, _POSITIONS), features]
    with k.parallel(d.product(grid), d.product(window.kernel)) as item:
        image, *line, which, feature = k.locate(item, grid)
        channel = k.bind(feature // (features // conv.groups))
        totals = {which * _POSITIONS + i: k.variable(zero, hint="total") for i in range(_POSITIONS)}
        with k.nest(window.kernel) as tap:
            stored = w[feature, 0, *tap] if packed is None else packed[flatten(tap, window.kernel) * features + feature]
            weight = k.let(stored.cast(zero.dtype))
            for column, total in totals.items():
                value = window.read(x, image, channel, window.source((*line, column), tap), zero)
                k.assign(total, fma(value, weight, total.value))
        for column, total in totals.items():
            with k.branch(d.less(column, length)):
                group.store((image, feature, *line, *k.locate(column, [length])), total.value)
    return True
