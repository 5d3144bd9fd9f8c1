"""Gives only the last position of an output along one axis, and computes only what that position needs.

The wish travels back from the output for as long as every reader of a tensor has the same one.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...runtime.errors import Error
from ...runtime.signature import Signature
from ..ir import builder
from ..ir import dims as d
from ..ir import tensors as t
from ..ir.builder import check
from ..ir.control import If
from ..ir.dims import Dim, Shape
from ..ir.graph import Node, Primitive, Region, Value
from ..ir.indexing import point, replaced
from ..ir.primitives import Broadcast, Cast, Concat, Elementwise, Generate, MatMul, Reduce, Reshape, Slice, Transpose
from ..ir.scalars import Expr, find, make
from ..ir.substitution import Substitution
from ..ir.types import TensorType
from .dead_code import remove_dead_code
from .rewriter import rewrite


@dataclass(frozen=True)
class _Wish:
    """For the last of every `period` positions along an axis. That is just one, unless a batch was merged into it."""

    axis: int
    period: Dim

    def shape(self, whole: Shape) -> Shape:
        return replaced(whole, self.axis, whole[self.axis] // self.period)

    def of(self, x: Value) -> Value:
        starts = replaced([d.ZERO] * x.rank, self.axis, self.period - 1)
        steps = replaced([d.dim(1)] * x.rank, self.axis, 1 if x.shape[self.axis] == self.period else self.period)
        return t.strided(x, starts, steps, self.shape(x.shape))


# A node's primitive for just the wished part, and what it then wishes of each operand: None for the whole.
_Step = tuple[Primitive, list[_Wish | None]]


def keep_last_positions(graph: Region, signature: Signature, last: object) -> Signature:
    """`last` has an axis for some of the outputs. Returns the signature in which they have an extent of 1 there."""
    if not isinstance(last, Mapping):
        raise Error(f"last must be a dict from output names to axes, not {type(last).__name__}")
    outputs, names = list(signature.outputs), [port.name for port in signature.outputs]
    for name, axis in last.items():
        if name not in names:
            raise Error(f"last names {name!r}, which is no output; the outputs are {names}")
        position = names.index(name)
        dims = outputs[position].dims
        if dims is None or not isinstance(axis, numbers.Integral) or not -len(dims) <= int(axis) < len(dims):
            raise Error(f"output {name!r} is {outputs[position].describe()}, which has no axis {axis!r}")
        axis = int(axis) % len(dims)
        remove_dead_code(graph)
        _narrow_result(graph, graph, position, axis, f"output {name!r}")
        outputs[position] = replace(outputs[position], dims=(*dims[:axis], 1, *dims[axis + 1 :]))
    return replace(signature, outputs=tuple(outputs))


def _narrow_result(graph: Region, region: Region, position: int, axis: int, origin: str) -> None:
    end, result = region.nodes[-1], region.results[position]
    if result.node in region.nodes and result.node and _may_change_type(graph, result, axis):
        _narrow_branches(graph, result.node, result, axis, origin)
        return
    wish = _Wish(axis, result.shape[axis])
    added: list[Node] = []
    with builder.at(builder.Cursor(added, (origin,), is_conditional=region is not graph)):
        check(d.less(0, wish.period), f"it is empty along axis {axis}, so it has no last position")
        checks = len(added)
        end.set_input(position, wish.of(result))
    # The check goes before the first kernel that could read position -1.
    bound = [n for n, node in enumerate(region.nodes) if not wish.period.leaves.isdisjoint(node.primitive.binds)]
    first = max(bound, default=0 if region is graph else -1) + 1
    region.nodes[-1:-1] = added[checks:]
    region.nodes[first:first] = added[:checks]
    if (last := region.results[position].node) and last.inputs == [result] and last in added:
        _push_back(region, last, wish)


def _may_change_type(graph: Region, result: Value, axis: int) -> bool:
    """Whether an If makes it for this place alone."""
    if not (branch := result.made_by(If)) or len(result.uses) > 1:
        return False
    others = (node for node in graph.walk() if node is not result.node)
    extent = result.shape[axis]
    return extent.atom not in branch.symbols or not any(extent.atom in x.primitive.mentions() for x in others)


def _narrow_branches(graph: Region, node: Node, result: Value, axis: int, origin: str) -> None:
    assert isinstance(node.primitive, If)
    for branch in node.regions:
        _narrow_result(graph, branch, node.outputs.index(result), axis, origin)
    symbols = tuple(symbol for symbol in node.primitive.symbols if symbol is not result.shape[axis].atom)
    result.type = TensorType(result.dtype, replaced(result.shape, axis, 1))
    node.primitive = replace(node.primitive, symbols=symbols, types=tuple(value.type for value in node.outputs))


def _push_back(region: Region, last: Node, wish: _Wish) -> None:
    """`last` is the slice that takes the wished part of its operand."""
    steps: dict[Node, _Step] = {}
    granted: dict[Value, _Wish] = {}

    def wishes_of(user: Node, value: Value) -> list[_Wish | None]:
        if user not in steps:
            return [wish if user is last else None]
        return [wanted for x, wanted in zip(user.inputs, steps[user][1], strict=True) if x is value]

    for node in reversed(region.nodes):
        if len(node.outputs) != 1 or node is last:
            continue
        wishes = {wanted for user in node.output.uses for wanted in wishes_of(user, node.output)}
        if len(wishes) == 1 and (common := wishes.pop()) and (step := _step(node, common)):
            steps[node] = step
            granted[node.output] = common

    parts: dict[Value, Value] = {}

    def part(x: Value, wanted: _Wish | None) -> Value:
        return x if wanted is None else parts[x] if x in granted else wanted.of(x)

    def narrowed(node: Node) -> Value | None:
        if node in steps:
            primitive, wishes = steps[node]
            parts[node.output] = t.emit(primitive, *map(part, node.inputs, wishes))
        return parts.get(node.inputs[0]) if node is last else None

    rewrite(region, narrowed)


def _step(node: Node, wish: _Wish) -> _Step | None:
    axis, shape = wish.axis, wish.shape(node.output.shape)
    alike: list[_Wish | None] = [wish] * len(node.inputs)
    match node.primitive:
        case Elementwise() | Cast():
            return node.primitive, alike
        case Concat(along) if along != axis:
            return node.primitive, alike
        case Reduce(_, axes) if axis not in axes:
            return node.primitive, alike
        case Transpose(order):
            return node.primitive, [replace(wish, axis=order[axis])]
        case Slice(starts, steps, whole) if starts[axis] == 0 and steps[axis] == 1:
            return (Slice(starts, steps, shape), alike) if whole[axis] == node.inputs[0].shape[axis] else None
        case Broadcast(whole):
            source = node.inputs[0].shape
            moved = axis - (len(whole) - len(source))
            if moved < 0 or source[moved] == 1:
                return Broadcast(shape), [None]
            return (Broadcast(shape), [replace(wish, axis=moved)]) if source[moved] == whole[axis] else None
        case Reshape(whole) if moved_wish := _before_reshape(wish, node.inputs[0].shape, whole):
            return Reshape(shape), [moved_wish]
        case MatMul() if axis < len(shape) - 1:
            is_stack = axis < len(shape) - 2 and node.inputs[1].rank > 2
            return node.primitive, [wish, wish if is_stack else None]
        case Generate():
            return _generated(node, node.primitive, wish)
    return None


def _before_reshape(wish: _Wish, source: Shape, result: Shape) -> _Wish | None:
    stride = d.product(result[wish.axis + 1 :])
    for axis, extent in enumerate(source):
        if d.product(source[axis + 1 :]) == stride and extent % wish.period == 0:
            return replace(wish, axis=axis)
    return None


def _generated(node: Node, primitive: Generate, wish: _Wish) -> _Step | None:
    """An operand passes the wish on if the position indexes one of its axes, and nothing else, in every read."""
    if find("fault", primitive.body):  # A bad index must be refused wherever it stands.
        return None
    position, extent = primitive.index[wish.axis], primitive.type.shape[wish.axis]
    reads = find("read", primitive.body)

    def wish_of(number: int, operand: Value) -> _Wish | None:
        indices = [read.dims for read in reads if read.attr == number]
        axes = (
            axis for axis, n in enumerate(operand.shape) if n == extent and all(i[axis] == position for i in indices)
        )
        return next((replace(wish, axis=axis) for axis in axes), None)

    wishes = [wish_of(number, operand) for number, operand in enumerate(node.inputs)]
    type = TensorType(primitive.type.dtype, wish.shape(primitive.type.shape))
    index = point(type.shape, "g")

    def read_part(x: Expr) -> Expr | None:
        if x.op != "read" or (wanted := wishes[int(x.attr)]) is None:
            return None
        return make("read", x.dtype, dims=replaced(x.dims, wanted.axis, index[wish.axis]), attr=x.attr)

    places = replaced(index, wish.axis, (index[wish.axis] + 1) * wish.period - 1)
    body = Substitution(dict(zip(primitive.index, places, strict=True)), read_part).expr(primitive.body)
    return Generate(type, index, body), wishes
