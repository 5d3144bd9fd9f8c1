"""What exporters write and the passes recognise, in many spellings, and with near misses among them.

Whatever goes into the pool may become an output or another step's operand, and so stand in a pass's way.
"""

import math

import ml_dtypes
import numpy as np
from differential.data import sample
from differential.growing import SIZES, need, step
from differential.steps_reducing import CHANNELS, as_image, convolve, linear, reduced, swapped, window
from differential.tensors import FLOAT32, Extent, put, size_of


def _exposed(g, x):
    if g.chance(0.15):
        g.pool.append(x)
    return x


def _scored(g, s):
    """One of the things that happen to scores before their softmax."""
    match g.pick("scale", "scale", "add", "select", "causal", "cap", "reshape", "turn"):
        case "scale":
            return g.pick(g.Mul, g.Div)(s, g.pick(0.25, 0.3, 3.0))
        case "add":
            return g.Add(*g.rng.sample([s, g.partner(s)], 2), shape=s.shape)
        case "select":
            return g.Where(g.partner(s, bool), s, g.pick(-np.inf, -1e4), shape=s.shape, dtype=s.dtype)
        case "causal":
            full = g.ConstantOfShape(g.integers(s.shape[-2:]), shape=s.shape[-2:], dtype=FLOAT32)
            return g.Add(s, g.Trilu(g.Sub(full, 1e9), 1))
        case "cap":
            return g.Mul(g.Tanh(g.Mul(s, 0.2)), 5.0)
        case "reshape":
            flat = g.reshape(s, [size_of(s.shape[:-2]), *g.pick(s.shape[-2:], s.shape[-2:], s.shape[:-3:-1])])
            return g.reshape(g.Add(flat, g.partner(flat)), s.shape)
    return swapped(g, s) if s.shape[-1] == s.shape[-2] else g.Mul(s, s)


def _softmax(g, s):
    axis = s.rank - g.pick(*[1] * 7, 2)
    if g.chance(0.75):
        return g.Softmax(s, axis=g.spelt(axis, s.rank))
    peak = reduced(g, g.pick("Max", "Max", "Max", "Min"), s, [axis])
    powers = _exposed(g, g.Exp(g.Sub(s, _exposed(g, peak))))
    return g.Div(powers, reduced(g, "Sum", powers, [g.pick(axis, axis, axis, s.rank - 2)]))


