"""The operators that ONNX Runtime's quantizer writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import tensors as t
from ...ir.arithmetic import where
from ...ir.builder import refusal
from ...ir.dtypes import DType
from ...ir.graph import Value
from ..registry import operator
from .activations import leaky_relu, sigmoid
from .contrib import MICROSOFT, require_integers, require_numbers, require_reals
from .integer_products import matmul_integer, qlinear_conv, rescaled
from .normalization import softmax
from .operands import Floats, axes_in, axis_in, require_rank, stretched
from .pooling import average_pool, global_average_pool, max_pool
from .quantization import dequantize, dynamic_quantize_linear, encode, quantize
from .recurrent import lstm
from .windows import Integers

# Products


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value, b: Value, a_scale: Value, b_scale: Value,
    a_zero: Value | None = None, b_zero: Value | None = None, bias: Value | None = None,
) -> Value:  # fmt: skip
    require_reals(a_scale, b_scale)
    # Both broadcast to the product: ONNX Runtime's optimiser hands them over in either order.
    multiplier = t.cast(a_scale, DType.f32) * t.cast(b_scale, DType.f32)
    product = t.cast(rescaled(matmul_integer(a, b, a_zero, b_zero), multiplier), a_scale.dtype)
    return product if bias is None else product + stretched(bias, product.shape, "its bias")


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    require_reals(a)
    values, scale, zero = dynamic_quantize_linear(t.cast(a, DType.f32))
    return matmul_integer_to_float(values, b, scale, b_scale, zero, b_zero, bias)


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, bias: Value | None = None,
    scale: Value | None = None, zero: Value | None = None, *, alpha: float = 1, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    require_reals(a_scale, b_scale, scale)
    require_rank(a, 2, 2, "A")
    require_rank(b, 2, 2, "B")
    a, b = (t.swap_last_axes(x) if swaps else x for x, swaps in ((a, transA), (b, transB)))
    sums = matmul_integer(a, b, t.reshape(a_zero, ()), b_zero)
    sums = sums if bias is None else sums + stretched(bias, sums.shape, "C")
    multiplier = t.reshape(a_scale, ()) * alpha * b_scale
    if scale is None:
        return rescaled(sums, multiplier)
    return encode(rescaled(sums, multiplier / scale), zero, (a if zero is None else zero).dtype)


def _in_layout(function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    if not channels_last:
        return function(x)
    require_rank(x, 3)
    return t.transpose(function(t.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])), [0, *range(2, x.rank), 1])


@operator("QLinearConv", domain=MICROSOFT)
def quantized_conv(
    x: Value, x_scale: Value, x_zero: Value, w: Value, w_scale: Value, w_zero: Value, scale: Value, zero: Value,
    bias: Value | None = None,
    *, channels_last: int = 0, auto_pad: str = "NOTSET", group: int = 1, kernel_shape: Integers = None,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    require_reals(x_scale, w_scale, scale)

    def convolve(x: Value) -> Value:
        return qlinear_conv(
            x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias,
            auto_pad=auto_pad, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides, dilations=dilations,
        )  # fmt: skip

    return _in_layout(convolve, x, channels_last)


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Value, w: Value, r: Value, bias: Value | None, lengths: Value | None, hidden: Value | None, memory: Value | None,
    peepholes: Value | None, w_scale: Value, w_zero: Value, r_scale: Value, r_zero: Value,
    *, direction: str = "forward", input_forget: int = 0, activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh"),
    activation_alpha: Floats = (), activation_beta: Floats = (), clip: float | None = None,
    hidden_size: int | None = None,
) -> list[Value]:  # fmt: skip
    """Only the weights are quantized: ONNX Runtime's rounding of the activations is a means to speed."""
    require_reals(x, peepholes)
    require_integers(lengths)

    def real(values: Value, *parameters: Value) -> Value:
        require_rank(values, 3, 3, "its weights")
        scale, zero = (t.unsqueeze(x, [1, 2] if x.rank == 1 else [1]) if x.rank else x for x in parameters)
        return t.swap_last_axes(dequantize(values, scale, zero))

    return lstm(
        x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), bias, lengths, hidden, memory, peepholes,
        direction=direction, input_forget=input_forget, activations=activations, activation_alpha=activation_alpha,
        activation_beta=activation_beta, clip=clip, hidden_size=hidden_size,
    )  # fmt: skip


