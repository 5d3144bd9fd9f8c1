"""Steps that combine many elements: reductions, norms, products, convolutions and pools."""

import math

import numpy as np
from differential.data import is_float
from differential.growing import SIZES, SMALL, need, step
from differential.tensors import INT64, Extent, put, size_of

CHANNELS = (1, 3, 4, 8, 9, 16, 17, 24, 35)
_REDUCTIONS = ["Sum", "Sum", "Max", "Min", "Prod", "L1", "SumSquare"]
_FLOAT_REDUCTIONS = ["Mean", "Mean", "Mean", "L2", "LogSumExp"]


def reduced(g, op, x, axes, keepdims=1):
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdims or axis not in axes]
    spelt = g.integers([g.spelt(axis, x.rank) for axis in axes])
    return getattr(g, f"Reduce{op}")(x, spelt, keepdims=keepdims, shape=shape)


@step(7)
def reduce(g, x):
    need(x.rank)
    x, axes = g.numbers(x), g.rng.sample(range(x.rank), min(g.pick(1, 1, 1, 2, 2, 4), x.rank))
    op = g.pick(*_REDUCTIONS, *_FLOAT_REDUCTIONS * is_float(x.dtype))
    need(op != "Mean" or min(size_of(x.shape[axis] for axis in axes)))
    if g.chance(0.6):
        return reduced(g, op, x, axes, g.pick(0, 1))
    y = reduced(g, op, x, axes)
    g.pool.append(y)
    return g.pick(g.Add, g.Sub, g.Mul)(x, y)


@step(3, cost=2)
def two_reductions(g, x):
    """Of one tensor, which share a kernel only if they have the same axes."""
    need(x.rank > 1)
    x = g.numbers(x)
    a, b = (reduced(g, g.pick("Sum", "Max"), y, [g.axis(x)]) for y in (x, g.pick(x, g.Mul(x, x))))
    return g.Sub(g.Add(x, a), b)


@step()
def position_of_extreme(g, x):
    axis, keepdims = g.axis(x), g.pick(0, 1)
    need(min(x.shape[axis]) and x.dtype != np.bool_)
    options = {"axis": g.spelt(axis, x.rank), "keepdims": keepdims, "select_last_index": g.pick(0, 1)}
    return g.pick(g.ArgMax, g.ArgMin)(x, **options, shape=put(x.shape, axis, *[1] * keepdims), dtype=INT64)


