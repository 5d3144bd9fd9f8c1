"""Linear attention: a recurrence over a matrix for each head, whose columns are independent of each other."""

from __future__ import annotations

from typing import NamedTuple

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import exp, fma, sqrt
from ...ir.builder import check, refusal
from ...ir.dims import Dim, DimLike
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import flatten, unflatten
from ...ir.scalars import Expr, const
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder, Lanes
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from ..registry import operator
from .activations import sigmoid, softplus
from .contrib import MICROSOFT, refuse_unless_absent, require_reals
from .operands import require_one_of, require_rank, require_same_type, require_shape, stretched

# The columns of the state that one item carries.
_WIDTH = 64


class _Heads(NamedTuple):
    """How many there are. Neighbouring states share a head of keys, and neighbouring outputs one of the others."""

    queries: int
    keys: DimLike
    states: int
    outputs: int


def _by_head(x: Value, tokens: d.Shape, heads: DimLike, what: str) -> Value:
    """[batch, length, heads, size] in float32."""
    require_rank(x, 3, 3, what)
    size = x.shape[2] // heads
    return t.reshape(t.cast(require_shape(x, (*tokens, heads * size), what), DType.f32), (*tokens, heads, size))


@operator("LinearAttention")
def linear_attention(
    q: Value, k: Value, v: Value, past: Value | None = None, decay: Value | None = None, beta: Value | None = None,
    *, q_num_heads: int, kv_num_heads: int, update_rule: str, scale: float, chunk_size: int, outputs: int,
    v_num_heads: int = 0,
) -> list[Value]:  # fmt: skip
    del chunk_size  # A hint for speed.
    heads = _Heads(q_num_heads, kv_num_heads, v_num_heads or kv_num_heads, v_num_heads or q_num_heads)
    if min(q_num_heads, kv_num_heads, heads.states) < 1 or heads.outputs % kv_num_heads:
        raise refusal("its numbers of heads must be positive, and the others multiples of kv_num_heads")
    if v_num_heads and q_num_heads != kv_num_heads:
        raise refusal("with v_num_heads, its numbers of heads of queries and of keys must be equal")
    return _attend(q, k, v, past, decay, beta, heads, update_rule, scale, keeps_all=outputs > 2)