# The rest are a real operator between a dequantization and a quantization.


@operator("QLinearAdd", domain=MICROSOFT)
def quantized_add(
    a: Value, a_scale: Value, a_zero: Value | None, b: Value, b_scale: Value, b_zero: Value | None,
    scale: Value, zero: Value | None = None,
) -> Value:  # fmt: skip
    return quantize(dequantize(a, a_scale, a_zero) + dequantize(b, b_scale, b_zero), scale, zero, a.dtype)


@operator("QLinearMul", domain=MICROSOFT)
def quantized_mul(
    a: Value, a_scale: Value, a_zero: Value | None, b: Value, b_scale: Value, b_zero: Value | None,
    scale: Value, zero: Value | None = None,
) -> Value:  # fmt: skip
    return quantize(dequantize(a, a_scale, a_zero) * dequantize(b, b_scale, b_zero), scale, zero, a.dtype)


@operator("QLinearWhere", domain=MICROSOFT)
def quantized_where(
    condition: Value, a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value,
    scale: Value, zero: Value,
) -> Value:  # fmt: skip
    chosen = where(t.cast(condition, DType.bool), dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(chosen, scale, zero, a.dtype)


@operator("QLinearConcat", domain=MICROSOFT)
def quantized_concat(scale: Value, zero: Value, *operands: Value | None, axis: int) -> Value:
    given = [x for x in operands if x is not None]
    if not given or len(given) % 3 or len(given) < len(operands):
        raise refusal("each of its parts needs a tensor, a scale and a zero point")
    triples = zip(given[::3], given[1::3], given[2::3], strict=True)
    parts = [quantize(dequantize(*triple), scale, zero, zero.dtype) for triple in triples]
    return t.concat(parts, axis_in(axis, parts[0].rank))


@operator("QLinearSigmoid", domain=MICROSOFT)
def quantized_sigmoid(x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None) -> Value:
    return quantize(sigmoid(dequantize(x, x_scale, x_zero)), scale, zero, x.dtype)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def quantized_leaky_relu(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None, *, alpha: float = 0.01
) -> Value:
    return quantize(leaky_relu(dequantize(x, x_scale, x_zero), alpha=alpha), scale, zero, x.dtype)


@operator("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, opset: int, axis: int = -1
) -> Value:
    axis = axis_in(axis, x.rank)
    axes = range(axis, axis + 1 if opset >= 13 else x.rank)
    return quantize(softmax(dequantize(x, x_scale, x_zero), axes), scale, zero, x.dtype)


@operator("QLinearReduceMean", domain=MICROSOFT)
def quantized_reduce_mean(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None,
    *, axes: Sequence[int], keepdims: int,
) -> Value:  # fmt: skip
    chosen = axes_in(axes, x.rank)
    result = quantize(t.mean(dequantize(x, x_scale, x_zero), chosen), scale, zero, x.dtype)
    return result if keepdims else t.squeeze(result, chosen)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def quantized_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    means = _in_layout(global_average_pool, dequantize(x, x_scale, x_zero), channels_last)
    return quantize(means, scale, zero, x.dtype)


@operator("QLinearAveragePool", domain=MICROSOFT)
def quantized_average_pool(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None,
    *, kernel_shape: list[int], channels_last: int = 0, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, pads: Integers = None, strides: Integers = None,
) -> Value:  # fmt: skip
    def pool(x: Value) -> Value:
        return average_pool(
            x, auto_pad=auto_pad, kernel_shape=kernel_shape, ceil_mode=ceil_mode, count_include_pad=count_include_pad,
            pads=pads, strides=strides,
        )  # fmt: skip

    return quantize(_in_layout(pool, dequantize(x, x_scale, x_zero), channels_last), scale, zero, x.dtype)


@operator("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(
    x: Value,
    *, kernel_shape: list[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    require_numbers(x)

    def pool(x: Value) -> Value:
        return max_pool(
            x, auto_pad=auto_pad, kernel_shape=kernel_shape, ceil_mode=ceil_mode, outputs=1,
            pads=pads, strides=strides, dilations=dilations,
        )[0]  # fmt: skip

    return _in_layout(pool, x, channels_last=1)
