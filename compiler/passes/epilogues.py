"""The first half of fusion: grows a group forwards from a reduction, over what can finish each result in place.

A member has a placement: the index of its element that belongs to the general point of the group's domain.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Mapping
from dataclasses import dataclass

from ..ir.dims import Dim, Index, Shape, Symbol, choose, counter, dim, equal, lane
from ..ir.graph import Node, Value, leaves_in
from ..ir.indexing import point, reindex
from ..ir.packed import Unpack
from ..ir.primitives import Broadcast, Cast, Conv, Elementwise, Pool, Reduce, Reshape, Transpose
from ..ir.quantized import Centre, Dequantize
from ..ir.substitution import Substitution
from ..ir.terms import of_kind

MAX_CORE_NODES = 40
_VECTOR = 16
_COPY = "copy"
_MAX_WIDENING_STEPS = 4


@dataclass(frozen=True)
class Core:
    """`nodes` are in order, and only the result of the last is used elsewhere."""

    nodes: list[Node]
    domain: Shape
    placement: Index
    innermost: int | None = None
    copies: tuple[tuple[Dim, Dim], ...] = ()


def grow(seed: Node, positions: Mapping[Node, int], taken: Container[Node]) -> Core:
    """The largest group around `seed`, from the nodes that have a position and are not taken."""
    space = _Rows(seed) if isinstance(seed.primitive, Reduce) else _Tiles(seed)
    placed: dict[Value, Index] = {}
    members: list[Node] = []
    queue = sorted({positions[node]: node for node in space.seeds() if node in positions and node not in taken}.items())
    queued = {node for _, node in queue}
    while queue and len(members) < MAX_CORE_NODES:
        _, node = heapq.heappop(queue)
        indices = {placed[value] for value in node.inputs if value in placed}
        if len(indices) > 1 or (index := space.place(node, next(iter(indices), None))) is None:
            continue
        placed[node.output] = index
        members.append(node)
        for user in node.output.uses:
            if user in positions and user not in taken and user not in queued:
                queued.add(user)
                heapq.heappush(queue, (positions[user], user))

    def is_worth_storing(node: Node) -> bool:
        is_left_to_readers = only_widens(node) and all(user in positions for user in node.output.uses)
        return not (isinstance(node.primitive, Broadcast) or is_left_to_readers)

    closed = (_closed_at(last, members) for last in reversed(members) if is_worth_storing(last))
    nodes = next((nodes for nodes in closed if seed in nodes), [seed])
    placement = placed.get(nodes[-1].output, space.origin)
    counters = (x for x in of_kind(Symbol, leaves_in(placement)) if x.name.startswith(_COPY))
    copies = tuple((x.dim, x.limit) for x in counters if x.limit is not None)
    return Core(nodes, space.domain, placement, space.innermost(placement), copies)


def only_widens(node: Node, steps: int = _MAX_WIDENING_STEPS) -> bool:
    """A wider type, and then a few cheap steps by broadcast parameters. Reading the narrow form saves more."""
    if isinstance(node.primitive, Centre | Dequantize | Unpack):
        return True
    if isinstance(node.primitive, Cast) and node.inputs[0].dtype.bytes < node.output.dtype.bytes:
        return True
    is_cheap = isinstance(node.primitive, Cast) or node.primitive in (Elementwise("sub"), Elementwise("mul"))
    match [x.node for x in node.inputs if not x.made_by(Broadcast)]:
        case [Node() as source] if is_cheap and steps > 1:
            return only_widens(source, steps - 1)
    return False


def _closed_at(last: Node, members: list[Node]) -> list[Node]:
    """The members that `last` depends on, or none if any of them is also needed elsewhere."""
    needed = {last}
    for node in reversed(members[: members.index(last)]):
        inside = [user in needed for user in node.output.uses]
        if any(inside) and not all(inside):
            return []
        if any(inside):
            needed.add(node)
    return [node for node in members if node in needed]


class _Tiles:
    """The results of a matmul, conv or pool, which come as vectors along one axis."""

    def __init__(self, seed: Node) -> None:
        self._seed, self.domain = seed, seed.output.shape
        self.origin = point(self.domain)
        self._along = self.origin[1 if isinstance(seed.primitive, Conv | Pool) else -1]

    def seeds(self) -> list[Node]:
        return [self._seed]

    def place(self, node: Node, index: Index | None) -> Index | None:
        if index is None:
            return self.origin
        match node.primitive:
            case Elementwise() | Cast() | Centre() | Dequantize(block=1):
                return index
            case Broadcast(shape) if len(shape) == len(index):
                return self._spread(index, node.inputs[0].shape, shape)
            case Transpose(order):
                return tuple(index[axis] for axis in order)
            case Reshape(shape):
                moved = reindex(index, node.inputs[0].shape, shape)
                return moved if self._along == 0 or self.innermost(moved) is not None else None
        return None

    def _spread(self, index: Index, old: Shape, new: Shape) -> Index | None:
        """Through a broadcast between unknown extents, which are almost always equal."""
        placed, number = list(index), len(leaves_in(index))
        for axis in (axis for axis in range(len(index)) if old[axis] != new[axis]):
            if old[axis].value is not None or axis == self.innermost(index):
                return None
            placed[axis] += counter(f"{_COPY}{number}_{axis}", choose(equal(old[axis], 1), new[axis], 1))
        return tuple(placed)

    def innermost(self, index: Index) -> int | None:
        return None if self._along == 0 else _vector_axis(index, self._along)


def _vector_axis(index: Index, along: Dim) -> int | None:
    """The axis in which a vector along `along` stays contiguous. Without one, stores would scatter."""
    lanes = lane(_VECTOR)
    vector = Substitution({along: counter("vector", along.high + 1) * _VECTOR + lanes}).dims(index)
    varying = [axis for axis, i in enumerate(vector) if i.width > 1]
    return varying[0] if len(varying) == 1 and vector[varying[0]].slope(lanes.symbol) == 1 else None


class _Rows:
    """The operand of a reduction, cut into rows. A member has one value for each row, or one for each element."""

    def __init__(self, seed: Node) -> None:
        assert isinstance(seed.primitive, Reduce)
        self._seed, self._axes, self.domain = seed, seed.primitive.axes, seed.inputs[0].shape
        self._element = point(self.domain)
        self.origin = tuple(dim(0) if axis in self._axes else i for axis, i in enumerate(self._element))

    def _same_rows(self, node: Node) -> bool:
        primitive = node.primitive
        return isinstance(primitive, Reduce) and primitive.axes == self._axes and node.inputs[0].shape == self.domain

    def seeds(self) -> list[Node]:
        """The seed and its siblings: the sums of x and of its square, say."""
        users = self._seed.inputs[0].uses
        further = [node for user in users if isinstance(user.primitive, Elementwise) for node in user.output.uses]
        return [node for node in users + further if self._same_rows(node)]

    def place(self, node: Node, index: Index | None) -> Index | None:
        match node.primitive:
            case Reduce() if self._same_rows(node) and index in (None, self._element):
                return self.origin
            case Elementwise() | Cast() | Centre() | Dequantize(block=1):
                return index
            case Broadcast(shape) if index == self.origin and shape == self.domain:
                return self._element
            case Reshape(shape) if index and _long_axes(shape) == _long_axes(node.inputs[0].shape):
                return reindex(index, node.inputs[0].shape, shape)
        return None

    def innermost(self, index: Index) -> None:
        return None


def _long_axes(shape: Shape) -> list[Dim]:
    return [extent for extent in shape if extent != 1]
