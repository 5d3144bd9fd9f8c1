"""Makes one chain of fused groups that each feed only the next."""

from __future__ import annotations

from dataclasses import replace

from ..ir.builder import append, on_behalf_of
from ..ir.fused import Chain, Fused, Step
from ..ir.graph import Node, Value


def joined(kind: type[Chain], nodes: list[Node]) -> Value:
    passed = [node.output for node in nodes[:-1]]
    operands = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in passed))
    links = [_renumbered(node, operands, len(operands), len(operands) + 1) for node in nodes]
    steps: list[Step] = []
    for node in nodes:
        first_step = len(operands) + len(steps)
        steps += _renumbered(node, operands, first_step - 1, first_step).steps
    last = links[-1]
    with on_behalf_of(*(origin for node in nodes for origin in node.origins)):
        chain = kind(tuple(steps), last.domain, last.placement, last.innermost, last.copies, tuple(links))
        result = append(chain, *operands).output
    result.innermost = nodes[-1].output.innermost
    return result


def _renumbered(node: Node, operands: list[Value], received: int, first_step: int) -> Fused:
    """`received` is the number of the result of the link before."""
    fused = node.primitive
    assert isinstance(fused, Fused)
    numbers = [operands.index(value) if value in operands else received for value in node.inputs]
    numbers += range(first_step, first_step + len(fused.steps))
    steps = (replace(step, operands=tuple(numbers[n] for n in step.operands)) for step in fused.steps)
    return replace(fused, steps=tuple(steps))