@operator("LinearAttention", domain=MICROSOFT)
def contrib_linear_attention(
    q: Value, k: Value, v: Value, past: Value | None = None, decay: Value | None = None, beta: Value | None = None,
    *, q_num_heads: int, kv_num_heads: int, update_rule: str = "gated_delta", scale: float = 0, chunk_size: int = 64,
    state_window: int = 0,
) -> list[Value]:  # fmt: skip
    """The state may have fewer heads of keys than its `kv_num_heads`, and fewer or more of queries."""
    del chunk_size
    refuse_unless_absent(state_window=state_window)
    require_reals(q, k, v, past, decay, beta)
    require_rank(q, 3, 3, "its query")
    require_rank(k, 3, 3, "its key")
    if min(q_num_heads, kv_num_heads) < 1 or max(q_num_heads, kv_num_heads) % min(q_num_heads, kv_num_heads):
        raise refusal("its numbers of heads must be positive, and one a multiple of the other")
    depth = q.shape[2] // q_num_heads
    heads = _Heads(q_num_heads, k.shape[2] // depth, kv_num_heads, max(q_num_heads, kv_num_heads))
    check(
        d.less(0, heads.keys) * d.equal(d.dim(kv_num_heads) % heads.keys, 0), "its keys' heads must divide kv_num_heads"
    )
    return _attend(q, k, v, past, decay, beta, heads, update_rule, scale, keeps_all=False)


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(a: Value, bias: Value, rate: Value, b: Value | None = None) -> list[Value]:
    require_reals(a, bias, rate, b)
    require_rank(a, 1)
    bias, rate = (
        t.cast(require_shape(x, a.shape[-1:], "its dt_bias and decay_scale"), DType.f32) for x in (bias, rate)
    )
    decay = t.cast(rate * softplus(t.cast(a, DType.f32) + bias), a.dtype)
    return [decay] if b is None else [decay, sigmoid(require_shape(b, a.shape, "b"))]


def _attend(
    q: Value, k: Value, v: Value, past: Value | None, decay: Value | None, beta: Value | None,
    heads: _Heads, update_rule: str, scale: float, keeps_all: bool,
) -> list[Value]:  # fmt: skip
    require_one_of("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    require_same_type(q, k, v, decay, beta)
    if ("gated" in update_rule) != (decay is not None) or ("delta" in update_rule) != (beta is not None):
        raise refusal("it needs a decay exactly when its rule is gated, and a beta exactly when it is a delta rule")
    dtype, tokens = q.dtype, q.shape[:2]
    q = _by_head(q, tokens, heads.queries, "its query")
    v = _by_head(v, tokens, heads.states, "its value")
    depth, width = q.shape[3], v.shape[3]
    k = require_shape(_by_head(k, tokens, heads.keys, "its key"), (*tokens, heads.keys, depth), "its key")
    check(d.less(0, depth), "its keys are empty")
    shape = tokens[0], d.dim(heads.states), depth, width
    initial = t.full(shape, 0, dtype) if past is None else require_shape(past, shape, "past_state")
    if decay is not None:
        decay = exp(_by_head(decay, tokens, heads.states, "its decay"))
        decay = stretched(decay, (*tokens, shape[1], depth), "its decay")
    if beta is not None:
        beta = stretched(t.cast(beta, DType.f32), (*tokens, shape[1]), "its beta")
    output, *states = _recur(q, k, v, t.cast(initial, DType.f32), decay, beta, heads.outputs, keeps_all)
    output = t.reshape(output, (*tokens, heads.outputs * width)) * (scale or 1 / sqrt(t.scalar(depth, DType.f32)))
    return [t.cast(output, dtype), *(t.cast(state, initial.dtype) for state in states)]


def _recur(
    q: Value,
    keys: Value,
    v: Value,
    initial: Value,
    decay: Value | None,
    beta: Value | None,
    readers: int,
    keeps_all: bool,
) -> list[Value]:
    """The unscaled outputs of `readers` heads, the last state, and the state after each token if it `keeps_all`."""
    (batch, heads, depth, width), length = initial.shape, q.shape[1]
    output = TensorType(DType.f32, (batch, length, d.dim(readers), width))
    history = TensorType(DType.f32, (batch, length if keeps_all else d.dim(0), heads, depth, width))

    def linear_attention(
        k: KernelBuilder, queries: Buffer, all_keys: Buffer, values: Buffer, start: Buffer, decays: Buffer,
        rates: Buffer, result: Buffer, last: Buffer, trail: Buffer,
    ) -> None:  # fmt: skip
        def follow(item: Dim, head: Dim, lanes: Lanes) -> None:
            def at(row: Dim) -> Dim:
                return flatten((item, head, row, lanes.index), initial.shape)

            def weighted_sum(weights: Buffer, factors: Buffer | None = None) -> Expr:
                total = k.variable(const(0, DType.f32), lanes.index.width)
                with k.loop(0, depth) as row:
                    weight = weights[row] if factors is None else weights[row] * factors[row]
                    k.assign(total, fma(weight, lanes.guard(last[at(row)], 0), total.value))
                return total.value

            with k.loop(0, depth) as row:
                k.store(last, at(row), start[at(row)], lanes.mask)
            with k.loop(0, length) as step:
                number = flatten((item, step, head), v.shape[:3])
                key = k.pointer(all_keys, flatten((item, step, head * keys.shape[2] // heads, 0), keys.shape))
                fading = None if decay is None else k.pointer(decays, number * depth)
                update = k.let(lanes.guard(values[number * width + lanes.index], 0))
                if beta is not None:
                    update = k.let(rates[number] * (update - weighted_sum(key, fading)))
                with k.loop(0, depth) as row:
                    old = lanes.guard(last[at(row)], 0)
                    new = k.let(fma(key[row], update, old if fading is None else old * fading[row]))
                    k.store(last, at(row), new, lanes.mask)
                    if keeps_all:
                        k.store(trail, (number * depth + row) * width + lanes.index, new, lanes.mask)
                with k.loop(head * (readers // heads), (head + 1) * (readers // heads)) as reader:
                    query = k.pointer(queries, flatten((item, step, reader * q.shape[2] // readers, 0), q.shape))
                    place = flatten((item, step, reader, lanes.index), output.shape)
                    k.store(result, place, weighted_sum(query), lanes.mask)

        grid = [batch, heads, d.ceildiv(width, _WIDTH)]
        with k.parallel(d.product(grid), (length + 1) * depth * _WIDTH // 4) as position:
            item, head, panel = (k.bind(i) for i in unflatten(position, grid))
            for lanes in k.vectors(width, _WIDTH, panel, 1):
                follow(item, head, lanes)

    optional = (v if x is None else x for x in (decay, beta))  # What stands in for an absent one is never read.
    return routine(linear_attention, [q, keys, v, initial, *optional], [output, initial.tensor, history])
