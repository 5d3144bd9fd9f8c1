"""Rewrites the norms and global pools of a CNN so that they suit its channels-last images.

A group norm is spelt on a reshape that mixes channels with positions, which no vector can follow there. Here it is
computed on the image itself instead: first a result for each channel, then for each group. A reduction over a large
image goes line by line, which reads memory in order, gives the threads lines to share, and rounds less.
"""

from __future__ import annotations

import functools

from ..ir import tensors as t
from ..ir.dims import Shape, product
from ..ir.graph import Node, Region, Value
from ..ir.indexing import aligned
from ..ir.primitives import Broadcast, Cast, Conv, Elementwise, Reduce, Reshape
from ..ir.substitution import TYPICAL_SIDE, estimate
from .rewriter import rewrite

_MANY_POSITIONS = 1024
_MAX_STEPS = 8


def reduce_images_by_channel(graph: Region) -> bool:
    if not any(isinstance(node.primitive, Conv) for node in graph.walk()):
        return False
    return rewrite(graph, _ungrouped) | rewrite(graph, _by_lines)


def _is_over_positions(node: Node) -> bool:
    """Whether it reduces all but the first two axes."""
    return isinstance(node.primitive, Reduce) and min(node.primitive.axes) >= 2 and product(node.output.shape[2:]) == 1


def _by_lines(node: Node) -> Value | None:
    if not (isinstance(reduce := node.primitive, Reduce) and _is_over_positions(node) and len(reduce.axes) > 1):
        return None
    if estimate(product(node.inputs[0].shape[2:]), TYPICAL_SIDE) < _MANY_POSITIONS:
        return None
    lines = t.reduce(reduce.op, _widened(node.inputs[0]), reduce.axes[1:])
    return t.cast(t.reduce(reduce.op, lines, reduce.axes[:1]), node.output.dtype)


def _widened(x: Value) -> Value:
    """Partial results are stored, and in half precision they would round or overflow."""
    return t.cast(x, x.dtype.compute)


def _ungrouped(node: Node) -> Value | None:
    is_reduction = _is_over_positions(node)
    if not (is_reduction or isinstance(node.primitive, Reshape)) or not (shape := _image_behind(node.inputs[0])):
        return None
    if not isinstance(node.primitive, Reduce):
        return _as_image(node.inputs[0], shape) if node.output.shape == shape else None
    groups, op = node.output.shape[1], node.primitive.op
    by_channel = t.reduce(op, _widened(_as_image(node.inputs[0], shape)), range(2, len(shape)))
    by_group = t.reduce(op, t.reshape(by_channel, [shape[0], groups, shape[1] // groups]), [2])
    return t.reshape(t.cast(by_group, node.output.dtype), node.output.shape)


def _image_behind(x: Value, steps: int = _MAX_STEPS) -> Shape | None:
    """If `x` is elementwise in an image whose channels were split into groups: the image's shape."""
    if x.made_by(Reshape) and (image := x.operands[0]).rank >= 3 and x.rank >= 3:
        (batch, channels, *sides), (items, groups, *rest) = image.shape, x.shape
        if batch == items and channels.value and groups.value and channels % groups == 0:
            size = channels // groups
            return image.shape if rest in ([size, *sides], [size * product(sides)]) else None
    if not (steps and (x.made_by(Elementwise) or x.made_by(Cast))):
        return None
    shapes = {_image_behind(operand, steps - 1) for operand in dict.fromkeys(x.operands) if not _is_parameter(operand)}
    return shapes.pop() if len(shapes) == 1 else None


def _is_parameter(x: Value) -> bool:
    """Whether it is a broadcast that does not change with the position."""
    if not x.made_by(Broadcast):
        return False
    positions = max(x.rank - 3, 1)
    return product(x.operands[0].shape[-positions:]) == 1


def _as_image(x: Value, shape: Shape) -> Value:
    @functools.cache
    def converted(y: Value) -> Value:
        if y.made_by(Reshape):
            return y.operands[0]
        if not _is_parameter(y):
            assert y.node
            return t.emit(y.node.primitive, *map(converted, y.operands))
        (parameter,), (batch, channels, *sides) = y.operands, shape
        if parameter.tensor.size == 1:
            return t.broadcast_to(t.reshape(parameter, ()), shape)
        size = channels // y.shape[1]
        spread = t.broadcast_to(t.reshape(parameter, aligned(parameter.shape, y.rank)[:3]), [batch, y.shape[1], size])
        # Stored, unlike a view, so that the division is not left to each vector of the image.
        by_channel = t.generate(
            y.dtype, [batch, channels, *[1] * len(sides)], lambda i, p: p[i[0], i[1] // size, i[1] % size], spread
        )
        return t.broadcast_to(by_channel, shape)

    return converted(x)
