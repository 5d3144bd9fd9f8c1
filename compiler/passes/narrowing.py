"""Stores constants in narrower types where that loses no bit.

Published float32 weights were mostly trained in half precision, and then take half the memory traffic.
"""

from __future__ import annotations

import numpy as np

from ...runtime.threads import map_on_threads
from ..ir.builder import append
from ..ir.dtypes import DType
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Cast, Constant, Generate, MatMul
from .rewriter import rewrite

# A smaller weight stays in cache, where widening costs more than it saves.
_MIN_WEIGHTS = 1 << 16
_SAMPLE = 256
_PIECE = 1 << 17


def narrow_constants(graph: Region) -> None:
    rewrite(graph, _narrowed)


def _narrowed(node: Node) -> Value | None:
    if not isinstance(node.primitive, Constant):
        return None
    array, value = node.primitive.array, node.output
    for dtype in _candidates(value, array.size):
        is_likely = exactly_as(array.flat[:: array.size // _SAMPLE + 1], dtype) is not None
        if is_likely and (narrow := exactly_as(array, dtype)) is not None:
            return append(Cast(value.dtype), append(Constant(narrow)).output).output
    return None


def _candidates(value: Value, size: int) -> tuple[DType, ...]:
    def is_weight_of(user: Node) -> bool:
        is_matrix = isinstance(user.primitive, MatMul) and user.inputs[0] is not value
        return is_matrix or isinstance(user.primitive, Generate)

    if value.dtype is DType.f32 and size >= _MIN_WEIGHTS and all(map(is_weight_of, value.uses)):
        return DType.bf16, DType.f16
    return ()


def exactly_as(array: np.ndarray, dtype: DType) -> np.ndarray | None:
    """By pieces, which stay in cache, and which the cores can share."""
    wide = np.ascontiguousarray(array).reshape(-1)
    narrow = np.empty(wide.shape, dtype.numpy)

    def is_exact(start: int) -> bool:
        old, new = wide[start : start + _PIECE], narrow[start : start + _PIECE]
        if dtype is DType.bf16:
            new.view(np.uint16)[:] = old.view(np.uint32) >> 16
            return not old.view(np.uint16)[::2].any()
        with np.errstate(all="ignore"):
            new[:] = old
        return np.array_equal(new.astype(old.dtype).view(np.uint32), old.view(np.uint32))

    return narrow.reshape(array.shape) if all(map_on_threads(is_exact, range(0, wide.size, _PIECE))) else None
