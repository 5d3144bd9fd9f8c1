"""The softmax of one row of scores, in place."""

from __future__ import annotations

from collections.abc import Callable

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import is_nan, where
from ....compiler.ir.attention import Attention
from ....compiler.ir.dims import Dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.expansions.shortcuts import softmax_weight
from ....compiler.ir.scalars import Expr, identity_of
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.totals import across

# Enough independent work to hide the exponential's latency; the same on every CPU, since it orders a sum.
LANES = 32


def store_scores(k: KernelBuilder, line: Buffer, length: Dim, score: Callable[[Dim], Expr]) -> Expr:
    """Fills whole vectors of `line`, and returns the highest score."""
    lowest = identity_of("max", DType.f32)
    peaks = k.variable(lowest, LANES, "peak")
    for lanes in k.vectors(length, LANES):
        value = k.let(lanes.guard(score(lanes.index), lowest))
        k.store(line, lanes.index, value)
        k.assign(peaks, where(value > peaks.value, value, peaks.value))  # A NaN shows in the total anyway.
    return k.let(across("max", peaks))


def exponentiate(k: KernelBuilder, attention: Attention, line: Buffer, length: Dim, peak: Expr) -> Expr:
    """Turns scores into weights that are not yet divided by their total, which it returns."""
    totals = k.variable(identity_of("add", DType.f32), LANES, "total")
    for lanes in k.vectors(d.round_up(length, LANES), LANES):
        weight = k.let(softmax_weight(line[lanes.index] - peak))
        k.store(line, lanes.index, weight)
        k.assign(totals, totals.value + weight)
    total = k.let(across("add", totals))
    if attention.zeroes_nans:
        with k.branch(is_nan(total)), k.loop(0, length) as key:
            k.store(line, key, 0)
    return total


def inverse(attention: Attention, total: Expr) -> Expr:
    """The factor that the weights lack. With no keys, it is 0."""
    return where(total > 0, 1 / total, 1 if attention.zeroes_nans else total)
