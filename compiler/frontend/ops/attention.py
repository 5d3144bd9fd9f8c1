"""Scaled dot-product attention, as every operator that has it spells it, and ONNX's Attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, exp, maximum, sqrt, tanh, where
from ...ir.builder import check, refusal
from ...ir.dims import Dim, DimLike, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, lift, when
from ..registry import operator
from ..weights import element_type
from .contrib import require_reals
from .normalization import softmax
from .operands import require_one_of, require_rank, require_same_type, require_shape, stretched


@dataclass(frozen=True)
class Attended:
    """`stages` are [batch, heads, queries, keys]: the scaled products, then capped, then biased, then the weights."""

    output: Value
    stages: Sequence[Value]


def attend(
    q: Value, k: Value, v: Value, biases: Sequence[Value] = (), scale: float | None = None,
    softcap: float = 0, sinks: Value | None = None, wide: DType = DType.f32,
) -> Attended:  # fmt: skip
    """Of [batch, heads, length, size], in `wide` or the operands' compute type.

    Runs of query heads may share a head of keys and values. The `biases` broadcast to the scores. `sinks` has a score
    for each head, which takes part in the softmax and has no value.
    """
    require_reals(q, k, v, sinks, *biases)
    batch, heads, queries, size = q.shape
    k = require_shape(k, (batch, k.shape[1], k.shape[2], size), "the keys")
    v = require_shape(v, (*k.shape[:3], v.shape[3]), "the values")
    shared, keys = k.shape[1:3]
    check(d.equal(heads % shared, 0), "its {} query heads are no multiple of its {} key heads", heads, shared)
    wide = DType.f64 if q.dtype is DType.f64 else wide
    shape = batch, heads, queries, keys

    def grouped(x: Value) -> Value:
        """Heads that share their keys become more rows of one product, which reads those keys once."""
        return t.reshape(t.cast(x, wide), (batch, shared, heads // shared * queries, x.shape[3]))

    products = t.matmul(grouped(q), t.swap_last_axes(t.cast(k, wide)))
    scaled = products * (1 / sqrt(t.scalar(size, wide)) if scale is None else scale)
    biased = capped = tanh(scaled / softcap) * softcap if softcap > 0 else scaled
    for bias in biases:
        biased += grouped(stretched(t.cast(bias, wide), shape, "its mask or bias"))
    if sinks is None:
        weights = softmax(biased, [3])
    else:
        sink = grouped(stretched(t.unsqueeze(sinks, [1, 2]), (*shape[:3], d.dim(1)), "its sinks"))
        peak = maximum(t.reduce("max", biased, [3]), sink)
        powers = exp(biased - peak)
        weights = powers / (t.reduce("add", powers, [3]) + exp(sink - peak))
    output = t.reshape(t.matmul(weights, t.cast(v, wide)), (*shape[:3], v.shape[3]))
    return Attended(output, [t.reshape(stage, shape) for stage in (scaled, capped, biased, weights)])


def split_heads(x: Value, heads: DimLike) -> Value:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    require_rank(x, 3, 3, "a tensor of several heads")
    if d.dim(heads).high < 1:
        raise refusal("its numbers of heads must be given, and positive")
    check(d.equal(x.shape[2] % heads, 0), "{} features do not divide into {} heads", x.shape[2], heads)
    return t.transpose(t.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def join_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return t.reshape(t.transpose(x, [0, 2, 1, 3]), (batch, length, heads * size))


def as_bias(allowed: Value, penalty: float = -math.inf) -> Value:
    return where(allowed, t.constant(0, DType.f32), penalty)


def window(queries: Dim, keys: Dim, offset: Dim | Value, left: int, right: int) -> Value:
    """A bias that keeps the keys near each query's position: its index plus `offset`, which may be one for each item.

    A side that is negative has no bound.
    """

    def element(index: Index, *offsets: Elements) -> Expr:
        distance = index[3] - index[2] - (as_dim(offsets[0][index[:1]]) if isinstance(offset, Value) else offset)
        sides = [d.at_most(sign * distance, reach) for sign, reach in ((-1, left), (1, right)) if reach >= 0]
        return lift(d.product(sides), DType.bool)

    operands = [offset] if isinstance(offset, Value) else []
    batch = operands[0].shape[0] if operands else 1
    return as_bias(t.generate(DType.bool, (batch, 1, queries, keys), element, *operands))


def before(ends: Value, keys: Dim) -> Value:
    """[batch, 1, 1, keys]: whether each key comes before its item's end."""
    return t.cast(t.iota([keys], 0), ends.dtype) < t.unsqueeze(ends, [1, 2, 3])


