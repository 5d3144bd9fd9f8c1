"""Joins a depthwise convolution with the pointwise ones around it, so that what passes between stays in cache."""

from __future__ import annotations

from ..ir.dtypes import DType
from ..ir.fused import Chain, Fused
from ..ir.graph import Node, Region, Value
from ..ir.indexing import point
from ..ir.primitives import Constant, Conv
from ..ir.substitution import TYPICAL_SIDE, estimate
from .joining import joined
from .rewriter import rewrite

# Less than this for one image fits the threads' own caches anyway.
_MIN_BYTES = 400 << 10
_MIN_CHANNELS = 8


def chain_convolutions(graph: Region) -> None:
    chains: dict[Node, list[Node]] = {}
    taken: set[Node] = set()
    for region in graph.with_nested():
        nodes = set(region.nodes)
        for node in filter(_is_depthwise, region.nodes):
            before, after = _image(node).node, node.output.uses[0]
            links = [node]
            is_free = before in nodes and before not in taken
            if before and is_free and _is_pointwise(before) and _feeds(before, node):
                links.insert(0, before)
            if after in nodes and _is_pointwise(after) and _feeds(node, after):
                links.append(after)
            if len(links) > 1:
                chains[links[-1]] = links
                taken.update(links)
    rewrite(graph, lambda node: joined(Chain, chains[node]) if node in chains else None)


def _conv(node: Node) -> Conv | None:
    """A float32 convolution of a stored channels-last image, by constant filters."""
    anchor = node.primitive.anchor if isinstance(node.primitive, Fused) else None
    if not (anchor and isinstance(anchor.primitive, Conv) and max(anchor.operands) < len(node.inputs)):
        return None
    x, w = (node.inputs[number] for number in anchor.operands)
    is_plain = x.dtype is DType.f32 and x.rank == 4 and x.innermost == 1 and w.made_by(Constant)
    return anchor.primitive if is_plain and min(x.shape[1].low, w.shape[0].low) >= _MIN_CHANNELS else None


def _image(node: Node) -> Value:
    assert isinstance(node.primitive, Fused) and node.primitive.anchor
    return node.inputs[node.primitive.anchor.operands[0]]


def _is_depthwise(node: Node) -> bool:
    conv = _conv(node)
    if conv is None or not isinstance(node.primitive, Fused):
        return False
    return _image(node).shape[1] == node.primitive.domain[1] == conv.groups


def _is_pointwise(node: Node) -> bool:
    conv = _conv(node)
    if conv is None or conv.groups > 1 or conv.window.extents != _image(node).shape[2:]:
        return False
    return {*conv.window.kernel, *conv.window.strides} == {1} and set(conv.window.before) == {0}


def _feeds(producer: Node, consumer: Node) -> bool:
    """Whether the consumer's convolution alone reads the result, which is large and lies as it was computed."""
    value, made, used = producer.output, producer.primitive, consumer.primitive
    assert isinstance(made, Fused) and isinstance(used, Fused)
    if value.uses != [consumer] or _image(consumer) is not value or made.placement != point(made.domain):
        return False
    readings = sum(step.operands.count(consumer.inputs.index(value)) for step in used.steps)
    return (
        readings == 1
        and value.dtype is DType.f32
        and 0 not in value.shape
        and estimate(value.tensor.bytes // value.shape[0], TYPICAL_SIDE) >= _MIN_BYTES
    )
