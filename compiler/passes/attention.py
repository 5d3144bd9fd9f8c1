"""Recognises attention: a matmul, any elementwise steps, a softmax over the last axis, and another matmul.

Exporters differ in the scaling, masking and reshaping between those, so the steps are followed, not listed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import tensors as t
from ..ir.attention import PRODUCT, Attention
from ..ir.builder import append, on_behalf_of
from ..ir.dtypes import DType
from ..ir.folding import splat
from ..ir.graph import Node, Region, Value
from ..ir.halves import HALVES, Demote
from ..ir.primitives import Broadcast, Cast, Elementwise, MatMul, Reduce, Reshape
from ..ir.scalars import Expr, const, make
from .rewriter import rewrite

_MAX_STEPS = 12
_SCORE_TYPES = HALVES | {DType.f32}


@dataclass(frozen=True)
class _Scores:
    """The tensor `score(q @ k, *extras)`."""

    q: Value
    k: Value
    extras: tuple[Value, ...] = ()
    score: Expr = PRODUCT

    def through(self, node: Node, source: Value) -> _Scores:
        """What `node` makes of it, where it is the operand `source`."""
        if isinstance(node.primitive, Reshape | Broadcast):
            *batch, rows, columns = shape = node.primitive.shape
            view = t.reshape if isinstance(node.primitive, Reshape) else t.broadcast_to
            depth = self.q.shape[-1]
            q, k = view(self.q, [*batch, rows, depth]), view(self.k, [*batch, depth, columns])
            return _Scores(q, k, tuple(view(extra, shape) for extra in self.extras), self.score)
        if isinstance(node.primitive, Cast):
            rounded = self.score if isinstance(node.primitive, Demote) else self.score.cast(node.primitive.dtype)
            return replace(self, score=rounded.cast(DType.f32))
        assert isinstance(node.primitive, Elementwise)
        extras, args = list(self.extras), []
        for operand in node.inputs:
            if operand is source:
                args.append(self.score)
            elif (number := splat(operand)) is not None:
                args.append(const(number, operand.dtype).cast(operand.dtype.compute))
            else:
                args.append(make("read", operand.dtype.compute, attr=len(extras)))
                extras.append(operand)
        return replace(self, extras=tuple(extras), score=args[0].apply(node.primitive.op, *args))


def recognise_attention(graph: Region) -> bool:
    return rewrite(graph, _attention)


def _attention(node: Node) -> Value | None:
    if not isinstance(node.primitive, MatMul) or node.output.dtype not in _SCORE_TYPES:
        return None
    weights, v = node.inputs
    views: list[Node] = []
    while weights.node and _keeps_rows(weights.node, strictly=True) and len(weights.uses) == 1:
        views, weights = [weights.node, *views], weights.operands[0]
    guarded = _without_nans(_unnarrowed(weights))
    softmax = _unnarrowed(weights if guarded is None else guarded)
    logits = _softmax_source(softmax)
    if logits is None or len(weights.uses) > 1 or 0 in (*logits.shape, *v.shape) or logits.shape[-1] == 1:
        return None
    steps = _steps_from_matmul(logits, uses=2, budget=_MAX_STEPS)
    if steps is None or 0 in steps[0].inputs[0].shape:
        return None

    (product, *later), source = steps, steps[0].output
    origins = (origin for x in (*steps, softmax.node, node) if x for origin in x.origins)
    with on_behalf_of(*dict.fromkeys(origins)):
        q, k, v = (t.cast(x, DType.f32) for x in (*product.inputs, v))
        scores = _Scores(q, t.broadcast_to(k, q.shape[:-2] + k.shape[-2:]))
        for step in later + views:
            scores, source = scores.through(step, source), step.output
        v = t.broadcast_to(v, scores.q.shape[:-2] + v.shape[-2:])
        attention = Attention(scores.score, guarded is not None)
        return t.cast(append(attention, scores.q, scores.k, v, *scores.extras).output, node.output.dtype)


def _unnarrowed(weights: Value) -> Value:
    """Where a target multiplies in half precision, its kernel rounds the weights for itself."""
    is_narrowed = weights.made_by(Cast) and weights.dtype in HALVES and len(weights.operands[0].uses) == 1
    return weights.operands[0] if is_narrowed else weights


def _keeps_rows(node: Node, strictly: bool) -> bool:
    """Whether it only rearranges or repeats whole matrices; unless `strictly`, it may repeat rows and columns too."""
    if not isinstance(node.primitive, Reshape | Broadcast):
        return False
    if isinstance(node.primitive, Broadcast) and not strictly:
        return True
    return node.inputs[0].shape[-2:] == node.output.shape[-2:]


def _steps_from_matmul(x: Value, uses: int, budget: int) -> list[Node] | None:
    """A matmul, and the nodes that lead from it to `x` and nowhere else."""
    node = x.node
    if node is None or len(x.uses) != uses or x.dtype not in _SCORE_TYPES or not budget:
        return None
    if isinstance(node.primitive, MatMul):
        return [node]
    if isinstance(node.primitive, Elementwise | Cast) or _keeps_rows(node, strictly=False):
        for operand in node.inputs:
            if earlier := _steps_from_matmul(operand, node.inputs.count(operand), budget - 1):
                return [*earlier, node]
    return None


def _operands(x: Value, op: str) -> list[Value]:
    primitive = x.made_by(Elementwise)
    return x.operands if primitive and primitive.op == op else []


def _unbroadcast(x: Value) -> Value:
    return x.operands[0] if x.made_by(Broadcast) else x


def _is_reduction(x: Value, op: str, of: Value) -> bool:
    x = _unbroadcast(x)
    return x.made_by(Reduce) == Reduce(op, (of.rank - 1,)) and x.operands == [of]


def _without_nans(x: Value) -> Value | None:
    """The `y` of `where(is_nan(y), 0, y)`, if nothing else uses it."""
    match _operands(x, "select"):
        case [is_nan, zero, y] if splat(zero) == 0 and len(y.uses) == 3:
            return y if [_operands(test, "eq") for test in _operands(is_nan, "not")] == [[y, y]] else None
    return None


def _softmax_source(x: Value) -> Value | None:
    """The `s` of `exp(s - max(s)) / sum(...)`, over the last axis."""
    match _operands(x, "div"), _operands(x, "mul"):
        case [powers, total], _:
            pass
        case _, [powers, factor] if (inverse := _operands(_unbroadcast(factor), "div")) and splat(inverse[0]) == 1:
            total = inverse[1]
        case _:
            return None
    match [_operands(shifted, "sub") for shifted in _operands(powers, "exp")]:
        case [[s, peak]] if _is_reduction(peak, "max", s) and _is_reduction(total, "add", powers):
            return s
    return None
