"""Keeps half-precision intermediates in float32 between kernels, as they are within one.

So what overflows does not depend on fusion, and whatever serves float32 serves these models too. Inputs, outputs and
weights keep their types, and the model's own Casts still round.
"""

from __future__ import annotations

from ..ir import tensors as t
from ..ir.builder import append
from ..ir.dtypes import DType
from ..ir.graph import Node, Region, Value
from ..ir.halves import HALVES, Demote
from ..ir.primitives import Broadcast, Cast, Constant, Conv, Elementwise, Generate, Reduction, View
from .rewriter import rewrite


def widen_halves(graph: Region) -> bool:
    stored = _stored_as_halves(graph)

    def widened(node: Node) -> Value | None:
        if isinstance(node.primitive, Demote):
            return t.round_to(node.inputs[0], node.output.dtype) if node.output in stored else None
        is_stored = not stored.isdisjoint(node.outputs)
        result = _in_float32(node)
        if result is None:
            return None
        return t.round_to(result, node.output.dtype) if is_stored else t.cast(result, node.output.dtype)

    return rewrite(graph, widened)


def _stored_as_halves(graph: Region) -> set[Value]:
    """What a concat, a routine or control flow takes as it is.

    Every other reader must see the same rounded numbers: a score may be compared with the copy that TopK gives back.
    """
    stored: set[Value] = set()
    for node in reversed(list(graph.walk())[:-1]):
        if isinstance(node.primitive, View | Generate):
            takes_halves = node.output in stored
        else:
            takes_halves = not isinstance(node.primitive, Elementwise | Cast | Reduction)
        if takes_halves:
            stored.update(x for x in node.inputs if x.dtype in HALVES)
    return stored


def _in_float32(node: Node) -> Value | None:
    """What only moves elements is left alone, unless they are in float32 already."""
    if not any(x.dtype in HALVES for x in node.inputs):
        return None
    is_demoted = any(x.made_by(Demote) for x in node.inputs)
    match node.primitive:
        case Conv() as conv if node.inputs[1].made_by(Constant):
            # Templates transform constant filters as they pack them.
            return append(conv, _wide(node.inputs[0]), node.inputs[1]).output
        case Elementwise() | Reduction():
            return t.emit(node.primitive, *map(_wide, node.inputs))
        case View() if is_demoted:
            return t.emit(node.primitive, _wide(node.inputs[0]))
        case Cast(dtype) if is_demoted:
            return t.round_to(_wide(node.inputs[0]), dtype)
        case Generate(type) as generate if is_demoted:
            operands = (_wide(x) if x.made_by(Demote) else x for x in node.inputs)
            return t.generate(
                DType.f32 if type.dtype in HALVES else type.dtype, type.shape, generate.element, *operands
            )
    return None


def _wide(x: Value) -> Value:
    if x.dtype not in HALVES:
        return x
    if x.made_by(Broadcast):
        return t.broadcast_to(_wide(x.operands[0]), x.shape)
    return t.cast(x.operands[0] if x.made_by(Demote) else x, DType.f32)
