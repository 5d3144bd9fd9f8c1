"""ONNX Runtime's attention operators."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, message, refusal
from ...ir.dims import Dim, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, fault, lift, when
from ...ir.state import RaggedConcat
from ..registry import operator
from .attention import Attended, as_bias, attend, before, join_heads, split_heads, window
from .contrib import MICROSOFT, refuse_unless_absent, require_integers, require_reals
from .integer_products import matmul_integer, rescaled
from .linear import matmul
from .operands import require_one_of, require_rank, require_same_type, require_shape
from .rotary import counting_from, rotate_to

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


def _parts(x: Value, sizes: Sequence[Dim]) -> list[Value]:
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
    parts = _parts(projected, d.shape_of(qkv_hidden_sizes) or [weights.shape[1] // 3] * 3)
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
    parts = _parts(projected, [weights.shape[1] // 3] * 3)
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
        shifts = _parts(bias, [q.shape[2], q.shape[2], v.shape[2] if v.rank == 3 else v.shape[1] * v.shape[3]])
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


def _cached_counts(last: Value, queries: Dim, total: Dim, room: Dim) -> Value:
    """How many tokens each item had before this step. A first prompt has none, and may be padded on the right."""

    def element(index: Index, lasts: Elements) -> Expr:
        length = as_dim(lasts[index]) + 1
        count = d.choose(d.equal(queries, total), 0, length - queries)
        text = "seqlens_k implies {} tokens, which does not fit {} new ones, a past of {} and a total of {}"
        fits = d.within(length - 1, total) * d.within(count, room + 1)
        return when(fits, lift(count), fault(DType.i64, message(text, length, queries, room, total)))

    return t.generate(DType.i64, last.shape, element, last)


def _appended(past: Value | None, new: Value, counts: Value, total: Dim) -> Value:
    """Each item's cached tokens, its new ones, and then zeros. A cache may have room to spare, which it keeps."""
    batch, heads, _, size = new.shape
    past = t.full((batch, heads, 0, size), 0, new.dtype) if past is None else past
    past = require_shape(past, (batch, heads, past.shape[2], size), "its past")
    return t.emit(RaggedConcat(total), past, new, counts)


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Value, k: Value | None, v: Value | None, past_key: Value | None, past_value: Value | None,
    seqlens_k: Value, total_length: Value, cos: Value | None = None, sin: Value | None = None,
    positions: Value | None = None, bias: Value | None = None, sinks: Value | None = None,
    *further: Value | None,
    num_heads: int, kv_num_heads: int, scale: float = 0, softcap: float = 0, local_window_size: int = -1,
    causal: int = 1, do_rotary: int = 0, rotary_interleaved: int = 0, smooth_softmax: int = 0, qk_output: int = 0,
    k_quant_type: str = "NONE", v_quant_type: str = "NONE",
) -> list[Value | None]:  # fmt: skip
    if further or {k_quant_type, v_quant_type} != {"NONE"}:
        raise refusal("quantized caches, normalized queries and query_seqlens are not supported")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise refusal("its local_window_size cannot be 0, and needs causal=1")
    require_integers(seqlens_k, total_length)
    require_one_of("qk_output", qk_output, range(3))
    require_same_type(q, k, v, past_key, past_value)
    require_rank(q, 3, 3, "its query")
    if (k is None) != (v is None) or (past_key is None) != (past_value is None) or min(num_heads, kv_num_heads) < 1:
        raise refusal("its key and value go together, as do their pasts, and its numbers of heads must be positive")
    if k is None or v is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = _parts(q, [size * heads for heads in (num_heads, kv_num_heads, kv_num_heads)])
    q = split_heads(q, num_heads)
    batch, _, queries, size = q.shape
    total, room = t.dim_of(total_length), d.dim(0)
    shape = batch, kv_num_heads, queries, size
    k, v = (require_shape(split_heads(x, kv_num_heads), shape, "its keys") for x in (k, v))
    if past_key is not None and past_value is not None:
        require_rank(past_key, 4, 4, "past_key")
        past_value, room = require_shape(past_value, past_key.shape, "past_value"), past_key.shape[2]
    check(d.at_most(queries, total), "its total_sequence_length of {} is less than its {} queries", total, queries)
    last = t.reshape(seqlens_k, [batch])
    counts = _cached_counts(last, queries, total, room)
    if do_rotary:
        if cos is None or sin is None:
            raise refusal("with do_rotary, it needs cos_cache and sin_cache")
        positions = counting_from(counts, queries) if positions is None else positions
        q, k = (rotate_to(x, positions, cos, sin, rotary_interleaved) for x in (q, k))

    present = [_appended(past, new, counts, total) for past, new in ((past_key, k), (past_value, v))]
    keys = d.maximum(total, 0)
    biases = [window(queries, keys, counts, local_window_size - 1, 0) if causal else as_bias(before(last + 1, keys))]
    if bias is not None:
        require_rank(bias, 4, 4, "attention_bias")
        check(d.at_most(keys, bias.shape[3]), "its attention_bias is for {} keys, not {}", bias.shape[3], keys)
        biases.append(t.narrow(bias, 3, 0, keys))
    if sinks is None and smooth_softmax == 1:
        sinks = t.full([num_heads], 0, q.dtype)
    k, v = (t.narrow(x, 2, 0, keys) for x in present)
    attended = attend(q, k, v, biases, scale or None, softcap, None if sinks is None else t.reshape(sinks, [num_heads]))
    scores = t.cast(attended.stages[1 + qk_output], q.dtype) if qk_output else None
    return [t.cast(join_heads(attended.output), q.dtype), *present, scores]
