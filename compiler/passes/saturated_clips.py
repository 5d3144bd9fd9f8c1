"""Drops a Relu or a Clip before quantization, where the integers saturate no later than it would."""

from __future__ import annotations

import operator

import numpy as np

from ..ir import tensors as t
from ..ir.dtypes import INTEGERS, DType
from ..ir.folding import splat
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Cast, Elementwise
from .rewriter import rewrite


def drop_saturated_clips(graph: Region) -> bool:
    return rewrite(graph, _without_clips)


def _without_clips(node: Node) -> Value | None:
    """Matches cast(min(max(round(x / scale) + zero_point, low), high)). A scale that is a power of two multiplies."""
    if (
        not isinstance(node.primitive, Cast)
        or node.output.dtype not in INTEGERS
        or node.inputs[0].dtype is not DType.f32
    ):
        return None
    raised, high = _split(node.inputs[0], "min")
    moved, low = _split(raised, "max")
    rounded, zero_point = _split(moved, "add")
    if high is None or low is None or rounded.made_by(Elementwise) != Elementwise("round"):
        return None
    scaling = "div" if rounded.operands[0].made_by(Elementwise) == Elementwise("div") else "mul"
    clipped, scale = _split(rounded.operands[0], scaling)
    if scale is None or not 0 < scale < np.inf:
        return None
    scaled = operator.truediv if scaling == "div" else operator.mul

    def quantized(bound: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(np.rint(scaled(bound, scale)) + (0 if zero_point is None else zero_point))

    x = clipped
    for op, is_beyond, end in ("min", operator.ge, high), ("max", operator.le, low):
        inner, bound = _split(x, op)
        if bound is not None and is_beyond(quantized(bound), end):
            x = inner
    if x is clipped:
        return None
    x = t.elementwise("round", scaled(x, rounded.operands[0].operands[1]))
    if zero_point is not None:
        x = x + moved.operands[1]
    x = t.elementwise("min", t.elementwise("max", x, raised.operands[1]), node.inputs[0].operands[1])
    return t.cast(x, node.output.dtype)


def _split(x: Value, op: str) -> tuple[Value, np.ndarray | None]:
    """The operands of `op` with a constant on its right; or else `x` itself."""
    if x.made_by(Elementwise) == Elementwise(op) and (constant := splat(x.operands[1])) is not None:
        return x.operands[0], constant
    return x, None
