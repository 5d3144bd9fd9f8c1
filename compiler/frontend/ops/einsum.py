"""Einsum, as a chain of matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import refusal
from ...ir.dims import Index, Shape
from ...ir.graph import Value
from ...ir.primitives import Elements
from ...ir.scalars import Expr
from ...ir.substitution import estimate
from ..registry import operator
from .axes import regroup
from .operands import require_same_type

# A letter, or an axis of the ellipsis counted from its end.
Label = str | int
# Every pair of so many operands is weighed at each step.
_CANDIDATES = 12
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True, eq=False)
class _Term:
    """A tensor with a distinct label on each axis."""

    value: Value
    labels: list[Label]

    def extents(self, labels: Sequence[Label]) -> Shape:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    @cached_property
    def typical_extents(self) -> dict[Label, int]:
        return dict(zip(self.labels, map(estimate, self.value.shape), strict=True))

    def arranged(self, labels: Sequence[Label]) -> Value:
        """With its axes in this order, and an extent of 1 for each label that it lacks."""
        ordered = t.transpose(self.value, [self.labels.index(label) for label in labels if label in self.labels])
        return t.unsqueeze(ordered, [axis for axis, label in enumerate(labels) if label not in self.labels])

    def keeping(self, labels: set[Label]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in labels]
        return _Term(t.squeeze(t.reduce("add", self.value, axes), axes), [x for x in self.labels if x in labels])


def _labels(text: str, rank: int | None, hidden: int = 0) -> list[Label]:
    """The ellipsis makes up `rank`; without one, it stands for `hidden` axes."""
    if not (parts := _TERM.fullmatch(text)):
        raise refusal(f"{text!r} in its equation is not letters with at most one ellipsis")
    head, ellipsis, tail = parts.groups()
    hidden = hidden if rank is None else rank - len(head + tail)
    labels: list[Label] = [*head, *range(-hidden if ellipsis else 0, 0), *tail]
    if rank is not None and len(labels) != rank:
        raise refusal(f"{text!r} in its equation does not fit an operand of rank {rank}")
    return labels


def _diagonal(x: Value, labels: list[Label]) -> _Term:
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return _Term(x, labels)
    for label, extent in zip(labels, x.shape, strict=True):
        t.agree(x.shape[labels.index(label)], extent, f"the extents that one operand labels {label!r}")

    def element(index: Index, data: Elements) -> Expr:
        return data[tuple(index[distinct.index(label)] for label in labels)]

    return _Term(t.generate(x.dtype, [x.shape[labels.index(label)] for label in distinct], element, x), distinct)


def _contract(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([label for label in side.labels if label not in shared] for side in (a, b))
    labels = batch + rows + columns
    if not summed:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    depth = t.broadcast_shapes(a.extents(summed), b.extents(summed))
    left = t.broadcast_to(a.arranged(batch + rows + summed), a.extents(batch + rows) + depth)
    right = t.broadcast_to(b.arranged(batch + summed + columns), b.extents(batch) + depth + b.extents(columns))
    # The rows stay axes of their own, which a template can read in place.
    left = regroup(left, (*a.extents(batch), *(a.extents(rows) or [1]), d.product(depth)))
    right = regroup(right, (*b.extents(batch), *[1] * (len(rows) - 1), d.product(depth), d.product(b.extents(columns))))
    product = t.matmul(left, right)
    return _Term(regroup(product, product.shape[: len(batch)] + a.extents(rows) + b.extents(columns)), labels)


def _work(a: _Term, b: _Term) -> int:
    return math.prod((b.typical_extents | a.typical_extents).values())


def _product(terms: Sequence[_Term], output: list[Label]) -> _Term:
    """Always contracts the cheapest pair among the first few terms, so the time is linear in their number."""
    readers = Counter(itertools.chain(output, *(term.labels for term in terms)))
    candidates = list(terms[:_CANDIDATES])
    waiting = iter(terms[_CANDIDATES:])
    while len(candidates) > 1:
        a, b = min(itertools.combinations(candidates, 2), key=lambda pair: _work(*pair))
        readers.subtract(a.labels + b.labels)
        contracted = _contract(a, b, set(+readers))
        readers.update(contracted.labels)
        candidates = [contracted if term is a else term for term in candidates if term is not b]
        candidates += itertools.islice(waiting, 1)
    return candidates[0]


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    require_same_type(*operands)
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise refusal(f"its equation has {len(texts)} terms for {len(operands)} operands")
    inputs = [_labels(text, x.rank) for text, x in zip(texts, operands, strict=True)]
    counts = Counter(itertools.chain(*inputs))
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if isinstance(x, str) and counts[x] == 1))
    output = _labels(right, None, sum(isinstance(label, int) for label in counts))
    if len(set(output) & set(counts)) < len(output):
        raise refusal("each letter of its result must appear there once, and in some operand")

    terms = [_diagonal(t.cast(x, x.dtype.compute), labels) for x, labels in zip(operands, inputs, strict=True)]
    return t.cast(_product(terms, output).keeping(set(output)).arranged(output), operands[0].dtype)
