"""ONNX Runtime's GroupQueryAttention, and the KV caches that it keeps."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import minimum
from ...ir.builder import check, message, refusal
from ...ir.dims import Dim, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, fault, lift, when
from ...ir.state import Evict, RaggedConcat
from ..registry import operator
from .attention import as_bias, attend, before, join_heads, split_heads, window
from .contrib import MICROSOFT, require_integers, require_reals
from .contrib_attention import split_features
from .normalization import inverse_rms
from .operands import require_one_of, require_rank, require_same_type, require_shape
from .rotary import counting_from, rotate_to


def _cached_counts(last: Value, valid: Value | None, queries: Dim, total: Dim, room: Dim) -> Value:
    """How many tokens each item had before this step. A first prompt has none, and may be padded on the right.

    So may any step, if `valid` says how many of each item's queries count.
    """

    def element(index: Index, lasts: Elements, *valids: Elements) -> Expr:
        length = as_dim(lasts[index]) + 1
        new = as_dim(valids[0][index]) if valids else queries
        count = length - new if valids else d.choose(d.equal(queries, total), 0, length - new)
        fits = d.within(length - 1, total) * d.within(count, room + 1)
        if valids:
            fits *= d.within(new, queries + 1) * d.at_most(count + queries, d.maximum(total, room))
        text = "seqlens_k implies {} tokens, which does not fit {} new ones, a past of {} and a total of {}"
        return when(fits, lift(count), fault(DType.i64, message(text, length, new, room, total)))

    return t.generate(DType.i64, last.shape, element, last, *([] if valid is None else [valid]))


def _evicted(tokens: Dim, capacity: Dim, span: int) -> Dim:
    """How many tokens a windowed cache has dropped. When it is full, all that have left the window go at once."""
    gap = d.maximum(capacity - span + 1, 1)
    return d.minimum(d.ceildiv(d.maximum(tokens - capacity, 0), gap) * gap, tokens)


def _first_rows(counts: Value, capacity: Dim, span: int) -> Value:
    """The position that row 0 of each item's windowed cache holds."""
    return t.generate(
        DType.i64, counts.shape, lambda index, x: lift(_evicted(as_dim(x[index]), capacity, span)), counts
    )


def _shifts(last: Value, first_rows: Value, capacity: Dim, span: int) -> Value:
    """How many rows this step drops from each item's windowed cache."""
    error = message(
        f"its cache holds {{}} positions, but sliding_window_cache needs at least its window of {span}", capacity
    )

    def element(index: Index, lasts: Elements, firsts: Elements) -> Expr:
        shift = lift(_evicted(as_dim(lasts[index]) + 1, capacity, span)) - firsts[index]
        return when(d.at_most(span, capacity), shift, fault(DType.i64, error))

    return t.generate(DType.i64, last.shape, element, last, first_rows)


def _resident_columns(bias: Value, first_rows: Value, keys: Dim) -> Value:
    """A bias has a column for every position, those that a windowed cache has dropped too."""
    check(
        d.any_of(*(d.equal(bias.shape[0], n) for n in (1, first_rows.shape[0]))), "its attention_bias has another batch"
    )

    def element(index: Index, x: Elements, firsts: Elements) -> Expr:
        column = index[3] + as_dim(firsts[index[:1]])
        return when(d.within(column, bias.shape[3]), x[d.minimum(index[0], bias.shape[0] - 1), *index[1:3], column], 0)

    return t.generate(bias.dtype, (first_rows.shape[0], *bias.shape[1:3], keys), element, bias, first_rows)


def _normalised(x: Value, weight: Value, epsilon: float) -> Value:
    require_reals(weight)
    wide = t.cast(x, x.dtype.compute)
    scale = t.cast(require_shape(weight, x.shape[3:], "its norm's weight"), wide.dtype)
    return t.cast(wide * inverse_rms(wide, [3], epsilon) * scale, x.dtype)


