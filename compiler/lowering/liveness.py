"""When values die."""

from __future__ import annotations

from collections import defaultdict

from ..ir.control import Box, Loop, Splice, Yield, Zip
from ..ir.graph import Node, Region, Value
from ..routines.updates import Overwrite


def deaths(region: Region) -> dict[Node | None, list[Value]]:
    """The region's own values, by the node after which they are not needed; None for arguments that never are."""
    last: dict[Value, Node | None] = dict.fromkeys(region.arguments)
    for node in region.nodes:
        users = [node, *(inner for nested in node.regions for inner in nested.walk())]
        last |= {value: node for user in users for value in user.inputs if value in last}
        last |= dict.fromkeys(node.outputs, node)
    dying = defaultdict(list)
    for value, user in last.items():
        dying[user].append(value)
    return dying


def escapes(value: Value) -> bool:
    """Whether it goes on under another name: through a branch or a loop, in a box, or updated in place."""
    return any(
        isinstance(user.primitive, Yield | Loop | Splice | Box | Zip)
        or (isinstance(user.primitive, Overwrite) and user.inputs[0] is value)
        for user in value.uses
    )
