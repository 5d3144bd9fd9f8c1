"""Losses."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import tensors as t
from ...ir.arithmetic import equal
from ...ir.dims import Dim, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Elements
from ...ir.scalars import Expr, when
from ..registry import operator
from .normalization import log_softmax
from .operands import if_in_range, position_of, require_one_of, require_rank, require_shape


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value, targets: Value, weights: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> Value:
    require_rank(x, 2)
    require_one_of("reduction", reduction, ("none", "sum", "mean"))
    classes, shape, dtype = x.shape[1], replaced(x.shape, 1), x.dtype.compute
    targets = require_shape(t.cast(targets, DType.i64), shape, "its targets")

    def at_targets(source: Value, place: Callable[[Index, Dim], Index]) -> Value:
        def element(index: Index, data: Elements, chosen: Elements) -> Expr:
            value = if_in_range(chosen[index], classes, data[place(index, position_of(chosen[index], classes))])
            return value if ignore_index is None else when(~equal(chosen[index], ignore_index), value, 0)

        return t.generate(dtype, shape, element, source, targets)

    weights = t.full([classes], 1, dtype) if weights is None else require_shape(weights, [classes], "its weights")
    shares = at_targets(weights, lambda _, target: (target,))
    losses = -at_targets(x, lambda index, target: (index[0], target, *index[1:])) * shares
    if reduction != "none":
        losses, shares = (t.reshape(t.reduce("add", part, range(part.rank)), ()) for part in (losses, shares))
    return t.cast(losses / shares if reduction == "mean" else losses, x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Value, labels: Value, weights: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> list[Value]:
    require_rank(x, 2)
    logs = log_softmax(t.cast(x, x.dtype.compute), [1])
    loss = negative_log_likelihood(logs, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return [t.cast(loss, x.dtype), t.cast(logs, x.dtype)]
