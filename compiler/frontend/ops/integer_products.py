"""Matrix products and convolutions of quantized tensors.

Each is the ordinary primitive on `quantization.centred` operands, with an accumulator of int32, so its sums are exact.
"""

from __future__ import annotations

from ...ir import tensors as t
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ..registry import operator
from .convolutions import convolution_of
from .linear import product_of
from .normalization import per_channel
from .operands import stretched
from .quantization import along_axis, centred, encode
from .windows import Integers


def _per_row(parameter: Value, a: Value) -> Value:
    """A vector that goes with a left operand has one element for each of its rows."""
    return t.unsqueeze(parameter, [1]) if parameter.rank == 1 and a.rank > 1 else parameter


def rescaled(sums: Value, multiplier: Value) -> Value:
    return t.cast(sums, DType.f32) * stretched(multiplier, sums.shape, "its scale")


def _alike(left: Value, right: Value) -> tuple[Value, Value, DType | None]:
    """Centred operands in one type, and the accumulator for that."""
    if left.dtype is right.dtype is DType.i16:
        return left, right, DType.i32
    wide = DType.f32 if FLOATS & {left.dtype, right.dtype} else DType.i32
    return t.cast(left, wide), t.cast(right, wide), None


@operator("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    left, right = centred(a, None if a_zero is None else _per_row(a_zero, a)), centred(b, b_zero)
    left, right, accumulator = _alike(left, right)
    return product_of(left, right, accumulator)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    a_scale, b_scale, scale = (t.cast(x, DType.f32) for x in (_per_row(a_scale, a), b_scale, _per_row(scale, a)))
    steps = rescaled(matmul_integer(a, b, a_zero, b_zero), a_scale * b_scale / scale)
    return encode(steps, _per_row(zero, a), zero.dtype)


@operator("ConvInteger")
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None,
    *, auto_pad: str, group: int, kernel_shape: Integers = None,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    x, w, accumulator = _alike(
        centred(x, None if x_zero is None else t.reshape(x_zero, ())),
        centred(w, None if w_zero is None else along_axis(w_zero, w, 0)),
    )
    return convolution_of(x, w, auto_pad, group, kernel_shape, pads, strides, dilations, accumulator)


@operator("QLinearConv")
def qlinear_conv(
    x: Value, x_scale: Value, x_zero: Value, w: Value, w_scale: Value, w_zero: Value, scale: Value, zero: Value,
    bias: Value | None = None,
    *, auto_pad: str, group: int, kernel_shape: Integers = None,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    sums = conv_integer(
        x, w, x_zero, w_zero,
        auto_pad=auto_pad, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides, dilations=dilations,
    )  # fmt: skip
    sums = sums if bias is None else sums + per_channel(bias, sums)
    multiplier = t.reshape(x_scale, ()) * along_axis(w_scale, sums, 1) / t.reshape(scale, ())
    return encode(rescaled(sums, multiplier), t.reshape(zero, ()), zero.dtype)
