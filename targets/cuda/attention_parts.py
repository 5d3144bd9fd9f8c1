"""What the kernels for attention have in common: its operands, the steps of an online softmax, and its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import equal, where
from ...compiler.ir.attention import Attention
from ...compiler.ir.dims import Dim, Index, Shape
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, const, identity_of, when
from ...compiler.lowering.group import Group
from .operands import Side, narrowest_type
from .statements import GpuBuilder

ZERO, LOWEST = const(0, DType.f32), identity_of("max", DType.f32)


def base_of(peak: Expr) -> Expr:
    """What is taken from scores before `exp`. While every key so far is masked, later ones may yet count."""
    return where(equal(peak, LOWEST), 0, peak)


@dataclass(frozen=True)
class AttentionParts:
    """The lines of `queries` and `keys` are contracted for the scores. Those of `values` are its features."""

    k: GpuBuilder
    group: Group
    attention: Attention
    heads: Shape
    queries: Side
    keys: Side
    values: Side
    extras: Sequence[Elements]

    @staticmethod
    def of(k: GpuBuilder, group: Group, anchor: Step) -> AttentionParts:
        attention, (q, keys, values, *extras) = anchor.primitive, group.operands_of(anchor)
        assert isinstance(attention, Attention)
        (*heads, rows, depth), (length, features) = q.shape, values.shape[-2:]
        dtypes = [narrowest_type(group, anchor, position) for position in range(3)]
        sides = (
            Side(rows, depth, lambda head, row, i: q[*head, row, i], dtypes[0]),
            Side(length, depth, lambda head, key, i: keys[*head, i, key], dtypes[1]),
            Side(features, length, lambda head, feature, key: values[*head, key, feature], dtypes[2]),
        )
        return AttentionParts(k, group, attention, tuple(heads), *sides, extras)

    @property
    def rows(self) -> Dim:
        return self.queries.extent

    @property
    def length(self) -> Dim:
        return self.keys.extent

    @property
    def features(self) -> Dim:
        return self.values.extent

    def score(self, head: Index, row: Dim, key: Dim, product: Expr) -> Expr:
        """The lowest beyond the edges."""
        score = self.attention.score_at((*head, row, key), product, self.extras)
        return when(d.less(row, self.rows) * d.less(key, self.length), score, LOWEST)

    def for_values(self, factor: Expr) -> Expr:
        """A weight or a shrinking. Where NaN weights count as 0, the sums may be NaN only because a value is."""
        return self.k.let(where(factor > 0, factor, 0)) if self.attention.zeroes_nans else factor

    def normalised(self, weighted: Expr, total: Expr) -> Expr:
        if self.attention.zeroes_nans:
            return where(total > 0, weighted / total, weighted * 0)
        return where(equal(total, 0) & d.equal(self.length, 0), 0, weighted / total)

    def store(self, head: Index, row: Dim, feature: Dim, result: Expr) -> None:
        """Unless it is beyond the edges."""
        k = self.k
        with k.branch(d.less(row, self.rows) * d.less(feature, self.features)):
            self.group.store((*head, *k.locate(row, [self.rows]), *k.locate(feature, [self.features])), k.let(result))
