"""Lowers the peak of memory, by joining layers that then pass each other a few rows in place of whole tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ..ir.control import Inputs, Yield
from ..ir.fused import Fused, RowChain, paces_of, window_of
from ..ir.graph import Node, Region, Value
from ..ir.indexing import point
from ..ir.primitives import Cast, Concat, Constant, Conv, Pool
from ..ir.quantized import Centre, Dequantize
from ..ir.substitution import TYPICAL_SIDE, estimate
from ..ir.types import TensorType
from ..lowering.liveness import deaths
from ..lowering.overwriting import overwritable
from .joining import joined
from .rewriter import rewrite

_MOST_LINKS = 8
# A chain takes more instructions and more stack, so the peak may stay this much above the lowest.
_SLACK = 1.1


def chain_rows(graph: Region) -> None:
    chains = {links[-1]: links for region in graph.with_nested() for links in _chains(region) if len(links) > 1}
    rewrite(graph, lambda node: joined(RowChain, chains[node]) if node in chains else None)


@dataclass(frozen=True)
class _Span:
    """The nodes from `start` to before `end` as one kernel, and the bytes that live while it runs."""

    start: int
    end: int
    peak: int


def _chains(region: Region) -> Iterator[list[Node]]:
    """Of the ways to cut the region into kernels that come near the lowest peak, the one with the most kernels."""
    nodes = [node for node in region.nodes if not isinstance(node.primitive, Constant)]
    spans = list(_spans(region, nodes))
    lowest = {0: 0}
    for span in spans:
        peak = max(lowest[span.start], span.peak)
        lowest[span.end] = min(lowest.get(span.end, peak), peak)

    counts, last_spans = {0: 0}, {}
    for span in spans:
        fits = span.start in counts and span.peak <= _SLACK * lowest[len(nodes)]
        if fits and counts[span.start] >= counts.get(span.end, 0):
            counts[span.end] = counts[span.start] + 1
            last_spans[span.end] = span
    end = len(nodes)
    while end:
        yield nodes[last_spans[end].start : end]
        end = last_spans[end].start


def _spans(region: Region, nodes: list[Node]) -> Iterator[_Span]:
    """In the order of their starts."""
    dying, living = deaths(region), 0
    for start, first in enumerate(nodes):
        result_bytes = sum(map(_arena_bytes, first.outputs))
        overwrites = any(x in dying[first] and _arena_bytes(x) for y in first.outputs for x in overwritable(y))
        yield _Span(start, start + 1, living if overwrites else living + result_bytes)

        links = [first]
        for node in itertools.islice(nodes, start + 1, start + _MOST_LINKS):
            if not _feeds(links[-1], node):
                break
            links.append(node)
            yield _Span(start, start + len(links), living + _kept_bytes(links) + _arena_bytes(node.output))
        living += result_bytes - sum(map(_arena_bytes, dying[first]))


def _arena_bytes(value: Value) -> int:
    """The caller holds the inputs and the outputs, and a concat holds its parts."""
    is_elsewhere = any(isinstance(user.primitive, Yield | Concat) for user in value.uses)
    if is_elsewhere or not value.node or isinstance(value.node.primitive, Constant | Inputs):
        return 0
    return estimate(value.type.bytes, TYPICAL_SIDE) if isinstance(value.type, TensorType) else 0


def _kept_bytes(links: list[Node]) -> int:
    paces = paces_of([node.primitive for node in links if isinstance(node.primitive, Fused)])
    images = [node.output for node in links[:-1]]
    rows = (image.shape[1] * image.shape[3] * image.dtype.bytes for image in images)
    return sum(estimate(row, TYPICAL_SIDE) * pace.kept for row, pace in zip(rows, paces, strict=False))


def _slides(node: Node) -> Fused | None:
    """Its group, if that slides a window of a fixed height over images."""
    fused = node.primitive
    if type(fused) is not Fused or not fused.anchor or not isinstance(fused.anchor.primitive, Conv | Pool):
        return None
    window = window_of(fused)
    is_fixed = len(window.kernel) == 2 and window.kernel[0].value and window.before[0].value is not None
    is_empty = 0 in fused.anchor.type.shape or any(0 in x.shape for x in node.inputs)
    return fused if is_fixed and not is_empty and fused.anchor.type.dtype.compute.bytes >= 4 else None


def _feeds(producer: Node, consumer: Node) -> bool:
    """Whether only the consumer's window reads the result, which lies as it was computed."""
    made, used = _slides(producer), _slides(consumer)
    if not (made and used and used.anchor) or producer.output.uses != [consumer]:
        return False
    if made.placement != point(made.domain) or producer.output.shape != made.domain:
        return False
    first_step, number = len(consumer.inputs), used.anchor.operands[0]
    while sum(step.operands.count(number) for step in used.steps) == 1:
        if number < first_step:
            return consumer.inputs[number] is producer.output
        step = used.steps[number - first_step]
        if not isinstance(step.primitive, Cast | Centre | Dequantize):
            break
        number = step.operands[0]
    return False
