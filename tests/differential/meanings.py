"""Operators that `onnx.reference` gets wrong or takes too long over, or whose result ONNX leaves open.

The open cases follow docs/accuracy.md and docs/operators.md.
"""

import itertools
import math

import numpy as np
from differential.data import is_float
from onnx import helper

MEANINGS = {}
_erf = np.vectorize(math.erf, otypes=[np.float64])


class Undefined(Exception):
    """No result is right or wrong."""


def meaning(op):
    def register(function):
        MEANINGS[op] = function
        return function

    return register


@meaning("Cast")
def cast(x, *, to):
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    info, wide = np.iinfo(np.int32 if dtype.itemsize < 4 else dtype), np.nan_to_num(x.astype(np.float64))
    low, high = np.array([info.min, info.max], info.dtype)
    return np.where(wide <= low, low, np.where(wide >= high, high, wide.astype(info.dtype))).astype(dtype)


@meaning("Div")
def divide(a, b):
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


@meaning("Mod")
def modulo(a, b, *, fmod=0):
    return np.fmod(a, b) if fmod else np.mod(a, b)


@meaning("QuantizeLinear")
def quantize(x, scale, zero, *, axis=1):
    scale, zero = (y.reshape(-1, *[1] * (x.ndim - axis - 1)) if y.ndim else y for y in (scale, zero))
    info = np.iinfo(zero.dtype)
    return np.nan_to_num(np.clip(np.rint(x / scale) + zero, info.min, info.max)).astype(zero.dtype)


@meaning("DynamicQuantizeLinear")
def quantize_dynamically(x):
    low, high = x.min(initial=0), x.max(initial=0)
    if not (high == low or 1e-30 < high - low < 1e30):
        raise Undefined
    scale = (high - low) / 255 or np.float32(1)
    zero = np.rint(-low / scale).astype(np.uint8)
    return [quantize(x, scale, zero), scale, zero]


MEANINGS |= {
    "Erf": _erf,
    "Gelu": lambda x: x * 0.5 * (1 + _erf(x * math.sqrt(0.5))),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "GatherElements": lambda x, indices, axis: np.take_along_axis(x, indices, axis),
}


@meaning("LogSoftmax")
def log_softmax(x, *, axis):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    # A sum near 1 would lose the small terms, which are all of the peak's result. So one peak's 1 stays out of it.
    is_peak = shifted == 0
    rest = np.where(is_peak, 0, np.exp(shifted)).sum(axis, keepdims=True) + (is_peak.sum(axis, keepdims=True) - 1)
    return (shifted - np.log1p(rest)).astype(x.dtype)


@meaning("LayerNormalization")
def layer_norm(x, gain, shift=None, *, axis):
    axes = tuple(range(axis % x.ndim, x.ndim))
    y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + np.float32(1e-5)) * gain
    return y if shift is None else y + shift


@meaning("GroupNormalization")
def group_norm(x, gain, shift, *, num_groups):
    rows = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    y = ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + np.float32(1e-5))).reshape(x.shape)
    return y * gain.reshape(-1, *[1] * (x.ndim - 2)) + shift.reshape(-1, *[1] * (x.ndim - 2))


@meaning("Slice")
def slice_(x, starts, ends, axes, steps=None):
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, [1] * len(axes) if steps is None else steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]) if step < 0 else start, end, step)
    return x[tuple(index)]


@meaning("Pad")
def pad(x, pads, value=None, *, mode):
    ends = pads.reshape(2, -1).T
    kept = x[tuple(slice(max(-a, 0), n + min(b, 0)) for (a, b), n in zip(ends, x.shape, strict=True))]
    return np.pad(kept, np.maximum(ends, 0), mode, **{} if value is None else {"constant_values": value})


@meaning("TopK")
def top(x, count, *, axis, largest):
    ranks = np.unique(x.astype(np.float64) if is_float(x.dtype) else x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(count.item()), axis)
    return [np.take_along_axis(x, order, axis), order]


def _taps(x, padding, *, kernel_shape, strides, dilations, pads, ceil_mode=0, overhang=None):
    """For each tap of a window, what it reads at every position. `overhang` is what lies beyond the padding."""
    ends = np.reshape(pads, (2, -1)).T
    padded = np.pad(x, [(0, 0), (0, 0), *ends], constant_values=padding)
    room = np.array(padded.shape[2:]) - (np.array(kernel_shape) - 1) * dilations - 1
    extents = (-(-room // strides) if ceil_mode else room // strides) + 1
    beyond = padding if overhang is None else overhang
    padded = np.pad(padded, [(0, 0), (0, 0), *((0, stride) for stride in strides)], constant_values=beyond)
    for tap in itertools.product(*map(range, kernel_shape)):
        axes = zip(np.multiply(tap, dilations), extents, strides, strict=True)
        yield tap, padded[:, :, *(slice(first, first + count * stride, stride) for first, count, stride in axes)]


@meaning("MaxPool")
def max_pool(x, **window):
    return np.max([part for _, part in _taps(x, -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min, **window)], 0)


@meaning("AveragePool")
def average_pool(x, *, count_include_pad, **window):
    counts = sum(part for _, part in _taps(np.ones_like(x), count_include_pad, overhang=0, **window))
    return sum(part for _, part in _taps(x, 0, **window)) / counts


@meaning("Conv")
def convolution(x, w, bias=None, *, group, auto_pad=None, **window):
    if auto_pad:
        sizes, strides = np.array(x.shape[2:]), window["strides"]
        excess = np.maximum((-(-sizes // strides) - 1) * strides + w.shape[2:] - sizes, 0)
        window["pads"] = [excess // 2, excess - excess // 2][:: 1 if auto_pad == "SAME_UPPER" else -1]
    total, w = 0, w.reshape(group, -1, *w.shape[1:])
    for tap, part in _taps(x, 0, **window):
        total += w[..., *tap] @ part.reshape(len(x), group, w.shape[2], math.prod(part.shape[2:]))
    result = total.reshape(len(x), group * w.shape[1], *part.shape[2:])
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@meaning("ConvInteger")
def integer_convolution(x, w, x_zero, w_zero, **attributes):
    return convolution(x.astype(np.float64) - x_zero, w.astype(np.float64) - w_zero, **attributes).astype(np.int32)


@meaning("OneHot")
def one_hot(indices, depth, values, *, axis):
    is_hot = np.where(indices < 0, indices + depth.item(), indices)[..., None] == np.arange(depth.item())
    return np.moveaxis(values[is_hot.astype(int)], -1, axis)


@meaning("ConvTranspose")
def transposed_convolution(x, w, *, strides, pads):
    reach = (np.array(x.shape[2:]) - 1) * strides + 1
    result = np.zeros((len(x), w.shape[1], *(reach + w.shape[2:] - 1)), x.dtype)
    for tap in itertools.product(*map(range, w.shape[2:])):
        result[:, :, *map(slice, tap, tap + reach, strides)] += np.einsum("nc...,cf->nf...", x, w[:, :, *tap])
    return result[:, :, *(slice(pad, n - pad) for pad, n in zip(pads, result.shape[2:], strict=False))]


@meaning("Resize")
def doubled(x, _roi, _scales, *, mode):
    """onnx.reference weighs even the neighbours that it does not use, which spreads an infinity as NaN."""
    for axis in (2, 3):
        extent, place = x.shape[axis], np.arange(2 * x.shape[axis])
        near, far = (x.take(i.clip(0, extent - 1), axis) for i in (place // 2, place // 2 + place % 2 * 2 - 1))
        x = near if mode == "nearest" else 0.75 * near + 0.25 * far
    return x
