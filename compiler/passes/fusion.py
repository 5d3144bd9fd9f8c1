"""Turns every node that computes a tensor into part of a `Fused` group, which is one kernel.

First each reduction takes what follows it (`epilogues`). Then, from the last node back, each remaining
node is inlined into the groups that read it, or else starts a group of its own.
"""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ..ir.builder import append, on_behalf_of
from ..ir.dims import Operation
from ..ir.dtypes import FLOATS
from ..ir.fused import Fused, Step
from ..ir.graph import Node, Region, Value
from ..ir.indexing import point
from ..ir.primitives import Broadcast, Concat, Constant, Elementwise, Generate, Mapping, Reduction, Symbolic, View
from ..ir.quantized import Centre
from ..ir.scalars import const, cost_of, walk
from .epilogues import Core, grow, only_widens
from .rewriter import rewrite

MAX_GROUP_NODES = 64
# An operand-free node that costs no more than this is recomputed wherever it is read.
_FREE_COST = 4
_FEW_VARIANTS = 3
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Group:
    core: Core
    members: set[Node]
    # The members of which one element may be read many times.
    reread: set[Node] = field(default_factory=set)


def fuse(graph: Region, enabled: bool = True) -> None:
    """Without `enabled`, every node is a group of its own."""
    groups: dict[Node, _Group] = {}
    for region in graph.with_nested():
        groups |= _partition(region, enabled)
    positions = {node: position for position, node in enumerate(graph.walk())}
    # Made before anything is replaced, since a view can be both a group's result and a member of others.
    varying = _varying_scalars(groups.values())
    plans = {root: _plan(group, positions, varying[group]) for root, group in groups.items()}
    replacements: dict[Value, Value] = {}

    def build(node: Node) -> Value | None:
        if node not in plans:
            return None
        fused, operands, origins = plans[node]
        with on_behalf_of(*origins):
            replacements[node.output] = append(fused, *(replacements.get(x, x) for x in operands)).output
        return replacements[node.output]

    rewrite(graph, build)


def _is_fusible(node: Node) -> bool:
    # A concat is no kernel: its parts are written in place.
    return isinstance(node.primitive, Mapping | Reduction) and not isinstance(node.primitive, Concat)


def _partition(region: Region, enabled: bool) -> dict[Node, _Group]:
    """The groups, by the node whose result each stores."""
    positions = {node: position for position, node in enumerate(region.nodes) if _is_fusible(node)}
    roots: dict[Node, _Group] = {}
    homes: dict[Node, list[_Group]] = defaultdict(list)

    def start(core: Core) -> None:
        roots[core.nodes[-1]] = group = _Group(core, set(core.nodes))
        for node in core.nodes:
            homes[node].append(group)

    for node in positions:
        if isinstance(node.primitive, Reduction) and node not in homes:
            start(grow(node, positions if enabled else {}, homes))
    for node in reversed([node for node in positions if node not in homes]):
        users = node.output.uses
        readers = list(dict.fromkeys(group for user in users if user in positions for group in homes[user]))
        is_needed_whole = any(user not in positions for user in users)
        reason = _obstacle(node, readers, is_needed_whole) if enabled else "fusion is off"
        if reason is None:
            for group in readers:
                if _is_reread(node, group):
                    group.reread.add(node)
                group.members.add(node)
            homes[node] = readers
        else:
            _log.debug("%s is stored: %s", ", ".join(node.origins), reason)
        if reason or is_needed_whole:
            start(Core([node], node.output.shape, point(node.output.shape)))
    return roots


def _obstacle(node: Node, readers: list[_Group], is_needed_whole: bool) -> str | None:
    """Why inlining would not pay. It is always legal."""
    if any(len(group.members) >= MAX_GROUP_NODES for group in readers):
        return "its reader is large already"
    if _is_free(node):
        return None
    if is_needed_whole or len(readers) > 1:
        return "it has several readers, or one that is no group"
    return "its elements are read many times" if _is_reread(node, readers[0]) else None


def _is_free(node: Node) -> bool:
    if isinstance(node.primitive, Generate):
        return not node.inputs and _cost_with_indices(node.primitive) <= _FREE_COST
    return isinstance(node.primitive, View | Symbolic) or only_widens(node) or _only_centres(node)


def _cost_with_indices(generate: Generate) -> int:
    counters = {i.symbol for i in generate.index if i != 0}
    steps = (x for x in walk(generate.body) if isinstance(x, Operation) and not counters.isdisjoint(x.leaves))
    return cost_of(generate.body) + sum(x.kind in ("min", "max", "floordiv") for x in steps)


