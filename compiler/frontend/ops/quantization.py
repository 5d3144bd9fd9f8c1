"""Linear quantization: between real numbers and the narrow values that stand for them."""

from __future__ import annotations

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import clip, equal, maximum, minimum, round_even, where
from ...ir.builder import refusal
from ...ir.dims import Index, Shape
from ...ir.dtypes import FLOATS, INTEGERS, DType, value_range
from ...ir.folding import known
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Elements
from ...ir.quantized import Centre, Dequantize
from ...ir.scalars import Expr
from ..registry import operator
from ..weights import element_type
from .casts import convert
from .contrib import MICROSOFT, require_numbers, require_reals
from .operands import axis_in, require_rank, stretched


def _zero_point_for(values: Value, zero_point: Value | None, shape: Shape) -> Value:
    """Stretched to `shape`. One that is absent or all zeros becomes a single 0, which costs a kernel nothing."""
    if zero_point is not None:
        if zero_point.dtype is not values.dtype:
            raise refusal(
                f"its zero point must be a {values.dtype.numpy} like its data, not a {zero_point.dtype.numpy}"
            )
        spread, array = stretched(zero_point, shape, "its zero point"), known(zero_point)
        if array is None or array.astype(np.float32).any():
            return spread
    return t.full(shape, 0, values.dtype)


def centred(values: Value, zero_point: Value | None) -> Value:
    """Less their zero point, which broadcasts to them, and in a type in which that is exact."""
    require_numbers(values)
    if values.dtype in FLOATS and zero_point is None:
        return t.cast(values, DType.f32)
    zero_point = _zero_point_for(values, zero_point, values.shape)
    if values.dtype in INTEGERS and values.dtype.bits <= 8:
        return t.emit(Centre(), values, zero_point)
    wide = DType.f32 if values.dtype in FLOATS else DType.i32
    return t.cast(values, wide) - t.cast(zero_point, wide)


def dequantize(values: Value, scale: Value, zero_point: Value | None = None, block: int = 1, axis: int = 0) -> Value:
    """In float32. The scale and the zero point broadcast to the values, or to their blocks along an axis."""
    require_numbers(values, scale)
    if values.dtype not in INTEGERS:
        shifts = None if zero_point is None else _repeated(zero_point, values, axis, block)
        factors = t.cast(_repeated(scale, values, axis, block), DType.f32)
        return t.cast(centred(values, shifts), DType.f32) * stretched(factors, values.shape, "its scale")
    blocks = values.shape if block == 1 else replaced(values.shape, axis, d.ceildiv(values.shape[axis], block))
    parameters = _zero_point_for(values, zero_point, blocks), stretched(scale, blocks, "its scale")
    return t.emit(Dequantize(values.dtype.bits, block, axis), values, *parameters)


def encode(steps: Value, zero_point: Value | None, dtype: DType, saturate: bool = True) -> Value:
    """The nearest quantized values to numbers that have been divided by their scale."""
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
    """A scale or a zero point, shaped to broadcast to `x`, or to its blocks."""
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
    return t.refine(parameter, blocks)


def _repeated(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """What `along_axis` gave, for each element of its blocks."""
    if block_size <= 1 or parameter.rank == 0:
        return parameter
    axis = axis_in(axis, x.rank)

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
        dtype = zero_point.dtype
        zero_point = _repeated(along_axis(zero_point, x, axis, block_size), x, axis, block_size)
    division = element_type(precision, "precision") if precision else DType.f32
    scale = _repeated(along_axis(scale, x, axis, block_size), x, axis, block_size)
    divisor = stretched(t.round_to(scale, division), x.shape, "its scale")
    steps = t.cast(t.round_to(x, division), division.compute) / t.cast(divisor, division.compute)
    return encode(t.round_to(steps, division), zero_point, dtype, bool(saturate))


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
    blocks = (block_size, axis_in(axis, x.rank)) if block_size > 1 and x.rank else ()
    result = dequantize(x, along_axis(scale, x, axis, block_size), zero_point, *blocks)
    return t.cast(result, element_type(output_dtype, "output_dtype") if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    low, high = (t.reshape(t.reduce(op, x, range(x.rank)), ()) for op in ("min", "max"))
    low, high = minimum(low, 0), maximum(high, 0)
    scale = where(equal(low, high), t.constant(np.float32(1)), (high - low) / 255)
    zero_point = encode(-low / scale, None, DType.u8)
    return [quantize(x, scale, zero_point, DType.u8), scale, zero_point]
