"""Makes one product of those that share their left operand: Q, K and V, or the gate and the up projection.

The rows are then converted once, the threads meet once, and there is one kernel to compile. Each column keeps its bits.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..ir import dims as d
from ..ir.builder import append, on_behalf_of
from ..ir.dtypes import FLOATS, DType
from ..ir.graph import Node, Primitive, Region, Value
from ..ir.indexing import replaced
from ..ir.packed import Unpack
from ..ir.primitives import Broadcast, Cast, Constant, Elementwise, MatMul, Transpose
from ..ir.quantized import Dequantize
from ..ir.siblings import Share
from .narrowing import exactly_as
from .rewriter import rewrite

# Joining copies the weights, and a larger product is long enough to hide what its start costs.
_MOST_WEIGHTS = 1 << 23
# What follows a share is no longer an epilogue but a pass of its own, which a shallow product would not hide.
_LEAST_DEPTH = 64
# A share starts on a whole vector.
_COLUMNS = 16


class _UnlikeError(Exception):
    """The parts are not made of constants, or not in one way."""


def join_siblings(graph: Region) -> None:
    families = {family[0]: family for family in _families(graph)}
    shares: dict[Node, Value] = {}

    def join(node: Node) -> Value | None:
        if family := families.get(node):
            with suppress(_UnlikeError), on_behalf_of(*(origin for member in family for origin in member.origins)):
                shares.update(_shares(family))
        return shares.get(node)

    rewrite(graph, join)


def _families(graph: Region) -> list[list[Node]]:
    """Weights that are also multiplied in other company stay apart, or they would be stored twice."""
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for region in graph.with_nested():
        for node in filter(_is_small_projection, region.nodes):
            alike[region, node.primitive, node.inputs[0]].append(node)
    company = {node: [member.inputs[1] for member in family] for family in alike.values() for node in family}

    def keeps_company(node: Node) -> bool:
        return all(company.get(user) == company[node] for user in node.inputs[1].uses)

    return [family for family in alike.values() if len(family) > 1 and all(map(keeps_company, family))]


def _is_small_projection(node: Node) -> bool:
    if not isinstance(node.primitive, MatMul) or node.output.dtype not in FLOATS or node.inputs[1].rank > 2:
        return False
    depth, columns = (extent.value or 0 for extent in node.inputs[1].shape)
    return depth >= _LEAST_DEPTH and columns % _COLUMNS == 0 and 0 < depth * columns <= _MOST_WEIGHTS


def _shares(family: list[Node]) -> dict[Node, Value]:
    """What replaces each product, or the addition of its bias."""
    weights = _joined([node.inputs[1] for node in family], 1)
    result = append(family[0].primitive, family[0].inputs[0], weights).output
    with suppress(_UnlikeError):
        biases = _joined([_bias(node.output) for node in family], result.rank - 1)
        result = append(Elementwise("add"), result, biases).output
        family = [node.output.uses[0] for node in family]
    shapes = [node.output.shape for node in family]
    firsts = itertools.accumulate((shape[-1] for shape in shapes), initial=d.ZERO)
    corner, steps = (d.ZERO,) * (result.rank - 1), (d.dim(1),) * result.rank
    parts = (Share((*corner, first), steps, shape) for first, shape in zip(firsts, shapes, strict=False))
    return {node: append(part, result).output for node, part in zip(family, parts, strict=True)}


def _bias(product: Value) -> Value:
    match product.uses:
        case [user] if user.primitive == Elementwise("add"):
            return next(x for x in user.inputs if x is not product)
    raise _UnlikeError


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """Their concatenation, as the steps that made each of them, taken on the joined constants."""
    if len({(x.dtype, replaced(x.shape, axis)) for x in parts}) > 1:
        raise _UnlikeError
    if any(x.made_by(Constant) for x in parts):
        return _joined_constants(parts, axis)
    shape = replaced(parts[0].shape, axis, d.total(x.shape[axis] for x in parts))
    if all(x.made_by(Broadcast) for x in parts):
        return append(Broadcast(shape), _joined_sources(parts, axis)).output
    if all(x.made_by(Unpack) for x in parts):
        return append(Unpack(replace(parts[0].tensor, shape=shape)), _joined_fields(parts, axis)).output
    match list({x.made_by(Primitive) for x in parts}):
        case [Transpose(order) as step]:
            return append(step, _joined([x.operands[0] for x in parts], order[axis])).output
        case [Cast() | Dequantize() as step] if not (isinstance(step, Dequantize) and step.has_blocks_along(axis)):
            operands = zip(*(x.operands for x in parts), strict=True)
            return append(step, *(_joined(column, axis) for column in operands)).output
    raise _UnlikeError


def _array(x: Value) -> np.ndarray:
    if (constant := x.made_by(Constant)) is None:
        raise _UnlikeError
    return constant.array


def _joined_sources(broadcasts: Sequence[Value], axis: int) -> Value:
    sources = [x.operands[0] for x in broadcasts]
    if len(set(sources)) == 1 and sources[0].tensor.size == 1:
        return append(Constant(_array(sources[0]))).output
    inner = axis - broadcasts[0].rank + sources[0].rank
    for source, broadcast in zip(sources, broadcasts, strict=True):
        if inner < 0 or source.rank != sources[0].rank or source.shape[inner] != broadcast.shape[axis]:
            raise _UnlikeError
    return _joined(sources, inner)


def _joined_fields(unpacked: Sequence[Value], axis: int) -> Value:
    lines = math.prod(map(int, unpacked[0].shape[:axis]))
    if any(int(x.tensor.size) // lines * x.dtype.bits % 8 for x in unpacked):
        raise _UnlikeError
    return append(Constant(np.hstack([_array(x.operands[0]).reshape(lines, -1) for x in unpacked]).ravel())).output


def _joined_constants(parts: Sequence[Value], axis: int) -> Value:
    """A small one may be in float32 already, where the others are yet to be widened."""
    stored = [x.operands[0] if x.made_by(Cast) else x for x in parts]
    dtype = min((x.dtype for x in stored), key=lambda dtype: dtype.bytes)

    def narrow(x: Value) -> np.ndarray:
        if x.dtype is dtype:
            return _array(x)
        if x.dtype is not DType.f32 or dtype not in FLOATS or (array := exactly_as(_array(x), dtype)) is None:
            raise _UnlikeError
        return array

    result = append(Constant(np.concatenate([narrow(x) for x in stored], axis))).output
    return result if dtype is parts[0].dtype else append(Cast(parts[0].dtype), result).output
