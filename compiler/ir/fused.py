"""A group of nodes that becomes one kernel."""

from __future__ import annotations

from collections.abc import Mapping as MappingOf
from collections.abc import Sequence
from dataclasses import dataclass

from .dims import Dim, Index, Shape
from .graph import Primitive
from .primitives import Elements, Mapping, Reduce, Reduction
from .scalars import Expr
from .types import TensorType


@dataclass(frozen=True)
class Step:
    """Values are numbered: first the group's operands, then one for each step."""

    primitive: Mapping | Reduction
    operands: tuple[int, ...]
    type: TensorType


@dataclass(frozen=True)
class Fused(Primitive):
    """The value of the last step. Groups that compare equal, as those of repeated layers do, share a kernel.

    The kernel runs over a `domain`: the result of its one matmul, conv or pool; else the operand of its
    reductions, which all have the same axes; else its own result. `placement` is the index of the
    result that belongs to the domain's `point`, and `innermost` the result's axis along which a
    template's vectors lie. Where an extent of 1 turns out at run time to be broadcast, one point has several
    places, over which the counters in `copies` run.
    """

    steps: tuple[Step, ...]
    domain: Shape
    placement: Index
    innermost: int | None
    copies: tuple[tuple[Dim, Dim], ...] = ()

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        return (self.steps[-1].type,)

    @property
    def reductions(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step.primitive, Reduction)]

    @property
    def anchor(self) -> Step | None:
        """The matmul, conv or pool."""
        return next((step for step in self.reductions if not isinstance(step.primitive, Reduce)), None)

    @property
    def kind(self) -> str:
        return type(self.reductions[0].primitive).__name__.lower() if self.reductions else "map"

    def values(self, operands: Sequence[Elements], reduced: MappingOf[Step, Expr]) -> list[Elements]:
        """Every value by its number, where each reduction's result at the domain's point is in `reduced`."""
        values = list(operands)
        for step in self.steps:
            if isinstance(step.primitive, Mapping):
                values.append(step.primitive.of(*(values[number] for number in step.operands)))
            else:
                values.append(Elements(step.type, lambda _, step=step: reduced[step]))  # type: ignore[misc]
        return values


@dataclass(frozen=True)
class Chain(Fused):
    """Groups that each feed only the next. `steps` are those of all; it is made only for a target with a template.

    Each of `links` takes the chain's operands, and after them the result of the link before it.
    """

    links: tuple[Fused, ...] = ()

    @property
    def kind(self) -> str:
        return "chain"
