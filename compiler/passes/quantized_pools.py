"""Takes the maximum of a window before it is dequantized: each value is then widened once, and none can be NaN."""

from __future__ import annotations

import numpy as np

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.dims import Shape
from ..ir.folding import splat
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Pool, Window
from ..ir.quantized import Dequantize
from .rewriter import rewrite


def pool_integers(graph: Region) -> bool:
    return rewrite(graph, _on_integers)


def _on_integers(node: Node) -> Value | None:
    pool = node.primitive
    if not isinstance(pool, Pool) or pool.op != "max" or not (dequantize := node.inputs[0].made_by(Dequantize)):
        return None
    values, *parameters = node.inputs[0].operands
    zero_point, scale = map(splat, parameters)
    # Only these keep the order of the values.
    if dequantize.bits > 8 or zero_point is None or scale is None or not 0 < float(scale) < np.inf:
        return None
    if not _meets_the_input(pool.window, values.shape[2:]):
        return None
    uniform = (t.broadcast_to(t.constant(x), node.output.shape) for x in (zero_point, scale))
    return t.emit(Dequantize(dequantize.bits), t.emit(pool, values), *uniform)


def _meets_the_input(window: Window, extents: Shape) -> bool:
    """Whether every window is sure to. The maximum of padding alone is -inf, which no integer stands for."""
    last = window.source(tuple(extent - 1 for extent in window.extents), (d.ZERO,) * len(extents))
    starts = map(d.less, window.before, window.kernel)
    conditions = *starts, *map(d.less, last, extents), *(d.less(0, extent) for extent in extents)
    return set(window.dilations) == {1} and d.product(conditions) == 1
