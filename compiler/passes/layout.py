"""Chooses for each stored tensor the axis that is contiguous in memory.

A template stores along the axis of its vectors, and every other kernel keeps the axis along which it
reads the most. So a CNN is channels-last from its first convolution on, with no transposes between.
"""

from __future__ import annotations

from ..ir.fused import Fused
from ..ir.graph import Node, Region
from ..ir.indexing import contiguous_axis, dot, point
from ..ir.primitives import Concat, Elements
from ..ir.scalars import const, find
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
    if fused.anchor:
        return fused.innermost
    operands = [Elements.operand(number, value.tensor) for number, value in enumerate(node.inputs)]
    values = fused.values(operands, {step: const(0, step.type.dtype) for step in fused.reductions})
    element = point(fused.domain)
    roots = [values[-1][fused.placement], *(values[step.operands[0]][element] for step in fused.reductions)]
    offsets = [dot(read.dims, node.inputs[read.attr].strides) for read in find("read", *roots)]
    axis = contiguous_axis(offsets, element, fused.domain)
    return fused.placement.index(element[axis]) if axis is not None and element[axis] in fused.placement else None
