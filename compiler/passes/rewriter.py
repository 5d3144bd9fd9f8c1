"""The one way in which passes replace nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir import builder
from ..ir.graph import Node, Region, Value

# Returns the values that replace the node's results, or None to keep it. What it builds goes in before the node.
Rule = Callable[[Node], Value | Sequence[Value] | None]


def rewrite(region: Region, rule: Rule) -> bool:
    """Offers every node to `rule` in order, nested ones too, and says whether any was replaced."""
    changed = False
    nodes, region.nodes = region.nodes, []
    for node in nodes:
        with builder.at(builder.Cursor(region.nodes, node.origins, is_conditional=True)):
            replacement = rule(node)
        if replacement is None:
            region.nodes.append(node)
            for inner in node.regions:
                changed |= rewrite(inner, rule)
            continue
        results = [replacement] if isinstance(replacement, Value) else replacement
        for old, new in zip(node.outputs, results, strict=True):
            assert old.type == new.type, f"a rule turns {old.type} into {new.type}"
            old.replace_with(new)
        node.detach()
        changed = True
    return changed
