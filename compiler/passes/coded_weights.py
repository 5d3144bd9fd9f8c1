"""Turns a product of real numbers with dequantized constants into one that widens the codes in registers."""

from __future__ import annotations

import numpy as np

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.dtypes import SIGNED, DType
from ..ir.evaluation import NotConstant, evaluate
from ..ir.graph import Node, Region, Value
from ..ir.indexing import point
from ..ir.primitives import Constant, Elements, Mapping, MatMul, View
from ..routines.coded_products import multiply_packed
from .quantization import MAX_VIEWS, dequantized
from .rewriter import rewrite

_BLOCK_SIZES = (128, 64, 32, 16)
# How many nodes may lie between an operand of the dequantization and its constants.
_REACH = 6


def pack_coded_weights(graph: Region) -> bool:
    return rewrite(graph, _packed_product)


def _packed_product(node: Node) -> Value | None:
    if not isinstance(node.primitive, MatMul) or node.output.dtype is not DType.f32:
        return None
    a, weights = node.inputs
    if weights.rank != 2 or not weights.tensor.size.value:
        return None
    arrays: list[np.ndarray] = []
    try:
        codes, scale, *zero = _parts(weights, arrays)
        size = next((n for n in _BLOCK_SIZES if all(_is_blocked(x, n) for x in (scale, *zero))), None)
        if size is None:
            return None
        levels = _sampled(codes, 1, arrays)
        scales, *zeros = (_sampled(x, size, arrays) for x in (scale, *zero))
    except NotConstant:
        return None
    # Zero points are subtracted after the sum, which would cancel if they lay far from the codes.
    if any(np.any((x < -128) | (x > 255)) for x in zeros):
        return None

    # The kernel takes unsigned codes, so signed ones move up, and their zero points with them.
    bits = codes.type.dtype.bits
    offset = 2 ** (bits - 1) if codes.type.dtype in SIGNED else 0
    fields = np.pad(levels.astype(np.uint8) + np.uint8(offset), [(0, 0), (0, -levels.shape[1] % size)])
    packed = sum((fields[:, n :: 8 // bits] << n * bits for n in range(1, 8 // bits)), fields[:, :: 8 // bits])
    shifts = zeros[0] + offset if zeros else np.full((1, 1), offset)
    shifts = shifts[:1, :1] if np.all(shifts == shifts[0, 0]) else shifts
    rows = t.reshape(a, (d.product(a.shape[:-1]), a.shape[-1]))
    product = multiply_packed(rows, packed.reshape(*scales.shape, -1), bits, scales, shifts.astype(np.float32))
    return t.reshape(product, node.output.shape)


def _parts(x: Value, arrays: list[np.ndarray], views: int = MAX_VIEWS) -> list[Elements]:
    """The codes, the scale and any zero point of a view of `float(codes - zero_point) * scale`."""
    if views and (view := x.made_by(View)):
        return [view.of(part) for part in _parts(x.operands[0], arrays, views - 1)]
    if (found := dequantized(x)) is None:
        raise NotConstant
    return [_over_constants(part, arrays, _REACH) for part in found if part is not None]


def _over_constants(x: Value, arrays: list[np.ndarray], reach: int) -> Elements:
    """As a function of constants, which are added to `arrays`."""
    if constant := x.made_by(Constant):
        arrays.append(constant.array)
        return Elements.operand(len(arrays) - 1, x.tensor)
    if not reach or not (mapping := x.made_by(Mapping)):
        raise NotConstant
    return mapping.of(*(_over_constants(operand, arrays, reach - 1) for operand in x.operands))


def _is_blocked(x: Elements, size: int) -> bool:
    """Whether it is the same for each run of `size` rows."""
    block, column = point((d.ceildiv(x.shape[0], size), x.shape[1]))
    inner = d.counter("inner", size)
    return inner.symbol not in x[block * size + inner, column].leaves


def _sampled(x: Elements, step: int, arrays: list[np.ndarray]) -> np.ndarray:
    """Every `step`th row, transposed."""
    shape = x.shape[1], d.ceildiv(x.shape[0], step)
    column, row = point(shape)
    return evaluate(x[row * step, column], shape, arrays)
