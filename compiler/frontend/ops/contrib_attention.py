"""ONNX Runtime's attention operators."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.scalars import when
from ..registry import operator
from .attention import Attended, as_bias, attend, before, join_heads, split_heads, window
from .contrib import MICROSOFT, refuse_unless_absent, require_integers, require_reals
from .integer_products import matmul_integer, rescaled
from .linear import matmul
from .operands import require_rank, require_same_type, require_shape

_PENALTY = -10000.0


def _padding(mask: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys are seen. A vector has each item's end, and may go on with each item's start."""
    require_integers(mask)
    require_rank(mask, 1, 3, "its mask")
    if mask.rank > 1:
        return t.unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]) > 0
    count = mask.shape[0]
    has_starts = d.equal(count, 2 * batch)
    fits = d.any_of(d.equal(count, batch), has_starts, d.equal(count, 3 * batch + 2))
    check(fits, "its mask has {} elements for a batch of {}", count, batch)
    starts = t.generate(mask.dtype, [batch], lambda index, x: when(has_starts, x[(index[0] + batch,)], 0), mask)
    return before(t.narrow(mask, 0, 0, batch), keys) & ~before(starts, keys)


def _masked(
    q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None,
    causal_offset: Dim | None, penalty: float, scale: float,
) -> Attended:  # fmt: skip
    biases = [] if bias is None else [bias]
    if mask is not None:
        biases.append(as_bias(_padding(mask, q.shape[0], k.shape[2]), penalty))
    if causal_offset is not None:
        biases.append(window(q.shape[2], k.shape[2], causal_offset, -1, 0))
    return attend(q, k, v, biases, scale or None)


def split_features(x: Value, sizes: Sequence[Dim]) -> list[Value]:
    """Along the last axis."""
    t.agree(x.shape[-1], d.total(sizes), "the features of the packed tensor and of its queries, keys and values")
    starts = itertools.accumulate(sizes, initial=d.dim(0))
    return [t.narrow(x, x.rank - 1, start, size) for start, size in zip(starts, sizes, strict=False)]


def _self_attention(
    parts: Sequence[Value], mask: Value | None, past: Value | None, bias: Value | None,
    heads: int, unidirectional: int, penalty: float, scale: float, outputs: int,
) -> list[Value]:  # fmt: skip
    q, k, v = (split_heads(part, heads) for part in parts)
    offset = d.dim(0)
    if past is not None:
        require_rank(past, 5, 5, "past")
        past, offset = require_shape(past, (2, *past.shape[1:]), "past"), past.shape[3]
        k, v = (t.concat([t.squeeze(t.narrow(past, 0, n, 1), [0]), new], 2) for n, new in enumerate((k, v)))
    output = _masked(q, k, v, mask, bias, offset if unidirectional else None, penalty, scale).output
    present = [t.concat([t.unsqueeze(k, [0]), t.unsqueeze(v, [0])], 0)] if outputs > 1 else []
    return [t.cast(join_heads(output), q.dtype), *present]