@step()
def running_sum(g, x):
    return g.CumSum(g.numbers(x), g.spelt(g.axis(x), x.rank), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


@step(2)
def softmax(g, x):
    return g.pick(g.Softmax, g.Softmax, g.LogSoftmax)(g.floats(x), axis=g.spelt(g.axis(x), x.rank))


@step(2, "tokens")
def layer_norm(g, x):
    x, axis = g.floats(x), g.pick(x.rank - 1, g.axis(x))
    need(min(size_of(x.shape[axis:])))
    gain, shift = (g.weights(x.shape[axis:], x.dtype) for _ in range(2))
    if g.chance(0.3):
        return g.RMSNormalization(x, gain, axis=axis)
    return g.LayerNormalization(x, gain, g.pick(shift, None), axis=g.spelt(axis, x.rank))


@step(2, "image")
def channel_norm(g, x):
    need(x.rank >= 3 and min(size_of(x.shape[1:])))
    x = g.floats(x)
    gain, shift, mean = (g.weights(x.shape[1:2], x.dtype) for _ in range(3))
    match g.pick("batch", "instance", "group"):
        case "batch":
            return g.BatchNormalization(x, gain, shift, mean, g.weights(x.shape[1:2], x.dtype, "positive"))
        case "instance":
            return g.InstanceNormalization(x, gain, shift)
    return g.GroupNormalization(x, gain, shift, num_groups=g.pick(*(n for n in (1, 2, 3, 4, 8) if x.shape[1] % n == 0)))


def swapped(g, x):
    return g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def filters(g, shape, dtype, depth):
    """Scaled so that sums of `depth` terms stay of ordinary size."""
    return g.weights(shape, dtype, scale=2.0 ** -round(math.log2(max(*Extent(depth), 1)) / 2))


def linear(g, x, columns):
    return g.MatMul(x, filters(g, [x.shape[-1], columns], x.dtype, x.shape[-1]), shape=[*x.shape[:-1], columns])


@step(3, "tokens", cost=2)
def matmul(g, x):
    need(x.rank)
    x = g.numbers(x)
    depth, columns = x.shape[-1], g.extent() if g.chance(0.3) else g.pick(*SIZES, 130)
    if x.rank == 1 or g.chance(0.5):
        return linear(g, x, columns)
    if g.chance(0.1):
        return g.MatMul(x, filters(g, [depth], x.dtype, depth), shape=x.shape[:-1])
    batch = [g.pick(n, 1) for n in x.shape[:-2]][g.pick(0, 0, 1) :]
    if g.chance(0.3):
        left = filters(g, [*batch, columns, x.shape[-2]], x.dtype, x.shape[-2])
        return g.MatMul(left, x, shape=put(x.shape, x.rank - 2, columns))
    right = g.pick(x, filters(g, [*batch, columns, depth], x.dtype, depth))
    return g.MatMul(x, swapped(g, right), shape=[*x.shape[:-1], right.shape[-2]])


@step(1, "tokens", cost=2)
def gemm(g, x):
    need(x.rank == 2)
    x, turns_a, turns_b, columns = g.floats(x), g.pick(0, 1), g.pick(0, 1), g.pick(*SIZES)
    rows, depth = x.shape[::-1] if turns_a else x.shape
    b = filters(g, [columns, depth] if turns_b else [depth, columns], x.dtype, depth)
    c = g.weights(g.pick([], [columns], [rows, 1], [rows, columns]), x.dtype)
    options = {"transA": turns_a, "transB": turns_b, "alpha": g.pick(1.0, 0.5), "beta": g.pick(1.0, -2.0)}
    return g.Gemm(x, b, g.pick(c, None), **options, shape=[rows, columns])


@step(0.3, cost=2)
def einsum(g, x):
    need(1 <= x.rank <= 4 and min(size_of(x.shape)))
    x, left = g.floats(x), "abcd"[: x.rank]
    extents = dict(zip(left, x.shape, strict=True)) | {"z": Extent(g.pick(*SIZES))}
    right = g.rng.sample([*extents], g.pick(1, 2))
    result = [label for label in g.rng.sample([*extents], len(extents)) if label in [*left, *right] and g.chance(0.7)]
    y = g.weights([extents[label] for label in right], x.dtype)
    equation = f"{left},{''.join(right)}->{''.join(result)}"
    return g.Einsum(x, y, equation=equation, shape=[extents[label] for label in result])


def window(g, x, kernel, is_plain=False, ceil_mode=0):
    """Attributes for a window over `x`, and the spatial extents of the result."""
    strides = [1 if is_plain else g.pick(1, 1, 2, 2, 3) for _ in kernel]
    dilations = [1 if is_plain else g.pick(1, 1, 1, 2) for _ in kernel]
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations, strict=True)]
    pads = [taps // 2 if is_plain or g.chance(0.6) else g.rng.randrange(taps) for taps in kernel * 2]
    extents = []
    for size, span, stride, before, after in zip(x.shape[2:], spans, strides, pads, pads[len(kernel) :], strict=False):
        room = size + (before + after - span)
        need(min(room) >= 0 and min(size) > 0 and (span == 1 or max(dilations) == 1 or min(size) > 1))
        extents.append((room + (stride - 1) * ceil_mode) // stride + 1)
        need(not ceil_mode or max((extents[-1] - 1) * stride - size) < before)
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}, extents


def convolve(g, x, features, kernel, groups=1, is_plain=False):
    attributes, extents = window(g, x, kernel, is_plain)
    channels = x.shape[1] // groups
    w = filters(g, [features, channels, *kernel], x.dtype, channels * math.prod(kernel))
    bias = g.pick(None, g.weights([features], x.dtype))
    return g.Conv(x, w, bias, group=groups, **attributes, shape=[x.shape[0], features, *extents])


def as_image(g, x, ranks=(3, 4, 5)):
    need(x.rank in ranks and x.shape[1].fixed)
    return g.floats(x), x.shape[1].fixed


@step(5, "image", cost=2)
def convolution(g, x):
    x, channels = as_image(g, x)
    groups = g.pick(1, 1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
    features = groups * (g.pick(*CHANNELS) if groups < 4 else g.pick(1, 1, 1, 2))
    return convolve(g, x, features, [g.pick(1, 1, 2, 3, 3, 5) for _ in x.shape[2:]], groups)


@step(1.5, "image", cost=2)
def depthwise_convolution(g, x):
    x, channels = as_image(g, x, (3, 4))
    need(channels >= 4)
    return convolve(g, x, channels, [g.pick(2, 3, 3, 5) for _ in x.shape[2:]], channels, is_plain=g.chance(0.6))


@step(0.7, "image", cost=3)
def transposed_convolution(g, x):
    x, channels = as_image(g, x, (3, 4))
    need(min(size_of(x.shape[2:])))
    kernel, strides = ([g.pick(*choices) for _ in x.shape[2:]] for choices in ((1, 2, 3, 4), (1, 2, 2, 3)))
    pads, features = [g.rng.randint(0, (taps - 1) // 2) for taps in kernel], g.pick(*SMALL, 17)
    sides = zip(x.shape[2:], kernel, strides, pads, strict=True)
    shape = [x.shape[0], features, *((size - 1) * stride + (taps - 2 * pad) for size, taps, stride, pad in sides)]
    w = filters(g, [channels, features, *kernel], x.dtype, channels)
    return g.ConvTranspose(x, w, strides=strides, pads=pads * 2, shape=shape)


@step(3, "image", cost=2)
def pool(g, x):
    need(3 <= x.rank <= 5 and min(size_of(x.shape[1:])))
    is_max, ceil_mode = g.chance(0.5), g.pick(0, 0, 1)
    x = x if is_max and x.dtype in (np.uint8, np.int8) else g.floats(x)
    if g.chance(0.4):  # The template wants the channels last in memory.
        last = g.transpose(x, [0, *range(2, x.rank), 1])
        x = g.transpose(g.input(last.shape, x.dtype), [0, x.rank - 1, *range(1, x.rank - 1)])
    if is_float(x.dtype) and g.chance(0.2):
        return (g.GlobalMaxPool if is_max else g.GlobalAveragePool)(x, shape=[*x.shape[:2], *[1] * (x.rank - 2)])
    attributes, extents = window(g, x, [g.pick(1, 2, 2, 3, 3, 5) for _ in x.shape[2:]], ceil_mode=ceil_mode)
    attributes |= {"ceil_mode": ceil_mode, "shape": [*x.shape[:2], *extents]}
    return g.MaxPool(x, **attributes) if is_max else g.AveragePool(x, count_include_pad=g.pick(0, 1), **attributes)
