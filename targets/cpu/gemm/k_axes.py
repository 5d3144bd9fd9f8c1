"""The loops over K. A convolution has several: its taps, and then its channels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ....compiler.ir import dims as d
from ....compiler.ir.dims import ZERO, Dim, Shape, dim
from ....compiler.ir.indexing import dot, flatten
from ....compiler.kernel.builder import KernelBuilder

_UNROLL = 4


class KStep(NamedTuple):
    """A word's `offset` in a row of the left operand, and its `number` along K."""

    offset: Dim
    number: Dim


@dataclass(frozen=True)
class KAxes:
    """Where the words of a sum lie in a row of the left operand. A block of K has a `first` step and an `ordinal`."""

    extents: Shape
    strides: Shape
    first: KStep = KStep(ZERO, ZERO)  # noqa: RUF009
    ordinal: Dim = ZERO

    @staticmethod
    def of(extents: Shape, strides: Shape) -> KAxes:
        """With axes joined where they are adjacent in memory."""
        axes = [(dim(1), dim(1))]
        for extent, stride in zip(extents, strides, strict=True):
            if axes[-1][0] == 1 or axes[-1][1] == extent * stride:
                axes[-1] = axes[-1][0] * extent, stride
            elif extent != 1:
                axes.append((extent, stride))
        return KAxes(tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes))

    @property
    def size(self) -> Dim:
        return d.product(self.extents)

    def at(self, *index: Dim | int) -> KStep:
        return KStep(self.first.offset + dot(index, self.strides), self.first.number + flatten(index, self.extents))

    def blocks(self, k: KernelBuilder, most_steps: int | None) -> Iterator[KAxes]:
        """Loops over blocks of whole inner axes. There is at least one, even where K is 0."""
        if most_steps is None or self.size.high <= most_steps:
            yield self
            return
        cut = max(axis for axis in range(len(self.extents)) if d.product(self.extents[axis:]).high > most_steps)
        inner = self.extents[cut + 1 :]
        piece = most_steps // max(d.product(inner).high, 1)
        counts = (*self.extents[:cut], d.ceildiv(self.extents[cut], piece))
        with k.nest([d.maximum(count, 1) for count in counts]) as (*outer, number):
            rest = self.extents[cut] - number * piece
            length = dim(piece) if self.extents[cut] % piece == 0 else d.minimum(piece, rest)
            length = k.bind(length * d.product(d.less(0, count) for count in counts))
            first = self.at(*outer, number * piece, *[0] * len(inner))
            yield KAxes((length, *inner), self.strides[cut:], first, flatten((*outer, number), counts))

    def by_words(self, k: KernelBuilder, count: int) -> Iterator[list[KStep]]:
        """With `count` steps in each body. They divide the innermost axis."""
        *outer, run = self.extents
        with k.nest((*outer, run // count)) as (*position, word):
            yield [self.at(*position, word * count + number) for number in range(count)]

    def steps(self, k: KernelBuilder, most_steps: int) -> Iterator[list[KStep]]:
        """Loops over it, with up to `most_steps` in one body."""
        extents = self.extents
        if most_steps == 1:
            with k.nest(extents) as position:
                yield [self.at(*position)]
            return
        split = next(n for n in range(len(extents) + 1) if 0 < (d.product(extents[n:]).value or 0) <= most_steps)
        if split < len(extents):
            unrolled = itertools.product(*(range(int(extent)) for extent in extents[split:]))
            with k.nest(extents[:split]) as position:
                yield [self.at(*position, *inner) for inner in unrolled]
            return
        *outer, run = extents
        with k.nest(outer) as position:
            with k.loop(0, run // _UNROLL) as trip:
                yield [self.at(*position, trip * _UNROLL + number) for number in range(_UNROLL)]
            if run % _UNROLL != 0:
                with k.loop(run // _UNROLL * _UNROLL, run) as step:
                    yield [self.at(*position, step)]