@operator("Attention", domain=MICROSOFT)
def projected_attention(
    x: Value, weights: Value, bias: Value | None = None, mask: Value | None = None, past: Value | None = None,
    attention_bias: Value | None = None, past_sequence_length: Value | None = None,
    *, num_heads: int, outputs: int, unidirectional: int = 0, scale: float = 0, mask_filter_value: float = _PENALTY,
    qkv_hidden_sizes: Sequence[int] = (), past_present_share_buffer: int = 0, do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:  # fmt: skip
    del rotary_embedding_dim  # It means nothing without do_rotary.
    refuse_unless_absent(
        past_sequence_length=past_sequence_length, past_present_share_buffer=past_present_share_buffer,
        do_rotary=do_rotary,
    )  # fmt: skip
    require_rank(weights, 2, 2, "its weights")
    if len(qkv_hidden_sizes) not in (0, 3) or min(qkv_hidden_sizes, default=1) < 1:
        raise refusal("its qkv_hidden_sizes must be three positive numbers")
    projected = matmul(x, weights)
    if bias is not None:
        projected += require_shape(bias, weights.shape[1:], "its bias")
    parts = split_features(projected, d.shape_of(qkv_hidden_sizes) or [weights.shape[1] // 3] * 3)
    return _self_attention(
        parts, mask, past, attention_bias, num_heads, unidirectional, mask_filter_value, scale, outputs
    )


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Value, weights: Value, bias: Value, x_scale: Value, weight_scale: Value, mask: Value | None = None,
    x_zero: Value | None = None, weight_zero: Value | None = None, past: Value | None = None,
    *, num_heads: int, outputs: int, unidirectional: int = 0, scale: float = 0, mask_filter_value: float = _PENALTY,
    past_present_share_buffer: int = 0, do_rotary: int = 0,
) -> list[Value]:  # fmt: skip
    refuse_unless_absent(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    require_rank(weights, 2, 2, "its weights")
    require_reals(x_scale, weight_scale)
    multiplier = t.cast(t.reshape(x_scale, ()), DType.f32) * t.cast(weight_scale, DType.f32)
    product = rescaled(matmul_integer(x, weights, x_zero, weight_zero), multiplier)
    projected = t.cast(product, bias.dtype) + require_shape(bias, weights.shape[1:], "its bias")
    parts = split_features(projected, [weights.shape[1] // 3] * 3)
    return _self_attention(parts, mask, past, None, num_heads, unidirectional, mask_filter_value, scale, outputs)


def _unpacked(x: Value, count: int) -> list[Value]:
    """From [batch, length, heads, count, size] to tensors of [batch, length, heads * size]."""
    require_rank(x, 5, 5, "a packed input")
    batch, length, heads, _, size = x.shape
    x = require_shape(x, (batch, length, heads, count, size), "a packed input")
    return [t.reshape(t.narrow(x, 3, number, 1), (batch, length, heads * size)) for number in range(count)]


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Value, k: Value | None = None, v: Value | None = None, bias: Value | None = None, mask: Value | None = None,
    attention_bias: Value | None = None, past_key: Value | None = None, past_value: Value | None = None,
    past_sequence_length: Value | None = None, cache_indirection: Value | None = None,
    *, num_heads: int, unidirectional: int = 0, scale: float = 0, mask_filter_value: float = _PENALTY,
) -> list[Value]:  # fmt: skip
    refuse_unless_absent(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    require_same_type(q, k, v, bias, past_key, past_value)
    require_rank(q, 3, 3, "its query")
    if k.rank != v.rank or k.rank not in (3, 4) or (past_key is None) != (past_value is None):
        raise refusal("its key and value must both have rank 3 or 4, and its past_key and past_value go together")
    if bias is not None:
        require_rank(bias, 1, 1, "its bias")
        shifts = split_features(bias, [q.shape[2], q.shape[2], v.shape[2] if v.rank == 3 else v.shape[1] * v.shape[3]])
        # Keys and values that come split into heads are a cache, which has its bias already.
        q, k, v = (x + shift if x.rank == 3 else x for x, shift in zip((q, k, v), shifts, strict=True))
    q, k, v = (split_heads(x, num_heads) if x.rank == 3 else x for x in (q, k, v))
    offset = d.dim(0)
    if past_key is not None and past_value is not None:
        k, v, offset = t.concat([past_key, k], 2), t.concat([past_value, v], 2), past_key.shape[2]
    # A single query is not masked, even in cross-attention.
    offset = d.choose(d.equal(q.shape[2], 1), k.shape[2], offset)
    attended = _masked(q, k, v, mask, attention_bias, offset if unidirectional else None, mask_filter_value, scale)
    return [t.cast(join_heads(attended.output), q.dtype), k, v, t.cast(attended.stages[2], q.dtype)]
