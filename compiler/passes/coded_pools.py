"""Takes the maximum of a window before it is dequantized: each code is then widened once, and none can be NaN."""

from __future__ import annotations

import numpy as np

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.dims import Shape
from ..ir.dtypes import DType, value_range
from ..ir.folding import known
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Broadcast, Pool, Window
from .quantization import dequantized
from .rewriter import rewrite


def pool_codes(graph: Region) -> bool:
    return rewrite(graph, _on_codes)


def _on_codes(node: Node) -> Value | None:
    pool = node.primitive
    found = dequantized(node.inputs[0]) if isinstance(pool, Pool) and pool.op == "max" else None
    if found is None or not isinstance(pool, Pool) or not _meets_the_input(pool.window, found.codes.shape[2:]):
        return None
    scale, zero_point = _uniform(found.scale), 0 if found.zero_point is None else _uniform(found.zero_point)
    low, high = value_range(found.codes.dtype)
    # Only these keep the order of the codes.
    if scale is None or zero_point is None or not (0 < scale < np.inf and low <= zero_point <= high):
        return None
    return t.cast(t.cast(t.emit(pool, found.codes), DType.i32) - zero_point, DType.f32) * scale


def _uniform(x: Value) -> float | None:
    """The one number that it repeats, if that is known."""
    array = known(x.operands[0] if x.made_by(Broadcast) else x)
    return array.item() if array is not None and array.size == 1 else None


def _meets_the_input(window: Window, extents: Shape) -> bool:
    """Whether every window is sure to. The maximum of padding alone is -inf, which no code stands for."""
    last = window.source(tuple(extent - 1 for extent in window.extents), (d.ZERO,) * len(extents))
    starts = map(d.less, window.before, window.kernel)
    conditions = *starts, *map(d.less, last, extents), *(d.less(0, extent) for extent in extents)
    return set(window.dilations) == {1} and d.product(conditions) == 1
