"""Steps that work element by element."""

import numpy as np
from differential.data import is_float, sample
from differential.growing import SMALL, need, step
from differential.tensors import INT64, size_of
from onnx import numpy_helper

TYPES = ["float32"] * 8 + ["float16", "float64", "int32", "int64"] * 2
TYPES += ["bool", "uint8", "int8", "int16", "uint16", "uint32", "uint64", "bfloat16"]
_PLAIN = ["Neg", "Abs", "Floor", "Ceil", "Round", "Relu", "Relu", "Sign", "Sqrt", "Reciprocal", "Identity"]
_SMOOTH = ["Exp", "Log", "Tanh", "Sigmoid", "Erf", "Atan", "Softplus", "Softsign", "HardSwish", "Gelu", "Selu", "Mish"]
_WITH_ALPHA = ["LeakyRelu", "Elu", "HardSigmoid", "ThresholdedRelu"]
_COMPARISONS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]


@step(8)
def unary(g, x):
    if x.dtype == np.bool_:
        return g.Not(x)
    if not is_float(x.dtype):
        return getattr(g, g.pick("Abs", "Sign", "BitwiseNot", *["Neg", "Relu"] * (x.dtype.kind == "i")))(x)
    if g.chance(0.15):
        return getattr(g, g.pick(*_WITH_ALPHA))(x, alpha=g.pick(0.125, 0.3, 1.0))
    return getattr(g, g.pick(*g.pick(_PLAIN, _SMOOTH)) if g.chance(0.98) else g.pick("Sin", "Cos"))(x)


