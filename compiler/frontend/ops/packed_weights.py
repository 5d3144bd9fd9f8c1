"""ONNX Runtime's operators for weights that are quantized in blocks and packed several to a byte."""

from __future__ import annotations

import math

from ....runtime.precision import Precision
from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import refusal
from ...ir.dims import Index
from ...ir.dtypes import DType
from ...ir.folding import known
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.integers import as_dim
from ...ir.packed import Unpack, field_at, unpack_fields
from ...ir.primitives import Elements
from ...ir.quantized import Dequantize
from ...ir.scalars import Expr, when
from ...ir.types import TensorType
from ..registry import operator
from .contrib import MICROSOFT, require_integers, require_numbers, require_reals
from .gathers import gather
from .linear import product_of
from .operands import (
    axis_in,
    is_in_range,
    position_of,
    require_one_of,
    require_rank,
    require_same_type,
    require_shape,
    stretched,
)

# The lower levels allow half precision, which is no faster.
_INT8_ACCURACY = 4
FIELD_TYPES = {2: DType.u2, 4: DType.u4, 8: DType.u8}
# What bitsandbytes' four bits stand for, by quant_type: a float, or a quantile of the normal distribution.
_FLOAT4_SIZES = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_BNB_LEVELS = (
    [*_FLOAT4_SIZES, *(-size for size in _FLOAT4_SIZES)],
    [
        -1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
        0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1,
    ],
)  # fmt: skip


def unpacked(packed: Value, bits: int) -> Value:
    """The unsigned fields of bytes, along their last axis."""
    if bits == 8:
        return packed
    type = TensorType(FIELD_TYPES[bits], (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return t.emit(Unpack(type), t.reshape(packed, [packed.tensor.size]))


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value, packed: Value, scales: Value, zero_points: Value | None = None, groups: Value | None = None,
    bias: Value | None = None,
    *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0, weight_prepacked: int = 0,
) -> Value:  # fmt: skip
    require_one_of("accuracy_level", accuracy_level, range(5))
    require_one_of("bits", bits, (2, 4, 8))
    require_one_of("weight_prepacked", weight_prepacked, [0])
    if min(K, N) < 1 or block_size < 16 or block_size.bit_count() != 1 or packed.dtype is not DType.u8:
        raise refusal("it needs a positive K and N, a block_size that is a power of two from 16, and weights in bytes")
    require_rank(a, 1)
    require_reals(a)
    require_numbers(zero_points)
    require_integers(groups)
    require_same_type(a, scales, bias)
    blocks = math.ceil(K / block_size)
    values = t.narrow(unpacked(t.reshape(packed, (N, blocks * block_size * bits // 8)), bits), 1, 0, K)
    scales, zero_points = t.reshape(scales, (N, blocks)), zero_points_of(zero_points, N, blocks, bits)
    if groups is None:
        weights = t.emit(Dequantize(bits, block_size, axis=1), values, zero_points, scales)
    else:
        parameters = (gather(x, t.reshape(groups, [K]), axis=1) for x in (zero_points, scales))
        weights = t.emit(Dequantize(bits), values, *parameters)
    rows = t.cast(require_shape(a, (*a.shape[:-1], K), "A"), DType.f32)
    precision = Precision.MEDIUM if accuracy_level == _INT8_ACCURACY else Precision.HIGHEST
    result = product_of(rows, t.swap_last_axes(weights), precision=precision)
    result = result if bias is None else result + t.cast(require_shape(bias, [N], "its bias"), DType.f32)
    return t.cast(result, a.dtype)


def zero_points_of(given: Value | None, columns: int, blocks: int, bits: int) -> Value:
    """[columns, blocks]. Bytes are packed like the weights; a constant stays one, though it grows."""
    if given is None:
        return t.full((columns, blocks), 2 ** (bits - 1), DType.u8)
    if given.dtype is not DType.u8:
        return t.reshape(given, (columns, blocks))
    rows = t.reshape(given, (columns, math.ceil(blocks * bits / 8)))
    array = known(rows)
    return t.narrow(unpacked(rows, bits) if array is None else t.constant(unpack_fields(array, bits)), 1, 0, blocks)


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bitsandbytes(
    a: Value, packed: Value, scales: Value,
    *, K: int, N: int, block_size: int, quant_type: int, transB: int = 1, training_mode: int = 0,
) -> Value:  # fmt: skip
    """Blocks run on from row to row, and a byte's first field is its upper one."""
    del training_mode  # It only keeps ONNX Runtime from caching.
    require_one_of("quant_type", quant_type, range(len(_BNB_LEVELS)))
    if min(K, N, block_size) < 1 or packed.dtype is not DType.u8:
        raise refusal("it needs a positive K, N and block_size, and weights in bytes")
    require_reals(a)
    require_same_type(a, scales)
    packed = t.reshape(packed, [math.ceil(N * K / 2)])
    scales = t.reshape(scales, [math.ceil(N * K / block_size)])

    def element(index: Index, fields: Elements, steps: Elements, levels: Elements) -> Expr:
        position = index[0] * K + index[1]
        field = field_at(lambda _: fields[(position // 2,)], position + 1, 4)
        return levels[(as_dim(field),)] * steps[(position // block_size,)]

    weights = t.generate(a.dtype, (N, K), element, packed, scales, t.constant(_BNB_LEVELS[quant_type], DType.f32))
    return product_of(a, t.swap_last_axes(weights) if transB else weights)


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

    def element(index: Index, chosen: Elements, values: Elements, steps: Elements, *zeros: Elements) -> Expr:
        def level(table: Elements, at: Index) -> Expr:
            field = table[at] if bits == 8 else field_at(lambda byte: table[*at[:-1], byte], at[-1], bits)
            return field.cast(DType.f32)

        end = axis + indices.rank
        which = chosen[index[axis:end]]
        source = (*index[:axis], position_of(which, shape[axis]), *index[end:])
        block = replaced(source, along, source[along] // size)
        zero = level(zeros[0], block) if zeros else default_zero
        value = (level(values, source) - zero) * steps[block].cast(DType.f32)
        return when(is_in_range(which, shape[axis]), value, 0)

    return t.generate(scales.dtype, replaced(shape, axis, *indices.shape), element, indices, *tables)
