"""Local identities. None of them changes a bit of any result."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.control import Check
from ..ir.dims import Shape
from ..ir.dtypes import FLOATS
from ..ir.folding import splat
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Broadcast, Cast, Constant, Elementwise, Pool, Reduce, Reshape, Slice, Transpose, Window
from .rewriter import rewrite

_MAX_UNIFORM_ELEMENTS = 1 << 16
_MAX_USUAL_TAPS = 32


def simplify(graph: Region) -> bool:
    return rewrite(graph, _simpler)


def _simpler(node: Node) -> Value | list[Value] | None:
    match node.primitive, *node.inputs:
        case [Check(condition)] if condition == 1:
            return []
        case Broadcast(shape), Value() as x if (constant := x.made_by(Constant)) and _is_uniform(constant.array):
            return t.broadcast_to(t.constant(constant.array.flat[0]), shape)
        case Pool(op, window), Value() as x if (trimmed := _trimmed(window, x.shape[2:])) != window:
            return t.emit(Pool(op, trimmed), x)
        case Reshape() | Broadcast() | Reduce(), Value() as x if x.shape == node.output.shape:
            return x
        case Slice(starts, steps, shape), Value() as x if shape == x.shape and {*starts} <= {0} and {*steps} <= {1}:
            return x
        case Reshape() | Broadcast() as view, Value() as x if x.made_by(type(view)):
            return t.emit(view, x.operands[0])
        case Transpose(order), Value() as x if inner := x.made_by(Transpose):
            return t.transpose(x.operands[0], [inner.order[axis] for axis in order])
        case Reshape() | Transpose() | Slice(), Value() as x if (
            x.made_by(Broadcast) and (value := splat(x)) is not None
        ):
            return t.broadcast_to(t.constant(value), node.output.shape)
        case Cast(dtype), Value() as x if x.made_by(Broadcast) and splat(x) is not None:
            return t.broadcast_to(t.cast(x.operands[0], dtype), x.shape)
        case Elementwise("select"), Value() as condition, Value() as a, Value() as b if splat(condition) is not None:
            return a if splat(condition) else b
        case Elementwise(op), Value() as a, Value() as b:
            return _with_constant(op, a, b) or (_with_constant(op, b, a) if op in ("add", "mul") else None)
    return None


def _trimmed(window: Window, shape: Shape) -> Window:
    """Without the taps that lie beyond the input in every position, as when a huge window stands for a global one."""
    axes = zip(shape, window.before, window.dilations, strict=True)
    reaches = (d.maximum(d.ceildiv(extent + before, gap), 1) for extent, before, gap in axes)
    kernel = (
        d.minimum(taps, reach) if reach.value or taps.low > _MAX_USUAL_TAPS else taps
        for taps, reach in zip(window.kernel, reaches, strict=True)
    )
    return replace(window, kernel=tuple(kernel))


def _is_uniform(array: np.ndarray) -> bool:
    """Bit for bit, and with more than one element."""
    if not 1 < array.size <= _MAX_UNIFORM_ELEMENTS or array.dtype.hasobject:
        return False
    return array.tobytes() == array.flat[:1].tobytes() * array.size


def _with_constant(op: str, x: Value, other: Value) -> list[Value] | None:
    constant = splat(other)
    if constant is None:
        return None
    number, is_float = float(constant), x.dtype in FLOATS
    if op in ("mul", "div") and number == 1:
        return [x]
    # Adding +0 turns -0 into +0, so for floats the identities are x + -0 and x - +0.
    if op in ("add", "sub") and number == 0 and (not is_float or np.signbit(number) == (op == "add")):
        return [x]
    if op == "div" and is_float and abs(math.frexp(number)[0]) == 0.5 and 2**-14 <= abs(number) <= 2**14:
        return [x * (1 / number)]
    return None
