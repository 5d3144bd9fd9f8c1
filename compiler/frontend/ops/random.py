"""Operators that draw from the run's random stream."""

from __future__ import annotations

import math

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import cos, exp, log, sqrt, where
from ...ir.builder import check, refusal
from ...ir.dims import Shape
from ...ir.dtypes import FLOATS, DType
from ...ir.folding import splat
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.random import uniform
from ...ir.scalars import Expr, lift
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from ..registry import operator
from ..weights import element_type
from .operands import extents_of, only_element, require_one_of, require_rank
from .scans import running


def _float_type(number: int) -> DType:
    if (dtype := element_type(number, "its result")) not in FLOATS:
        raise refusal(f"its result must have a floating-point type, not {dtype.numpy}")
    return dtype


def _uniform(shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Value:
    return t.cast(uniform(shape, dtype.compute, seed) * (high - low) + low, dtype)


def _normal(shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Value:
    """By the Box-Muller transform."""
    pairs = uniform((2, *shape), dtype.compute, seed)
    first, second = (t.squeeze(t.narrow(pairs, 0, half, 1), [0]) for half in (0, 1))
    return t.cast(sqrt(-2 * log(1 - first)) * cos(2 * math.pi * second) * scale + mean, dtype)


@operator("RandomUniform")
def random_uniform(*, shape: list[int], dtype: int, low: float, high: float, seed: float | None = None) -> Value:
    return _uniform(extents_of(t.constant(shape, DType.i64)), _float_type(dtype), low, high, seed)


@operator("RandomUniformLike")
def random_uniform_like(x: Value, *, low: float, high: float, dtype: int = 0, seed: float | None = None) -> Value:
    return _uniform(x.shape, _float_type(dtype or x.dtype), low, high, seed)


@operator("RandomNormal")
def random_normal(*, shape: list[int], dtype: int, mean: float, scale: float, seed: float | None = None) -> Value:
    return _normal(extents_of(t.constant(shape, DType.i64)), _float_type(dtype), mean, scale, seed)


@operator("RandomNormalLike")
def random_normal_like(x: Value, *, mean: float, scale: float, dtype: int = 0, seed: float | None = None) -> Value:
    return _normal(x.shape, _float_type(dtype or x.dtype), mean, scale, seed)


@operator("Bernoulli")
def bernoulli(chances: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    wide = chances.dtype.compute
    hits = uniform(chances.shape, wide, seed) < t.cast(chances, wide)
    return t.cast(hits, element_type(dtype or chances.dtype, "its result"))


@operator("Multinomial")
def multinomial(logits: Value, *, dtype: int, sample_size: int, seed: float | None = None) -> Value:
    require_rank(logits, 2, 2)
    require_one_of("dtype", dtype, (int(DType.i32), int(DType.i64)))
    (batch, classes), wide = logits.shape, t.cast(logits, DType.f64)
    check(d.less(0, classes) * d.less(0, sample_size), "it needs at least one class and one sample")
    bounds = running(exp(wide - t.reduce("max", wide, [1])), 1, Expr.__add__, 0)
    draws = uniform((batch, sample_size), DType.f64, seed) * t.narrow(bounds, 1, classes - 1, 1)

    def search(k: KernelBuilder, bound: Buffer, draw: Buffer, result: Buffer) -> None:
        with k.parallel(batch * sample_size, 100) as sample:
            row, low, high = k.bind(sample // sample_size), k.variable(0), k.variable(classes - 1)
            with k.repeat(64):
                k.break_if(low.value >= high.value)
                middle = k.bind((low.value + high.value) >> 1)
                for is_past in k.either(bound[row * classes + middle] <= draw[sample]):
                    k.assign(low if is_past else high, middle + is_past)
            k.store(result, sample, low.value)

    return routine(search, [bounds, draws], [TensorType(DType(dtype), draws.shape)])[0]


@operator("Dropout", since=7)
def dropout_with_numeric_mask(x: Value, *, ratio: float) -> list[Value]:
    del ratio  # Nothing can ask this version to train.
    return [x, t.full(x.shape, 1, x.dtype)]


@operator("Dropout", since=10)
def dropout(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None = None
) -> list[Value]:
    if training is None or splat(training) == 0:
        return [x, t.full(x.shape, True, DType.bool)]
    wide = x.dtype.compute
    chance = lift(0.5, wide) if ratio is None else only_element(ratio).cast(wide)
    chance = where(only_element(training), chance, 0)
    check(as_dim((chance >= 0) & (chance < 1)), "its ratio must be at least 0 and less than 1")
    mask = uniform(x.shape, wide, seed) >= t.scalar(chance, wide)
    return [t.cast(t.cast(x, wide) * t.cast(mask, wide) * t.scalar(1 / (1 - chance), wide), x.dtype), mask]
