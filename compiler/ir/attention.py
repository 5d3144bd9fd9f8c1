"""Attention as one primitive. The generic lowering cannot serve it, so it is made only for a target that can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...runtime.precision import Precision
from .dims import Dim, Index, product
from .dtypes import DType
from .primitives import Elements, Reduction
from .scalars import Expr, make
from .substitution import Substitution
from .types import TensorType

# Stands in `Attention.score` for the product of a query and a key.
PRODUCT = make("read", DType.f32, attr=-1)


@dataclass(frozen=True)
class Attention(Reduction):
    """softmax(score(q @ k, *extras)) @ v, in float32.

    The operands are q [..., M, D], k [..., D, N], v [..., N, E] and the extras [..., M, N], with the same leading
    extents. In `score`, a read with no index is an extra's element. With `zeroes_nans`, a row whose softmax is NaN
    has weights of 0, which is how PyTorch treats one that is masked whole.
    """

    score: Expr
    zeroes_nans: bool
    precision: Precision = field(default=Precision.HIGHEST, kw_only=True)

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *extras: TensorType) -> tuple[TensorType]:
        assert q.shape[:-2] == k.shape[:-2] == v.shape[:-2] and (q.shape[-1], v.shape[-2]) == k.shape[-2:]
        assert all(extra.shape == (*q.shape[:-1], k.shape[-1]) for extra in extras)
        return (TensorType(q.dtype, (*q.shape[:-1], v.shape[-1])),)

    def operations(self, *operands: TensorType) -> Dim:
        q, k, v = operands[:3]
        return 2 * product(q.shape[:-1]) * k.shape[-1] * (q.shape[-1] + v.shape[-1])

    def score_at(self, index: Index, raw: Expr, extras: Sequence[Elements]) -> Expr:
        def inline(x: Expr) -> Expr | None:
            return raw if x is PRODUCT else extras[int(x.attr)][index] if x.op == "read" else None

        return Substitution(rule=inline).expr(self.score)
