"""Stores a large float32 weight in half the bytes where that loses no bit, as is usual for published checkpoints."""

from __future__ import annotations

import numpy as np

from ..ir.builder import append
from ..ir.dtypes import DType
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Cast, Constant, Generate, MatMul
from .rewriter import rewrite

# Anything smaller stays in cache, where widening costs more than it saves.
_MIN_ELEMENTS = 1 << 16
_SAMPLE = 256


def narrow_weights(graph: Region) -> None:
    rewrite(graph, _narrowed)


def _narrowed(node: Node) -> Value | None:
    if not isinstance(node.primitive, Constant) or node.output.dtype is not DType.f32:
        return None
    array, value = node.primitive.array, node.output
    if array.size < _MIN_ELEMENTS or not all(_widens_freely(user, value) for user in value.uses):
        return None
    for dtype in (DType.bf16, DType.f16):
        if (
            _exactly(array.flat[:: array.size // _SAMPLE], dtype) is not None
            and (narrow := _exactly(array, dtype)) is not None
        ):
            return append(Cast(DType.f32), append(Constant(narrow)).output).output
    return None


def _widens_freely(user: Node, value: Value) -> bool:
    return isinstance(user.primitive, Generate) or (isinstance(user.primitive, MatMul) and user.inputs[0] is not value)


def _exactly(array: np.ndarray, dtype: DType) -> np.ndarray | None:
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype.numpy)
    return narrow if np.array_equal(narrow.astype(np.float32).view(np.uint32), array.view(np.uint32)) else None