@step(3, "tokens", cost=4)
def attention(g, x):
    need(2 <= x.rank <= 4)
    q = g.cast(x, FLOAT32)
    *batch, rows, depth = q.shape
    length, features = g.extent(), g.pick(*SIZES)

    def keys(columns):
        if q.rank == 4 and batch[1] % 2 == 0 and g.chance(0.5):  # Heads that share them.
            few = g.input([batch[0], batch[1] // 2, 1, length, columns], FLOAT32)
            many = g.Expand(few, [1, 1, 2, 1, 1], shape=put(few.shape, 2, 2))
            return g.reshape(many, [*batch, length, columns])
        return g.pick(g.input, g.weights)([*(g.pick(n, n, n, 1) for n in batch), length, columns], FLOAT32)

    k, v = (q, q) if g.chance(0.3) else (keys(depth), keys(features))
    s = _exposed(g, g.MatMul(g.Mul(q, 0.25), swapped(g, k), shape=[*batch, rows, k.shape[-2]]))
    for _ in range(g.pick(0, 1, 1, 2, 3)):
        s = _scored(g, s)
    if is_guarded := g.chance(0.3):  # Against rows that are masked whole.
        s = g.Where(g.input([rows, 1], bool), s, -np.inf, shape=s.shape, dtype=s.dtype)
    weights = _exposed(g, _softmax(g, s))
    if is_guarded:
        is_nan = _exposed(g, g.IsNaN(weights, dtype=bool))
        weights = g.Where(is_nan, g.pick(0.0, 0.0, 0.0, 0.5), weights, dtype=FLOAT32)
    if g.chance(0.1):
        weights = g.Mul(weights, g.partner(weights))
    return g.MatMul(weights, v, shape=[*batch, rows, v.shape[-1]])


@step(2, "tokens")
def heads(g, x):
    need(x.rank == 3 and (counts := [n for n in (2, 3, 4) if x.shape[2] % n == 0]))
    count = g.pick(*counts)
    return g.transpose(g.reshape(x, [*x.shape[:2], count, x.shape[2] // count]), [0, 2, 1, 3])


@step(1, "tokens")
def rotary(g, x):
    need(x.rank and x.shape[-1] % 2 == 0)
    x, half = g.floats(x), x.shape[-1] // 2
    ranges = ([0], [half]), ([half], [2**62])
    low, high = (g.Slice(x, *map(g.integers, ends), [-1], shape=[*x.shape[:-1], half]) for ends in ranges)
    turned = g.Concat(g.Neg(high), low, axis=-1, shape=x.shape)
    return g.Add(g.Mul(x, g.partner(x)), g.Mul(turned, g.partner(x)))


@step(2, "tokens", cost=2)
def spelt_norm(g, x):
    x = g.floats(x)
    axes, others = ([g.pick(x.rank - 1, x.rank - 1, g.axis(x))] for _ in range(2))
    need(min(size_of(x.shape[axis] for axis in axes + others)))
    centred = _exposed(g, g.Sub(x, reduced(g, "Mean", x, axes))) if g.chance(0.7) else x
    squares = g.Pow(centred, x.number(2)) if g.chance(0.5) else g.Mul(centred, centred)
    deviation = _exposed(g, g.Sqrt(g.Add(reduced(g, "Mean", squares, g.pick(axes, axes, others)), x.number(1e-3))))
    y = g.Div(centred, deviation) if g.chance(0.5) else g.Mul(centred, g.Reciprocal(deviation))
    return g.Mul(y, g.partner(y))


@step(2, "tokens")
def spelt_activation(g, x):
    x = g.floats(x)
    one = x.number(g.pick(1, 1, 1, 1.5, -1))
    if g.chance(0.5):
        gate = g.pick(g.Add, g.Add, g.Sub)(*g.rng.sample([g.Erf(g.Div(x, x.number(math.sqrt(2)))), one], 2))
    else:
        gate = g.Div(x.number(g.pick(1, 1, 2)), g.Add(_exposed(g, g.Exp(g.Neg(x))), one))
    return g.Mul(x, _exposed(g, gate))


@step(1.5, "image", cost=4)
def spelt_group_norm(g, x):
    x, channels = as_image(g, x, (3, 4))
    need(min(size_of(x.shape)))
    if g.chance(0.7):  # The pass looks only at graphs that have a convolution.
        x = convolve(g, x, channels := g.pick(4, 8, 12, 24), [1] * (x.rank - 2), is_plain=True)
    groups = g.pick(*(n for n in (1, 2, 3, 4) if channels % n == 0))
    y = g.reshape(x, [x.shape[0], groups, size_of(x.shape[1:]) // groups])
    if g.chance(0.3):
        y = g.Add(y, g.partner(y))
    y = _exposed(g, g.InstanceNormalization(y, g.weights([groups], x.dtype), g.weights([groups], x.dtype)))
    y = g.reshape(y, g.pick(x.shape, x.shape, x.shape, [*x.shape[:2], *x.shape[:1:-1]]))
    return g.Mul(y, g.weights([channels, *[1] * (x.rank - 2)], x.dtype))


@step(1.2, "image", cost=6)
def inverted_residual(g, x):
    x, _ = as_image(g, x, (4,))
    need(x.dtype == FLOAT32)
    x, wide = convolve(g, x, g.pick(8, 12, 17), [1, 1], is_plain=True), g.pick(8, 20, 33)
    y = _exposed(g, g.Relu(convolve(g, x, wide, [1, 1], is_plain=True))) if g.chance(0.7) else x
    channels = y.shape[1].fixed
    y = convolve(g, y, channels, [g.pick(2, 3, 3, 5), g.pick(1, 3, 3)], channels, is_plain=g.chance(0.4))
    y = _exposed(g, g.Mul(y, g.partner(y)) if g.chance(0.3) else g.Clip(y, 0.0, 6.0))
    y = convolve(g, y, x.shape[1].fixed, [1, 1], is_plain=g.chance(0.9)) if g.chance(0.7) else y
    return g.Add(y, x) if y.shape == x.shape else y


@step(1, "image", cost=5)
def wide_3x3(g, x):
    """Winograd's, if the image is large enough."""
    x, channels = as_image(g, x, (4,))
    if channels < 16:
        x = g.Tile(x, [1, count := -(-16 // channels), 1, 1], shape=put(x.shape, 1, channels * count))
    y = convolve(g, x, g.pick(16, 17, 24, 35), [3, 3], is_plain=True)
    return g.Concat(x, g.Relu(y), axis=1, shape=put(x.shape, 1, x.shape[1] + y.shape[1])) if g.chance(0.3) else y


def _requantized(g, x):
    dtype, scale = np.dtype(g.pick("uint8", "uint8", "int8")), g.pick(0.03, 0.0625, 0.11)
    zero, options = g.pick(np.array(0, dtype), g.weights([], dtype)), {}
    if x.rank and g.chance(0.1):
        options["axis"] = axis = g.axis(x)
        scale, zero = g.weights([x.shape[axis]], FLOAT32, "positive", 0.05), g.weights([x.shape[axis]], dtype)
    codes = _exposed(g, g.QuantizeLinear(g.cast(x, FLOAT32), scale, zero, **options, dtype=dtype))
    return g.DequantizeLinear(codes, scale, zero, **options, dtype=FLOAT32)


def _dequantized_weights(g, shape, dtype=None, block_size=0):
    """Scaled as a whole or along any axis, and so sometimes along the sum."""
    dtype, axis = dtype or g.pick("int8", "int8", "uint8"), g.rng.randrange(len(shape))
    options = {"axis": axis} | ({"block_size": block_size} if block_size else {})
    blocks = put(shape, axis, (Extent(shape[axis]) + (block_size - 1)) // block_size) if block_size else None
    parameters = blocks or g.pick([], [shape[axis]], [shape[axis]])
    scale, zero = g.weights(parameters, FLOAT32, "positive", 2**-9), g.pick(None, g.weights(parameters, dtype))
    codes = g.weights(shape, dtype, g.pick("plain", "wild", "whole"))
    return g.DequantizeLinear(codes, scale, zero, **options, dtype=FLOAT32)


@step()
def quantize(g, x):
    return _requantized(g, x)


@step(1.5, "tokens", cost=3)
def quantized_product(g, x):
    need(x.rank >= 2 and min(x.shape[-1]))
    depth, columns = x.shape[-1], g.pick(*SIZES)
    a = _requantized(g, x) if g.chance(0.7) else swapped(g, _requantized(g, swapped(g, x)))
    if g.chance(0.7):
        b = _dequantized_weights(g, [depth, columns])
    else:
        b = swapped(g, _dequantized_weights(g, [columns, depth]))
    y = g.MatMul(a, b, shape=[*x.shape[:-1], columns])
    return _requantized(g, y) if g.chance(0.3) else y


@step(1.5, "image", cost=3)
def quantized_convolution(g, x):
    x, channels = as_image(g, x, (3, 4))
    groups, kernel = g.pick(1, 1, channels), [g.pick(1, 3) for _ in x.shape[2:]]
    features, (attributes, extents) = g.pick(*CHANNELS) if groups == 1 else channels, window(g, x, kernel)
    w = _dequantized_weights(g, [features, channels // groups, *kernel])
    y = g.Conv(_requantized(g, x), w, group=groups, **attributes, shape=[x.shape[0], features, *extents])
    return _requantized(g, g.Relu(y)) if g.chance(0.3) else y


@step(0.5, "image", cost=2)
def quantized_pool(g, x):
    x, channels = as_image(g, x, (3, 4))
    attributes, extents = window(g, x, [g.pick(1, 2, 3) for _ in x.shape[2:]])
    return g.MaxPool(_requantized(g, x), **attributes, shape=[x.shape[0], channels, *extents])


@step(1, "tokens", cost=3)
def integer_product(g, x):
    need(x.rank >= 2 and min(size_of(x.shape)))
    x = g.cast(x, FLOAT32)
    # One NaN or infinity would leave the whole result open, and so unchecked.
    x = g.Where(g.Less(g.Abs(x), 1e29, dtype=bool), x, 1.0, dtype=FLOAT32)
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    codes, columns, dtype = x.like(codes.name, dtype=np.uint8), g.pick(*SIZES), g.pick("int8", "int8", "uint8")
    b = g.weights([x.shape[-1], columns], dtype, g.pick("plain", "whole"))
    b_zero = g.pick(None, g.weights(g.pick([], [columns]), dtype))
    sums = g.MatMulInteger(codes, b, zero, b_zero, shape=[*x.shape[:-1], columns], dtype=np.int32)
    return g.Mul(g.cast(_exposed(g, sums), FLOAT32), g.Mul(scale, 0.01, shape=[]))


@step(1, "tokens", cost=3)
def product_with_coded_weights(g, x):
    need(x.rank and x.shape[-1].fixed)
    columns, dtype, block_size = g.pick(*SIZES), g.pick("int8", "uint8", "int4", "uint4"), g.pick(0, 16, 32, 24)
    if block_size and g.chance(0.7):  # The scales of fewer weights would be spread over them at compile time.
        count, columns = -(-130 // x.shape[-1].fixed), 130
        x = g.Concat(*[x] * count, axis=-1, shape=[*x.shape[:-1], x.shape[-1] * count]) if count < 9 else x
    b = _dequantized_weights(g, [x.shape[-1], columns], dtype, block_size)
    return g.MatMul(g.cast(x, FLOAT32), b, shape=[*x.shape[:-1], columns])


@step(0.3, "tokens", cost=4)
def product_with_narrow_weights(g, x):
    """Large enough to be stored in half precision if that loses nothing."""
    need(x.rank and x.dtype == FLOAT32)
    narrow = sample("plain", g.pick(np.float16, ml_dtypes.bfloat16), (257, 259), 2**-4).astype(np.float32)
    narrow[g.rng.randrange(257), 3] += g.pick(0, 0, 2**-18)
    return g.MatMul(linear(g, x, 257), narrow, shape=[*x.shape[:-1], 259])


@step(0.6, "tokens", cost=4)
def sibling_products(g, x):
    """Projections of one operand, whose weights are most often stored alike."""
    need(x.rank and x.dtype == FLOAT32)
    x, results = linear(g, x, 64), []
    dtype, block_size, has_bias = g.pick(None, None, "int8", "uint4"), g.pick(0, 32), g.chance(0.5)
    for columns in (g.pick(16, 32, 48, 20) for _ in range(g.pick(2, 3))):
        if dtype and g.chance(0.9):
            y = g.MatMul(x, _dequantized_weights(g, [64, columns], dtype, block_size), shape=[*x.shape[:-1], columns])
        else:
            y = _exposed(g, linear(g, x, columns))
        results.append(g.Add(y, g.weights([g.pick(columns, columns, 1)], FLOAT32)) if has_bias else y)
    g.pool += results[1:]
    return results[0]


@step(1.5, cost=3)
def repeated_layer(g, x):
    """The same nodes twice, with other constants, so that their kernels are shared."""
    need(x.rank and x.dtype != np.bool_)
    x, axis, is_product = g.numbers(x), g.axis(x), g.chance(0.3)
    for _ in range(2):
        y = g.Mul(g.Add(x, x.number(g.pick(1, 2, 3))), x.number(g.pick(-1, 2)))
        x = linear(g, y, x.shape[-1]) if is_product else g.Sub(x, reduced(g, "Max", y, [axis]))
    return x