def _extended(mask: Value, keys: Dim) -> Value:
    """As a bias. Keys beyond the mask's end are masked."""
    require_rank(mask, 1, 4, "attn_mask")
    wide = DType.f64 if mask.dtype is DType.f64 else DType.f32
    bias = as_bias(mask) if mask.dtype is DType.bool else t.cast(mask, wide)
    given = bias.shape[-1]
    check(d.at_most(given, keys), "attn_mask is for {} keys, but there are {}", given, keys)
    if given == keys:
        return bias
    shape = (*bias.shape[:-1], keys)
    return t.generate(bias.dtype, shape, lambda index, x: when(d.less(index[-1], given), x[index], -math.inf), bias)


@operator("Attention")
def attention(
    q: Value, k: Value, v: Value, mask: Value | None = None,
    past_key: Value | None = None, past_value: Value | None = None, lengths: Value | None = None,
    *, is_causal: int, qk_matmul_output_mode: int, softcap: float, q_num_heads: int = 0, kv_num_heads: int = 0,
    scale: float | None = None, softmax_precision: int = DType.f32, left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:  # fmt: skip
    require_rank(q, 3, 4, "Q")
    require_same_type(q, k, past_key)
    require_one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if {k.rank, v.rank} != {q.rank} or min(left_window_size, right_window_size) < -1:
        raise refusal("its Q, K and V must have one rank, and its window sizes must be -1 or more")
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        raise refusal("its past_key and past_value go together, and not with nonpad_kv_seqlen")
    is_packed, offset = q.rank == 3, d.dim(0)
    if is_packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    for x, stated in ((q, q_num_heads), (k, kv_num_heads)):
        t.agree(x.shape[1], d.dim(stated) if stated else x.shape[1], "the numbers of heads given and stated")
    if past_key is not None and past_value is not None:
        k, v, offset = t.concat([past_key, k], 2), t.concat([past_value, v], 2), past_key.shape[2]

    queries, keys = q.shape[2], k.shape[2]
    biases = [] if mask is None else [_extended(mask, keys)]
    if lengths is not None:
        lengths = require_shape(lengths, q.shape[:1], "nonpad_kv_seqlen")
        biases.append(as_bias(before(lengths, keys)))
    may_be_empty = bool(biases) or left_window_size >= 0
    right = 0 if is_causal else right_window_size
    if max(left_window_size, right) >= 0:
        biases.append(window(queries, keys, offset if lengths is None else lengths - queries, left_window_size, right))
    wide = DType.f64 if DType.f64 in (q.dtype, element_type(softmax_precision, "softmax_precision")) else DType.f32
    biases = [t.cast(bias, wide) for bias in biases]
    attended = attend(q, k, v, biases, scale, softcap, wide=wide)
    output, stages = attended.output, [*attended.stages]
    if may_be_empty:
        # A query with no key to see gives zeros. The masks decide that, so a NaN in the data still shows.
        total = sum(biases[1:], biases[0])
        is_empty = equal(t.reduce("max", total, [total.rank - 1]), -math.inf)
        output, stages[3] = (where(stretched(is_empty, x.shape, "its mask"), 0, x) for x in (output, stages[3]))
    output = t.cast(join_heads(output) if is_packed else output, q.dtype)
    return [output, k, v, t.cast(stages[qk_matmul_output_mode], q.dtype)]