def _only_centres(node: Node) -> bool:
    """A broadcast subtracted from something that is stored anyway: cheaper to do again than to store too."""
    if node.primitive != Elementwise("sub") or not node.inputs[1].made_by(Broadcast):
        return False
    return any(user is not node for user in node.inputs[0].uses) and not node.inputs[0].made_by(Broadcast)


def _is_reread(node: Node, group: _Group) -> bool:
    def rereads(user: Node) -> bool:
        if isinstance(user.primitive, Broadcast):
            # Extents that are both unknown are most likely equal.
            old, new = ([extent for extent in x.shape if extent != 1] for x in (node.output, user.output))
            return len(new) > len(old)
        return isinstance(user.primitive, Generate)

    # One value may have thousands of readers, but a group is small.
    uses, members = node.output.uses, group.members
    if len(uses) < len(members):
        users = [x for x in uses if x in members]
    else:
        users = [x for x in members if node.output in x.inputs]
    return any(user in group.reread or rereads(user) for user in users)


def _varying_scalars(groups: Iterable[_Group]) -> dict[_Group, set[Value]]:
    """The constants that alone tell otherwise equal groups apart, as the scales of quantized layers do."""
    alike: dict[Hashable, dict[_Group, list[Value]]] = defaultdict(dict)
    for group in groups:
        nodes = _in_order_of_use(group.core.nodes[-1], group.members)
        scalars = [x for node in nodes for x in node.inputs if _scalar_step(x)]
        alike[len(scalars), *map(_form, nodes)][group] = scalars
    varying: dict[_Group, set[Value]] = {}
    for family in alike.values():
        is_map = not any(isinstance(node.primitive, Reduction) for node in next(iter(family)).core.nodes)
        differs = [_is_better_passed(set(column), is_map) for column in zip(*family.values(), strict=True)]
        varying |= {group: set(itertools.compress(scalars, differs)) for group, scalars in family.items()}
    return varying


def _form(node: Node) -> tuple[object, ...]:
    """Apart from its open sizes, which a kernel takes as arguments."""
    primitive = type(node.primitive) if node.primitive.mentions() else node.primitive
    return primitive, node.output.dtype, *(extent.value for extent in node.output.shape)


def _is_better_passed(scalars: set[Value], is_map: bool) -> bool:
    """Templates gain from knowing an integer, unless it is the zero point of weights. A map gains little."""
    if len(scalars) == 1:
        return False
    return (is_map and len(scalars) > _FEW_VARIANTS) or all(x.dtype in FLOATS or _centres_weights(x) for x in scalars)


def _centres_weights(scalar: Value) -> bool:
    readers = (reader for user in scalar.uses for value in user.outputs for reader in value.uses)
    return any(isinstance(x.primitive, Centre) and x.inputs[0].made_by(Constant) for x in readers)


def _plan(group: _Group, positions: dict[Node, int], varying: set[Value]) -> tuple[Fused, list[Value], list[str]]:
    nodes = _in_order_of_use(group.core.nodes[-1], group.members)
    outside = list(dict.fromkeys(value for node in nodes for value in node.inputs if value.node not in group.members))
    scalars = {value: step for value in outside if value not in varying and (step := _scalar_step(value))}
    operands = [value for value in outside if value not in scalars]
    numbers = {value: number for number, value in enumerate([*operands, *scalars, *(node.output for node in nodes)])}
    steps = list(scalars.values())
    for node in nodes:
        assert isinstance(node.primitive, Mapping | Reduction)
        steps.append(Step(node.primitive, tuple(numbers[value] for value in node.inputs), node.output.tensor))
    fused = Fused(tuple(steps), group.core.domain, group.core.placement, group.core.innermost, group.core.copies)
    # A broadcast is shared by whatever needs it, so it tells nothing about this group.
    telling = [node for node in nodes if not isinstance(node.primitive, Broadcast)] or nodes
    telling = sorted(telling, key=positions.__getitem__)
    return fused, operands, list(dict.fromkeys(origin for node in telling for origin in node.origins))


def _in_order_of_use(root: Node, members: set[Node]) -> list[Node]:
    """Operands first, in an order that depends on the group alone, so that repeated layers compare equal."""
    order: dict[Node, None] = {}
    stack = [root]
    while stack:
        waiting = [x.node for x in stack[-1].inputs if x.node in members and x.node not in order]
        if waiting:
            stack += waiting[:1]
        else:
            order[stack.pop()] = None
    return list(order)


def _scalar_step(value: Value) -> Step | None:
    """A constant of one element goes into the code."""
    constant = value.made_by(Constant)
    if constant is None or constant.array.size != 1:
        return None
    element = const(constant.array.reshape(()), value.dtype).cast(value.dtype.compute)
    return Step(Symbolic(value.tensor, (element,)), (), value.tensor)
