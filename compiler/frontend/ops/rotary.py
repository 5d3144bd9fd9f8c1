"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, message, refusal
from ...ir.dims import Dim, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, fault, when
from ..registry import operator
from .attention import join_heads, split_heads
from .contrib import MICROSOFT, refuse_unless_absent, require_integers, require_reals
from .operands import require_one_of, require_rank, require_shape, stretched


def rotate(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turns pairs of the first features of [batch, heads, length, size], by angles of [batch, length, pairs]."""
    require_reals(x, cos, sin)
    require_rank(cos, 3, 3, "its cosines")
    pairs, size, wide = cos.shape[2], x.shape[3], t.cast(x, x.dtype.compute)
    check(d.at_most(2 * pairs, size), "it cannot turn {} pairs of {} features", pairs, size)
    shape, step = (*x.shape[:3], pairs), 2 if interleaved else 1
    cos, sin = (
        stretched(t.unsqueeze(t.cast(y, wide.dtype), [1]), shape, "its angles")
        for y in (cos, require_shape(sin, cos.shape, "its sines"))
    )
    first, second = (t.strided(wide, [0, 0, 0, i], [1, 1, 1, step], shape) for i in (0, 1 if interleaved else pairs))
    turned = [t.cast(part, x.dtype) for part in (first * cos - second * sin, first * sin + second * cos)]
    if interleaved:
        turned = [t.reshape(t.concat([t.unsqueeze(part, [4]) for part in turned], 4), (*shape[:3], 2 * pairs))]
    return t.refine(t.concat([*turned, t.narrow(x, 3, 2 * pairs, size - 2 * pairs)], 3), x.shape)


def rotate_to(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """By the rows of two tables that `positions` [batch, length] name."""
    require_rank(positions, 2, 2, "position_ids")
    return rotate(x, *_looked_up(t.unsqueeze(positions, [0]), cos, sin, lambda pair: d.ZERO), interleaved)


def _looked_up(positions: Value, cos: Value, sin: Value, stream_of: Callable[[Dim], Dim]) -> tuple[Value, Value]:
    """`positions` are [streams, batch, length], and each pair of features follows one stream."""
    require_integers(positions)
    require_rank(cos, 2, 2, "cos_cache")
    rows, pairs = cos.shape

    def element(index: Index, table: Elements, which: Elements) -> Expr:
        row = as_dim(which[stream_of(index[2]), *index[:2]])
        error = message("position {} is outside its tables of {} angles", row, rows)
        return when(d.within(row, rows), table[row, index[2]], fault(table.type.dtype.compute, error))

    tables = cos, require_shape(sin, cos.shape, "sin_cache")
    cos, sin = (t.generate(table.dtype, (*positions.shape[1:], pairs), element, table, positions) for table in tables)
    return cos, sin


def counting_from(starts: Value, length: Dim) -> Value:
    """[batch, length] from [batch]."""
    require_integers(starts)
    return t.unsqueeze(t.cast(starts, DType.i64), [1]) + t.iota([length], 0)


def _check_pairs(x: Value, cos: Value, turned: int) -> None:
    require_rank(cos, 2, 3, "cos_cache")
    t.agree(2 * cos.shape[-1], d.dim(turned) if turned else x.shape[3], "the features that cos_cache and that it turn")


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value, cos: Value, sin: Value, positions: Value | None = None,
    *, interleaved: int, rotary_embedding_dim: int, num_heads: int = 0,
) -> Value:  # fmt: skip
    require_rank(x, 3, 4)
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    _check_pairs(heads, cos, rotary_embedding_dim)
    if positions is None:
        result = rotate(heads, cos, sin, interleaved)
    else:
        result = rotate_to(heads, positions, cos, sin, interleaved)
    return join_heads(result) if x.rank == 3 else result


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_by_position(
    x: Value, positions: Value, cos: Value, sin: Value,
    *, interleaved: int = 0, rotary_embedding_dim: int = 0, num_heads: int = 0, scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:  # fmt: skip
    if scale != 1 or is_packed_batching:
        raise refusal("its scale and is_packed_batching are not supported")
    require_rank(x, 3, 4)
    require_rank(cos, 2, 2, "cos_cache")
    heads = split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1])) if x.rank == 3 else x
    if positions.rank < 2:
        positions = counting_from(t.reshape(positions, [1]), heads.shape[2])
    _check_pairs(heads, cos, rotary_embedding_dim)
    result = rotate_to(heads, positions, cos, sin, interleaved)
    return join_heads(result) if x.rank == 3 else result


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value, positions: Value, cos: Value, sin: Value,
    *, mrope_section: list[int], mrope_layout: int = 0, interleaved: int = 0, rotary_embedding_dim: int = 0,
    num_heads: int = 0, scale: float = 1, is_packed_batching: int = 0,
) -> Value:  # fmt: skip
    """A token has a time, a row and a column. Each turns a section of the pairs, or every third pair."""
    refuse_unless_absent(is_packed_batching=is_packed_batching)
    require_one_of("mrope_layout", mrope_layout, (0, 1))
    if len(mrope_section) != 3 or min(mrope_section) < 0:
        raise refusal("its mrope_section must be three numbers, none of them negative")
    require_rank(x, 3, 4)
    require_rank(cos, 2, 2, "cos_cache")
    heads = split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1])) if x.rank == 3 else x
    _check_pairs(heads, cos, rotary_embedding_dim)
    t.agree(cos.shape[1], d.dim(sum(mrope_section)), "the pairs of cos_cache and of mrope_section")
    positions = require_shape(positions, (3, heads.shape[0], heads.shape[2]), "position_ids")
    times, rows, columns = mrope_section

    def stream_of(pair: Dim) -> Dim:
        if not mrope_layout:
            return d.choose(d.less(pair, times), 0, d.choose(d.less(pair, times + rows), 1, 2))
        turn = pair % 3
        return d.choose(d.less(pair, 3 * d.choose(d.equal(turn, 1), rows, columns)), turn, 0)

    cos, sin = (angles * scale for angles in _looked_up(positions, cos, sin, stream_of))
    result = rotate(heads, cos, sin, interleaved)
    return join_heads(result) if x.rank == 3 else result