def _cache(past: Value | None, new: Value) -> Value:
    batch, heads, _, size = new.shape
    if past is None:
        return t.full((batch, heads, 0, size), 0, new.dtype)
    require_rank(past, 4, 4, "its past")
    return require_shape(past, (batch, heads, past.shape[2], size), "its past")


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Value, k: Value | None, v: Value | None, past_key: Value | None, past_value: Value | None,
    seqlens_k: Value, total_length: Value, cos: Value | None = None, sin: Value | None = None,
    positions: Value | None = None, bias: Value | None = None, sinks: Value | None = None,
    k_scale: Value | None = None, v_scale: Value | None = None, q_weight: Value | None = None,
    k_weight: Value | None = None, query_seqlens: Value | None = None,
    *, num_heads: int, kv_num_heads: int, scale: float = 0, softcap: float = 0, local_window_size: int = -1,
    causal: int = 1, do_rotary: int = 0, rotary_interleaved: int = 0, smooth_softmax: int = 0, qk_output: int = 0,
    k_quant_type: str = "NONE", v_quant_type: str = "NONE", sliding_window_cache: int = 0,
    qk_norm_epsilon: float = 1e-6, q_norm_epsilon: float | None = None, k_norm_epsilon: float | None = None,
) -> list[Value | None]:  # fmt: skip
    if k_scale is not None or v_scale is not None or {k_quant_type, v_quant_type} != {"NONE"}:
        raise refusal("quantized caches are not supported; export it with a cache of floats")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise refusal("its local_window_size cannot be 0, and needs causal=1")
    if sliding_window_cache and (local_window_size < 0 or past_key is None or qk_output):
        raise refusal("its sliding_window_cache needs a local_window_size and a past, and rules out qk_output")
    if any((a is None) != (b is None) for a, b in ((k, v), (past_key, past_value), (q_weight, k_weight))):
        raise refusal("its key and value go together, as do their pasts, and the weights of its two norms")
    if min(num_heads, kv_num_heads) < 1:
        raise refusal("its numbers of heads must be positive")
    require_integers(seqlens_k, total_length, query_seqlens)
    require_one_of("qk_output", qk_output, range(3))
    require_same_type(q, k, v, past_key, past_value)
    require_rank(q, 3, 3, "its query")

    if k is None or v is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = split_features(q, [size * heads for heads in (num_heads, kv_num_heads, kv_num_heads)])
    q = split_heads(q, num_heads)
    batch, _, queries, size = q.shape
    k, v = (
        require_shape(split_heads(x, kv_num_heads), (batch, kv_num_heads, queries, size), "its keys") for x in (k, v)
    )
    if q_weight is not None and k_weight is not None:
        q = _normalised(q, q_weight, qk_norm_epsilon if q_norm_epsilon is None else q_norm_epsilon)
        k = _normalised(k, k_weight, qk_norm_epsilon if k_norm_epsilon is None else k_norm_epsilon)

    past_key = _cache(past_key, k)
    past_value = require_shape(_cache(past_value, v), past_key.shape, "past_value")
    total = t.dim_of(total_length)
    room = past_key.shape[2]
    if query_seqlens is None or not sliding_window_cache:
        check(d.at_most(queries, total), "its total_sequence_length of {} is less than its {} queries", total, queries)
    last = t.reshape(seqlens_k, [batch])
    valid = None if query_seqlens is None else t.reshape(query_seqlens, [batch])
    counts = _cached_counts(last, valid, queries, total, total + queries if sliding_window_cache else room)
    if do_rotary:
        if cos is None or sin is None:
            raise refusal("with do_rotary, it needs cos_cache and sin_cache")
        if positions is None:
            positions = counting_from(counts, queries)
            if valid is not None:  # Padding may lie beyond the tables.
                positions = minimum(positions, t.unsqueeze(t.cast(last, DType.i64), [1]))
        q, k = (rotate_to(x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    if bias is not None:
        require_rank(bias, 4, 4, "attention_bias")
        check(d.at_most(total, bias.shape[3]), "its attention_bias is for {} keys, not {}", bias.shape[3], total)

    keys = d.maximum(total, 0)
    if sliding_window_cache:
        # The queries see the cache with all the new tokens. Only then does it drop any.
        first_rows = _first_rows(counts, room, local_window_size)
        counts -= first_rows
        keys = d.minimum(keys, room + queries)
        bias = None if bias is None else _resident_columns(bias, first_rows, keys)
    present = [t.emit(RaggedConcat(keys), past, new, counts) for past, new in ((past_key, k), (past_value, v))]
    k, v = (t.narrow(x, 2, 0, keys) for x in present)
    if sliding_window_cache:
        shifts = _shifts(last, first_rows, room, local_window_size)
        present = [t.emit(Evict(room, total), x, shifts) for x in present]

    biases = [window(queries, keys, counts, local_window_size - 1, 0) if causal else as_bias(before(last + 1, keys))]
    if bias is not None:
        biases.append(t.narrow(bias, 3, 0, keys))
    if sinks is None and smooth_softmax == 1:
        sinks = t.full([num_heads], 0, q.dtype)
    attended = attend(q, k, v, biases, scale or None, softcap, None if sinks is None else t.reshape(sinks, [num_heads]))
    scores = t.cast(attended.stages[1 + qk_output], q.dtype) if qk_output else None
    return [t.cast(join_heads(attended.output), q.dtype), *present, scores]
