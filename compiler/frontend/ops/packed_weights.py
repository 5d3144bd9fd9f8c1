"""ONNX Runtime's operators for weights that are quantized in blocks and packed several to a byte."""

from __future__ import annotations

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import refusal
from ...ir.dims import Dim, Index
from ...ir.dtypes import DType
from ...ir.folding import known
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, when
from ...routines.coded_products import multiply_packed
from ..registry import operator
from .contrib import MICROSOFT, require_integers, require_numbers, require_reals
from .gathers import gather
from .operands import axis_in, position_of, require_one_of, require_rank, require_same_type, require_shape, stretched


def _code(packed: Elements, index: Index, bits: int) -> Expr:
    """Codes are packed along the last axis, the first in the lowest bits."""
    position = index[-1] * bits
    return (packed[*index[:-1], position // 8] >> position % 8) & ((1 << bits) - 1)


def _unpacked(packed: Value, count: Dim | int, bits: int) -> Value:
    return t.generate(DType.u8, (*packed.shape[:-1], count), lambda index, x: _code(x, index, bits), packed)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value, codes: Value, scales: Value, zero_points: Value | None = None, groups: Value | None = None,
    bias: Value | None = None,
    *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0, weight_prepacked: int = 0,
) -> Value:  # fmt: skip
    require_one_of("accuracy_level", accuracy_level, range(5))  # It is a least accuracy, and float32 meets any.
    require_one_of("bits", bits, (2, 4, 8))
    require_one_of("weight_prepacked", weight_prepacked, [0])
    if min(K, N) < 1 or block_size < 16 or block_size.bit_count() != 1 or codes.dtype is not DType.u8:
        raise refusal("it needs a positive K and N, a block_size that is a power of two from 16, and weights in bytes")
    require_rank(a, 1)
    require_reals(a)
    require_numbers(zero_points)
    require_integers(groups)
    require_same_type(a, scales, bias)
    blocks, leading = -(-K // block_size), a.shape[:-1]
    rows = t.reshape(t.cast(require_shape(a, (*leading, K), "A"), DType.f32), (d.product(leading), K))
    codes, scales = t.reshape(codes, (N, blocks, block_size * bits // 8)), t.reshape(scales, (N, blocks))
    if zero_points is not None and zero_points.dtype is DType.u8:
        zero_points = _unpacked_now(t.reshape(zero_points, (N, -(-blocks * bits // 8))), blocks, bits)
    zero_points = t.constant(1 << (bits - 1), DType.u8) if zero_points is None else t.reshape(zero_points, (N, blocks))

    match [known(x) for x in (codes, scales, zero_points)]:
        case [np.ndarray() as fixed, np.ndarray() as steps, np.ndarray() as zeros] if groups is None:
            result = multiply_packed(rows, fixed, bits, steps, zeros)
        case _:
            block_of = t.iota([K], 0) / block_size if groups is None else t.reshape(groups, [K])
            step, zero = (gather(t.broadcast_to(x, (N, blocks)), block_of, axis=1) for x in (scales, zero_points))
            levels = _unpacked(t.reshape(codes, (N, codes.tensor.size // N)), K, bits)
            weights = (t.cast(levels, DType.f32) - t.cast(zero, DType.f32)) * t.cast(step, DType.f32)
            result = t.matmul(rows, t.swap_last_axes(weights))
    result = result if bias is None else result + t.cast(require_shape(bias, [N], "its bias"), DType.f32)
    return t.cast(t.reshape(result, (*leading, N)), a.dtype)


def _unpacked_now(packed: Value, count: int, bits: int) -> Value:
    """A constant stays one, though it grows."""
    if (array := known(packed)) is None:
        return _unpacked(packed, count, bits)
    fields = array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & ((1 << bits) - 1)
    return t.constant(fields.reshape(len(array), -1)[:, :count])


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Value, indices: Value, scales: Value, zero_points: Value | None = None,
    *, gather_axis: int = 0, quantize_axis: int = 1, block_size: int = 128, bits: int = 4,
) -> Value:  # fmt: skip
    """An index that is out of range gives zeros."""
    axis, along = axis_in(gather_axis, data.rank), axis_in(quantize_axis, data.rank)
    bits = bits if data.dtype is DType.u8 else 8
    require_one_of("bits", bits, (2, 4, 8))
    require_integers(indices)
    require_numbers(data)
    require_reals(scales)
    require_same_type(data, zero_points)
    if block_size < 0:
        raise refusal("its block_size must not be negative")
    shape = replaced(data.shape, data.rank - 1, data.shape[-1] * (8 // bits))
    size = d.dim(block_size) if block_size else shape[along]
    blocks = replaced(shape, along, d.ceildiv(shape[along], size))
    require_rank(scales, data.rank, data.rank, "its scales")
    scales = stretched(scales, blocks, "its scales")
    default_zero = 1 << (bits - 1) if data.dtype is DType.u8 else 0
    tables = [data, scales]
    if zero_points is not None:
        tables.append(require_shape(zero_points, (*blocks[:-1], d.ceildiv(blocks[-1] * bits, 8)), "its zero points"))

    def element(index: Index, chosen: Elements, codes: Elements, steps: Elements, *zeros: Elements) -> Expr:
        def level(table: Elements, at: Index) -> Expr:
            return (table[at] if bits == 8 else _code(table, at, bits)).cast(DType.f32)

        end = axis + indices.rank
        which = chosen[index[axis:end]]
        source = (*index[:axis], position_of(which, shape[axis]), *index[end:])
        block = replaced(source, along, source[along] // size)
        zero = level(zeros[0], block) if zeros else default_zero
        value = (level(codes, source) - zero) * steps[block].cast(DType.f32)
        return when(d.within(as_dim(which) + shape[axis], 2 * shape[axis]), value, 0)

    return t.generate(scales.dtype, replaced(shape, axis, *indices.shape), element, indices, *tables)
