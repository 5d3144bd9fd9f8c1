"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import ceil
from ...ir.builder import check, refusal
from ...ir.dims import Index
from ...ir.dtypes import FLOATS, DType
from ...ir.folding import contents
from ...ir.graph import Value
from ...ir.integers import MAX_DATA_DIM, as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, lift
from ..registry import operator
from .operands import extents_of, only_element, require_one_of, steps_between


@operator("Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
    sparse_value: np.ndarray | None = None,
) -> Value:
    forms = (
        (value, None),
        (sparse_value, None),
        *((np.array(text, object), None) for text in (value_string, value_strings) if text is not None),
        (value_float, DType.f32),
        (value_floats, DType.f32),
        (value_int, DType.i64),
        (value_ints, DType.i64),
    )
    given = [form for form in forms if form[0] is not None]
    if len(given) != 1:
        raise refusal("it needs exactly one value")
    return t.constant(*given[0])


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    return t.broadcast_to(t.reshape(t.constant(np.float32(0) if value is None else value), ()), extents_of(shape))


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = DType.f32) -> Value:
    require_one_of("stash_type", stash_type, [int(dtype) for dtype in sorted(FLOATS)])
    if start.dtype not in FLOATS:
        return _integer_range(*(t.reshape(x, ()) for x in (start, limit, delta)))
    wide = DType.f64 if stash_type == DType.f64 else start.dtype.compute
    first, end, step = (only_element(x).cast(wide) for x in (start, limit, delta))
    check(as_dim(abs(step) > 0), "its delta cannot be 0")
    count = as_dim(ceil((end.cast(DType.f64) - first.cast(DType.f64)) / step.cast(DType.f64)).cast(DType.i64))
    return t.generate(start.dtype, [d.maximum(count, 0)], lambda index: first + lift(index[0], step.dtype) * step)


def _integer_range(start: Value, limit: Value, delta: Value) -> Value:
    """Only the distance goes to the host, which would clamp a start as large as a timestamp."""
    step, distance = t.dim_of(delta), t.dim_of(t.cast(limit, DType.i64) - t.cast(start, DType.i64))
    check(1 - d.equal(step, 0), "its delta cannot be 0")
    if distance.low <= -MAX_DATA_DIM and step.value not in (1, -1):
        check(d.less(d.maximum(distance, -distance), MAX_DATA_DIM), "its start and its limit lie over 2**60 apart")
    count, origin = steps_between(d.ZERO, distance, step), contents(start)

    def element(index: Index, *unknown: Elements) -> Expr:
        return (origin or unknown[0])[()] + lift(index[0] * step, start.dtype)

    return t.generate(start.dtype, [count], element, *[] if origin else [start])