def _binary_op(g, x):
    if x.dtype == np.bool_:
        return getattr(g, g.pick("And", "Or", "Xor"))
    if not is_float(x.dtype) and g.chance(0.25):
        return getattr(g, g.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod"))
    return getattr(g, g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"))


@step(10)
def binary(g, x):
    return _binary_op(g, x)(*g.rng.sample([x, g.partner(x)], 2), shape=x.shape)


@step(2)
def outer(g, x):
    """Both operands are stretched."""
    shape = [g.extent(SMALL) if n == 1 else n for n in [1] * g.pick(0, 1) + x.shape]
    other = [
        g.pick(n, 1) if old == n else n for n, old in zip(shape, [1] * (len(shape) - x.rank) + x.shape, strict=True)
    ]
    return _binary_op(g, x)(*g.rng.sample([x, g.weights(other, x.dtype)], 2), shape=shape)


@step(4)
def with_identity(g, x):
    """The constants that simplification looks for, and their neighbours, alone or repeated."""
    number = x.number(g.pick(0, 1, -1, 2, 3, *[-0.0, 0.5, -4, 2**-14, 2**15, 1.001] * is_float(x.dtype)))
    last = x.shape[-1].fixed if x.rank else None
    operand = np.full(last, number) if last and g.chance(0.3) else number
    return _binary_op(g, x)(*g.pick([x, operand], [x, operand], [operand, x]))


@step(2)
def compare(g, x):
    if is_float(x.dtype) and g.chance(0.2):
        return g.pick(g.IsNaN, g.IsInf)(x, dtype=bool)
    return getattr(g, "Equal" if x.dtype == np.bool_ else g.pick(*_COMPARISONS))(x, g.partner(x), dtype=bool)


@step(3)
def where(g, x):
    if x.dtype == np.bool_:
        dtype = g.pick(*TYPES)
        return g.Where(x, g.partner(x, dtype), g.partner(x, dtype), dtype=dtype)
    condition = compare(g, x) if g.chance(0.5) else g.partner(x, bool)
    return g.Where(condition, *g.rng.sample([x, g.partner(x)], 2), shape=x.shape, dtype=x.dtype)


@step(4)
def cast(g, x):
    need((dtype := np.dtype(g.pick(*TYPES))) != x.dtype)
    return g.cast(g.cast(x, dtype), x.dtype) if g.chance(0.3) else g.cast(x, dtype)


@step(2)
def clip(g, x):
    need(x.dtype != np.bool_)
    y = g.Clip(x, g.pick(None, x.number(0), x.number(1)), g.pick(x.number(6), x.number(127), g.weights([], x.dtype)))
    return g.cast(y, np.dtype(g.pick("uint8", "int8"))) if g.chance(0.2) else y


@step()
def power(g, x):
    need(is_float(x.dtype))
    return g.Pow(x, x.number(g.pick(1, 2, 2, 3, 0.5, -0.5, -1, 0, 4, 1.5)) if g.chance(0.9) else g.partner(x))


@step(0.5)
def remainder(g, x):
    need(x.dtype != np.bool_)
    return g.Mod(x, g.partner(x), fmod=1)


@step()
def shift(g, x):
    need(x.dtype.kind == "u")
    return g.BitShift(x, g.partner(x, kind="positive"), direction=g.pick("LEFT", "RIGHT"))


@step()
def variadic(g, x):
    need(is_float(x.dtype))
    return g.pick(g.Sum, g.Max, g.Min)(x, g.partner(x), g.partner(x))


@step(2)
def with_extents(g, x):
    """Arithmetic on a shape, which the compiler does on symbols, and then uses as data."""
    need(x.rank and x.dtype != np.bool_)
    sizes = g.cast(g.Shape(x, shape=[x.rank], dtype=INT64), np.dtype(g.pick("int64", "int64", "int32", "float32")))
    for _ in range(g.pick(1, 2, 4)):
        other = g.pick(sizes, g.Gather(sizes, g.axis(x), shape=[]), sizes.number(g.pick(-7, -1, 2, 3, 16, 2**30)))
        sizes = _binary_op(g, sizes)(*g.rng.sample([sizes, other], 2), shape=sizes.shape)
        if g.chance(0.2):
            sizes = g.cast(g.cast(sizes, np.dtype(g.pick(*TYPES))), sizes.dtype)
    number = g.ReduceSum(sizes, shape=[1]) if g.chance(0.5) else g.Gather(sizes, g.axis(x), shape=[])
    return g.Add(x, g.cast(number, x.dtype))


@step()
def with_positions(g, x):
    need(x.rank and x.dtype != np.bool_)
    start, delta = g.pick(0, 0, 3, -2), g.pick(1, 1, 2, -3)
    limit = g.Squeeze(g.integers([x.shape[-1] * delta + start]), [0], shape=[])
    return g.Add(x, g.cast(g.Range(start, limit, delta, shape=x.shape[-1:]), x.dtype))


@step()
def with_decision(g, x):
    """Arithmetic on integers from an input, extremes among them, which the host then needs."""
    need(x.rank and x.dtype != np.bool_)
    dtype = np.dtype(g.pick("int64", "int64", "int32", "uint64"))
    values = [
        g.fed_in_shape([sample("wild", dtype, [1], seed=g.rng.randrange(100)) for _ in g.feeds]) for _ in range(2)
    ]
    number = _binary_op(g, values[0])(values[0], g.pick(values[1], values[0].number(3)))
    count = g.cast(g.Mod(number, number.number(3)), INT64)
    choice = g.cast(getattr(g, g.pick(*_COMPARISONS))(*values, dtype=bool), INT64)
    # An extent that only the run knows, so the tensor must be gone again before any other step sees it.
    ones = g.ConstantOfShape(g.pick(count, choice), value=numpy_helper.from_array(np.ones(1, np.int64)))
    return g.Add(x, g.cast(g.ReduceSum(ones), x.dtype))


@step(2, cost=2)
def with_folded_constant(g, x):
    """A few steps from a constant, which folding has to take as generated code would."""
    need(x.dtype != np.bool_ and not g.depth)
    shape = [g.pick(*SMALL) for _ in range(g.pick(0, 1, 2, 3))]
    y = g.constant(sample(g.pick("plain", "whole", "wild"), g.pick(*TYPES), shape, seed=g.rng.randrange(100)))
    for _ in range(g.pick(1, 2, 3)):
        y, _ = g.grow(y)
    flat = [g.reshape(z, [size_of(z.shape)]) for z in (x, g.cast(y, x.dtype))]
    return g.Concat(*flat, axis=0, shape=[flat[0].shape[0] + flat[1].shape[0]])
