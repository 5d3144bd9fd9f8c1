"""Linear quantization: between real numbers and their narrow codes."""

from __future__ import annotations

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import clip, equal, maximum, minimum, round_even, where
from ...ir.builder import refusal
from ...ir.dims import Index
from ...ir.dtypes import FLOATS, DType, value_range
from ...ir.folding import known
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Elements
from ...ir.scalars import Expr
from ..registry import operator
from ..weights import element_type
from .casts import convert
from .contrib import MICROSOFT, require_numbers, require_reals
from .operands import axis_in, require_rank, stretched


def centred(codes: Value, zero_point: Value | None) -> Value:
    """The codes less their zero point, which broadcasts to them. Integers become int32, so nothing is rounded."""
    require_numbers(codes)
    wide = DType.f32 if codes.dtype in FLOATS else DType.i32
    if zero_point is None:
        return t.cast(codes, wide)
    if zero_point.dtype is not codes.dtype:
        raise refusal(f"its zero point must be a {codes.dtype.numpy} like its data, not a {zero_point.dtype.numpy}")
    spread, array = stretched(t.cast(zero_point, wide), codes.shape, "its zero point"), known(zero_point)
    is_symmetric = array is not None and wide is DType.i32 and not array.any()
    return t.cast(codes, wide) if is_symmetric else t.cast(codes, wide) - spread


def dequantize(codes: Value, scale: Value, zero_point: Value | None = None) -> Value:
    """In float32."""
    require_numbers(scale)
    return t.cast(centred(codes, zero_point), DType.f32) * stretched(t.cast(scale, DType.f32), codes.shape, "its scale")


def encode(steps: Value, zero_point: Value | None, dtype: DType, saturate: bool = True) -> Value:
    """The nearest codes to numbers that have been divided by their scale."""
    require_numbers(zero_point)
    offset = None if zero_point is None else stretched(t.cast(zero_point, DType.f32), steps.shape, "its zero point")
    steps = t.cast(steps, DType.f32)
    if dtype in FLOATS:
        return convert(steps if offset is None else steps + offset, dtype, saturate)
    rounded = round_even(steps)
    return t.cast(clip(rounded if offset is None else rounded + offset, *value_range(dtype)), dtype)


def quantize(x: Value, scale: Value, zero_point: Value | None, dtype: DType) -> Value:
    require_reals(scale)
    return encode(x / stretched(t.cast(scale, x.dtype), x.shape, "its scale"), zero_point, dtype)


def along_axis(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast to `x`."""
    if block_size < 0:
        raise refusal("its block_size must not be negative")
    if parameter.tensor.size == 1 and (not block_size or parameter.rank < 2):
        return t.reshape(parameter, ())
    axis = axis_in(axis, x.rank)
    if not block_size:
        require_rank(parameter, 1, 1, "a scale or zero point without a block_size")
        return t.unsqueeze(parameter, range(1, x.rank - axis))
    require_rank(parameter, x.rank, x.rank, "a blocked scale or zero point")
    blocks = replaced(x.shape, axis, d.ceildiv(x.shape[axis], block_size))
    for given, wanted in zip(parameter.shape, blocks, strict=True):
        t.agree(given, wanted, "the extents of the scale or zero point and of the blocks")

    def element(index: Index, values: Elements) -> Expr:
        return values[replaced(index, axis, index[axis] // block_size)]

    return t.generate(parameter.dtype, x.shape, element, parameter)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Value, scale: Value, zero_point: Value | None = None,
    *, axis: int = 1, block_size: int = 0, output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> Value:  # fmt: skip
    require_numbers(x, scale)
    dtype = element_type(output_dtype, "output_dtype") if output_dtype else DType.u8
    if zero_point is not None:
        if output_dtype and dtype is not zero_point.dtype:
            raise refusal("its output_dtype must be the type of its zero point")
        dtype, zero_point = zero_point.dtype, along_axis(zero_point, x, axis, block_size)
    division = element_type(precision, "precision") if precision else DType.f32
    divisor = stretched(t.cast(along_axis(scale, x, axis, block_size), division), x.shape, "its scale")
    steps = t.cast(t.cast(x, division), division.compute) / t.cast(divisor, division.compute)
    return encode(t.cast(steps, division), zero_point, dtype, bool(saturate))


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Value, scale: Value, zero_point: Value | None = None,
    *, axis: int = 1, block_size: int = 0, output_dtype: int = 0,
) -> Value:  # fmt: skip
    if zero_point is not None:
        zero_point = along_axis(zero_point, x, axis, block_size)
    if not output_dtype and scale.dtype is DType.f8e8m0:
        raise refusal("with a scale of float8e8m0, it needs an output_dtype")
    result = dequantize(x, along_axis(scale, x, axis, block_size), zero_point)
    return t.cast(result, element_type(output_dtype, "output_dtype") if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    low, high = (t.reshape(t.reduce(op, x, range(x.rank)), ()) for op in ("min", "max"))
    low, high = minimum(low, 0), maximum(high, 0)
    scale = where(equal(low, high), t.constant(np.float32(1)), (high - low) / 255)
    zero_point = encode(-low / scale, None, DType.u8)
    return [quantize(x, scale, zero_point, DType.u8), scale, zero_point]
