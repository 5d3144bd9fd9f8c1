"""A group of nodes that becomes one kernel."""

from __future__ import annotations

from collections.abc import Mapping as MappingOf
from collections.abc import Sequence
from dataclasses import dataclass

from .dims import Dim, Index, Shape
from .graph import Primitive
from .primitives import Conv, Elements, Mapping, Pool, Reduce, Reduction, Window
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


@dataclass(frozen=True)
class RowChain(Chain):
    """Any convolutions and pools, joined to save memory: between them are kept only the rows that a window spans."""


@dataclass(frozen=True)
class Pace:
    """In each step of a row chain, a link's result gains so many rows. It is ahead of the last link by `lead` rows, and
    the next link needs the latest `kept`."""

    gained: int
    lead: int
    kept: int


def window_of(link: Fused) -> Window:
    assert link.anchor and isinstance(link.anchor.primitive, Conv | Pool)
    return link.anchor.primitive.window


def paces_of(links: Sequence[Fused]) -> list[Pace]:
    """After step `s`, a link has computed its rows up to `s * gained + lead`."""
    paces = [Pace(gained=1, lead=1, kept=0)]
    for window in map(window_of, reversed(links[1:])):
        reader, stride = paces[-1], window.strides[0]
        span = (int(window.kernel[0]) - 1) * window.dilations[0] + 1
        lead = (reader.lead - 1) * stride + span - int(window.before[0])
        paces.append(Pace(reader.gained * stride, lead, kept=(reader.gained - 1) * stride + span))
    return paces[::-1]
