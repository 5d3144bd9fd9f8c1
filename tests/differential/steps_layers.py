"""Operators that stand for a whole layer, and the rarer ones."""

import math

import numpy as np
from differential.growing import SIZES, SMALL, need, step
from differential.steps_reducing import CHANNELS, as_image, filters, window
from differential.tensors import FLOAT32, Extent, each, put, size_of


@step(1, "tokens", cost=4)
def attention_with_cache(g, x):
    need(x.rank == 4 and min(size_of(x.shape)) and x.shape[1].fixed)
    q, (batch, heads, rows, depth) = g.cast(x, FLOAT32), x.shape
    shared, past = g.pick(*(n for n in (1, 2, heads.fixed) if heads % n == 0)), g.extent()
    k, v = (g.input([batch, shared, rows, depth], FLOAT32, "plain") for _ in range(2))
    caches = [g.input([batch, shared, past, depth], FLOAT32, "plain") for _ in range(2)]
    mask = g.pick(None, g.input([rows, past + rows], FLOAT32, "plain"))
    options = {"is_causal": g.pick(0, 1), "softcap": g.pick(0.0, 0.0, 4.0)}
    y, *present = g.Attention(g.Tanh(q), k, v, mask, *caches, **options, outputs=3)
    g.pool += [cache.like(cache.name, [batch, shared, past + rows, depth]) for cache in present]
    return y


@step(0.7, "tokens", cost=4)
def recurrent_layer(g, x):
    need(x.rank == 3 and min(size_of(x.shape)) and x.shape[2].fixed and max(x.shape[0]) < 9)
    (op, gates), hidden = g.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), g.pick(*SIZES)
    w, r = (filters(g, [1, gates * hidden, depth], FLOAT32, 4 * depth) for depth in (x.shape[2], hidden))
    options = {"hidden_size": hidden} | ({"linear_before_reset": g.pick(0, 1)} if op == "GRU" else {})
    bias, shape = g.weights([1, 2 * gates * hidden]), [x.shape[0], 1, x.shape[1], hidden]
    return getattr(g, op)(g.Tanh(g.cast(x, FLOAT32)), w, r, bias, **options, shape=shape)


@step(1, "image", cost=3)
def integer_convolution(g, x):
    _, channels = as_image(g, x, (3, 4))
    x, dtype = (
        g.cast(x, np.dtype(g.pick("uint8", "int8"))) if g.chance(0.5) else g.input(x.shape, "uint8"),
        g.pick("int8", "uint8"),
    )
    groups, kernel = g.pick(1, 1, channels), [g.pick(1, 2, 3) for _ in x.shape[2:]]
    features, (attributes, extents) = g.pick(*CHANNELS) if groups == 1 else channels, window(g, x, kernel)
    w = g.weights([features, channels // groups, *kernel], dtype, g.pick("plain", "whole", "wild"))
    zeros = g.weights([], x.dtype), g.pick(w.number(0), g.weights([], dtype))
    shape = [x.shape[0], features, *extents]
    return g.ConvInteger(x, w, *zeros, group=groups, **attributes, shape=shape, dtype=np.int32)


@step(0.7, "image", cost=2)
def padded_automatically(g, x):
    x, channels = as_image(g, x, (3, 4))
    need(min(size_of(x.shape[2:])))
    kernel, strides = ([g.pick(*choices) for _ in x.shape[2:]] for choices in ((2, 3, 4), (1, 2)))
    features, extents = (
        g.pick(*CHANNELS),
        [(n + (step - 1)) // step for n, step in zip(x.shape[2:], strides, strict=True)],
    )
    w = filters(g, [features, channels, *kernel], x.dtype, channels * math.prod(kernel))
    options = {"kernel_shape": kernel, "strides": strides, "dilations": [1] * len(kernel), "group": 1}
    return g.Conv(x, w, auto_pad=g.pick("SAME_UPPER", "SAME_LOWER"), **options, shape=[x.shape[0], features, *extents])


@step(0.5)
def leaky_by_channel(g, x):
    return g.PRelu(x := g.floats(x), g.partner(x))


@step(0.5)
def one_hot(g, x):
    need(x.dtype in (np.int32, np.int64))
    depth, axis = g.extent(SMALL, may_be_empty=False), g.rng.randint(0, x.rank)
    shape = [*x.shape[:axis], depth, *x.shape[axis:]]
    return g.OneHot(x, g.integers([depth]), [-1.0, 3.0], axis=axis, shape=shape, dtype=FLOAT32)


@step(0.5)
def scatter_rows(g, x):
    need(x.rank and x.dtype in (np.float32, np.int32, np.int64))
    indices = g.indices([g.extent(SMALL), 1], x.shape[0])
    updates = g.weights(put(x.shape, 0, indices.shape[0]), x.dtype)
    return g.ScatterND(x, indices, updates, reduction=g.pick("add", "mul", "max"))


@step(0.5)
def reverse_sequences(g, x):
    need(x.rank > 1 and min(size_of(x.shape[:2])))
    lengths = g.Add(g.indices([x.shape[1]], x.shape[0], may_count_from_end=False), 1)
    return g.ReverseSequence(x, lengths, time_axis=0, batch_axis=1)


@step(0.5)
def crop_or_pad(g, x):
    axis, extent = g.axis(x), g.extent(may_be_empty=False)
    return g.CenterCropPad(x, g.integers([extent]), axes=[axis], shape=put(x.shape, axis, extent))


@step(0.5)
def reshape_by_another(g, x):
    """To the shape of another tensor, whose extent of 0 in some runs stands for a copy."""
    need(min(size_of(x.shape)))
    axis = g.axis(x)
    other = g.input(put(x.shape, axis, each(lambda size: g.pick(0, size), x.shape[axis])), bool)
    return g.Reshape(x, g.Shape(other, shape=[Extent(x.rank)]))
