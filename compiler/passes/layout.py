"""Chooses for each stored tensor the axis that is contiguous in memory.

A template stores along the axis of its vectors, and every other kernel keeps the axis along which it
reads the most. So a CNN is channels-last from its first convolution on, with no transposes between. Pools and
small filters leave planes as they are.
"""

from __future__ import annotations

from ..ir.dims import Shape
from ..ir.fused import Fused
from ..ir.graph import Node, Region
from ..ir.indexing import contiguous_axis, dot, point
from ..ir.planes import slides_on_planes
from ..ir.primitives import Concat, Conv, Elements, Pool
from ..ir.scalars import Expr, const, find
from ..ir.substitution import estimate


def choose_layouts(graph: Region) -> None:
    for node in graph.walk():
        if isinstance(node.primitive, Fused | Concat):
            # Anything but a group takes its operands row-major.
            is_free = all(isinstance(user.primitive, Fused | Concat) for user in node.output.uses)
            axis = _natural_axis(node) if is_free else None
            node.output.innermost = None if axis == node.output.rank - 1 else axis


def _natural_axis(node: Node) -> int | None:
    fused = node.primitive
    if not isinstance(fused, Fused):
        return max(node.inputs, key=lambda part: estimate(part.tensor.size)).innermost
    operands = [Elements.operand(number, value.tensor) for number, value in enumerate(node.inputs)]
    anchor, element = fused.anchor, point(fused.domain)
    if anchor and not isinstance(anchor.primitive, Conv | Pool):
        return fused.innermost
    values = fused.values(operands, {step: const(0, step.type.dtype) for step in fused.reductions})
    if anchor:
        image = values[anchor.operands[0]]
        is_planar = slides_on_planes(anchor, image.shape, _reading_axis(node, image.shape, image[point(image.shape)]))
        return fused.placement.index(element[-1]) if is_planar and element[-1] in fused.placement else fused.innermost
    roots = [values[-1][fused.placement], *(values[step.operands[0]][element] for step in fused.reductions)]
    axis = _reading_axis(node, fused.domain, *roots)
    return fused.placement.index(element[axis]) if axis is not None and element[axis] in fused.placement else None


def _reading_axis(node: Node, shape: Shape, *roots: Expr) -> int | None:
    offsets = [dot(read.dims, node.inputs[read.attr].strides) for read in find("read", *roots)]
    return contiguous_axis(offsets, point(shape), shape)
